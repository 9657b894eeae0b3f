"""From a `ModelConfig` to the `config.json` that transformers reads."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from qwen3_jax.config.architectures import ARCHITECTURES, Architecture
from qwen3_jax.config.keys import DELTA_NET_KEYS
from qwen3_jax.config.model_config import ModelConfig
from qwen3_jax.config.quantization import Packing
from qwen3_jax.config.reader import parse_config
from qwen3_jax.config.rope_scaling import RopeScaling
from qwen3_jax.errors import Qwen3Error


def config_fields(config: ModelConfig, dtype: str, original: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The `config.json` of a model with plain weights of `dtype`. Other keys, such as token ids, are `original`'s."""
    if config.architecture not in ARCHITECTURES:
        raise Qwen3Error(f"architecture must be one of {', '.join(ARCHITECTURES)}, got {config.architecture!r}")
    architecture, original = ARCHITECTURES[config.architecture], original or {}
    outer = {"model_type": config.architecture, "architectures": [architecture.class_name], "dtype": dtype}
    own = _own_fields(config, architecture)
    if architecture.text_model:
        text = _current(original.get("text_config", {})) | own | {"model_type": architecture.text_model, "dtype": dtype}
        own = {"text_config": text, "tie_word_embeddings": config.tied_head}
    # Some architectures' default pad id lies outside a small vocabulary, which transformers refuses.
    fields = (_current(original) or {"pad_token_id": None}) | outer | own
    read_back = parse_config(fields)
    options = [name for name in vars(config) if name not in ("rope_scaling", "max_context", "has_head")]
    if lost := [name for name in options if getattr(read_back, name) != getattr(config, name)]:
        found = ", ".join(f"{name}={getattr(config, name)}" for name in lost)
        raise Qwen3Error(f"the config.json of a {config.architecture} model has no way to say {found}")
    return fields


def quantization_fields(packings: Mapping[str, Packing], plain: Iterable[str] = ()) -> dict[str, Any]:
    """The `quantization_config` in compressed-tensors' form, for the packings of these modules beside `plain` ones."""
    # One pattern stands for a module in every layer and expert, unless their packings differ.
    kinds: dict[str, list[str]] = {}
    for module in packings:
        kinds.setdefault(re.sub(r"\b\d+\b", r"\\d+", _pattern(module)), []).append(module)
    targets: dict[Packing, list[str]] = {}
    for kind, modules in kinds.items():
        alike = len({packings[module] for module in modules}) == 1
        for module in modules[:1] if alike else modules:
            targets.setdefault(packings[module], []).append(rf"re:(.*\.)?{kind if alike else _pattern(module)}$")
    groups = {f"group_{i}": _group_fields(*group) for i, group in enumerate(targets.items())}
    formats = {packing.format for packing in targets}
    # Those patterns also fit a plain layer's modules, and the MTP head's, whose names differ only by a prefix.
    fitted = re.compile(rf"(.*\.)?({'|'.join(kinds)})")
    ignored = [
        module if module.startswith("mtp.") else rf"re:(?!mtp\.)(.*\.)?{_pattern(module)}$"
        for module in plain
        if fitted.fullmatch(module) or (module.startswith("mtp.") and module.endswith(("_proj", ".fc")))
    ]
    return ({"ignore": ignored} if ignored else {}) | {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": groups,
    }


def _pattern(module: str) -> str:
    return re.escape(module.removeprefix("model."))


def _group_fields(packing: Packing, targets: list[str]) -> dict[str, Any]:
    weights = {
        "num_bits": packing.bits,
        "type": "float" if packing.floats else "int",
        "symmetric": not packing.zero_points,
        "strategy": "group" if packing.block[1] else "channel",
        "group_size": packing.block[1],
    }
    return {"targets": targets, "format": packing.format, "weights": weights}


def _current(fields: Mapping[str, Any]) -> dict[str, Any]:
    outdated = {"quantization_config", "torch_dtype", "rope_parameters", "original_max_position_embeddings"}
    outdated |= {"quantization", "num_local_experts", "lm_head_bias"}
    return {key: value for key, value in fields.items() if key not in outdated}


def _own_fields(config: ModelConfig, architecture: Architecture) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.mlp_size,
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": config.num_heads,
        "num_key_value_heads": config.num_kv_heads,
        "head_dim": config.head_dim,
        # The old spelling of RoPE, which every version of transformers reads.
        "rope_theta": config.rope_theta,
        "rope_scaling": config.rope_scaling and _rope_fields(config.rope_scaling),
        "max_position_embeddings": config.max_context,
        "tie_word_embeddings": config.tied_head,
    }
    if architecture.classic_keys:
        activation = "gelu" if config.activation == "gelu" else "gelu_pytorch_tanh"
        fields |= {"use_bias": config.out_bias, "norm_epsilon": config.norm_eps, "hidden_act": activation}
    else:
        fields |= {"attention_bias": config.out_bias, "rms_norm_eps": config.norm_eps, "hidden_act": "silu"}
    if not architecture.classic_keys and "mlp_bias" not in architecture.options:
        fields["mlp_bias"] = config.mlp_bias
    if config.head_bias:
        fields["lm_head_bias"] = True
    if architecture.partial_rope:
        fields["partial_rotary_factor"] = exact_share(config.rotated_dim, config.head_dim)
    if architecture.window != "none":
        fields["sliding_window"] = config.sliding_window
    if architecture.window in ("by layer", "if switched on"):
        fields["use_sliding_window"] = config.sliding_window is not None
    if architecture.window == "by layer":
        fields["layer_types"] = ["sliding_attention" if size else "full_attention" for size in config.layer_windows]
    if experts := config.experts:
        fields["moe_intermediate_size"] = fields.pop("intermediate_size")
        fields |= {"num_experts": experts.count, "num_experts_per_tok": experts.chosen}
        fields |= {"norm_topk_prob": experts.normalized}
        if architecture.experts == "routed and shared":
            fields["shared_expert_intermediate_size"] = experts.shared_size
    if architecture.hybrid:
        linear = config.layers_with("delta_net")
        fields["layer_types"] = [f"{'linear' if i in linear else 'full'}_attention" for i in range(config.num_layers)]
    if architecture.hybrid and (delta_net := config.delta_net):
        fields |= {key: getattr(delta_net, name) for name, key in DELTA_NET_KEYS.items()}
    return fields


def exact_share(part: int, whole: int) -> float:
    """`part / whole`, but never so rounded that `int(whole * share)` falls short of `part`."""
    share = part / whole
    return share if int(whole * share) == part else math.nextafter(share, 1)


def _rope_fields(scaling: RopeScaling) -> dict[str, Any]:
    own_keys = {
        "yarn": ("beta_fast", "beta_slow", "truncate", "attention_factor"),
        "llama3": ("low_freq_factor", "high_freq_factor"),
        "linear": (),
    }[scaling.kind]
    return {
        "rope_type": scaling.kind,
        "factor": float(scaling.factor),
        "original_max_position_embeddings": scaling.original_context,
    } | {key: value for key in own_keys if (value := getattr(scaling, key)) is not None}
