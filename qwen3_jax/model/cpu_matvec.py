"""Multiplying a few tokens by stacked weights on a CPU.

XLA copies a layer's matrix out of the stack before it multiplies by it, which takes twice as long as the product.
Here it copies a few rows at a time instead, and they are still in the processor's cache when they are multiplied.
"""

from typing import TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float, Float32

from qwen3_jax.model.linear import Linear

Module = TypeVar("Module", bound=nnx.Module)

_MAX_TOKENS = 4
_TILE_ROWS = 16
_LANES = 1


def suits(x: Array, mesh: Mesh | None) -> bool:
    return jax.default_backend() == "cpu" and mesh is None and x.size // x.shape[-1] <= _MAX_TOKENS


def reading_from_stack(layer: Module, layers: Module, index: Array) -> Module:
    """`layer`, which is entry `index` of `layers`, with projections that read their weights from there."""

    def is_linear(node: object) -> bool:
        return isinstance(node, Linear)

    def swap(own: object, stacked: Linear) -> object:
        return _StackedLinear(stacked, index) if is_linear(own) else own

    return jax.tree.map(swap, layer, layers, is_leaf=is_linear)


class _StackedLinear:
    def __init__(self, stacked: Linear, index: Array):
        self.weight, self.bias, self.index = stacked.weight, stacked.bias, index

    def __call__(self, x: Float32[Array, "*tokens in"]) -> Float32[Array, "*tokens out"]:
        y = project(x, self.weight[...], self.index)
        return y if self.bias is None else y + self.bias[self.index]


def project(
    x: Float32[Array, "*tokens in"], stack: Float[Array, "layers out in"], index: ArrayLike
) -> Float32[Array, "*tokens out"]:
    """`x @ stack[index].T`, in float32."""
    _, outputs, inputs = stack.shape
    vectors = x.reshape(-1, inputs)

    def rows(first: ArrayLike, count: int) -> Float32[Array, "count tokens"]:
        # Without the barrier, jax 0.10 widens a whole bfloat16 stack to float32 ahead of the loop.
        source, first = lax.optimization_barrier((stack, first))
        tile = lax.dynamic_slice(source, (index, first, 0), (1, count, inputs), allow_negative_indices=False)
        tile = tile[0].astype(jnp.float32)
        return jnp.stack([tile @ vector for vector in vectors], axis=-1)

    lane = outputs // (_LANES * _TILE_ROWS) * _TILE_ROWS
    starts = [jnp.arange(i * lane, (i + 1) * lane, _TILE_ROWS) for i in range(_LANES if lane else 0)]
    parts = [lax.map(lambda first: rows(first, _TILE_ROWS), firsts).reshape(lane, -1) for firsts in starts]
    if rest := outputs - _LANES * lane:
        parts.append(rows(outputs - rest, rest))
    return jnp.concatenate(parts).T.reshape(*x.shape[:-1], outputs)
