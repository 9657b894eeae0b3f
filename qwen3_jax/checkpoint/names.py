"""Where each of transformers' tensors lies in our parameters. Reading and writing both follow this one map."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from flax import traverse_util

from qwen3_jax.config import ModelConfig
from qwen3_jax.model.params import shapes_by_path

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"

_WHOLE = {"embedding": EMBEDDING, "head": HEAD, "final_norm/gain": "model.norm.weight"}
_LAYER_MODULES = {
    "attention_norm": "input_layernorm",
    "attention/q_norm": "self_attn.q_norm",
    "attention/k_norm": "self_attn.k_norm",
    "attention/out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "mlp/gate": "mlp.gate_proj",
    "mlp/up": "mlp.up_proj",
    "mlp/down": "mlp.down_proj",
}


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


def flatten(params: dict[str, Any]) -> dict[str, Any]:
    """Nested dicts to one dict by paths such as "layers/mlp/up/weight"."""
    return traverse_util.flatten_dict(params, sep="/")


def nest(params: dict[str, Any]) -> dict[str, Any]:
    return traverse_util.unflatten_dict(params, sep="/")


def pieces_by_path(config: ModelConfig) -> dict[str, list[Piece]]:
    return {path: list(_pieces(config, path, shape)) for path, shape in shapes_by_path(config).items()}


def _pieces(config: ModelConfig, path: str, shape: tuple[int, ...]) -> Iterator[Piece]:
    if path in _WHOLE:
        yield Piece(_WHOLE[path], shape, None, rows=shape[0])
        return
    module, leaf = path.removeprefix("layers/").rsplit("/", 1)
    suffix = "bias" if leaf == "bias" else "weight"
    for layer in range(config.num_layers):
        prefix = f"model.layers.{layer}"
        if module != "attention/qkv":
            yield Piece(f"{prefix}.{_LAYER_MODULES[module]}.{suffix}", shape[1:], layer, rows=shape[1])
            continue
        # For each KV head: its query heads, its key, its value.
        start = 0
        for kv_head in range(config.num_kv_heads):
            for letter, heads in (("q", config.group_size), ("k", 1), ("v", 1)):
                rows = heads * config.head_dim
                tensor_shape = (config.num_kv_heads * rows, *shape[2:])
                name = f"{prefix}.self_attn.{letter}_proj.{suffix}"
                yield Piece(name, tensor_shape, layer, rows, tensor_start=kv_head * rows, param_start=start)
                start += rows
