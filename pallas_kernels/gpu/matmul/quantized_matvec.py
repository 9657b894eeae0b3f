"""A tile of levels times a vector, on the tensor cores: the CUDA cores are too slow for it.

A warp takes four spans at a time. The instruction's 16 rows are the band's 8 in two of those spans, and its 8 columns
are the vector in all four, each as a bfloat16 and its remainder. Of the sums that come out, a lane keeps its own row's
in its own span.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, vector

from pallas_kernels.gpu import addresses, layouts
from pallas_kernels.gpu.addresses import SharedTile
from pallas_kernels.gpu.layouts import WARPS, Layout, Ref
from pallas_kernels.gpu.matmul import unpack
from pallas_kernels.gpu.matmul.tiling import SPANS_AT_ONCE, Cut
from pallas_kernels.gpu.matmul.unpack import PackedWord
from pallas_kernels.gpu.tiles import CHUNK_BYTES, TILE_ROWS
from pallas_kernels.gpu.widen import words

_SPANS = layouts.tiled(warps=[1, 1, WARPS], lanes=[TILE_ROWS, 1, 4])  # [rows, steps, SPANS_AT_ONCE]
_ACROSS_WARPS = layouts.tiled(warps=[WARPS, 1], lanes=[1, 1], vector=4)

# Operands: two floats, what to take of each whole, and what to take of its upper half.
_DIGITS = """{ .reg .b32 upper<2>, digit<2>;
and.b32 upper0, $1, 0xffff0000; mul.f32 digit0, $1, $3; fma.rn.f32 digit0, upper0, $4, digit0;
and.b32 upper1, $2, 0xffff0000; mul.f32 digit1, $2, $3; fma.rn.f32 digit1, upper1, $4, digit1;
cvt.rn.bf16x2.f32 $0, digit1, digit0; }"""
_OWN_SPAN = """{ .reg .b32 lane, low, high; .reg .pred odd, late; mov.u32 lane, %laneid;
and.b32 low, lane, 1; setp.ne.b32 odd, low, 0; and.b32 high, lane, 2; setp.ne.b32 late, high, 0;
selp.f32 low, $2, $1, odd; selp.f32 high, $4, $3, odd; selp.f32 $0, high, low, late; }"""


class _Operand(NamedTuple):
    digits: jax.Array
    """`[spans, 2, columns]`, with each word's columns in the order of its pairs."""
    sums: Sequence[jax.Array | None]
    """Of each span, or of each half of them, if an offset is to multiply them."""


@dataclasses.dataclass(frozen=True)
class QuantizedTiles:
    """As `PlainTiles`. The warps share each row, and add up their sums through `partial_smem`."""

    cut: Cut
    partial_smem: Ref

    def operand(self, part_smem: Ref) -> _Operand:
        spans, layout = self._steps * SPANS_AT_ONCE, self._digits_layout
        x = layouts.load(part_smem.reshape(spans, self._span), layout.reduce(1))
        digits = _digits(layouts.spread(x, (0, 2), (spans, 2, self._span), layout), layout, self._word)
        return _Operand(digits, self._span_sums(digits, None) if unpack.needs_sums(self.cut) else [None] * self._halves)

    def zeros(self) -> jax.Array:
        return layouts.full((TILE_ROWS, SPANS_AT_ONCE), 0, _SPANS.reduce(1))

    def add(self, sums: jax.Array, x: _Operand, tile: jax.Array, slot_smem: Sequence[Ref]) -> jax.Array:
        cut, (levels_smem, *scaling_smem) = self.cut, slot_smem
        shape = (TILE_ROWS, self._steps, SPANS_AT_ONCE)
        row, step, span = (plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=_SPANS) for axis in range(3))
        span += (tile * self._steps + step) * SPANS_AT_ONCE
        halves = self._halves
        for half, products in enumerate(self._span_sums(x.digits, levels_smem)):
            group = lax.div(span * halves + half, cut.group_size * halves // self._span)
            place = row * cut.scaling_stride + jnp.minimum(group, cut.groups - 1) - cut.first_group(tile)
            scaling = [layouts.gather(ref, place, _SPANS).astype(jnp.float32) for ref in scaling_smem]
            products = self._word.scaled(products, x.sums[half], scaling)
            if cut.padded_columns > cut.columns:
                products = jnp.where(group < cut.groups, products, 0.0)
            sums += products.sum(axis=1)
        return sums

    def totals(self, sums: Sequence[jax.Array]) -> list[jax.Array]:
        for i, by_lane in enumerate(sums):
            layouts.store(self.partial_smem.at[i], by_lane * (1 / unpack.PRODUCT_UNIT))
        return [layouts.load(self.partial_smem.at[i], _ACROSS_WARPS).sum(axis=1) for i in range(len(sums))]

    def _span_sums(self, digits: jax.Array, levels_smem: Ref | None) -> list[jax.Array]:
        """Of the levels times the vector, `_SPANS`, or one for each half. Without levels, of the vector alone."""
        cut, word = self.cut, self._word
        refs = [] if levels_smem is None else [levels_smem]
        ref_types = [addresses.ref_type(cut.dtype, cut.swizzle)] * len(refs)
        result = plgpu.ShapeDtypeStruct((TILE_ROWS, self._steps, SPANS_AT_ONCE), jnp.float32, _SPANS)

        @plgpu.inline_mgpu(arg_types=(self._digits_layout, ref_types), return_type=[result] * self._halves)
        def span_sums(_: Any, digits: mgpu.FragmentedArray, refs: list[ir.Value]) -> list[mgpu.FragmentedArray]:
            f32, ones = ir.F32Type.get(), [unpack.constant(word.ones)] * 4
            sums = [
                mgpu.FragmentedArray.splat(mgpu.c(0, f32), result.shape, _SPANS.to_mgpu()) for _ in range(self._halves)
            ]
            tile = SharedTile.of(refs[0], cut.swizzle) if refs else None
            for step, index in enumerate(np.ndindex(sums[0].registers.shape)):
                chunks = range(cut.span_bytes // CHUNK_BYTES)
                levels = [_load_chunk(tile, cut, step, chunk) if tile else ones for chunk in chunks]
                whole = [*map(words, digits.registers.reshape(self._steps, -1)[step])]
                for half, own in enumerate(sums):
                    pairs = [_of_half(half, chunk) for chunk in whole] if cut.halved else whole
                    total = _dot(list(zip(levels, pairs, strict=True)), word)
                    own.registers[index] = vector.from_elements(ir.VectorType.get((1,), f32), [total])
            return sums

        return span_sums(digits, refs)

    @property
    def _word(self) -> PackedWord:
        return PackedWord.of(self.cut)

    @property
    def _halves(self) -> int:
        return 1 + self.cut.halved

    @property
    def _span(self) -> int:
        return self.cut.span_bytes * self.cut.packing

    @property
    def _steps(self) -> int:
        return self.cut.tile_columns // (SPANS_AT_ONCE * self._span)

    @property
    def _digits_layout(self) -> Layout:
        return layouts.tiled(warps=[WARPS, 1, 1], lanes=[4, 2, 4], vector=4 * self.cut.packing)


def _digits(x: jax.Array, layout: Layout, word: PackedWord) -> jax.Array:
    """Along the second axis of `x`, which holds copies: its upper half as a bfloat16, and then the remainder."""

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct(x.shape, jnp.bfloat16, layout))
    def split(_: Any, x: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        f32, i32, bf16, pairs = ir.F32Type.get(), ir.IntegerType.get_signless(32), ir.BF16Type.get(), len(word.units)
        is_remainder = ((addresses.thread() >> 2) & 1).astype(f32)
        whole, upper = is_remainder, 1 - 2 * is_remainder
        factors = [[(part * factor).registers.item() for part in (whole, upper)] for factor in word.factors]
        digits = mgpu.FragmentedArray.splat(mgpu.c(0, bf16), x.shape, x.layout)
        for index, register in np.ndenumerate(x.registers):
            floats = [vector.extract(register, [], [i]) for i in range(2 * pairs)]
            packed = [
                mgpu_utils.inline_ptx(_DIGITS, *floats[i::pairs], *factors[i], result_types=i32) for i in range(pairs)
            ]
            packed_vector = vector.from_elements(ir.VectorType.get((pairs,), i32), packed)
            digits.registers[index] = vector.bitcast(ir.VectorType.get((2 * pairs,), bf16), packed_vector)
        return digits

    return split(x)


def _of_half(half: int, pairs: Sequence[ir.Value]) -> list[ir.Value]:
    """A lane's pairs of the vector if it has that half of a chunk, and otherwise zeros."""
    has_it = addresses.value((addresses.thread() & 2) == 2 * half)
    return [arith.select(has_it, pair, unpack.constant(0)) for pair in pairs]


def _load_chunk(tile: SharedTile, cut: Cut, step: int, chunk: int) -> Sequence[ir.Value]:
    """A word of the lane's row from each of the warp's four spans."""
    thread, per_span = addresses.thread(), cut.span_bytes // CHUNK_BYTES
    return tile.load_matrices(thread & 7, (thread >> 3) * per_span + chunk, 0, step * SPANS_AT_ONCE * per_span)


def _dot(chunks: Sequence[tuple[Sequence[ir.Value], Sequence[ir.Value]]], word: PackedWord) -> ir.Value:
    """From each chunk's word of four spans and its pairs of the vector, to the sum over the lane's own span."""
    f32, by_span = ir.F32Type.get(), []
    for spans in (slice(0, 2), slice(2, 4)):
        sums = word.dot([(four_words[spans], x) for four_words, x in chunks])
        by_span += [mgpu_utils.inline_ptx("add.f32 $0, $1, $2;", *sums[i : i + 2], result_types=f32) for i in (0, 2)]
    return mgpu_utils.inline_ptx(_OWN_SPAN, *by_span, result_types=f32)
