"""The shape of a model. `config.json` is understood here and nowhere else."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

import pydantic

from qwen3_jax.architectures import ARCHITECTURES, Architecture
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.files import read_json_object

NormKind = Literal["rms", "rms_plus_one", "layer"]
Activation = Literal["swiglu", "gelu", "gelu_tanh"]

MAX_EXPERTS = 4096

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "swiglu",
    "swish": "swiglu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
_ROPE_KINDS = ("yarn", "llama3", "linear")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """How RoPE's frequencies are stretched to reach past the context that the model was trained on."""

    kind: Literal["yarn", "llama3", "linear"]
    factor: float
    original_context: int
    beta_fast: float = 32.0
    """YaRN: pairs that turn more often than this over the original context are left as they are."""
    beta_slow: float = 1.0
    """YaRN: pairs that turn less often than this are slowed by the whole factor."""
    truncate: bool = True
    """YaRN: whether the ramp between those two starts and ends at a whole pair."""
    attention_factor: float | None = None
    """YaRN: overrides the usual `magnitude`."""
    low_freq_factor: float = 1.0
    """Llama 3's `beta_slow`."""
    high_freq_factor: float = 4.0
    """Llama 3's `beta_fast`."""

    def __post_init__(self) -> None:
        if self.kind not in _ROPE_KINDS:
            raise Qwen3Error(f"the RoPE scaling's kind must be one of {', '.join(_ROPE_KINDS)}, got {self.kind!r}")
        if not 1 <= self.factor < math.inf:
            raise Qwen3Error(f"the RoPE scaling's factor must be a number from 1 up, got {self.factor}")
        if self.high_freq_factor <= self.low_freq_factor:
            raise Qwen3Error(
                f"high_freq_factor ({self.high_freq_factor}) must be above low_freq_factor ({self.low_freq_factor})"
            )

    @property
    def magnitude(self) -> float:
        """What the cosines and sines are multiplied by."""
        if self.kind != "yarn":
            return 1.0
        return 0.1 * math.log(self.factor) + 1.0 if self.attention_factor is None else self.attention_factor


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExpertsConfig:
    """Each layer has `count` MLPs of the model's `mlp_size`, and each token goes through `chosen` of them."""

    count: int
    chosen: int
    normalized: bool = True
    """Whether the chosen experts' shares sum to 1, or keep their probabilities among all experts."""
    shared_size: int = 0
    """The width of one more MLP that every token goes through, if there is one."""

    def __post_init__(self) -> None:
        _check_sizes(self, "count", "chosen", *(["shared_size"] if self.shared_size != 0 else []))
        if self.chosen > self.count:
            raise Qwen3Error(f"a token cannot choose {self.chosen} experts out of {self.count}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeltaNetConfig:
    """The `layers` of a hybrid model that have Gated DeltaNet in the place of full attention, and its sizes."""

    layers: tuple[int, ...]
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int = 4

    def __post_init__(self) -> None:
        _check_sizes(self, "key_heads", "value_heads", "key_dim", "value_dim", "conv_width")
        if self.value_heads % self.key_heads:
            raise Qwen3Error(
                f"the linear value heads ({self.value_heads}) must be a multiple of the key heads ({self.key_heads})"
            )
        object.__setattr__(self, "layers", tuple(sorted(set(self.layers))))

    @property
    def group_size(self) -> int:
        """Value heads for each key head."""
        return self.value_heads // self.key_heads

    @property
    def conv_channels(self) -> int:
        """For each key head: its query, its key and its values."""
        return 2 * self.key_dim + self.group_size * self.value_dim


def _check_sizes(config: object, *names: str) -> None:
    for name in names:
        if not isinstance(size := getattr(config, name), int) or size < 1:
            raise Qwen3Error(f"{name} must be a whole number from 1 up, got {size!r}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """All that decides a model's maths, but for its weights. The defaults are Qwen3's."""

    architecture: str = "qwen3"
    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float = 1e-6
    rope_theta: float = 1e6
    rope_scaling: RopeScaling | None = None
    max_context: int = 40960
    tied_head: bool = False
    qk_norm: bool = True
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    sliding_window: int | None = None
    """In `sliding_layers`, a token attends to this many tokens, itself included."""
    sliding_layers: tuple[int, ...] = ()
    """The layers that have the window; all of them, if there is a window and none is named."""
    norm: NormKind = "rms"
    """The kind "rms_plus_one" multiplies by `1 + gain`; "layer" is LayerNorm, with a bias."""
    activation: Activation = "swiglu"
    """With either GELU, the MLP has no gate."""
    head_bias: bool = False
    rope_dim: int | None = None
    """How many of a head's first channels RoPE turns, if not all."""
    attention_gate: bool = False
    """Whether each head's output is multiplied by a sigmoid gate, which is projected with the queries."""
    experts: ExpertsConfig | None = None
    delta_net: DeltaNetConfig | None = None

    def __post_init__(self) -> None:
        sizes = ["vocab_size", "hidden_size", "mlp_size", "num_layers", "num_heads", "num_kv_heads", "head_dim"]
        optional = [name for name in ("sliding_window", "rope_dim") if getattr(self, name) is not None]
        _check_sizes(self, *sizes, "max_context", *optional)
        self._check_options()
        if self.num_heads % self.num_kv_heads:
            raise Qwen3Error(
                f"the attention heads ({self.num_heads}) must be a multiple of the key/value heads "
                f"({self.num_kv_heads})"
            )
        if self.head_dim % 2:
            raise Qwen3Error(f"head_dim must be even, since RoPE turns pairs of channels, got {self.head_dim}")
        if not set(self.sliding_layers) <= set(range(self.num_layers)):
            raise Qwen3Error(f"sliding_layers must lie in 0..{self.num_layers - 1}, got {self.sliding_layers}")
        layers = () if self.sliding_window is None else self.sliding_layers or range(self.num_layers)
        object.__setattr__(self, "sliding_layers", tuple(sorted(set(layers))))

    def _check_options(self) -> None:
        for name, kinds in (("norm", get_args(NormKind)), ("activation", get_args(Activation))):
            if getattr(self, name) not in kinds:
                raise Qwen3Error(f"{name} must be one of {', '.join(kinds)}, got {getattr(self, name)!r}")
        for name, kind in (("experts", ExpertsConfig), ("delta_net", DeltaNetConfig)):
            if not isinstance(getattr(self, name), kind | None):
                raise Qwen3Error(f"{name} must be a {kind.__name__} or None, got {getattr(self, name)!r}")
        if self.rope_dim and (self.rope_dim % 2 or self.rope_dim > self.head_dim):
            raise Qwen3Error(f"rope_dim must be even and at most head_dim ({self.head_dim}), got {self.rope_dim}")
        if self.rope_dim == self.head_dim:
            object.__setattr__(self, "rope_dim", None)
        if self.experts and (self.activation != "swiglu" or self.mlp_bias):
            raise Qwen3Error("experts are implemented only with activation='swiglu' and no mlp_bias")
        if self.delta_net and not set() < set(self.delta_net.layers) < set(range(self.num_layers)):
            raise Qwen3Error(
                f"the linear-attention layers must be some, but not all, of 0..{self.num_layers - 1}, "
                f"got {self.delta_net.layers}"
            )

    @property
    def rotated_dim(self) -> int:
        return self.rope_dim or self.head_dim

    def layers_with(self, part: str) -> tuple[int, ...]:
        """The layers over which a part of `params["layers"]`, such as "attention", is stacked."""
        linear = self.delta_net.layers if self.delta_net else ()
        if part not in ("attention_norm", "attention", "delta_net", "mlp_norm", "mlp"):
            raise Qwen3Error(f"a layer has no part named {part!r}")
        if part == "delta_net":
            return linear
        return tuple(layer for layer in range(self.num_layers) if part != "attention" or layer not in linear)

    @property
    def num_kv_layers(self) -> int:
        """How many layers have full attention, and so keys and values to cache."""
        return len(self.layers_with("attention"))

    @property
    def layer_group(self) -> tuple[bool, ...]:
        """The shortest run of layers that the whole model repeats: for each, whether its attention is linear."""
        linear = tuple(layer in self.layers_with("delta_net") for layer in range(self.num_layers))
        runs = (linear[:length] for length in range(1, self.num_layers + 1))
        return next(run for run in runs if run * (self.num_layers // len(run)) == linear)

    @property
    def group_size(self) -> int:
        """Query heads for each key/value head."""
        return self.num_heads // self.num_kv_heads

    @property
    def layer_windows(self) -> tuple[int | None, ...]:
        """Each layer's sliding window, or None where it attends to everything."""
        return tuple(self.sliding_window if layer in self.sliding_layers else None for layer in range(self.num_layers))

    def with_rope_scaling(self, scaling: RopeScaling | Mapping[str, Any]) -> Self:
        """This config with other RoPE scaling, and the context that goes with it. A dict is as in `config.json`."""
        if not isinstance(scaling, RopeScaling):
            rope = _validate(_Rope, scaling, "rope_scaling")
            rope.check_unchanged(self.rotated_dim, self.head_dim)
            parsed = rope.scaling(self.rope_scaling.original_context if self.rope_scaling else self.max_context)
            config = dataclasses.replace(self, rope_theta=rope.rope_theta or self.rope_theta, rope_scaling=None)
            return config.with_rope_scaling(parsed) if parsed else config
        context = max(self.max_context, int(scaling.factor * scaling.original_context))
        return dataclasses.replace(self, rope_scaling=scaling, max_context=context)


def named_config(name: str) -> ModelConfig:
    """The shape of a Qwen3 size, such as "qwen3-0.6b"."""
    if name.lower() not in config_names():
        raise Qwen3Error(f"there is no config named {name!r}; the names are {', '.join(config_names())}")
    return read_config(_configs_folder() / f"{name.lower()}.json")


def config_names() -> list[str]:
    """The names that `named_config` takes, from the smallest model up."""
    names = [path.stem for path in _configs_folder().glob("*.json")]
    return sorted(names, key=lambda name: float(name.split("-")[1].removesuffix("b")))


def _configs_folder() -> Path:
    package = Path(__file__).parent
    # A wheel has the folder inside the package; a checkout has it beside it.
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def read_config(path: Path) -> ModelConfig:
    """Reads a `config.json`, refusing by name whatever in it changes the maths and is not implemented."""
    fields = read_json_object(path)
    try:
        return parse_config(fields)
    except Qwen3Error as error:
        raise Qwen3Error(f"{path}: {error}") from None


def parse_config(fields: Mapping[str, Any]) -> ModelConfig:
    """The config that the contents of a `config.json` describe, in old or new spellings."""
    name = _architecture(fields)
    architecture = ARCHITECTURES[name]
    fp8_block_shape(fields)
    key = "text_config" if architecture.text_model else ""
    text = _text_fields(fields) if key else fields
    schema = _ClassicFile if architecture.classic_keys else _File
    file = _validate(schema, {**architecture.defaults, **text}, key)
    context = file.max_position_embeddings or architecture.defaults.get("max_position_embeddings", 32768)
    head_dim = file.head_dim or architecture.defaults.get("head_dim", file.hidden_size // file.num_attention_heads)
    rope = (file.rope_scaling if text.get("rope_scaling") else file.rope_parameters) or _Rope()
    nested = file.rope_parameters or _Rope()
    rotated = rope.partial_rotary_factor or nested.partial_rotary_factor or file.partial_rotary_factor or 1
    scaling = rope.scaling(file.original_max_position_embeddings or context)
    if rotated != 1 and not architecture.partial_rope:
        raise Qwen3Error(f"partial_rotary_factor is {rotated}, which is not implemented for {name}; it must be 1")
    if (rope.mrope_section or nested.mrope_section) and not architecture.hybrid:
        raise Qwen3Error(f"the RoPE parameters have an mrope_section, which is not implemented for {name}")
    if scaling and not architecture.rope_scaling:
        raise Qwen3Error(f"rope_scaling is not implemented for {name}. Use a checkpoint without it")
    experts = _validate(_Experts, {**architecture.defaults, **text}, key) if architecture.experts != "none" else None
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
        rope_theta=rope.rope_theta or nested.rope_theta or file.rope_theta,
        rope_scaling=scaling,
        rope_dim=None if rotated == 1 else int(head_dim * rotated),
        max_context=context,
        tied_head=file.tie_word_embeddings,
        head_bias=file.lm_head_bias,
        activation=_ACTIVATIONS[file.hidden_act],
        sliding_window=file.sliding_window if sliding_layers else None,
        sliding_layers=sliding_layers,
        experts=experts and experts.shape(architecture),
        delta_net=_validate(_Hybrid, text, key).shape() if architecture.hybrid else None,
        **{"qk_norm": False, **file.block_options(), **architecture.options},
    )
    # Qwen's instructions for YaRN leave max_position_embeddings at its old value.
    if config.rope_scaling and config.rope_scaling.kind == "yarn":
        return config.with_rope_scaling(config.rope_scaling)
    return config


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
    options = [name for name in vars(config) if name not in ("rope_scaling", "max_context")]
    if lost := [name for name in options if getattr(read_back, name) != getattr(config, name)]:
        found = ", ".join(f"{name}={getattr(config, name)}" for name in lost)
        raise Qwen3Error(f"the config.json of a {config.architecture} model has no way to say {found}")
    return fields


def _current(fields: Mapping[str, Any]) -> dict[str, Any]:
    outdated = {"quantization_config", "torch_dtype", "rope_parameters", "original_max_position_embeddings"}
    outdated |= {"num_local_experts", "lm_head_bias"}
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
        fields["partial_rotary_factor"] = _exact_share(config.rotated_dim, config.head_dim)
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
        fields |= {key: getattr(delta_net, name) for name, key in _DELTA_NET_KEYS.items()}
    return fields


def _exact_share(part: int, whole: int) -> float:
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


def fp8_block_shape(fields: Mapping[str, Any]) -> tuple[int, int] | None:
    """The block of weights that shares a scale in an FP8 checkpoint; None for plain weights. Refuses other schemes."""
    key = "quantization" if fields.get("quantization") else "quantization_config"
    if not (scheme := fields.get(key)):
        return None
    method = scheme.get("quant_method") if isinstance(scheme, Mapping) else scheme
    if method == "fp8" and isinstance(scheme, Mapping):
        return _validate(_Fp8, scheme, key).weight_block_size
    # MLX names no method of its own: it is known by having only these keys.
    if isinstance(scheme, Mapping) and (
        key == "quantization" or ("bits" in scheme and method in (None, "q4", "q8") and "group_size" in scheme)
    ):
        name = "MLX"
    elif isinstance(scheme, Mapping) and (scheme.get("load_in_4bit") or scheme.get("load_in_8bit")):
        name = "bitsandbytes"
    else:
        name = {"awq": "AWQ", "gptq": "GPTQ"}.get(str(method), str(method))
    raise Qwen3Error(
        f"{key} says that the weights are quantized with {name}, which is not implemented. "
        "Use the unquantized checkpoint that this one was made from, or Qwen's FP8 one"
    )


def _architecture(fields: Mapping[str, Any]) -> str:
    model_type = fields.get("model_type")
    if not isinstance(model_type, str) or model_type not in ARCHITECTURES:
        found = "is missing" if model_type is None else f"is {model_type!r}, which is not implemented"
        raise Qwen3Error(f"model_type {found}. Use a model of type {', '.join(ARCHITECTURES)}")
    wanted = ARCHITECTURES[model_type].class_name
    family = wanted.split("For")[0]
    known = ([wanted], [f"{family}ForCausalLM"], [f"{family}Model"], [f"{family}TextModel"])
    if (classes := fields.get("architectures")) and classes not in known:
        raise Qwen3Error(f"architectures is {classes}, which is not implemented. Use a {wanted} checkpoint")
    return model_type


def _text_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(text := fields.get("text_config"), Mapping):
        raise Qwen3Error(f"text_config must be a dict in a model of type {fields['model_type']}, got {text!r}")
    return {**text, **({"tie_word_embeddings": True} if fields.get("tie_word_embeddings") is True else {})}


_Size = Annotated[int, pydantic.Field(gt=0, lt=2**31)]
# Work is done for each layer and head before any tensor is looked at.
_Count = Annotated[int, pydantic.Field(gt=0, le=1024)]
_Positive = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]
_Share = Annotated[float, pydantic.Field(gt=0, le=1)]


class _Fp8(pydantic.BaseModel):
    fmt: Literal["e4m3"] = "e4m3"
    weight_block_size: tuple[_Size, _Size]


class _Rope(pydantic.BaseModel, extra="forbid"):
    """`rope_scaling` or `rope_parameters`. Any key in there changes the maths, so an unknown one is refused."""

    rope_type: Literal["default", "yarn", "llama3", "linear"] | None = None
    type: Literal["default", "yarn", "llama3", "linear"] | None = None
    rope_theta: _Positive | None = None
    partial_rotary_factor: _Share | None = None
    # These share the channels out among an image's axes. In text, every axis has the same position.
    mrope_section: list[int] | None = None
    mrope_interleaved: bool | None = None
    factor: _Positive | None = None
    original_max_position_embeddings: _Size | None = None
    beta_fast: _Positive | None = None
    beta_slow: _Positive | None = None
    truncate: bool = True
    attention_factor: _Positive | None = None
    low_freq_factor: _Positive | None = None
    high_freq_factor: _Positive | None = None

    def check_unchanged(self, rotated_dim: int, head_dim: int) -> None:
        if self.partial_rotary_factor and int(head_dim * self.partial_rotary_factor) != rotated_dim:
            raise Qwen3Error(
                f"rope_scaling.partial_rotary_factor is {self.partial_rotary_factor}, "
                f"but this model's is {rotated_dim / head_dim:g}; leave it out"
            )

    def scaling(self, default_context: int) -> RopeScaling | None:
        kind = self.rope_type or self.type
        if kind is None and self.factor is not None:
            raise Qwen3Error(f"the RoPE scaling has a factor but no rope_type; give one of {', '.join(_ROPE_KINDS)}")
        if kind is None or kind == "default":
            return None
        if self.factor is None:
            raise Qwen3Error(f"the RoPE scaling has rope_type {kind!r} but no factor")
        options = {"beta_fast", "beta_slow", "truncate", "attention_factor", "low_freq_factor", "high_freq_factor"}
        return RopeScaling(
            kind=kind,
            factor=self.factor,
            original_context=self.original_max_position_embeddings or default_context,
            **self.model_dump(include=options, exclude_none=True),
        )


class _File(pydantic.BaseModel):
    """The keys of `config.json` that bear on the maths, with transformers' defaults."""

    vocab_size: _Size
    hidden_size: _Size
    intermediate_size: _Size | None = None
    num_hidden_layers: _Count
    num_attention_heads: _Count
    num_key_value_heads: _Count | None = None
    head_dim: _Size | None = None
    rms_norm_eps: _Positive = 1e-6
    max_position_embeddings: _Size | None = None
    original_max_position_embeddings: _Size | None = None
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    lm_head_bias: bool = False
    partial_rotary_factor: _Share | None = None
    rope_theta: _Positive = 10_000.0
    rope_scaling: _Rope | None = None
    rope_parameters: _Rope | None = None
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention", "linear_attention"]] | None = None

    # Only these values are implemented.
    hidden_act: Literal["silu", "swish"] = "silu"
    rope_interleaved: Literal[False] | None = None
    use_mrope: Literal[False] | None = None
    is_causal: Literal[True] | None = None
    dual_chunk_attention_config: None = None
    per_layer_config: None = None

    def block_options(self) -> dict[str, Any]:
        biases = {"qkv_bias": self.attention_bias, "out_bias": self.attention_bias, "mlp_bias": self.mlp_bias}
        return biases | {"norm_eps": self.rms_norm_eps}

    def sliding_layers(self, architecture: Architecture) -> tuple[int, ...]:
        if "linear_attention" in (self.layer_types or ()) and not architecture.hybrid:
            raise Qwen3Error("layer_types has linear_attention, which is not implemented for this model_type")
        switched_on = self.use_sliding_window or architecture.window == "if given"
        has_window = switched_on and self.sliding_window is not None and architecture.window != "none"
        if architecture.window != "by layer":
            return tuple(range(self.num_hidden_layers)) if has_window else ()
        if self.layer_types is None:
            return tuple(range(max(self.max_window_layers, 0), self.num_hidden_layers)) if has_window else ()
        layers = _layers_of_type("sliding_attention", self.layer_types, self.num_hidden_layers)
        if layers and not has_window:
            raise Qwen3Error("layer_types has sliding_attention, which needs use_sliding_window and a sliding_window")
        return layers


class _ClassicFile(_File):
    """StarCoder2's keys for the block."""

    hidden_act: Literal["gelu", "gelu_pytorch_tanh", "gelu_new"]  # type: ignore[assignment]
    norm_epsilon: _Positive = 1e-5
    use_bias: bool = True

    def block_options(self) -> dict[str, Any]:
        return dict.fromkeys(("qkv_bias", "out_bias", "mlp_bias"), self.use_bias) | {"norm_eps": self.norm_epsilon}


class _Experts(pydantic.BaseModel):
    num_experts: Annotated[
        int,
        pydantic.Field(
            gt=0, le=MAX_EXPERTS, validation_alias=pydantic.AliasChoices("num_experts", "num_local_experts")
        ),
    ]
    num_experts_per_tok: _Size
    moe_intermediate_size: _Size
    shared_expert_intermediate_size: Annotated[int, pydantic.Field(ge=0, lt=2**31)] = 512
    norm_topk_prob: bool = False

    # Only these values are implemented.
    decoder_sparse_step: Literal[1] = 1
    mlp_only_layers: list[int] | None = None

    def shape(self, architecture: Architecture) -> ExpertsConfig:
        if self.mlp_only_layers:
            raise Qwen3Error(f"mlp_only_layers is {self.mlp_only_layers}, which is not implemented; it must be empty")
        return ExpertsConfig(
            count=self.num_experts,
            chosen=self.num_experts_per_tok,
            normalized=self.norm_topk_prob or architecture.always_normalizes_experts,
            shared_size=self.shared_expert_intermediate_size if architecture.experts == "routed and shared" else 0,
        )


_DELTA_NET_KEYS = {
    "key_heads": "linear_num_key_heads",
    "value_heads": "linear_num_value_heads",
    "key_dim": "linear_key_head_dim",
    "value_dim": "linear_value_head_dim",
    "conv_width": "linear_conv_kernel_dim",
}


class _Hybrid(pydantic.BaseModel):
    num_hidden_layers: int
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None
    full_attention_interval: _Size = 4
    linear_num_key_heads: _Count = 16
    linear_num_value_heads: _Count = 32
    linear_key_head_dim: _Size = 128
    linear_value_head_dim: _Size = 128
    linear_conv_kernel_dim: _Size = 4

    # Only this value is implemented.
    attn_output_gate: Literal[True] = True

    def shape(self) -> DeltaNetConfig | None:
        if self.layer_types is None:
            layers = tuple(i for i in range(self.num_hidden_layers) if (i + 1) % self.full_attention_interval)
        else:
            layers = _layers_of_type("linear_attention", self.layer_types, self.num_hidden_layers)
        sizes = {name: getattr(self, key) for name, key in _DELTA_NET_KEYS.items()}
        return DeltaNetConfig(layers=layers, **sizes) if layers else None


def _layers_of_type(wanted: str, layer_types: Sequence[str], count: int) -> tuple[int, ...]:
    if len(layer_types) != count:
        raise Qwen3Error(f"layer_types has {len(layer_types)} entries, but num_hidden_layers is {count}")
    return tuple(layer for layer, kind in enumerate(layer_types) if kind == wanted)


def _validate(schema: Any, fields: Any, key: str) -> Any:
    try:
        return schema.model_validate(fields)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        name = ".".join(str(part) for part in (key, *fault["loc"]) if part != "")
        if fault["type"] == "missing":
            raise Qwen3Error(f"{name} is missing") from None
        found = f"{name} is {json.dumps(fault['input'], default=repr)}"
        if fault["type"] == "literal_error":
            raise Qwen3Error(f"{found}, which is not implemented; it must be {fault['ctx']['expected']}") from None
        if fault["type"] in ("extra_forbidden", "none_required"):
            raise Qwen3Error(f"{found}, and this key is not implemented") from None
        wanted = "should be a dict" if fault["type"] == "model_type" else fault["msg"].removeprefix("Input ")
        raise Qwen3Error(f"{found}, but {wanted}") from None
