"""The shape of a model. `config.json` is understood here and nowhere else."""

import dataclasses
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic

from qwen3_jax.errors import Qwen3Error
from qwen3_jax.files import read_json_object

_CLASS_NAMES = {"qwen3": "Qwen3", "qwen2": "Qwen2", "llama": "Llama"}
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

    def __post_init__(self) -> None:
        sizes = ["vocab_size", "hidden_size", "mlp_size", "num_layers", "num_heads", "num_kv_heads", "head_dim"]
        for name in [*sizes, "max_context", *(["sliding_window"] if self.sliding_window is not None else [])]:
            if not isinstance(size := getattr(self, name), int) or size < 1:
                raise Qwen3Error(f"{name} must be a whole number from 1 up, got {size!r}")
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
    architecture = _architecture(fields)
    fp8_block_shape(fields)
    file = _validate(_File, fields, "")
    llama = architecture == "llama"
    context = file.max_position_embeddings or (2048 if llama else 32768)
    rope = (file.rope_scaling if fields.get("rope_scaling") else file.rope_parameters) or _Rope()
    nested_theta = file.rope_parameters.rope_theta if file.rope_parameters else None
    sliding_layers = () if llama else file.sliding_layers()
    config = ModelConfig(
        architecture=architecture,
        vocab_size=file.vocab_size,
        hidden_size=file.hidden_size,
        mlp_size=file.intermediate_size,
        num_layers=file.num_hidden_layers,
        num_heads=file.num_attention_heads,
        num_kv_heads=file.num_key_value_heads or file.num_attention_heads,
        head_dim=file.head_dim or (128 if architecture == "qwen3" else file.hidden_size // file.num_attention_heads),
        norm_eps=file.rms_norm_eps,
        rope_theta=rope.rope_theta or nested_theta or file.rope_theta,
        rope_scaling=rope.scaling(file.original_max_position_embeddings or context),
        max_context=context,
        tied_head=file.tie_word_embeddings,
        qk_norm=architecture == "qwen3",
        qkv_bias=architecture == "qwen2" or file.attention_bias,
        out_bias=architecture != "qwen2" and file.attention_bias,
        mlp_bias=llama and file.mlp_bias,
        sliding_window=file.sliding_window if sliding_layers else None,
        sliding_layers=sliding_layers,
    )
    # Qwen's instructions for YaRN leave max_position_embeddings at its old value.
    if config.rope_scaling and config.rope_scaling.kind == "yarn":
        return config.with_rope_scaling(config.rope_scaling)
    return config


def config_fields(config: ModelConfig, dtype: str, original: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The `config.json` of a model with plain weights of `dtype`. Other keys, such as token ids, are `original`'s."""
    outdated = ("quantization_config", "torch_dtype", "rope_parameters", "original_max_position_embeddings")
    fields = {key: value for key, value in (original or {}).items() if key not in outdated} | {
        "model_type": config.architecture,
        "architectures": [f"{_CLASS_NAMES.get(config.architecture)}ForCausalLM"],
        "dtype": dtype,
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.mlp_size,
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": config.num_heads,
        "num_key_value_heads": config.num_kv_heads,
        "head_dim": config.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": config.norm_eps,
        # The old spelling of RoPE, which every version of transformers reads.
        "rope_theta": config.rope_theta,
        "rope_scaling": config.rope_scaling and _rope_fields(config.rope_scaling),
        "max_position_embeddings": config.max_context,
        "tie_word_embeddings": config.tied_head,
        "attention_bias": config.out_bias,
    }
    if config.architecture == "llama":
        fields["mlp_bias"] = config.mlp_bias
    else:
        fields["use_sliding_window"] = config.sliding_window is not None
        fields["sliding_window"] = config.sliding_window
        fields["layer_types"] = ["sliding_attention" if size else "full_attention" for size in config.layer_windows]
    read_back = parse_config(fields)
    options = ("qk_norm", "qkv_bias", "out_bias", "mlp_bias", "sliding_window")
    if lost := [name for name in options if getattr(read_back, name) != getattr(config, name)]:
        found = ", ".join(f"{name}={getattr(config, name)}" for name in lost)
        raise Qwen3Error(f"the config.json of a {config.architecture} model has no way to say {found}")
    return fields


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
    if not isinstance(model_type, str) or model_type not in _CLASS_NAMES:
        found = "is missing" if model_type is None else f"is {model_type!r}, which is not implemented"
        raise Qwen3Error(f"model_type {found}. Use a model of type {', '.join(_CLASS_NAMES)}")
    family = _CLASS_NAMES[model_type]
    if (classes := fields.get("architectures")) and classes not in ([f"{family}ForCausalLM"], [f"{family}Model"]):
        raise Qwen3Error(f"architectures is {classes}, which is not implemented. Use a {family}ForCausalLM checkpoint")
    return model_type


_Size = Annotated[int, pydantic.Field(gt=0, lt=2**31)]
# Work is done for each layer and head before any tensor is looked at.
_Count = Annotated[int, pydantic.Field(gt=0, le=1024)]
_Positive = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]


class _Fp8(pydantic.BaseModel):
    fmt: Literal["e4m3"] = "e4m3"
    weight_block_size: tuple[_Size, _Size]


class _Rope(pydantic.BaseModel, extra="forbid"):
    """`rope_scaling` or `rope_parameters`. Any key in there changes the maths, so an unknown one is refused."""

    rope_type: Literal["default", "yarn", "llama3", "linear"] | None = None
    type: Literal["default", "yarn", "llama3", "linear"] | None = None
    rope_theta: _Positive | None = None
    partial_rotary_factor: Literal[1] | None = None
    factor: _Positive | None = None
    original_max_position_embeddings: _Size | None = None
    beta_fast: _Positive | None = None
    beta_slow: _Positive | None = None
    truncate: bool = True
    attention_factor: _Positive | None = None
    low_freq_factor: _Positive | None = None
    high_freq_factor: _Positive | None = None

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
    intermediate_size: _Size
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
    rope_theta: _Positive = 10_000.0
    rope_scaling: _Rope | None = None
    rope_parameters: _Rope | None = None
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    # Only these values are implemented.
    hidden_act: Literal["silu", "swish"] = "silu"
    partial_rotary_factor: Literal[1] | None = None
    rope_interleaved: Literal[False] | None = None
    use_mrope: Literal[False] | None = None
    is_causal: Literal[True] | None = None
    dual_chunk_attention_config: None = None
    per_layer_config: None = None

    def sliding_layers(self) -> tuple[int, ...]:
        has_window = self.use_sliding_window and self.sliding_window is not None
        if self.layer_types is None:
            return tuple(range(max(self.max_window_layers, 0), self.num_hidden_layers)) if has_window else ()
        if len(self.layer_types) != self.num_hidden_layers:
            raise Qwen3Error(
                f"layer_types has {len(self.layer_types)} entries, but num_hidden_layers is {self.num_hidden_layers}"
            )
        layers = tuple(layer for layer, kind in enumerate(self.layer_types) if kind == "sliding_attention")
        if layers and not has_window:
            raise Qwen3Error("layer_types has sliding_attention, which needs use_sliding_window and a sliding_window")
        return layers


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
