"""From `config.json` to a `ModelConfig`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qwen3_jax.config.architectures import ARCHITECTURES
from qwen3_jax.config.keys import ClassicKeys, ExpertKeys, HybridKeys, ModelKeys
from qwen3_jax.config.model_config import Activation, ModelConfig
from qwen3_jax.config.quantization import read_packings
from qwen3_jax.config.rope_scaling import RopeKeys, RopeScaling
from qwen3_jax.config.validation import validate
from qwen3_jax.errors import Qwen3Error, prefixed
from qwen3_jax.files import read_json_object

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "swiglu",
    "swish": "swiglu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}

_ORIGINAL_CONTEXT = "original_max_position_embeddings"
_ROPE_DICTS = ("rope_scaling", "rope_parameters")
_UNSCALED_ROPE_KEYS = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


def read_config(path: Path, rope_scaling: RopeScaling | Mapping[str, Any] | None = None) -> ModelConfig:
    """Reads a `config.json`, refusing by name whatever in it changes the maths and is not implemented.

    `rope_scaling` replaces the file's, which then need not be one that is implemented.
    """
    fields = read_json_object(path)
    text = fields["text_config"] if isinstance(fields.get("text_config"), dict) else fields
    if rope_scaling is not None:
        text.update(_unscaled_rope(text))
    with prefixed(path):
        config = parse_config(fields)
    if isinstance(rope_scaling, Mapping):
        rope_scaling = {_ORIGINAL_CONTEXT: text[_ORIGINAL_CONTEXT], **rope_scaling}
    return config if rope_scaling is None else config.with_rope_scaling(rope_scaling)


def parse_config(fields: Mapping[str, Any]) -> ModelConfig:
    """The config that the contents of a `config.json` describe, in old or new spellings."""
    name = _architecture(fields)
    architecture = ARCHITECTURES[name]
    if any(packing.format == "mlx" for packing in read_packings(fields)) and architecture.hybrid:
        raise Qwen3Error(
            f"this {name} model is in MLX's layout, which is not read. Use the checkpoint that it was converted from"
        )
    key = "text_config" if architecture.text_model else ""
    text = _text_fields(fields) if key else fields
    schema = ClassicKeys if architecture.classic_keys else ModelKeys
    filled = {**architecture.defaults, **text}
    file = validate(schema, filled, key)
    context = file.max_position_embeddings or architecture.defaults.get("max_position_embeddings", 32768)
    head_dim = file.head_dim or architecture.defaults.get("head_dim", file.hidden_size // file.num_attention_heads)
    rope = (file.rope_scaling if text.get("rope_scaling") else file.rope_parameters) or RopeKeys()
    nested = file.rope_parameters or RopeKeys()
    rotated = rope.partial_rotary_factor or nested.partial_rotary_factor or file.partial_rotary_factor or 1
    if trained := file.original_max_position_embeddings:  # In transformers, this one wins over the scaling's own.
        rope = rope.model_copy(update={_ORIGINAL_CONTEXT: trained})
    scaling = rope.scaling(context)
    if rotated != 1 and not architecture.partial_rope:
        raise Qwen3Error(f"partial_rotary_factor is {rotated}, which is not implemented for {name}; it must be 1")
    if (rope.mrope_section or nested.mrope_section) and not architecture.hybrid:
        raise Qwen3Error(f"the RoPE parameters have an mrope_section, which is not implemented for {name}")
    if scaling and not architecture.rope_scaling:
        raise Qwen3Error(f"rope_scaling is not implemented for {name}. Use a checkpoint without it")
    experts = validate(ExpertKeys, filled, key) if architecture.experts != "none" else None
    if not (mlp_size := experts.moe_intermediate_size if experts else file.intermediate_size):
        raise Qwen3Error("intermediate_size is missing")
    sliding_layers = file.sliding_layers(architecture)
    config = ModelConfig(
        architecture=name,
        vocab_size=file.vocab_size,
        hidden_size=file.hidden_size,
        mlp_size=mlp_size,
        num_layers=file.num_hidden_layers,
        num_heads=file.num_attention_heads,
        num_kv_heads=file.num_key_value_heads or file.num_attention_heads,
        head_dim=head_dim,
        rope_theta=rope.rope_theta or nested.rope_theta or file.rope_theta or 10_000.0,
        rope_scaling=scaling,
        rope_dim=None if rotated == 1 else int(head_dim * rotated),
        max_context=context,
        tied_head=file.tie_word_embeddings,
        head_bias=file.lm_head_bias,
        activation=_ACTIVATIONS[file.hidden_act],
        sliding_window=file.sliding_window if sliding_layers else None,
        sliding_layers=sliding_layers,
        experts=experts.shape(architecture) if experts else None,
        delta_net=validate(HybridKeys, text, key).shape() if architecture.hybrid else None,
        **{"qk_norm": False, **file.block_options(), **architecture.options},
    )
    # Qwen's instructions for YaRN leave max_position_embeddings at its old value.
    if config.rope_scaling and config.rope_scaling.kind == "yarn":
        return config.with_rope_scaling(config.rope_scaling)
    return config


def _architecture(fields: Mapping[str, Any]) -> str:
    model_type = fields.get("model_type")
    if not isinstance(model_type, str) or model_type not in ARCHITECTURES:
        found = "is missing" if model_type is None else f"is {model_type!r}, which is not implemented"
        raise Qwen3Error(f"model_type {found}. Use a model of type {', '.join(ARCHITECTURES)}")
    wanted, classes = ARCHITECTURES[model_type].class_name, fields.get("architectures")
    if classes and not (isinstance(classes, list) and any(_same_maths(str(name), wanted, fields) for name in classes)):
        raise Qwen3Error(f"architectures is {classes}, which is not implemented. Use a {wanted} checkpoint")
    return model_type


def _same_maths(class_name: str, wanted: str, fields: Mapping[str, Any]) -> bool:
    """Trainers wrap and rename a class, as in FSDPQwen3ForCausalLM. Only another head, or code of its own, matters."""
    family = wanted.split("For")[0]
    known = tuple(family + end for end in ("ForCausalLM", "ForConditionalGeneration", "Model", "TextModel"))
    if fields.get("auto_map"):
        return class_name.removeprefix("FSDP") in known
    return class_name.endswith((*known, "ForCausalLM"))


def _unscaled_rope(text: Mapping[str, Any]) -> dict[str, Any]:
    """The RoPE keys without their scaling. What they say of the model as it was trained stays."""
    ropes = [rope for key in _ROPE_DICTS if isinstance(rope := text.get(key), Mapping)]
    kept = {key: rope[key] for rope in reversed(ropes) for key in _UNSCALED_ROPE_KEYS if rope.get(key) is not None}
    trained = next((keys[_ORIGINAL_CONTEXT] for keys in (text, *ropes) if keys.get(_ORIGINAL_CONTEXT)), None)
    return {"rope_scaling": None, "rope_parameters": kept, _ORIGINAL_CONTEXT: trained}


def _text_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(text := fields.get("text_config"), Mapping):
        raise Qwen3Error(f"text_config must be a dict in a model of type {fields['model_type']}, got {text!r}")
    outer = {key: fields[key] for key in ("is_causal", "use_bidirectional_attention") if key in fields}
    return {**outer, **text, **({"tie_word_embeddings": True} if fields.get("tie_word_embeddings") is True else {})}
