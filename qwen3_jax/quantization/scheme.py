"""Which parameters `quantize=` changes, and the form that each of them gets."""

import collections
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.common.matrix import Matrix
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.inputs import whole_number
from qwen3_jax.quantization.parts import from_parts, in_parts

LEVELS = {"int4": jnp.dtype(jnp.uint8), "int8": jnp.dtype(jnp.int8), "fp8": jnp.dtype(jnp.float8_e4m3fn)}
"""The type of a quantized matrix's `values`, by its name."""
SCALES = {"int4": jnp.float16, "int8": jnp.bfloat16, "fp8": jnp.bfloat16}
"""That of the scales and offsets that we make. Offsets need float16's precision, and small scales bfloat16's range."""

_VOCABULARY = ("embedding", "head")
# These are tiny, and a small error in a router sends a token to another expert.
ROUTERS = ("layers/mlp/router/weight", "layers/mlp/shared_gate/weight")
_GROUP_SIZES = (128, 64, 32)


@dataclasses.dataclass(frozen=True)
class Scheme:
    name: str
    group_size: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or self.name not in LEVELS:
            raise Qwen3Error(f"weights can be quantized to 'int4', 'int8' or 'fp8', got {self.name!r}")
        if self.group_size is not None:
            whole_number("group_size", self.group_size)

    def changes(self, params: Mapping[str, Any]) -> dict[str, Matrix]:
        """For each of `in_parts(params)` that has to be quantized: the abstract `Matrix` that it becomes."""
        params = in_parts(params)
        paths = [path for path in params if is_matrix(path) and path not in ROUTERS]
        return {path: self._form(path, params[path].shape) for path in paths if not self._keeps(path, params[path])}

    def _levels(self, path: str) -> str:
        return "int8" if path in _VOCABULARY else self.name

    def _keeps(self, path: str, param: Any) -> bool:
        """Rounding a second time adds error, so it is done only to get fewer bits, or the other kind of 8."""
        if not isinstance(param, Matrix) or self.group_size not in (None, param.group_size):
            return False
        return path in _VOCABULARY or levels_name(param) in ("int4", "fp4", self.name)

    def _form(self, path: str, shape: tuple[int, ...]) -> Matrix:
        *rows, width = shape
        size = self.group_size or next((size for size in _GROUP_SIZES if width % size == 0), width)
        packing = 2 if self._levels(path) == "int4" else 1
        if width % size:
            raise Qwen3Error(f"group_size {size} does not divide the {width} columns of {path}. Use one that does")
        if width % packing:
            raise Qwen3Error(f"4-bit levels are stored in pairs, and {path} has {width} columns. Use 8 bits")
        values: Any = jax.ShapeDtypeStruct((*rows, width // packing), LEVELS[self._levels(path)])
        scales: Any = jax.ShapeDtypeStruct((*rows, width // size), SCALES[self._levels(path)])
        return Matrix(values, scales, offsets=scales if packing == 2 else None)


def optional_scheme(quantize: str | None) -> Scheme | None:
    return None if quantize is None else Scheme(quantize)


def quantized_as(scheme: Scheme | None, params: Mapping[str, Any]) -> dict[str, Any]:
    """Abstract parameters by path, as they are after `scheme`."""
    return from_parts(params, scheme.changes(params) if scheme else {})


def is_matrix(path: str) -> bool:
    """Whether the parameter is one that may be quantized, or a part of one."""
    return path in _VOCABULARY or "weight" in path.split("/")


def commonest_levels(params: Mapping[str, Any]) -> str | None:
    """The name of the levels that most quantized weights have, if there are any. The layers' come first."""
    counts: collections.Counter[str] = collections.Counter()
    for path, param in in_parts(params).items():
        if isinstance(param, Matrix):
            counts[levels_name(param)] += 0 if path in _VOCABULARY else math.prod(param.shape)
    return counts.most_common(1)[0][0] if counts else None


def levels_name(matrix: Matrix) -> str:
    """Levels in a wider float type are FP8's, after a cast of the model's float leaves."""
    if matrix.fp4:
        return "fp4"
    return next((name for name, levels in LEVELS.items() if levels == matrix.values.dtype), "fp8")
