"""llama.cpp's tensors under transformers' names, with what its converter did to them undone."""

import dataclasses
import re
from collections.abc import Iterator, Mapping

import numpy as np

from qwen3_jax.checkpoint.gguf.tensor import GgufTensor
from qwen3_jax.checkpoint.tensors.reader import MISMATCH_ADVICE
from qwen3_jax.config import MAX_EXPERTS, DeltaNetConfig, ModelConfig
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.model.parameters.names import MTP

NAMED_AS = "llama"
"""An architecture in which transformers fuses no projections. All get its names."""
ROPE_FACTORS = "rope_freqs.weight"

_WHOLE = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_MTP = {
    "nextn.eh_proj": "fc",
    "nextn.enorm": "pre_fc_norm_embedding",
    "nextn.hnorm": "pre_fc_norm_hidden",
    "nextn.shared_head_norm": "norm",
}
_MLP = ("gate", "up", "down")
_LAYER = {
    "attn_norm": "input_layernorm",
    **{f"attn_{letter}": f"self_attn.{letter}_proj" for letter in "qkv"},
    **{f"attn_{letter}_norm": f"self_attn.{letter}_norm" for letter in "qk"},
    "attn_output": "self_attn.o_proj",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    **dict.fromkeys(("ffn_norm", "post_attention_norm"), "post_attention_layernorm"),
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in _MLP},
    **{f"ffn_{name}_exps": f"mlp.experts.{{}}.{name}_proj" for name in _MLP},
    **{f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in _MLP},
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
_NO_MODULE = {"ssm_a": "linear_attn.A_log", "ssm_dt": "linear_attn.dt_bias"}
_NAME = re.compile(r"(?:blk\.(\d{1,6})\.)?(.*?)(\.weight|\.bias)?", re.DOTALL)


def renamed(stored: Mapping[str, GgufTensor], config: ModelConfig) -> dict[str, GgufTensor]:
    """A block after the model's last layer is its MTP head. Scales for activations or a cache are of no use."""
    found: dict[str, GgufTensor] = {}
    for name, whole in stored.items():
        if name == ROPE_FACTORS or name.endswith((".scale", ".input_scale", ".k_scale", ".v_scale")):
            continue
        number, fused, suffix = _NAME.fullmatch(name).groups("")  # type: ignore[union-attr]
        layer, factors = int(number) if number else None, stored.get(name.removesuffix("weight") + "scale")
        for expert, own in _by_expert(whole, factors):
            for kind, tensor in _unfused(fused, own, layer, config).items():
                if (new := _name(kind, suffix, layer, config)) is None or (
                    new := new.replace("{}", str(expert))
                ) in found:
                    raise Qwen3Error(f"{whole} has no place in a {config.architecture} model")
                found[new] = _restored(kind, tensor, config)
    return found


def _name(kind: str, suffix: str, layer: int | None, config: ModelConfig) -> str | None:
    if layer is None:
        return _WHOLE[kind] + suffix if kind in _WHOLE else None
    is_head = config.delta_net and layer >= config.num_layers
    prefix = f"{MTP}layers.{layer - config.num_layers}." if is_head else f"model.layers.{layer}."
    if kind in _NO_MODULE:
        return prefix + _NO_MODULE[kind]
    if is_head and kind not in _LAYER:  # One that is not known is refused only if the head is used.
        return MTP + _MTP.get(kind, kind) + suffix
    return prefix + _LAYER[kind] + suffix if kind in _LAYER else None


def _by_expert(tensor: GgufTensor, factors: GgufTensor | None) -> Iterator[tuple[int, GgufTensor]]:
    """A tensor that is not stacked counts as one expert."""
    experts = tensor.entry.shape[0] if "_exps." in tensor.name else 1
    if experts > MAX_EXPERTS or (factors and factors.shape != (experts,)):
        raise Qwen3Error(
            f"{factors or tensor} has the shape {list((factors or tensor).entry.shape)}. {MISMATCH_ADVICE}"
        )
    rows = len(tensor.rows) // experts
    for expert in range(experts):
        own = tensor.taken(slice(expert * rows, (expert + 1) * rows))
        yield expert, dataclasses.replace(own, factor=factors and factors.taken(slice(expert, expert + 1)))


def _unfused(kind: str, tensor: GgufTensor, layer: int | None, config: ModelConfig) -> dict[str, GgufTensor]:
    keys, width = config.num_kv_heads * config.head_dim, config.mlp_size
    if kind == "ffn_gate_up_exps":
        return _cut(tensor, ffn_gate_exps=width, ffn_up_exps=width)
    if kind == "ffn_up" and config.architecture == "phi3":
        return _cut(tensor, ffn_gate=width, ffn_up=width)
    if not config.delta_net or layer not in config.delta_net.layers:
        queries = config.num_heads * config.head_dim * (1 + config.attention_gate)
        return _cut(tensor, attn_q=queries, attn_k=keys, attn_v=keys) if kind == "attn_qkv" else {kind: tensor}
    delta = config.delta_net
    if kind == "attn_qkv_gate":
        values = delta.value_heads * delta.value_dim
        return _cut(tensor, attn_qkv=delta.key_heads * delta.conv_channels, attn_gate=values)
    if kind == "ssm_beta_alpha":
        return _cut(tensor, ssm_beta=delta.value_heads, ssm_alpha=delta.value_heads)
    # Qwen3-Next's two, key head by key head.
    if kind == "ssm_ba":
        beta, alpha = _by_head(delta.key_heads, delta.group_size, delta.group_size)
        return _cut(_reordered(tensor, beta, alpha), ssm_beta=len(beta), ssm_alpha=len(alpha))
    if kind == "ssm_in":
        values = delta.group_size * delta.value_dim
        runs = _by_head(delta.key_heads, delta.key_dim, delta.key_dim, values, values)
        return _unfused("attn_qkv_gate", _reordered(tensor, *runs), layer, config)
    return {kind: tensor}


def _restored(kind: str, tensor: GgufTensor, config: ModelConfig) -> GgufTensor:
    if config.architecture == "llama" and kind in ("attn_q", "attn_k"):  # The two halves of a head are interleaved.
        heads = config.num_heads if kind == "attn_q" else config.num_kv_heads
        return _reordered(tensor, np.arange(heads * config.head_dim).reshape(heads, -1, 2).swapaxes(1, 2))
    if config.norm == "rms_plus_one" and kind.endswith("norm") and kind != "ssm_norm":
        return dataclasses.replace(tensor, restore=lambda gains: gains - 1)
    if kind == "ffn_gate_inp_shexp" and len(tensor.shape) == 1:
        return dataclasses.replace(tensor, rows=range(1), row_shape=tensor.shape)
    if kind == "ssm_a":
        tensor = dataclasses.replace(tensor, restore=lambda rates: np.log(-rates))
    if kind == "ssm_conv1d":
        tensor = dataclasses.replace(tensor, row_shape=(1, *tensor.row_shape))
    if config.delta_net and config.architecture != "qwen3_next":
        return _with_value_heads_in_order(kind, tensor, config.delta_net)
    return tensor


def _with_value_heads_in_order(kind: str, tensor: GgufTensor, delta: DeltaNetConfig) -> GgufTensor:
    """The file has the first value head of every key head, then every second one, and so on."""
    heads = np.arange(delta.value_heads).reshape(-1, delta.key_heads).T.ravel()
    values, keys = heads[:, None] * delta.value_dim + np.arange(delta.value_dim), 2 * delta.key_heads * delta.key_dim
    if kind in ("attn_qkv", "ssm_conv1d"):
        return _reordered(tensor, np.arange(keys), keys + values)
    if kind in ("attn_gate", "ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt"):
        return _reordered(tensor, values if kind == "attn_gate" else heads)
    return dataclasses.replace(tensor, column_runs=heads) if kind == "ssm_out" and delta.group_size > 1 else tensor


def _by_head(heads: int, *sizes: int) -> list[np.ndarray]:
    """Where each head has some parts of these sizes: the rows of each part."""
    parts = np.split(np.arange(heads * sum(sizes)).reshape(heads, -1), np.cumsum(sizes)[:-1], axis=1)
    return [part.ravel() for part in parts]


def _reordered(tensor: GgufTensor, *runs: np.ndarray) -> GgufTensor:
    rows = np.concatenate(runs, axis=None)
    _check_rows(tensor, len(rows))
    return tensor.taken(rows)


def _cut(tensor: GgufTensor, **rows: int) -> dict[str, GgufTensor]:
    _check_rows(tensor, sum(rows.values()))
    ends = np.cumsum(list(rows.values())).tolist()
    return {kind: tensor.taken(slice(end - rows[kind], end)) for kind, end in zip(rows, ends, strict=True)}


def _check_rows(tensor: GgufTensor, rows: int) -> None:
    if len(tensor.rows) != rows:
        raise Qwen3Error(f"{tensor} has {len(tensor.rows)} rows, but the file's keys call for {rows}")
