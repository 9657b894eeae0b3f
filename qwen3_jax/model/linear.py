"""A weight matrix and its bias."""

from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Float32

from pallas_kernels.common.matrix import Matrix
from pallas_kernels.common.multiply import multiply


class Linear(nnx.Module):
    def __init__(self, weight: Float[Array, "*stack out in"] | Matrix, bias: Float[Array, "*stack out"] | None = None):
        self.weight = nnx.Param(weight)
        self.bias = None if bias is None else nnx.Param(bias)

    def __call__(self, x: Float[Array, "*tokens in"]) -> Float32[Array, "*tokens out"]:
        y = multiply(x, self.matrix)
        return y if self.bias is None else y + self.bias[...]

    @property
    def matrix(self) -> Matrix:
        return Matrix.of(self.weight.get_value())

    def at(self, layer: ArrayLike) -> "Linear":
        """One layer's, whose matrix is read where it lies in the stack."""
        return Linear(self.matrix.at(layer), None if self.bias is None else self.bias[layer])
