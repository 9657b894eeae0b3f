"""From a GGUF file's keys to the `config.json` of the checkpoint that it was made from."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from qwen3_jax.checkpoint.gguf.header import AGAIN, Entry
from qwen3_jax.checkpoint.gguf.names import ROPE_FACTORS
from qwen3_jax.config import ModelConfig, parse_config
from qwen3_jax.config.architectures import ARCHITECTURES
from qwen3_jax.config.writer import exact_share
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.model.parameters.paths import shapes_by_path

_MODEL_TYPES = {
    **{name: name for name in ("qwen3", "qwen2", "llama", "phi3", "starcoder2")},
    "qwen3moe": "qwen3_moe",
    "qwen3next": "qwen3_next",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
}
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attention.causal": "is_causal",
    "rope.freq_base": "rope_theta",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_weights_norm": "norm_topk_prob",
    "full_attention_interval": "full_attention_interval",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "nextn_predict_layers": "mtp_num_hidden_layers",
}
_ROPE_KEYS = {
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
    "rope.scaling.finetuned": "finetuned",
}
_DERIVED_FROM = ("rope.dimension_count", "ssm.inner_size", "attention.recurrent_layers")
# The tensors' shapes say the first two. The sections are for an image's axes.
_OF_NO_USE = ("vocab_size", "attention.value_length", "rope.dimension_sections")
_USUAL = {"pooling_type": (0, 3), "expert_gating_func": (1,), "rope.scaling.attn_factor": (1,)}
"""The only values that are implemented: none or the last token, softmax, and no factor."""
_SLACK = 4
_REQUIRED = ("block_count", "embedding_length", "attention.head_count")


def config_of(keys: Mapping[str, Any], entries: Mapping[str, Entry], read: Callable[[str], np.ndarray]) -> dict:
    """`read` gives a small tensor's numbers."""
    name = keys.get("general.architecture")
    if not isinstance(name, str) or name not in _MODEL_TYPES:
        raise Qwen3Error(
            f"general.architecture is {name!r:.40}, which is not implemented. Use {', '.join(_MODEL_TYPES)}"
        )
    own = {key.removeprefix(f"{name}."): value for key, value in keys.items() if key.startswith(f"{name}.")}
    _check_keys(name, own)
    if rotation := next((key for key in keys if key.startswith("prism.hadamard.")), None):
        raise Qwen3Error(f"{rotation} says that the weights are rotated, which is not implemented. Use another file")
    if (embedding := entries.get("token_embd.weight")) is None:
        raise Qwen3Error("it has no token_embd.weight, so it is not a whole model")
    fields: dict[str, Any] = {
        "model_type": _MODEL_TYPES[name],
        "vocab_size": embedding.shape[0],
        "tie_word_embeddings": "output.weight" not in entries,
        "lm_head_bias": "output.bias" in entries,
        "attention_bias": any(name.endswith("attn_output.bias") for name in entries),
        "mlp_bias": "blk.0.ffn_down.bias" in entries,
    } | {_KEYS[key]: value for key, value in own.items() if key in _KEYS}
    architecture = ARCHITECTURES[fields["model_type"]]
    fields["num_hidden_layers"] -= own.get("nextn_predict_layers", 0)
    fields["sliding_window"] = fields.get("sliding_window") or None
    head_dim = fields.setdefault("head_dim", own["embedding_length"] // own["attention.head_count"])
    if (rotated := own.get("rope.dimension_count", head_dim)) != head_dim or architecture.hybrid:
        fields["partial_rotary_factor"] = exact_share(rotated, head_dim)
    if architecture.classic_keys:
        fields["use_bias"] = fields["attention_bias"]
    if architecture.experts != "none":
        fields.setdefault("norm_topk_prob", True)
    elif own.get("expert_count"):
        raise Qwen3Error(f"{name}.expert_count is {own['expert_count']}, but experts are not implemented for {name}")
    if architecture.hybrid:
        fields |= _hybrid_fields(own, fields["num_hidden_layers"])
    if own.get("rope.scaling.type", "linear" if "rope.scaling.factor" in own else "none") != "none":
        fields["rope_scaling"] = _rope_scaling(own)
    _check_sizes(config := parse_config(fields), [entry.shape for entry in entries.values()])
    if ROPE_FACTORS in entries:
        if config.rope_scaling or entries[ROPE_FACTORS].shape != (config.rotated_dim // 2,):
            raise Qwen3Error(f"{ROPE_FACTORS} does not fit the RoPE that its keys describe")
        fields["rope_scaling"] = _llama3_scaling(read(ROPE_FACTORS).astype(np.float64), config.rope_theta)
    return fields


def _check_keys(name: str, own: Mapping[str, Any]) -> None:
    for key in _REQUIRED:
        if key not in own:
            raise Qwen3Error(f"{name}.{key} is missing")
    for key, value in own.items():
        if key not in (*_KEYS, *_ROPE_KEYS, *_DERIVED_FROM, *_OF_NO_USE) and value not in _USUAL.get(key, ()):
            raise Qwen3Error(f"{name}.{key} is {value!r:.40}, which is not implemented")
    for key in (*_REQUIRED, *_DERIVED_FROM[:2], "attention.key_length", "ssm.time_step_rank", "nextn_predict_layers"):
        if not isinstance(value := own.get(key, 1), int) or value < (key != "nextn_predict_layers"):
            raise Qwen3Error(f"{name}.{key} must be a count, got {value!r:.40}")


def _check_sizes(config: ModelConfig, stored: list[tuple[int, ...]]) -> None:
    """Each tensor is checked later, with tables that a damaged key would make too large for memory."""
    needed = shapes_by_path(config).values()
    too_long = max(map(max, needed)) > _SLACK * max(map(max, stored))
    if too_long or sum(map(math.prod, needed)) > _SLACK * sum(map(math.prod, stored)):
        raise Qwen3Error(f"its keys describe a far larger model than its tensors hold. {AGAIN}")


def _hybrid_fields(own: Mapping[str, Any], layers: int) -> dict[str, Any]:
    fields: dict[str, Any] = {"linear_value_head_dim": own.get("ssm.inner_size", 0) // own.get("ssm.time_step_rank", 1)}
    if isinstance(recurrent := own.get("attention.recurrent_layers"), list):
        fields["layer_types"] = [f"{'linear' if each else 'full'}_attention" for each in recurrent[:layers]]
    return fields


def _rope_scaling(own: Mapping[str, Any]) -> dict[str, Any]:
    """The converter has one key for `attention_factor` and `attn_factor`. The second is known by cancelling YaRN's."""
    scaling = {"rope_type": "linear"} | {_ROPE_KEYS[key]: own[key] for key in own.keys() & _ROPE_KEYS}
    factor, magnitude = own.get("rope.scaling.factor", 1), own.get("rope.scaling.yarn_attn_factor", 1)
    are_numbers = isinstance(factor, float) and isinstance(magnitude, float) and factor > 1
    if are_numbers and math.isclose(magnitude * (1 + 0.1 * math.log(factor)), 1, rel_tol=1e-3):
        scaling["attn_factor"] = scaling.pop("attention_factor")
    return scaling


def _llama3_scaling(factors: np.ndarray, theta: float) -> dict[str, Any] | None:
    """The converter stores what each frequency is divided by. Between two wavelengths, it fades to the whole factor."""
    if (factor := float(factors.max())) == factors.min() == 1:
        return None
    turns = theta ** -np.linspace(0, 1, len(factors), endpoint=False) / (2 * np.pi)
    with np.errstate(all="ignore"):
        kept = (factor / factors - 1) / (factor - 1)
    guesses = [(8192, 4.0)]
    if (fading := (kept > 0) & (kept < 1)).sum() > 1:
        slope, start = np.polyfit(turns[fading], kept[fading], 1)
        guesses.append((round(-slope / start), round(1 - 1 / float(start), 4)))
    for context, high in guesses:
        if np.allclose(((context * turns - 1) / (high - 1)).clip(0, 1), kept, atol=1e-5):
            bounds = {"original_max_position_embeddings": context, "low_freq_factor": 1.0, "high_freq_factor": high}
            return {"rope_type": "llama3", "factor": factor} | bounds
    raise Qwen3Error(f"{ROPE_FACTORS} holds factors other than Llama 3's, which are not implemented")
