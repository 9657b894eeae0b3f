"""The tensors in which each format stores a quantized matrix."""

import dataclasses
import functools
from collections.abc import Callable

from qwen3_jax.checkpoint.safetensors.quantized.fields import Field
from qwen3_jax.checkpoint.tensors.tensor_file import FLOAT_CODES
from qwen3_jax.config.quantization import Packing, PackingFormat

_WORDS = ("I32",)


@dataclasses.dataclass(frozen=True)
class ModuleLayout:
    """A weight is `(level - zero) * scale`, or with biases `level * scale + bias`.

    With neither, the zero is the middle one of packed levels, and 0 for others.
    """

    levels: Field
    scales: Field
    zeros: Field | None = None
    biases: Field | None = None
    column_groups: Field | None = None
    """The group of each column. Unless the packing is `reordered`, it may be absent."""
    size: Field | None = None
    """The counts of rows and columns. It may be absent."""
    factor: Field | None = None
    """One number by which all scales are multiplied."""
    divisor: Field | None = None
    """Or divided."""

    @property
    def fields(self) -> list[Field]:
        return [field for field in vars(self).values() if field]


def _fp8(_: Packing) -> ModuleLayout:
    return ModuleLayout(Field("weight", ("F8_E4M3",)), Field("weight_scale_inv", FLOAT_CODES))


def _awq(_: Packing) -> ModuleLayout:
    levels = Field("qweight", _WORDS, transposed=True, packs="rows", order=(0, 2, 4, 6, 1, 3, 5, 7))
    scales = Field("scales", FLOAT_CODES, transposed=True)
    return ModuleLayout(levels, scales, zeros=dataclasses.replace(levels, suffix="qzeros"))


def _gptq(packing: Packing) -> ModuleLayout:
    return ModuleLayout(
        Field("qweight", _WORDS, transposed=True, packs="columns"),
        Field("scales", FLOAT_CODES, transposed=True),
        zeros=Field("qzeros", _WORDS, transposed=True, packs="rows", less_one=packing.format == "gptq"),
        column_groups=Field("g_idx", ("I32", "I64")),
    )


def _compressed_tensors(packing: Packing) -> ModuleLayout:
    if packing.format == "pack-quantized":
        levels = Field("weight_packed", _WORDS, packs="columns")
        zeros = Field("weight_zero_point", _WORDS, packs="rows")
    else:
        levels = Field("weight", ("F8_E4M3" if packing.floats else "I8",))
        zeros = Field("weight_zero_point", ("I8",))
    return ModuleLayout(
        levels,
        Field("weight_scale", FLOAT_CODES),
        zeros=zeros if packing.zero_points else None,
        column_groups=Field("weight_g_idx", ("I32", "I64")),
        size=Field("weight_shape", ("I32", "I64")) if levels.packs else None,
    )


def _fp4(packing: Packing) -> ModuleLayout:
    """NVFP4 has groups of 16 with FP8 scales. MXFP4's scales are powers of two, of which it stores the exponents."""
    levels = Field("weight" if packing.format == "modelopt-fp4" else "weight_packed", ("U8",), pairs=True)
    if packing.block[1] == 32:
        return ModuleLayout(levels, Field("weight_scale", ("U8",)))
    scales = Field("weight_scale", ("F8_E4M3",))
    if packing.format == "modelopt-fp4":
        return ModuleLayout(levels, scales, factor=Field("weight_scale_2", FLOAT_CODES))
    return ModuleLayout(levels, scales, divisor=Field("weight_global_scale", FLOAT_CODES))


def _mlx(_: Packing) -> ModuleLayout:
    levels = Field("weight", ("U32",), packs="columns")
    return ModuleLayout(levels, Field("scales", FLOAT_CODES), biases=Field("biases", FLOAT_CODES))


_FORMATS: dict[PackingFormat, Callable[[Packing], ModuleLayout]] = {
    "fp8": _fp8,
    "awq": _awq,
    "gptq": _gptq,
    "gptq_v2": _gptq,
    "pack-quantized": _compressed_tensors,
    "naive-quantized": _compressed_tensors,
    "fp4-pack-quantized": _fp4,
    "modelopt-fp4": _fp4,
    "mlx": _mlx,
}


@functools.cache
def layout_of(packing: Packing) -> ModuleLayout:
    return _FORMATS[packing.format](packing)
