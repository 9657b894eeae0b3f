"""A weight matrix, and how it is stored. `multiply` reads it only through its methods."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Float32, Shaped

from pallas_kernels.common.device import profile

Part = tuple[ArrayLike, int]
"""The first of some rows or columns, and how many they are."""

_WIDENED_BY_A_CPU = [jnp.float8_e4m3fn] + [jnp.bfloat16, jnp.float16] * (jax.__version_info__ < (0, 11))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Matrix:
    """One matrix, or a stack of them by layer or expert.

    With `scales` it is quantized: each row is cut into equal groups, and a weight is `level * scale + offset`.

    XLA copies a slice before it multiplies by it. So `at` only notes a traced index, and `read` takes what one step
    of a product needs straight from the stack.
    """

    values: Shaped[Array, "*stack out stored"]
    """Weights, or levels: int8, float8_e4m3fn, or uint8 for two levels of 0 to 15, the first in its low half."""
    scales: Float[Array, "*stack out groups"] | None = None
    """Of any sign, and of any float type whatever that of the activations."""
    offsets: Float[Array, "*stack out groups"] | None = None
    index: tuple[ArrayLike, ...] = ()
    """Into the first axes of those arrays."""
    fp4: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether the two levels of a byte are floats: a sign, and then 0, 0.5, 1, 1.5, 2, 3, 4 or 6 (E2M1)."""

    @staticmethod
    def of(weight: "Matrix | Array") -> "Matrix":
        return weight if isinstance(weight, Matrix) else Matrix(weight)

    @property
    def quantized(self) -> bool:
        return self.scales is not None

    @property
    def packing(self) -> int:
        """How many weights each of `values` holds."""
        return 2 if self.values.dtype == jnp.uint8 else 1

    @property
    def shape(self) -> tuple[int, ...]:
        """In weights, however they are packed."""
        *leading, stored = self.values.shape[len(self.index) :]
        return *leading, stored * self.packing

    @property
    def dtype(self) -> jnp.dtype:
        """That of what `read` gives."""
        return jnp.dtype(jnp.float32) if self.quantized else self.values.dtype

    @property
    def groups(self) -> int:
        """In each row."""
        return 1 if self.scales is None else self.scales.shape[-1]

    @property
    def group_size(self) -> int:
        return self.shape[-1] // self.groups

    @property
    def arrays(self) -> dict[str, Any]:
        """Those that it has, by name."""
        named = {"values": self.values, "scales": self.scales, "offsets": self.offsets}
        return {name: array for name, array in named.items() if array is not None}

    @property
    def scaling(self) -> list[Any]:
        """The scales and then the offsets, as far as it has them."""
        return [array for array in (self.scales, self.offsets) if array is not None]

    def lookup(self, ids: Array) -> Float32[Array, "*ids in"]:
        """Rows of a single matrix. An id outside it gives NaN: the fill of floats, which a scale passes on."""
        rows = self.map(lambda array: jnp.asarray(array).at[ids].get(mode="fill", wrap_negative_indices=False))
        return rows.weights().astype(jnp.float32)

    def map(self, function: Callable[[Any], Any]) -> "Matrix":
        """The matrix of `function` of each array, such as some of its rows. It has no index."""
        return Matrix(**{name: function(array) for name, array in self.arrays.items()}, fp4=self.fp4)

    def split(self, groups: int) -> "Matrix":
        """The same weights in a multiple of the groups, in NumPy or JAX."""
        scaling = {name: array for name, array in self.arrays.items() if name != "values"}
        repeated = {name: array.repeat(groups // self.groups, axis=-1) for name, array in scaling.items()}
        return dataclasses.replace(self, **repeated)

    def at(self, index: ArrayLike) -> "Matrix":
        if isinstance(index, int) and not self.index:
            return self.map(lambda array: array[index])
        return dataclasses.replace(self, index=(*self.index, index))

    def read(self, rows: Part | None = None) -> Float[Array, "rows in"]:
        """The weights of a single matrix, or of some of its rows."""
        return self.map(lambda array: self.cut(array, rows)).weights()

    def planes(self, rows: Part | None = None) -> list[Float[Array, "rows in/planes"]]:
        """`read`, but for 4 bits the even columns and the odd ones, as it is cheaper to part the tokens in that way."""
        if self.packing == 1 or self.group_size % 2:
            return [self.read(rows)]
        part = self.map(lambda array: self.cut(array, rows))
        return [part._scaled(levels) for levels in unpack(part.values, self.fp4)]

    def cut(self, array: Array, rows: Part | None = None, columns: Part | None = None) -> Shaped[Array, "rows columns"]:
        """A single matrix's share of one of the arrays, as it is stored, or a part of that."""
        if not (self.index or rows or columns):  # A gradient would keep even a slice of everything as a copy.
            return array
        firsts, sizes = zip(rows or (0, array.shape[-2]), columns or (0, array.shape[-1]), strict=True)
        starts = [jnp.int32(start) for start in (*self.index, *firsts)]
        if array.dtype in _WIDENED_BY_A_CPU and profile().is_cpu:
            # It would widen all of such a stack to cut it, and would copy all of one whose bits several cuts share.
            own, _ = lax.optimization_barrier((array, starts))
            return self.cut(own.view(f"int{8 * array.dtype.itemsize}"), rows, columns).view(array.dtype)
        part = lax.dynamic_slice(array, starts, [1] * len(self.index) + [*sizes], allow_negative_indices=False)
        return part.reshape(sizes)

    def weights(self) -> Float[Array, "*stack out in"]:
        """Of all that the arrays hold, whatever the index."""
        if not self.quantized:
            return self.values
        levels = jnp.stack(unpack(self.values, self.fp4), axis=-1)
        return self._scaled(levels.reshape(*self.values.shape[:-1], self.shape[-1]))

    def _scaled(self, levels: Float32[Array, "*stack out columns"]) -> Float32[Array, "*stack out columns"]:
        assert self.scales is not None
        weights = levels.reshape(*self.scales.shape, levels.shape[-1] // self.groups)
        weights *= self.scales.astype(jnp.float32)[..., None]
        if self.offsets is not None:
            weights += self.offsets.astype(jnp.float32)[..., None]
        return weights.reshape(levels.shape)


class LowRank(NamedTuple):
    """The matrix `b @ a`, which an adapter adds to a weight."""

    a: Float32[Array, "*stack rank in"]
    b: Float32[Array, "*stack out rank"]


def pack(levels: Any) -> Any:
    """Levels of 0 to 15 in uint8, in NumPy or JAX, as two to a byte along each row."""
    return levels[..., ::2] | levels[..., 1::2] << 4


def unpack(values: Shaped[Array, "*shape"], fp4: bool = False) -> list[Float32[Array, "*shape"]]:
    """The levels: for 4 bits those of the even columns and those of the odd ones, or else all in one array."""
    if values.dtype != jnp.uint8:
        return [values.astype(jnp.float32)]
    pairs = values.astype(jnp.int32)  # Processors shift words faster than bytes.
    return [_e2m1(bits) if fp4 else bits.astype(jnp.float32) for bits in (pairs & 15, pairs >> 4)]


def _e2m1(bits: Array) -> Array:
    """From 1 up, the three low bits are a float32's exponent and first digit, but for its bias."""
    size = bits & 7
    exponent_and_digit = jnp.where(size < 2, 252 * size, 252 + size)
    return lax.bitcast_convert_type(exponent_and_digit << 22 | (bits & 8) << 28, jnp.float32)
