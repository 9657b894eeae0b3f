"""Where each of transformers' tensors lies in our parameters. Reading and writing both follow this one map."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from pallas_kernels.common.mixed import Mixed
from qwen3_jax.config import DeltaNetConfig, ModelConfig
from qwen3_jax.config.architectures import ARCHITECTURES
from qwen3_jax.model.parameters.paths import shapes_by_path
from qwen3_jax.quantization.parts import part_path

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
MTP = "mtp."
"""How the names of the layer that drafts further tokens begin."""
NOT_TEXT = ("model.visual.", "visual.", MTP)

_WHOLE = {
    "embedding": EMBEDDING,
    "head": HEAD,
    "head_bias": "lm_head.bias",
    "final_norm/gain": "model.norm.weight",
    "final_norm/bias": "model.norm.bias",
}
_LAYER_MODULES = {
    "attention_norm": "input_layernorm",
    "attention/q_norm": "self_attn.q_norm",
    "attention/k_norm": "self_attn.k_norm",
    "attention/out": "self_attn.o_proj",
    "delta_net/norm": "linear_attn.norm",
    "delta_net/out": "linear_attn.out_proj",
    "mlp_norm": "post_attention_layernorm",
    "mlp/gate": "mlp.gate_proj",
    "mlp/up": "mlp.up_proj",
    "mlp/down": "mlp.down_proj",
    "mlp/router": "mlp.gate",
    "mlp/shared/gate": "mlp.shared_expert.gate_proj",
    "mlp/shared/up": "mlp.shared_expert.up_proj",
    "mlp/shared/down": "mlp.shared_expert.down_proj",
    "mlp/shared_gate": "mlp.shared_expert_gate",
}
_LAYER_TENSORS = {"delta_net/log_rate": "linear_attn.A_log", "delta_net/step_bias": "linear_attn.dt_bias"}

_NESTED = "model.language_model."


@dataclasses.dataclass(frozen=True)
class Piece:
    """A run of rows of one of transformers' tensors, which is also a run of rows of a parameter."""

    tensor: str
    tensor_shape: tuple[int, ...]
    layer: int | None
    """The index on the parameter's first axis, if it is stacked."""
    rows: int
    tensor_start: int = 0
    param_start: int = 0
    expert: int | None = None
    """The index on the parameter's second axis, if it has one for experts."""


class _Run(NamedTuple):
    """Rows of a tensor of a layer. A parameter's rows are some runs, one after another."""

    tensor: str
    tensor_rows: int
    start: int
    rows: int


def plain_name(stored: str) -> str:
    """The name that this map knows a tensor by, however deep in its model the text layers lay when it was saved."""
    name = stored.removeprefix("model.").removeprefix("language_model.")
    return f"model.{name}" if name.startswith(("layers.", "norm.", "embed_tokens.")) else stored


def stored_name(config: ModelConfig, plain: str) -> str:
    nested = ARCHITECTURES[config.architecture].text_model and plain.startswith("model.")
    return _NESTED + plain.removeprefix("model.") if nested else plain


def pieces_by_path(config: ModelConfig) -> dict[str, list[Piece]]:
    return {path: list(_pieces(config, path, shape)) for path, shape in shapes_by_path(config).items()}


def draft_pieces(
    config: ModelConfig, shapes: Mapping[str, tuple[int, ...]], own: Mapping[str, str]
) -> dict[str, list[Piece]]:
    """Of a draft that has layers like a model's, and its `own` tensors, by path. Those of a layer have `{}` for it."""

    def of(path: str, shape: tuple[int, ...]) -> Iterable[Piece]:
        if path not in own:
            return _pieces(config, path, shape)
        if "{}" not in own[path]:
            return [Piece(own[path], shape, None, rows=shape[0])]
        return (Piece(own[path].format(layer), shape[1:], layer, rows=shape[1]) for layer in range(shape[0]))

    return {path: list(of(path, shape)) for path, shape in shapes.items()}


def pieces_in_parts(pieces: Mapping[str, list[Piece]], params: Mapping[str, Any]) -> dict[str, list[Piece]]:
    """By the paths of `in_parts(params)`, and with the layers and rows of those parts."""
    found: dict[str, list[Piece]] = {}
    for path, own in pieces.items():
        if not isinstance(mixed := params[path], Mixed):
            found[path] = own
            continue
        by_row = {pattern: mixed.parts_of_rows(pattern) for pattern in set(mixed.patterns)}
        layers = [mixed.layers_of(number).tolist() for number in range(len(mixed.parts))]
        for piece in own:
            parts = by_row[mixed.patterns[piece.layer or 0]]
            number = int(parts[piece.param_start])
            start = int((parts[: piece.param_start] == number).sum())
            moved = dataclasses.replace(piece, layer=layers[number].index(piece.layer), param_start=start)
            found.setdefault(part_path(path, number), []).append(moved)
    return found


def _pieces(config: ModelConfig, path: str, shape: tuple[int, ...]) -> Iterator[Piece]:
    if path in _WHOLE:
        yield Piece(_WHOLE[path], shape, None, rows=shape[0])
        return
    path = path.removeprefix("layers/")
    for index, layer in enumerate(config.layers_with(path.split("/")[0])):
        prefix = f"model.layers.{layer}"
        if path.startswith("mlp/experts/"):
            for expert in range(shape[1]):
                name = f"{prefix}.mlp.experts.{expert}.{path.split('/')[2]}_proj.weight"
                yield Piece(name, shape[2:], index, shape[2], expert=expert)
            continue
        columns = (1, *shape[2:]) if path == "delta_net/conv" else shape[2:]
        start = 0
        for run in _runs(config, path, shape[1]):
            yield Piece(f"{prefix}.{run.tensor}", (run.tensor_rows, *columns), index, run.rows, run.start, start)
            start += run.rows


def _runs(config: ModelConfig, path: str, rows: int) -> Iterator[_Run]:
    modules = {**_LAYER_MODULES, **ARCHITECTURES[config.architecture].modules}
    module, leaf = path.rsplit("/", 1)
    suffix = "bias" if leaf == "bias" else "weight"
    if path in _LAYER_TENSORS:
        yield _Run(_LAYER_TENSORS[path], rows, 0, rows)
    elif module == "attention/qkv":
        yield from _qkv_runs(config, modules.get(module), suffix)
    elif config.delta_net and path in ("delta_net/conv", "delta_net/inputs/weight"):
        yield from _delta_net_runs(config.delta_net, modules.get(module), convolution=leaf == "conv")
    elif module in ("mlp/gate", "mlp/up") and modules["mlp/gate"] == modules["mlp/up"]:
        yield _Run(f"{modules[module]}.{suffix}", 2 * rows, 0 if module == "mlp/gate" else rows, rows)
    else:
        yield _Run(f"{modules[module]}.{suffix}", rows, 0, rows)


def _qkv_runs(config: ModelConfig, fused: str | None, suffix: str) -> Iterator[_Run]:
    """For each KV head: its query heads, its key, its value, and the gates that follow each query head in the file."""
    heads, width, group = config.num_kv_heads, config.head_dim, config.group_size
    q_rows = group * width * (2 if config.attention_gate else 1)
    if fused:
        parts = _by_head(f"{fused}.{suffix}", heads, q_rows, width, width)
    else:
        sizes = {"q": q_rows, "k": width, "v": width}
        parts = [_by_head(f"self_attn.{letter}_proj.{suffix}", heads, rows)[0] for letter, rows in sizes.items()]
    for q, k, v in zip(*parts, strict=True):
        if config.attention_gate:
            halves = [q._replace(start=q.start + i * width, rows=width) for i in range(2 * group)]
            yield from (*halves[::2], k, v, *halves[1::2])
        else:
            yield from (q, k, v)


def _delta_net_runs(shape: DeltaNetConfig, fused: str | None, *, convolution: bool) -> Iterator[_Run]:
    """For each key head: its query, key and values; then, in the projection, their gates, strengths and steps."""
    heads, group = shape.key_heads, shape.group_size
    values = group * shape.value_dim
    if convolution:
        parts = _by_head("linear_attn.conv1d.weight", heads, shape.key_dim, shape.key_dim, values)
    elif fused:
        parts = _by_head(f"{fused}.weight", heads, shape.conv_channels + values)
        parts += _by_head("linear_attn.in_proj_ba.weight", heads, 2 * group)
    else:
        parts = _by_head("linear_attn.in_proj_qkv.weight", heads, shape.key_dim, shape.key_dim, values)
        for letter, rows in (("z", values), ("b", group), ("a", group)):
            parts += _by_head(f"linear_attn.in_proj_{letter}.weight", heads, rows)
    return itertools.chain.from_iterable(zip(*parts, strict=True))


def _by_head(tensor: str, heads: int, *sizes: int) -> list[list[_Run]]:
    """A tensor is some parts, one after another, in which a head has `sizes` rows. For each part, each head's run."""
    return [
        [_Run(tensor, heads * sum(sizes), heads * sum(sizes[:part]) + head * rows, rows) for head in range(heads)]
        for part, rows in enumerate(sizes)
    ]
