"""Multiplying by a weight in plain JAX, in the form that suits the device and the count of tokens.

Many tokens pay for the copy that XLA makes of a layer's matrix before a matrix product. For a few, that copy takes
twice as long as the product, so the other forms read the matrix where it lies in its stack.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Float32

from pallas_kernels.common.matrix import Matrix

Tokens = Float[Array, "tokens in"]
Products = Float32[Array, "tokens out"]
Form = Callable[[Tokens, Matrix], Products]

GPU_FEW_TOKENS = 4
CPU_FEW_TOKENS = 32

_LARGE = 2**20
"""Numbers in a matrix from which sharing one token's product among a CPU's cores is worth the longer compilation."""
_LANES, _MOST_TERMS = 32, 128
_VECTOR_TILE_ROWS, _TILE_NUMBERS = 16, 2**19


def multiply(x: Float[Array, "*tokens in"], matrix: Matrix) -> Float32[Array, "*tokens out"]:
    """`x @ matrix.T`, with the matrix taken in the type of `x`, and sums in float32."""
    tokens = x.reshape(-1, x.shape[-1])
    form = _form_for(len(tokens), matrix)
    if form is None:
        return _matrix_product(x, matrix)
    return _with_plain_derivative(form, tokens, matrix).reshape(*x.shape[:-1], -1)


def product(formula: str, left: Array, right: Array, dtype: jnp.dtype) -> Array:
    """Operands in `dtype`, sums in float32. The precision keeps float32 operands out of TF32."""
    left, right = left.astype(dtype), right.astype(dtype)
    precision = "highest" if dtype == jnp.float32 else None
    return jnp.einsum(formula, left, right, precision=precision, preferred_element_type=jnp.float32)


def _form_for(tokens: int, matrix: Matrix) -> Form | None:
    if jax.default_backend() == "gpu":
        return _row_sums if matrix.index and tokens <= GPU_FEW_TOKENS else None
    # The compiler would gather a sharded matrix to cut tiles from it.
    if jax.default_backend() != "cpu" or tokens > CPU_FEW_TOKENS or not jax.sharding.get_abstract_mesh().empty:
        return None
    would_widen_the_stack = matrix.dtype != jnp.float32 and jax.__version_info__ < (0, 11)
    if tokens == 1 and matrix.shape[0] * matrix.shape[1] >= _LARGE and not would_widen_the_stack:
        return _column_strips
    return _row_tiles


@functools.partial(jax.custom_jvp, nondiff_argnums=[0])
def _with_plain_derivative(form: Form, x: Tokens, matrix: Matrix) -> Float32[Array, " tokens*out"]:
    """The derivative of each read of a part would be as large as the whole stack.

    The result is flat because JAX assumes that `vmap` leaves its axis in the same place in a function and in its rule.
    """
    return form(x, matrix).ravel()


@_with_plain_derivative.defjvp
def _plain_derivative(_: Form, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return jax.jvp(lambda x, matrix: _matrix_product(x, matrix).ravel(), primals, tangents)


def _matrix_product(x: Array, matrix: Matrix) -> Array:
    if jax.default_backend() == "cpu" and matrix.index:
        matrix = _fenced(matrix)
    return product("...i,oi->...o", x, matrix.read(), x.dtype)


def _row_sums(x: Tokens, matrix: Matrix) -> Products:
    """For a GPU, where a sum fuses with the read. Without the barrier, each row would compute `x` for itself."""
    weights = _as_float32(matrix.read(), x.dtype)
    return jnp.stack([(weights * token).sum(-1) for token in lax.optimization_barrier(x).astype(jnp.float32)])


def _row_tiles(x: Tokens, matrix: Matrix) -> Products:
    """For a CPU: copies a few rows at a time, which are still in the processor's cache when they are multiplied."""
    outputs, inputs = matrix.shape
    size = _VECTOR_TILE_ROWS if len(x) == 1 else max(_VECTOR_TILE_ROWS, _TILE_NUMBERS // inputs)
    columns = x.astype(jnp.float32).T

    def rows(first: ArrayLike, count: int) -> Float32[Array, "count tokens"]:
        stack, first = _fenced((matrix, first))
        tile = _as_float32(stack.read(rows=(first, count)), x.dtype)
        return (tile @ columns[:, 0])[:, None] if len(x) == 1 else tile @ columns

    tiled = outputs - outputs % size
    parts = [rows(tiled, outputs - tiled)] if tiled < outputs else []
    if tiled:
        parts.insert(0, lax.map(lambda first: rows(first, size), jnp.arange(0, tiled, size)).reshape(tiled, -1))
    return jnp.concatenate(parts).T


def _column_strips(x: Tokens, matrix: Matrix) -> Products:
    """For one token on a CPU: one elementwise loop, which XLA vectorizes and shares among the cores."""
    inputs = matrix.shape[1]
    width = next(w for w in range(min(_LANES, inputs), inputs + 1) if inputs % w == 0 and inputs // w <= _MOST_TERMS)
    matrix, vector = lax.optimization_barrier((matrix, x[0].astype(jnp.float32)))

    def strip(first: int) -> Float32[Array, "out width"]:
        return _as_float32(matrix.read(columns=(first, width)), x.dtype) * vector[first : first + width]

    return (lax.optimization_barrier(sum(map(strip, range(0, inputs, width)))) @ jnp.ones(width, jnp.float32))[None]


def _as_float32(weights: Array, dtype: jnp.dtype) -> Array:
    return weights.astype(dtype).astype(jnp.float32)


_fenced = lax.optimization_barrier
"""Without it, jax 0.10 on a CPU widens a whole bfloat16 stack to float32 ahead of the loop that reads it."""
