"""What `config.json` says of quantized weights: the ways in which its matrices may be packed.

Which matrix is packed in which way is left to the tensors' shapes. So no pattern from a file is ever matched.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import pydantic

from qwen3_jax.config.validation import Size, Unused, validate
from qwen3_jax.errors import Qwen3Error

PackingFormat = Literal[
    "fp8", "awq", "gptq", "gptq_v2", "pack-quantized", "naive-quantized", "fp4-pack-quantized", "modelopt-fp4", "mlx"
]


@dataclasses.dataclass(frozen=True)
class Packing:
    """One way in which a checkpoint stores a quantized matrix."""

    format: PackingFormat
    bits: int
    block: tuple[int | None, int | None]
    """The rows and the columns that share a scale. None stands for all of them."""
    floats: bool = False
    """Whether the levels are FP8 or FP4, and not whole numbers."""
    zero_points: bool = False
    reordered: bool = False
    """Whether the columns of a group need not be neighbours, so that a tensor must give each column's group."""
    rounds_activations: bool = False
    """Whether the maker's kernels would also quantize the matrix's inputs or the cache, perhaps with stored scales."""

    @property
    def levels(self) -> str:
        """As `levels_name` gives them."""
        return f"{'fp' if self.floats else 'int'}{self.bits}"


def _plain_spelling(value: Any) -> Any:
    return value.lower().removeprefix("torch.") if isinstance(value, str) else value


_AnyCase = pydantic.BeforeValidator(_plain_spelling)
# -1 is a whole row.
_GroupSize = Annotated[Size | None, pydantic.BeforeValidator(lambda size: None if size == -1 else size)]


class _Fp8Keys(pydantic.BaseModel):
    fmt: Literal["e4m3"] = "e4m3"
    weight_block_size: tuple[Size, Size]
    activation_scheme: Annotated[Literal["dynamic", "static"], _AnyCase] = "dynamic"


def _fp8(fields: Mapping[str, Any], key: str) -> list[Packing]:
    keys = validate(_Fp8Keys, fields, key)
    return [
        Packing("fp8", 8, keys.weight_block_size, floats=True, rounds_activations=keys.activation_scheme == "static")
    ]


_NVFP4, _MXFP4 = (Packing("modelopt-fp4", 4, (1, size), floats=True) for size in (16, 32))
_MODELOPT = {
    "FP8": Packing("naive-quantized", 8, (None, None), floats=True),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), _NVFP4),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), _MXFP4),
}


class _ModelOptKeys(pydantic.BaseModel):
    quant_algo: str
    quantized_layers: dict[str, "_ModelOptKeys"] = {}
    kv_cache_scheme: Any = None
    kv_cache_quant_algo: Any = None


def _modelopt(fields: Mapping[str, Any], key: str) -> list[Packing]:
    keys = validate(_ModelOptKeys, fields, key)
    modules = keys.quantized_layers.values() if keys.quant_algo == "MIXED_PRECISION" else ()
    algorithms = dict.fromkeys(each.quant_algo for each in modules or [keys])
    if unknown := algorithms.keys() - _MODELOPT.keys():
        raise _refusal(f"{key}.quant_algo", f"ModelOpt's {min(unknown)}")
    rounds = any((keys.kv_cache_scheme, keys.kv_cache_quant_algo, *("A16" not in name for name in algorithms)))
    return [dataclasses.replace(_MODELOPT[name], rounds_activations=rounds) for name in algorithms]


class _GptqModelKeys(pydantic.BaseModel):
    """What GPTQModel may add to either of its methods."""

    pack_dtype: Annotated[Literal["int32"], _AnyCase] = "int32"
    activation: Unused = None
    adapter: Unused = None
    rotation: Unused = None


class _AwqKeys(_GptqModelKeys):
    bits: Literal[4] = 4
    group_size: _GroupSize = 128
    version: Annotated[Literal["gemm"], _AnyCase] = "gemm"
    format: Annotated[Literal["gemm"], _AnyCase] = "gemm"
    checkpoint_format: Annotated[Literal["gemm"], _AnyCase] = "gemm"


def _awq(fields: Mapping[str, Any], key: str) -> list[Packing]:
    if fields.get("backend") == "llm-awq":
        raise _refusal(key, "AWQ in llm-awq's layout")
    # The zero points are stored whatever `zero_point` says.
    return [Packing("awq", 4, (1, validate(_AwqKeys, fields, key).group_size), zero_points=True)]


class _GptqKeys(_GptqModelKeys):
    bits: Literal[4, 8]
    group_size: _GroupSize = 128
    desc_act: bool | None = None
    checkpoint_format: Annotated[Literal["gptq", "gptq_v2"] | None, _AnyCase] = None
    format: Annotated[Literal["gptq", "gptq_v2"], _AnyCase] = "gptq"
    is_marlin_format: Literal[False] = False
    dynamic: dict[str, dict[str, Any] | bool] | None = None
    """For a pattern of modules, the keys that differ. A pattern that starts with "-:" leaves them unquantized."""

    def packing(self) -> Packing:
        form, block = self.checkpoint_format or self.format, (1, self.group_size)
        return Packing(form, self.bits, block, zero_points=True, reordered=bool(self.desc_act))


def _gptq(fields: Mapping[str, Any], key: str) -> list[Packing]:
    default = validate(_GptqKeys, fields, key)
    overrides = [
        validate(_GptqKeys, {**fields, **changes}, f"{key}.dynamic.{pattern}")
        for pattern, changes in (default.dynamic or {}).items()
        if isinstance(changes, dict) and not pattern.startswith("-:")
    ]
    return [keys.packing() for keys in (default, *overrides)]


class _AutoRoundKeys(pydantic.BaseModel):
    packing_format: Literal["auto_round:auto_gptq", "auto_round:auto_awq"]
    bits: Literal[4, 8]
    group_size: _GroupSize = 128
    data_type: Literal["int"] = "int"
    extra_config: dict[str, dict[str, Any]] | None = None
    """For a module, the keys that differ. With 16 bits or more it is left unquantized."""
    rotation_config: Unused = None

    def packing(self) -> Packing:
        form: PackingFormat = "awq" if self.packing_format.endswith("awq") else "gptq"
        return Packing(form, self.bits, (1, self.group_size), zero_points=True)


def _auto_round(fields: Mapping[str, Any], key: str) -> list[Packing]:
    default = validate(_AutoRoundKeys, fields, key)
    overrides = [
        validate(_AutoRoundKeys, {**fields, **changes}, f"{key}.extra_config.{module}")
        for module, changes in (default.extra_config or {}).items()
        if changes.get("bits") not in (16, 32)
    ]
    if any(keys.packing_format.endswith("awq") and keys.bits != 4 for keys in (default, *overrides)):
        raise _refusal(key, "AWQ's layout in 8 bits")
    return [keys.packing() for keys in (default, *overrides)]


class _MlxKeys(pydantic.BaseModel):
    mode: Literal["affine"] = "affine"
    bits: Literal[4, 8]
    group_size: Size


def _mlx(fields: Mapping[str, Any], key: str) -> list[Packing]:
    overrides = {f"{key}.{module}": keys for module, keys in fields.items() if isinstance(keys, Mapping)}
    found = [validate(_MlxKeys, keys, place) for place, keys in {key: fields, **overrides}.items()]
    return [Packing("mlx", keys.bits, (1, keys.group_size)) for keys in found]


_FP4_GROUPS = {"nvfp4-pack-quantized": 16, "mxfp4-pack-quantized": 32}
_CompressedFormat = Literal[
    "pack-quantized",
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
]


class _WeightKeys(pydantic.BaseModel):
    num_bits: Literal[4, 8] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block"] | None = None
    group_size: _GroupSize = None
    block_structure: tuple[Size, Size] | None = None
    actorder: Literal["weight", "static", "group", "dynamic"] | bool | None = None


class _GroupKeys(pydantic.BaseModel):
    format: _CompressedFormat | None = None
    weights: _WeightKeys
    input_activations: dict[str, Any] | None = None
    output_activations: Unused = None


class _SparsityKeys(pydantic.BaseModel):
    format: Literal["dense"] = "dense"


class _CompressedKeys(pydantic.BaseModel):
    format: Literal[_CompressedFormat, "mixed-precision"]
    config_groups: Annotated[dict[str, _GroupKeys], pydantic.Field(min_length=1)]
    sparsity_config: _SparsityKeys | None = None
    kv_cache_scheme: dict[str, Any] | None = None
    moe_sparsity_config: Unused = None
    transform_config: Unused = None


def _compressed_tensors(fields: Mapping[str, Any], key: str) -> list[Packing]:
    keys, found = validate(_CompressedKeys, fields, key), []
    for name, group in keys.config_groups.items():
        weights, form = group.weights, group.format or keys.format
        packed, floats = form == "pack-quantized", weights.type == "float"
        rounds_activations = bool(group.input_activations or keys.kv_cache_scheme)
        if floats and weights.symmetric and (weights.num_bits, weights.group_size) == (4, _FP4_GROUPS.get(form, 0)):
            block = (1, weights.group_size)
            found.append(Packing("fp4-pack-quantized", 4, block, floats=True, rounds_activations=rounds_activations))
            continue
        if form in _FP4_GROUPS or (floats and (packed or weights.num_bits != 8 or not weights.symmetric)):
            raise _refusal(f"{key}.config_groups.{name}", "floats other than symmetric FP8, NVFP4 and MXFP4")
        rows = None if weights.strategy == "tensor" else 1
        packing = Packing(
            "pack-quantized" if packed else "naive-quantized",
            weights.num_bits if packed else 8,  # Without packing, each level has a byte.
            weights.block_structure or (rows, weights.group_size),
            floats=floats,
            zero_points=not weights.symmetric,
            reordered=weights.actorder in ("group", "dynamic", True),
            rounds_activations=rounds_activations,
        )
        found.append(packing)
    return found


_METHODS: dict[str, Callable[[Mapping[str, Any], str], list[Packing]]] = {
    "fp8": _fp8,
    "awq": _awq,
    "gptq": _gptq,
    "auto-round": _auto_round,
    "modelopt": _modelopt,
    "mlx": _mlx,
    "compressed-tensors": _compressed_tensors,
}


def read_packings(fields: Mapping[str, Any]) -> tuple[Packing, ...]:
    """The packings that a `config.json` allows: none for plain weights. Other schemes are refused by name."""
    key = "quantization" if fields.get("quantization") else "quantization_config"
    if not (scheme := fields.get(key)):
        return ()
    method = _method(scheme, key) if isinstance(scheme, Mapping) else None
    if method not in _METHODS:
        raise _refusal(key, method or repr(scheme))
    return tuple(dict.fromkeys(_METHODS[method](scheme, key)))


def modelopt_fields(own_file: Mapping[str, Any]) -> dict[str, Any]:
    """What `config.json` would say of ModelOpt's file. Its earlier releases wrote only that."""
    keys = own_file.get("quantization")
    fields = {"quantization_config": {**(keys if isinstance(keys, Mapping) else {}), "quant_method": "modelopt"}}
    read_packings(fields)
    return fields


def _method(scheme: Mapping[str, Any], key: str) -> str:
    method = scheme.get("quant_method")
    if scheme.get("load_in_4bit") or scheme.get("load_in_8bit"):
        return "bitsandbytes"
    # MLX names no method of its own: it is known by its key, or by having only these.
    if method in (None, "q4", "q8") and (key == "quantization" or {"bits", "group_size"} <= scheme.keys()):
        return "mlx"
    return "no quant_method" if method is None else str(method)


def _refusal(key: str, name: str) -> Qwen3Error:
    return Qwen3Error(
        f"{key} says that the weights are quantized with {name}, which is not implemented. Use an AWQ, GPTQ, "
        "AutoRound, compressed-tensors, ModelOpt, MLX or FP8 checkpoint, or the unquantized one with quantize="
    )
