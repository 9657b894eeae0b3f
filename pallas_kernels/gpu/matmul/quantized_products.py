"""A tile of levels, `[features, stored]`, times several tokens, `[rows, channels]`, in one of two ways."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import vector

from pallas_kernels.gpu import addresses, card, layouts, tensor_cores, widen
from pallas_kernels.gpu.layouts import Layout, Ref
from pallas_kernels.gpu.matmul import unpack
from pallas_kernels.gpu.matmul.tiling import Cut
from pallas_kernels.gpu.matmul.unpack import PRODUCT_UNIT, PackedWord
from pallas_kernels.gpu.tensor_cores import PRODUCT, Sum
from pallas_kernels.gpu.tiles import CHUNK_BYTES, ROW_GROUP

_MOST_PIECE_CHANNELS = 128
_MOST_PIECE_WEIGHTS = 64 * _MOST_PIECE_CHANNELS
_MINUS_ZEROS = 0x80008000
_BY_FEATURE = PRODUCT.reduce(1)
_BY_QUAD = layouts.of_tiles(((64, 16), (16, 16), (8, 16), (16,)), (-7,), (-3, plgpu.Replicated(4)))
"""`PRODUCT`'s rows, of which each of a row's four lanes has every byte."""
_BY_WORD = layouts.of_tiles(((64, 16), (16, 16), (8, 16), (4,)), (-7,), (-3, -2))
"""The same, of which each has a word."""


class QuantizedTile(NamedTuple):
    cut: Cut
    levels_smem: Ref
    scaling_smem: Sequence[Ref]
    """The scales and offsets of the whole rows."""
    first_channel: jax.Array

    def stored(self, start: int, channels: int, layout: Layout) -> jax.Array:
        """A swizzled ref cannot be cut so finely, but the compiler drops the loads that go unused."""
        start, size, whole = (
            start // self.cut.packing,
            channels // self.cut.packing,
            math.gcd(self.levels_smem.shape[1], 128),
        )
        slab = layouts.load(self.levels_smem.at[:, pl.ds(start - start % whole, whole)], layout)
        return slab[:, start % whole : start % whole + size]

    def scaling(self, channel: int) -> list[jax.Array]:
        """Each feature's, for this channel's group."""
        row = plgpu.broadcasted_iota(jnp.int32, self.levels_smem.shape[:1], 0, layout=_BY_FEATURE)
        places = row * self.cut.groups + lax.div(self.first_channel + channel, self.cut.group_size)
        return [layouts.gather(ref.reshape(-1), places, _BY_FEATURE).astype(jnp.float32) for ref in self.scaling_smem]


def _spread(scaling: list[jax.Array], columns: int) -> list[jax.Array]:
    return [layouts.spread(each, [0], (len(each), columns), PRODUCT) for each in scaling]


def add_unwidened(sums: Sequence[jax.Array], tiles: Sequence[QuantizedTile], x_smem: Ref) -> list[jax.Array]:
    """For a few tokens of bfloat16: the levels as they are, through `unpack`. Sums count in its unit."""
    cut, (rows, channels) = tiles[0].cut, x_smem.shape
    word, size = PackedWord.of(cut), math.gcd(channels, cut.group_size, _MOST_PIECE_CHANNELS)
    x_layout = layouts.tiled([1, 1], [ROW_GROUP, 4], vector=4 * cut.packing)
    x = layouts.load(x_smem, x_layout)
    for start in range(0, channels, size):
        levels = [tile.stored(start, size, _BY_WORD) for tile in tiles]
        *products, x_sums = _dots(levels, x[:, start : start + size], x_layout, cut)
        sums = [
            total + word.scaled(product, x_sums, _spread(tile.scaling(start), rows))
            for total, product, tile in zip(sums, products, tiles, strict=True)
        ]
    return list(sums)


def _dots(levels: list[jax.Array], x: jax.Array, x_layout: Layout, cut: Cut) -> list[jax.Array]:
    """Each of `levels` times `x`, and lastly ones times `x`, which the compiler drops if they go unused."""
    word, chunks = PackedWord.of(cut), levels[0].shape[1] // CHUNK_BYTES
    result = plgpu.ShapeDtypeStruct((len(levels[0]), len(x)), jnp.float32, PRODUCT)

    @plgpu.inline_mgpu(arg_types=([_BY_WORD] * len(levels), x_layout), return_type=[result] * (len(levels) + 1))
    def dots(_: Any, levels: list[mgpu.FragmentedArray], x: mgpu.FragmentedArray) -> list[mgpu.FragmentedArray]:
        f32, pair = ir.F32Type.get(), ir.VectorType.get((2,), ir.F32Type.get())
        tokens = [[_in_pairs(run, word) for run in group] for group in x.registers.reshape(-1, chunks)]
        words = [np.array([widen.words(r)[0] for r in matrix.registers.flat], object) for matrix in levels]
        products = []
        for matrix in [*words, np.full(words[0].shape, unpack.constant(word.ones), object)]:
            product = mgpu.FragmentedArray.splat(mgpu.c(0, f32), result.shape, PRODUCT.to_mgpu())
            by_rows = matrix.reshape(-1, chunks, 2)
            sums = [n for rows in by_rows for group in tokens for n in word.dot(list(zip(rows, group, strict=True)))]
            product.registers.flat = [vector.from_elements(pair, sums[i : i + 2]) for i in range(0, len(sums), 2)]
            products.append(product)
        return products

    return dots(levels, x)


def _in_pairs(run: ir.Value, word: PackedWord) -> list[ir.Value]:
    """A token's numbers for one word of levels, in the order and at the size that those need."""
    words, i32, pairs = widen.words(run), ir.IntegerType.get_signless(32), []
    for i, factor in enumerate(word.factors):
        halves, twice = (0x7632 if i % 2 else 0x5410), int(np.full(2, factor, jnp.bfloat16).view(np.uint32)[0])
        # Before Hopper, bfloat16 has no multiplication without an addition.
        ptx = f"{{ .reg .b32 pair; prmt.b32 pair, $1, $2, {halves}; fma.rn.bf16x2 $0, pair, $3, $4; }}"
        operands = (words[i // 2], words[(i + len(words)) // 2], unpack.constant(twice), unpack.constant(_MINUS_ZEROS))
        pairs.append(mgpu_utils.inline_ptx(ptx, *operands, result_types=i32))
    return pairs


def widened_unit(cut: Cut, dtype: DTypeLike) -> float:
    """In which the sums of `add_widened` count. Only bfloat16 has the range for another than 1."""
    return PRODUCT_UNIT if cut.packing == 2 and dtype == jnp.bfloat16 else 1


def add_widened(sums: Sequence[Sum], tiles: Sequence[QuantizedTile], x_smem: Ref) -> list[Sum]:
    """Makes weights of the levels, in registers. A piece is made while the last one is multiplied."""
    sums, size = list(sums), math.gcd(x_smem.shape[1], _MOST_PIECE_WEIGHTS // tiles[0].levels_smem.shape[0])
    for start in range(0, x_smem.shape[1], size):
        for i, tile in enumerate(tiles):
            weights = _weights(tile, start, size, x_smem.dtype)
            sums[i] = sums[i].plus(weights, x_smem.at[:, pl.ds(start, size)], transposed=True)
            tensor_cores.wait(pending=1)
    tensor_cores.wait()  # The next tile's weights would overwrite the registers that are being read.
    return sums


def _weights(tile: QuantizedTile, start: int, channels: int, dtype: DTypeLike) -> jax.Array:
    size = math.gcd(channels, tile.cut.group_size)
    groups = [tile.scaling(first) for first in range(start, start + channels, size)]
    if tile.cut.packing == 2:
        weights = _of_nibbles(tile.stored(start, channels, _BY_QUAD), groups, tile.cut.fp4)
        return (weights * (1 / PRODUCT_UNIT) if widened_unit(tile.cut, dtype) == 1 else weights).astype(dtype)
    if card.current().version < (9, 0):
        levels = widen.widen_pairs(tile.stored(start, channels, PRODUCT), PRODUCT)
    else:  # From Hopper on, Mosaic has a fast way from 8 bits to 16, though none to 32.
        between = jnp.bfloat16 if tile.cut.dtype == jnp.int8 else jnp.float16
        levels = tile.stored(start, channels, PRODUCT).astype(between).astype(jnp.float32)
    parts = []
    for i, scaling in enumerate(groups):
        scales, *offsets = _spread(scaling, size)
        parts.append(sum(offsets, levels[:, i * size : (i + 1) * size] * scales))
    return (jnp.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]).astype(dtype)


def _of_nibbles(stored: jax.Array, groups: list[list[jax.Array]], fp4: bool) -> jax.Array:
    """The weights of 4-bit levels, in `PRODUCT_UNIT`, for a mask and a multiply-add each.

    A masked word is a tiny float32 as it stands, and the scale is made larger to meet it. FP4's bits are first
    moved, as in `unpack`.
    """
    blocks, steps = len(stored) // 64, stored.shape[1] // 8
    result = plgpu.ShapeDtypeStruct((len(stored), 16 * steps), jnp.float32, PRODUCT)
    sizes = [PRODUCT_UNIT / 2.0 ** (-126 if fp4 else 4 * i - 149) for i in range(4)]
    moved = "mul.lo.u32 level, level, {}; and.b32 level, level, 0x81c00000;" * fp4
    levels = (f"and.b32 level, own, {15 << 4 * i}; {moved.format((1 << 28 | 1 << 22) >> 4 * i)}" for i in range(4))
    each = (f"{level} fma.rn.f32 ${i}, level, ${7 + i}, $11;" for i, level in enumerate(levels))
    ptx = f"{{ .reg .b32 own, level; prmt.b32 own, $4, $5, $6; {' '.join(each)} }}"

    @plgpu.inline_mgpu(arg_types=(_BY_QUAD, jax.tree.map(lambda _: _BY_FEATURE, groups)), return_type=result)
    def weights(_: Any, stored: mgpu.FragmentedArray, groups: list[list[Any]]) -> mgpu.FragmentedArray:
        f32, pair = ir.F32Type.get(), ir.VectorType.get((2,), ir.F32Type.get())
        selector = addresses.value((addresses.thread() & 3) * 0x11 + 0x40)  # The lane's byte of each of two words.
        factors = [
            [*(scales * size for size in sizes), offsets[0] * PRODUCT_UNIT if offsets else scales * 0]
            for scales, *offsets in groups
        ]
        out = mgpu.FragmentedArray.splat(mgpu.c(0, f32), result.shape, PRODUCT.to_mgpu())
        pairs, chunks = out.registers.reshape(blocks, steps, 2, 2), stored.registers.reshape(blocks, -1, 2)
        for block, step, half in np.ndindex(blocks, steps, 2):
            words = widen.words(chunks[block, step // 2, half])[2 * (step % 2) :][:2]
            own = [factor.registers.flat[2 * block + half] for factor in factors[step * len(groups) // steps]]
            floats = mgpu_utils.inline_ptx(
                ptx, *words, selector, *(vector.extract(n, [], [0]) for n in own), result_types=[f32] * 4
            )
            pairs[block, step, :, half] = [vector.from_elements(pair, floats[i : i + 2]) for i in (0, 2)]
        return out

    return weights(stored, groups)
