"""A weight matrix, and how its numbers are stored. `multiply` reads them only through `Matrix.read`."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

Part = tuple[ArrayLike, int]
"""The first of some rows or columns, and how many they are."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Matrix:
    """One matrix, or a stack of them by layer or expert.

    XLA copies a slice before it multiplies by it. So `at` only notes a traced index, and `read` takes what one step
    of a product needs straight from the stack.
    """

    values: Float[Array, "*stack out in"]
    index: tuple[ArrayLike, ...] = ()
    """Into the first axes of `values`."""

    @staticmethod
    def of(weight: "Matrix | Array") -> "Matrix":
        return weight if isinstance(weight, Matrix) else Matrix(weight)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape[len(self.index) :]

    @property
    def dtype(self) -> jnp.dtype:
        return self.values.dtype

    def at(self, index: ArrayLike) -> "Matrix":
        if isinstance(index, int) and not self.index:
            return Matrix(self.values[index])
        return Matrix(self.values, (*self.index, index))

    def read(self, rows: Part | None = None, columns: Part | None = None) -> Float[Array, "rows columns"]:
        """The numbers of a single matrix, or of a part of it."""
        if not (self.index or rows or columns):  # A gradient would keep even a slice of everything as a copy.
            return self.values
        firsts, sizes = zip(rows or (0, self.shape[0]), columns or (0, self.shape[1]), strict=True)
        starts = [jnp.int32(start) for start in (*self.index, *firsts)]
        part = lax.dynamic_slice(self.values, starts, [1] * len(self.index) + [*sizes], allow_negative_indices=False)
        return part.reshape(sizes)
