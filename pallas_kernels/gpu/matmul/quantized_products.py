"""A tile of levels, `[features, stored]`, times several tokens, `[rows, channels]`, in one of two ways."""

import functools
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
from pallas_kernels.gpu.layouts import WARPS, Layout, Ref
from pallas_kernels.gpu.matmul import unpack
from pallas_kernels.gpu.matmul.tiling import Cut
from pallas_kernels.gpu.matmul.unpack import PRODUCT_UNIT, PackedWord
from pallas_kernels.gpu.tensor_cores import PRODUCT, Sum
from pallas_kernels.gpu.tiles import CHUNK_BYTES, ROW_GROUP

WARPS_FEATURES = 64 * WARPS
"""The most features that the warps have together. More would not fit their registers."""

_MOST_PIECE_CHANNELS = 128
_MOST_PIECE_WEIGHTS = 64 * _MOST_PIECE_CHANNELS
_MINUS_ZEROS = 0x80008000
_BY_FEATURE = PRODUCT.reduce(1)
_BY_QUAD = layouts.of_tiles(((64, 16), (16, 16), (8, 16), (16,)), (-7,), (-3, plgpu.Replicated(4)))
"""`PRODUCT`'s rows, of which each of a row's four lanes has every byte."""


class QuantizedTile(NamedTuple):
    cut: Cut
    levels_smem: Ref
    """The features of one matrix, and below them those of any other."""
    scaling_smem: Sequence[Ref]
    """The scales and offsets of the whole rows."""
    first_channel: jax.Array

    def stored(self, features: pl.Slice, start: int, channels: int, layout: Layout) -> jax.Array:
        """A swizzled ref cannot be cut so finely, but the compiler drops the loads that go unused."""
        start, size = start // self.cut.packing, channels // self.cut.packing
        whole = math.gcd(self.levels_smem.shape[1], 128)
        slab = layouts.load(self.levels_smem.at[features, pl.ds(start - start % whole, whole)], layout)
        return slab[:, start % whole : start % whole + size]

    def scaling(self, features: jax.Array, channel: jax.Array | int, layout: Layout) -> list[jax.Array]:
        """Of each of these features, for the group that has this channel of the tile."""
        places = features * self.cut.groups + lax.div(self.first_channel + channel, self.cut.group_size)
        return [layouts.gather(ref.reshape(-1), places, layout).astype(jnp.float32) for ref in self.scaling_smem]


def _spread(scaling: list[jax.Array], columns: int, layout: Layout) -> list[jax.Array]:
    return [layouts.spread(each, [0], (len(each), columns), layout) for each in scaling]


class Unwidened(NamedTuple):
    """For a few tokens of bfloat16: the levels as they are, through `unpack`.

    Preparing a token takes more instructions than unpacking a feature. So a warp takes many features, in a part of
    the channels. Each part has sums of its own, one below the other, which count in `PRODUCT_UNIT`.
    """

    features: int
    """Of a tile."""
    stored: int

    def zeros(self, rows: int) -> jax.Array:
        return layouts.full((self._parts * self.features, rows), 0, self._sums)

    def add(self, sums: jax.Array, tile: QuantizedTile, x_smem: Ref) -> jax.Array:
        cut, (rows, channels), by_feature = tile.cut, x_smem.shape, self._sums.reduce(1)
        word, own = PackedWord.of(cut), channels // self._parts
        levels, x = layouts.load(tile.levels_smem, self._levels), layouts.load(x_smem, self._tokens(cut))
        place = plgpu.broadcasted_iota(jnp.int32, (len(sums),), 0, layout=by_feature)
        feature, part = place & self.features - 1, place >> self.features.bit_length() - 1
        size = math.gcd(own, cut.group_size, _MOST_PIECE_CHANNELS)
        for start in range(0, own, size):
            scaling = _spread(tile.scaling(feature, part * own + start, by_feature), rows, self._sums)
            products, x_sums = self._dots(levels, x, start, size, cut)
            sums = word.scaled(products, x_sums, scaling, onto=sums)
        return sums

    def totals(self, sums: jax.Array, matrices: Sequence[pl.Slice], parts_smem: Ref) -> list[jax.Array]:
        """A `PRODUCT` for each of these runs of features. The parts meet in `[WARPS_FEATURES, ROW_GROUP]`."""

        def added(features: pl.Slice) -> jax.Array:
            starts = range(features.start, len(sums), self.features)
            parts = (layouts.load(parts_smem.at[pl.ds(start, features.size)], PRODUCT) for start in starts)
            return functools.reduce(jnp.add, parts) * (1 / PRODUCT_UNIT)

        groups = []
        for first in range(0, sums.shape[1], ROW_GROUP):
            layouts.store(parts_smem.at[: len(sums)], sums[:, first : first + ROW_GROUP])
            groups.append([*map(added, matrices)])
        return [_side_by_side(each) for each in zip(*groups, strict=True)]

    def _dots(self, levels: jax.Array, x: jax.Array, start: int, size: int, cut: Cut) -> list[jax.Array]:
        """Over these of each part's channels: `levels` times `x`, and ones times `x`."""
        word, per_chunk = PackedWord.of(cut), CHUNK_BYTES * cut.packing
        chunks, bands = slice(start // per_chunk, (start + size) // per_chunk), self._warp_features // 16
        result = plgpu.ShapeDtypeStruct((self._parts * self.features, len(x)), jnp.float32, self._sums)

        @plgpu.inline_mgpu(arg_types=(self._levels, self._tokens(cut)), return_type=[result] * 2)
        def dots(_: Any, levels: mgpu.FragmentedArray, x: mgpu.FragmentedArray) -> list[mgpu.FragmentedArray]:
            f32, pair = ir.F32Type.get(), ir.VectorType.get((2,), ir.F32Type.get())
            runs = x.registers.reshape(x.shape[0] // ROW_GROUP, -1)[:, chunks]
            tokens = [[_in_pairs(run, word) for run in group] for group in runs]

            def product(words: np.ndarray) -> mgpu.FragmentedArray:
                """Of `[bands of 16 features, chunks, 2]`. A single band stands for all."""
                out = mgpu.FragmentedArray.splat(mgpu.c(0, f32), result.shape, self._sums.to_mgpu())
                for pairs, group in zip(out.registers.reshape(len(tokens), bands, 2), tokens, strict=True):
                    sums = [word.dot(list(zip(band, group, strict=True))) for band in words]
                    pairs[:] = [[vector.from_elements(pair, four[i : i + 2]) for i in (0, 2)] for four in sums]
                return out

            words = np.array([widen.words(register)[0] for register in levels.registers.flat], object)
            words = words.reshape(bands, 2, -1)[..., chunks].swapaxes(1, 2)
            return [product(words), product(np.full(words[:1].shape, unpack.constant(word.ones), object))]

        return dots(levels, x)

    @property
    def _parts(self) -> int:
        return min(WARPS_FEATURES // self.features, self.stored // CHUNK_BYTES)

    @property
    def _warp_features(self) -> int:
        return self._parts * self.features // WARPS

    @property
    def _sums(self) -> Layout:
        own = self._warp_features
        return layouts.of_tiles(((WARPS * own, 8), (own, 8), (8, 8), (2,)), (-7,), (-3, -2))

    @property
    def _levels(self) -> Layout:
        """In each 8 features, a feature's four lanes take turns with words."""
        tiles = (self.features, self.stored), (self._warp_features, self.stored // self._parts), (8, 16), (4,)
        return layouts.of_tiles(tiles, (-6, -7), (-3, -2))

    def _tokens(self, cut: Cut) -> Layout:
        """The same for the channels of those words."""
        channels, run = self.stored * cut.packing, 4 * cut.packing
        tiles = (8, channels), (8, channels // self._parts), (8, 4 * run), (run,)
        return layouts.of_tiles(tiles, (-6, plgpu.Replicated(WARPS // self._parts)), (-3, -2))


def _side_by_side(parts: Sequence[jax.Array]) -> jax.Array:
    return jnp.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]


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


def add_widened(matrices: Sequence[pl.Slice], sums: Sequence[Sum], tile: QuantizedTile, x_smem: Ref) -> list[Sum]:
    """Makes weights of the levels, in registers. A piece is made while the last one is multiplied."""
    sums, size = list(sums), math.gcd(x_smem.shape[1], _MOST_PIECE_WEIGHTS // matrices[0].size)
    for start in range(0, x_smem.shape[1], size):
        for i, features in enumerate(matrices):
            weights = _weights(tile, features, start, size, x_smem.dtype)
            sums[i] = sums[i].plus(weights, x_smem.at[:, pl.ds(start, size)], transposed=True)
            tensor_cores.wait(pending=1)
    tensor_cores.wait()  # The next tile's weights would overwrite the registers that are being read.
    return sums


def _weights(tile: QuantizedTile, features: pl.Slice, start: int, channels: int, dtype: DTypeLike) -> jax.Array:
    size, stored = math.gcd(channels, tile.cut.group_size), functools.partial(tile.stored, features, start, channels)
    each = features.start + plgpu.broadcasted_iota(jnp.int32, (int(features.size),), 0, layout=_BY_FEATURE)
    groups = [tile.scaling(each, first, _BY_FEATURE) for first in range(start, start + channels, size)]
    if tile.cut.packing == 2:
        weights = _of_nibbles(stored(_BY_QUAD), groups, tile.cut.fp4)
        return (weights * (1 / PRODUCT_UNIT) if widened_unit(tile.cut, dtype) == 1 else weights).astype(dtype)
    if card.current().version < (9, 0):
        levels = widen.widen_pairs(stored(PRODUCT), PRODUCT)
    else:  # From Hopper on, Mosaic has a fast way from 8 bits to 16, though none to 32.
        between = jnp.bfloat16 if tile.cut.dtype == jnp.int8 else jnp.float16
        levels = stored(PRODUCT).astype(between).astype(jnp.float32)
    parts = []
    for i, scaling in enumerate(groups):
        scales, *offsets = _spread(scaling, size, PRODUCT)
        parts.append(sum(offsets, levels[:, i * size : (i + 1) * size] * scales))
    return _side_by_side(parts).astype(dtype)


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
