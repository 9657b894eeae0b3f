"""A weight matrix, its bias, and what an adapter adds to it."""

from typing import NamedTuple

import jax
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Float32

from pallas_kernels.common.matrix import Matrix
from pallas_kernels.common.multiply import multiply, product


class LowRank(NamedTuple):
    """The matrix `b @ a`."""

    a: Float32[Array, "*stack rank in"]
    b: Float32[Array, "*stack out rank"]

    def __call__(self, x: Float[Array, "*tokens in"]) -> Float32[Array, "*tokens out"]:
        return product("...r,or->...o", product("...i,ri->...r", x, self.a, x.dtype), self.b, x.dtype)


class Linear(nnx.Module):
    def __init__(
        self,
        weight: Float[Array, "*stack out in"] | Matrix,
        bias: Float[Array, "*stack out"] | None = None,
        update: LowRank | None = None,
    ):
        self.weight = nnx.Param(weight)
        self.bias = None if bias is None else nnx.Param(bias)
        self.update = None if update is None else nnx.data(update)

    def __call__(self, x: Float[Array, "*tokens in"]) -> Float32[Array, "*tokens out"]:
        y = multiply(x, self.matrix)
        if self.update is not None:
            y += self.update(x)
        return y if self.bias is None else y + self.bias[...]

    @property
    def matrix(self) -> Matrix:
        return Matrix.of(self.weight.get_value())

    def at(self, layer: ArrayLike) -> "Linear":
        """One layer's, whose matrix is read where it lies in the stack."""
        bias = None if self.bias is None else self.bias[layer]
        return Linear(self.matrix.at(layer), bias, jax.tree.map(lambda factor: factor[layer], self.update))
