"""Multiplying by a weight in plain JAX, in the form that suits the device and the count of tokens.

Many tokens pay for the copy that XLA makes of a layer's matrix before a matrix product. For a few, that copy takes
twice as long as the product, so the other forms read the matrix where it lies in its stack.
"""

import functools
import operator
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, ArrayLike, Float, Float32

from pallas_kernels.common.device import lacks_bfloat16, profile
from pallas_kernels.common.matrix import Matrix, Part, unpack

Tokens = Float[Array, "tokens in"]
Products = Float32[Array, "tokens out"]
Form = Callable[[Tokens, Matrix], Products]

GPU_FEW_TOKENS = 4

_LARGE = 2**20
"""Numbers in a matrix from which sharing one token's product among a CPU's cores is worth the longer compilation."""
_LARGE_16_BITS, _LARGE_QUANTIZED = 2**18, 2**16
"""The same for weights that must be widened and for levels, of which tiles are slower."""
_LANES, _MOST_TERMS, _MOST_GROUPS = 16, 96, 512
"""With twice as many terms of levels in one loop, it takes several times as long."""
_CHAINS = 4
"""Sums that do not wait for each other."""
_VECTOR_TILE_ROWS, _TILE_ELEMENTS = 16, 2**19


def multiply(x: Float[Array, "*tokens in"], matrix: Matrix) -> Float32[Array, "*tokens out"]:
    """`x @ matrix.T`, with the matrix taken in the type of `x`, and sums in float32.

    For a few tokens, a quantized matrix is taken in float32, which spares rounding it.
    """
    tokens = x.reshape(-1, x.shape[-1])
    form = _form_for(len(tokens), matrix)
    if form is None:
        return _matrix_product(x, matrix)
    return _with_plain_derivative(form, tokens, matrix).reshape(*x.shape[:-1], -1)


def product(formula: str, left: Array, right: Array, dtype: jnp.dtype) -> Array:
    """Operands in `dtype`, sums in float32. The precision keeps float32 operands out of TF32."""
    left, right = left.astype(dtype), right.astype(dtype)
    return (_bfloat16_product if dtype == jnp.bfloat16 else _product)(formula, left, right)


def _product(formula: str, left: Array, right: Array) -> Array:
    precision = "highest" if left.dtype == jnp.float32 else None
    return jnp.einsum(formula, left, right, precision=precision, preferred_element_type=jnp.float32)


_bfloat16_product = jax.custom_jvp(_product, nondiff_argnums=[0])


@functools.partial(_bfloat16_product.defjvp, symbolic_zeros=True)
def _rounded_derivative(formula: str, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Without the rounding, a gradient would multiply by a float32 cotangent, at half the speed."""
    (left, right), (d_left, d_right) = primals, tangents
    pairs = [pair for pair in [(d_left, right), (left, d_right)] if SymbolicZero not in map(type, pair)]
    value = _bfloat16_product(formula, left, right)
    return value, _total(jnp.einsum(formula, *pair) for pair in pairs).astype(jnp.float32)


def _form_for(tokens: int, matrix: Matrix) -> Form | None:
    if profile().platform == "gpu":
        if matrix.shape[0] == 1 and not matrix.quantized:
            return _single_row
        would_be_copied = matrix.index or matrix.quantized or (matrix.dtype == jnp.bfloat16 and lacks_bfloat16())
        return _row_sums if would_be_copied and tokens <= GPU_FEW_TOKENS else None
    # The compiler would gather a sharded matrix to cut tiles from it.
    if not profile().is_cpu or tokens > profile().few_tokens or not jax.sharding.get_abstract_mesh().empty:
        return None
    if matrix.quantized:
        has_strips = matrix.group_size % matrix.packing == 0 and matrix.groups <= _MOST_GROUPS
        is_large = matrix.shape[0] * matrix.shape[1] >= _LARGE_QUANTIZED
        return _quantized_strips if tokens == 1 and has_strips and is_large else _row_tiles
    is_large = matrix.shape[0] * matrix.shape[1] >= (_LARGE if matrix.dtype == jnp.float32 else _LARGE_16_BITS)
    return _column_strips if tokens == 1 and is_large else _row_tiles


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
    def plain(x: Array, matrix: Matrix) -> Array:
        if profile().is_cpu and matrix.index:
            matrix = _fenced(matrix)
        return _total(product("...i,oi->...o", part, plane, x.dtype) for plane, part in _paired(matrix.planes(), x))

    # A gradient would otherwise keep every layer's widened weights for its way back.
    widens = matrix.quantized or matrix.dtype.itemsize < x.dtype.itemsize
    return (jax.checkpoint(plain) if widens else plain)(x, matrix)


def _row_sums(x: Tokens, matrix: Matrix) -> Products:
    """For a GPU, where a sum fuses with the read. Without the barrier, each row would compute `x` for itself."""
    planes = _float32_planes(matrix, x.dtype)
    tokens = lax.optimization_barrier(x).astype(jnp.float32)
    return jnp.stack([_total(plane * part for plane, part in _paired(planes, token)).sum(-1) for token in tokens])


def _single_row(x: Tokens, matrix: Matrix) -> Products:
    """For a GPU, where a sum shares one launch with the steps around it."""
    return (x.astype(jnp.float32) * _as_float32(matrix.read(), x.dtype)).sum(-1, keepdims=True)


def _row_tiles(x: Tokens, matrix: Matrix) -> Products:
    """For a CPU: copies a few rows at a time, which are still in the processor's cache when they are multiplied."""
    outputs, inputs = matrix.shape
    size = _VECTOR_TILE_ROWS if len(x) == 1 else max(_VECTOR_TILE_ROWS, _TILE_ELEMENTS // inputs)
    columns = x.astype(jnp.float32).T

    def rows(first: ArrayLike, count: int) -> Float32[Array, "count tokens"]:
        stack, first = _fenced((matrix, first))
        tiles = _paired(_float32_planes(stack, x.dtype, (first, count)), columns, axis=0)
        return _total((tile @ part[:, 0])[:, None] if len(x) == 1 else tile @ part for tile, part in tiles)

    tiled = outputs - outputs % size
    parts = [rows(tiled, outputs - tiled)] if tiled < outputs else []
    if tiled:
        parts.insert(0, lax.map(lambda first: rows(first, size), jnp.arange(0, tiled, size)).reshape(tiled, -1))
    return jnp.concatenate(parts).T


def _column_strips(x: Tokens, matrix: Matrix) -> Products:
    """For one token on a CPU: one elementwise loop, which XLA vectorizes and shares among the cores."""
    inputs = matrix.shape[1]
    width = _strip_width(inputs, inputs, _MOST_TERMS)
    matrix, vector = lax.optimization_barrier((matrix, x[0].astype(jnp.float32)))

    def strip(first: int) -> Float32[Array, "out width"]:
        return _as_float32(matrix.cut(matrix.values, columns=(first, width)), x.dtype) * vector[first : first + width]

    strips = list(map(strip, range(0, inputs, width)))
    sums = sum(sum(strips[first::_CHAINS]) for first in range(_CHAINS))
    return (lax.optimization_barrier(sums) @ jnp.ones(width, jnp.float32))[None]


def _quantized_strips(x: Tokens, matrix: Matrix) -> Products:
    """`_column_strips` for levels. A group is summed before it is scaled, and its offset multiplies its sum of `x`."""
    stored, is_fp8 = matrix.group_size // matrix.packing, matrix.values.dtype == jnp.float8_e4m3fn
    most_strips = _MOST_TERMS // matrix.packing
    width = _strip_width(stored, matrix.values.shape[-1], most_strips)
    vector = x[0].astype(jnp.float32)
    parts = list((vector * 256 if is_fp8 else vector).reshape(-1, matrix.packing).T)
    matrix, parts = lax.optimization_barrier((matrix, parts))
    assert matrix.scales is not None
    scales = lax.optimization_barrier(matrix.cut(matrix.scales).astype(jnp.float32))

    def strip(first: int) -> Float32[Array, "out width"]:
        values = matrix.cut(matrix.values, columns=(first, width))
        planes = [_fp8_over_256(values)] if is_fp8 else unpack(values, matrix.fp4)
        return _total(plane * part[first : first + width] for plane, part in zip(planes, parts, strict=True))

    def group(number: int) -> Float32[Array, "out width"]:
        return _total(map(strip, range(number * stored, (number + 1) * stored, width))) * scales[:, number, None]

    groups, step = range(matrix.groups), max(1, most_strips * width // stored)
    loops = (lax.optimization_barrier(_total(map(group, groups[first : first + step]))) for first in groups[::step])
    y = _total(sums @ jnp.ones(width, jnp.float32) for sums in loops)
    if matrix.offsets is not None:
        y += matrix.cut(matrix.offsets).astype(jnp.float32) @ vector.reshape(matrix.groups, -1).sum(-1)
    return y[None]


def _strip_width(group: int, row: int, most: int) -> int:
    """The narrowest that fills a vector, divides a group and gives a row at most so many strips; or else a group."""
    return next((w for w in range(_LANES, group) if group % w == 0 and row // w <= most), group)


def _fp8_over_256(levels: Array) -> Array:
    """By way of float16, which a CPU widens in one instruction. FP8's NaN, which is no level, counts as 480."""
    bits = levels.view(jnp.int8).astype(jnp.int16) << 7
    return (bits & ~jnp.int16(0x4000)).view(jnp.float16).astype(jnp.float32)


def _paired(planes: list[Array], x: Array, axis: int = -1) -> list[tuple[Array, Array]]:
    """Each of a matrix's planes, with the inputs that it multiplies."""
    if len(planes) == 1:
        return [(planes[0], x)]
    return [(plane, lax.slice_in_dim(x, first, None, len(planes), axis)) for first, plane in enumerate(planes)]


def _total(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)


def _float32_planes(matrix: Matrix, dtype: jnp.dtype, rows: Part | None = None) -> list[Array]:
    return [plane if matrix.quantized else _as_float32(plane, dtype) for plane in matrix.planes(rows)]


def _as_float32(weights: Array, dtype: jnp.dtype) -> Array:
    return weights.astype(dtype).astype(jnp.float32)


_fenced = lax.optimization_barrier
"""Without it, jax 0.10 on a CPU widens a whole bfloat16 stack to float32 ahead of the loop that reads it."""
