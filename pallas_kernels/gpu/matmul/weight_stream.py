"""Some rows of one or two matrices times several tokens, streamed through stages in shared memory.

The weights are the tensor cores' 64-row operand, so products come out as `[features, rows]`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.gpu import card, copies, layouts, tensor_cores
from pallas_kernels.gpu.copies import Copy
from pallas_kernels.gpu.layouts import Layout, Ref
from pallas_kernels.gpu.matmul.quantized_products import (
    WARPS_FEATURES,
    QuantizedTile,
    Unwidened,
    add_widened,
    widened_unit,
)
from pallas_kernels.gpu.matmul.row_bands import Bands
from pallas_kernels.gpu.matmul.tiling import Cut
from pallas_kernels.gpu.tensor_cores import BY_ROW, SWIZZLE, Sum, operand_buffer
from pallas_kernels.gpu.tiles import ROW_GROUP, TILE_ROWS


def _stay_unwidened(cut: Cut, rows: int, dtype: DTypeLike) -> bool:
    """With more rows `mma.sync` would be the limit, and widened weights can go through the faster `wgmma`."""
    has_whole_chunks = bool(cut.scaling) and not cut.halved
    return has_whole_chunks and rows <= (16 if card.current().has_wgmma else 32) and dtype == jnp.bfloat16


def _tokens_swizzle(cut: Cut, rows: int, dtype: DTypeLike) -> int:
    """Beside unwidened levels, the four lanes of a row read 64 bytes of it."""
    return 64 if _stay_unwidened(cut, rows, dtype) else SWIZZLE


def _weights_swizzle(cut: Cut, stored: int) -> int:
    return math.gcd(stored * cut.dtype.itemsize, SWIZZLE)


def tokens_buffer(shape: tuple[int, ...], dtype: DTypeLike, cut: Cut) -> Ref:
    """For `[..., rows, channels]`."""
    return operand_buffer(shape, dtype, _tokens_swizzle(cut, shape[-2], dtype))


def tokens_layout(tokens_smem: Ref, cut: Cut) -> Layout:
    """For storing to such a buffer, as `BY_ROW`."""
    is_narrow = _stay_unwidened(cut, tokens_smem.shape[-2], tokens_smem.dtype)
    return layouts.tiled(warps=[4, 1], lanes=[2, 16], vector=2) if is_narrow else BY_ROW


class StreamBuffers(NamedTuple):
    """The stream's shared memory."""

    ring: Ref
    """The tiles, `[stages, each matrix's features in turn, stored channels]`; after those, any `Unwidened` sums."""
    landed: Ref
    scaling: Sequence[Ref]
    """The scales and offsets of the whole rows."""
    scaling_landed: Ref

    @staticmethod
    def types(cut: Cut, shape: tuple[int, int, int, int], with_tokens: bool) -> "StreamBuffers":
        """`shape` counts channels. `with_tokens`, each stage also awaits a copy of its part of the tokens."""
        stages, matrices, features, channels = shape
        stored = channels // cut.packing
        tiles = operand_buffer((stages, matrices * features, stored), cut.dtype, _weights_swizzle(cut, stored))
        bands = matrices, features // TILE_ROWS, TILE_ROWS * cut.groups
        scaling = [plgpu.SMEM(bands, dtype) for dtype in cut.scaling]
        return StreamBuffers(
            ring=plgpu.RefUnion(tiles, plgpu.SMEM((WARPS_FEATURES, ROW_GROUP), jnp.float32)) if scaling else [tiles],
            landed=plgpu.Barrier(num_barriers=stages, num_arrivals=matrices + with_tokens),
            scaling=scaling,
            scaling_landed=plgpu.Barrier(num_arrivals=matrices * len(scaling)) if scaling else None,
        )

    @property
    def tiles(self) -> Ref:
        return next(iter(self.ring))


class WeightStream(NamedTuple):
    matrices: Sequence[Bands]
    block: jax.Array
    """Which run of as many features as a tile has."""
    first_tile: jax.Array | int
    tiles: int
    smem: StreamBuffers
    x_gmem: Ref
    """`[rows, channels]`, or None if `x_smem` is not a ring but holds the channels of all these tiles."""
    x_smem: Ref
    fetch: Callable[[Copy, Ref], None]
    """For the weights."""

    def start(self) -> None:
        for i, matrix in enumerate(self.matrices):
            for gmem, smem in zip(matrix.scaling, self.smem.scaling, strict=True):
                bands = pl.ds(self.block * smem.shape[1], smem.shape[1])
                copies.fetch(Copy(gmem.at[bands], smem.at[i]), self.smem.scaling_landed, zeros=False)
        pl.loop(0, self._stages)(self._fetch)

    def products(self) -> list[jax.Array]:
        """One for each matrix."""
        rows, features = self.x_smem.shape[-2], self._features
        if self._cut.scaling:
            plgpu.barrier_wait(self.smem.scaling_landed)
        if _stay_unwidened(self._cut, rows, self.x_smem.dtype):
            way, (_, parts_smem) = Unwidened(*self.smem.tiles.shape[1:]), self.smem.ring
            return way.totals(self._each_tile(way.add, way.zeros(rows)), features, parts_smem)

        def add_all(*sums: Sum) -> list[jax.Array]:
            add = functools.partial(add_widened, features) if self._cut.scaling else self._add_weights
            unit = widened_unit(self._cut, self.x_smem.dtype)
            return [each.total() * (1 / unit) for each in self._each_tile(add, list(sums))]

        return tensor_cores.accumulate(add_all, *[(int(each.size), rows) for each in features])

    def _add_weights(self, sums: Sequence[Sum], tile: Ref, x_smem: Ref) -> list[Sum]:
        sums = [s.plus(tile.at[own], x_smem, transposed=True) for s, own in zip(sums, self._features, strict=True)]
        if self._stages < self.tiles:
            tensor_cores.wait()
        return sums

    def _each_tile(self, add: Callable[[Any, Any, Ref], Any], sums: Any) -> Any:
        def add_tile(step: jax.Array, sums: Any) -> Any:
            stage, first_channel = lax.rem(step, self._stages), (self.first_tile + step) * self._channels
            tile = self.smem.tiles.at[stage]
            if self._cut.scaling:
                tile = QuantizedTile(self._cut, tile, self.smem.scaling, first_channel)
            part = (slice(None), pl.ds(step * self._channels, self._channels)) if self.x_gmem is None else stage
            plgpu.barrier_wait(self.smem.landed.at[stage])
            sums = add(sums, tile, self.x_smem.at[part])
            if self._stages < self.tiles:
                pl.when(step + self._stages < self.tiles)(lambda: self._fetch(step + self._stages))
            return sums

        return lax.fori_loop(0, self.tiles, add_tile, sums)

    def _fetch(self, step: jax.Array) -> None:
        tile, stage, stored = self.first_tile + step, lax.rem(step, self._stages), self.smem.tiles.shape[2]
        landed = self.smem.landed.at[stage]
        for matrix, own in zip(self.matrices, self._features, strict=True):
            source = matrix.values.at[pl.ds(self.block * own.size, own.size), pl.ds(tile * stored, stored)]
            self.fetch(Copy(source, self.smem.tiles.at[stage, own], _weights_swizzle(self._cut, stored)), landed)
        if self.x_gmem is not None:
            source = self.x_gmem.at[:, pl.ds(tile * self._channels, self._channels)]
            swizzle = _tokens_swizzle(self._cut, source.shape[0], source.dtype)
            copies.fetch(Copy(source, self.x_smem.at[stage], swizzle), landed)

    @property
    def _cut(self) -> Cut:
        return self.matrices[0].cut

    @property
    def _stages(self) -> int:
        return self.smem.tiles.shape[0]

    @property
    def _channels(self) -> int:
        return self.smem.tiles.shape[2] * self._cut.packing

    @property
    def _features(self) -> list[pl.Slice]:
        """Each matrix's rows of a tile."""
        size = self.smem.tiles.shape[1] // len(self.matrices)
        return [pl.ds(i * size, size) for i in range(len(self.matrices))]
