"""Making a stack of matrices on its devices a few rows at a time, so that it is never all there in float32."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.common.matrix import Matrix, Part
from qwen3_jax.quantization.scheme import levels_name
from qwen3_jax.quantization.search import quantize_rows

Index = tuple[Array, ...]
"""Of a matrix in its stack."""
Rows = Callable[[Index, Part], Float[Array, "rows in"]]

_BLOCK_WEIGHTS = 2**20


def rows_of(weight: Matrix | Array) -> Rows:
    def read(index: Index, rows: Part) -> Array:
        # Without the barrier, jax 0.10 on a CPU widens a whole bfloat16 stack ahead of the loop.
        stack, index, first = lax.optimization_barrier((Matrix.of(weight), index, rows[0]))
        return dataclasses.replace(stack, index=index).read((first, rows[1]))

    return read


def quantized_stack(rows: Rows, form: Matrix, *, sharded: bool) -> Matrix:
    """The abstract `form`, filled with the levels of these rows."""

    def block(index: Index, part: Part) -> Matrix:
        return quantize_rows(rows(index, part), levels_name(form), form.group_size)

    return in_blocks(block, form, sharded=sharded)


def in_blocks(block: Callable[[Index, Part], Any], like: Any, *, sharded: bool) -> Any:
    """An array or a `Matrix` such as `like`, put together from each `block` of its rows.

    A sharded one is made a matrix at a time, as the compiler would gather it to cut rows from it.
    """
    *stack, rows, width = like.shape
    most = rows if sharded else max(1, min(rows, _BLOCK_WEIGHTS // width))
    size = next(size for size in range(most, 0, -1) if rows % size == 0)
    grid = (*stack, rows // size)

    # As bits, since a CPU may widen a whole array of small floats to write a part of it.
    def bits(number: Array) -> Any:
        *index, part = jnp.unravel_index(number, grid)
        made = block(tuple(index), (part * size, size))
        return jax.tree.map(lambda array: array.view(f"uint{8 * array.dtype.itemsize}"), made)

    blocks = lax.map(bits, jnp.arange(math.prod(grid)))
    return jax.tree.map(lambda made, array: made.reshape(array.shape).view(array.dtype), blocks, like)
