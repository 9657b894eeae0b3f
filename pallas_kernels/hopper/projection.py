"""Matrix times vector on the CUDA cores, with the matrix streamed through a `Ring`.

Blocks take bands of 8 rows in turn. A warp holds whole rows, so a row's sum never leaves it.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.common.tiles import SQUARES, TILE_ROWS, in_whole_tiles, tile_columns
from pallas_kernels.hopper import layouts
from pallas_kernels.hopper.layouts import LANES, WARPS, Ref
from pallas_kernels.hopper.ring import Ring, share

_VECTOR = 4
_STEP = LANES * _VECTOR
_TILE = layouts.tiled(warps=[WARPS, 1, 1], lanes=[1, 1, LANES], vector=_VECTOR)  # [rows, steps, _STEP]
_SUMS = _TILE.reduce(1)
ROWS = _SUMS.reduce(1)
"""The layout of a band's results."""

_TMA_BOX_WIDTH = 256


def tile_slots(slots: int, dtype: DTypeLike) -> Ref:
    return plgpu.SMEM((slots, TILE_ROWS, tile_columns(dtype)), dtype)


def vector_buffer(columns: int, dtype: DTypeLike) -> Ref:
    """Room for a vector that multiplies weights of `dtype`, in whole tiles."""
    return plgpu.SMEM((in_whole_tiles(columns, dtype),), jnp.float32)


def squares_buffer() -> Ref:
    return plgpu.SMEM((SQUARES,), jnp.float32)


def in_boxes(weights: jax.Array) -> jax.Array:
    """Views `[..., columns]` as `[..., boxes, width]`, because the copy engine takes at most 256 along an axis."""
    return weights.reshape(*weights.shape[:-1], -1, math.gcd(weights.shape[-1], _TMA_BOX_WIDTH))


class Vector(NamedTuple):
    """What a projection multiplies: the values in shared memory, times what `scale` computes."""

    smem: Ref
    scale: Callable[[], jax.Array | float] = lambda: 1.0
    is_padded: bool = False
    """Whether `smem` is finite to the end of the last tile. If not, the projection fills that part with zeros."""


def stage_normed(x: jax.Array, gain: jax.Array, eps: float, vector_smem: Ref, squares_smem: Ref) -> Vector:
    """RMSNorm of a `flat` vector. Its sum across the warpgroup is slow, so it is left to run beside the rows' sums."""
    width = layouts.flat(x.size).to_mgpu().base_tile_shape[0]
    vector_smem[: x.size] = x * gain.astype(jnp.float32)
    squares_smem[:width] = sum(jnp.square(x[at : at + width]) for at in range(0, x.size, width))

    def scale() -> jax.Array:
        in_each_warp = layouts.tiled([1], [LANES], math.gcd(width // LANES, _VECTOR))
        return lax.rsqrt(layouts.load(squares_smem.at[:width], in_each_warp).sum() * (1 / x.size) + eps)

    return Vector(vector_smem, scale)


def swiglu(gate: jax.Array, up: jax.Array | float) -> jax.Array:
    return gate * layouts.sigmoid(gate) * up


@dataclasses.dataclass(frozen=True)
class Projection:
    """One block's share of the products of some matrices of one shape, each `in_boxes`, with one vector."""

    matrices_gmem: Sequence[Ref]
    block: jax.Array
    blocks: int
    ring: Ring
    tiles_smem: Ref

    def fetch(self) -> None:
        """The producer's half."""
        width = self.matrices_gmem[0].shape[2]
        boxes = self._tile_columns // width

        def fetch_tile(band_gmem: Ref, column: jax.Array) -> None:
            source = band_gmem.at[:, pl.ds(column * boxes, boxes)]  # Past the last column, zeros are filled in.
            self.ring.fill(lambda slot: [(source, self.tiles_smem.at[slot].reshape(source.shape))])

        def band(rows: pl.Slice) -> None:
            for matrix in self.matrices_gmem:
                self.ring.each(self._column_tiles, functools.partial(fetch_tile, matrix.at[rows]))

        self.each_band(band)

    def multiply(self, vector: Vector, finish: Callable[..., None]) -> None:
        """The consumer's half. For each band, calls `finish(rows, *products)` with a product for each matrix."""
        if not vector.is_padded and (padding := self.padded_columns - self._columns):
            vector.smem[pl.ds(self._columns, padding)] = layouts.full([padding], 0, layouts.flat(padding))
        shape = (TILE_ROWS, self._tile_columns // _STEP, _STEP)

        def vector_part(column: jax.Array | int) -> jax.Array:
            part = vector.smem.at[pl.ds(column * self._tile_columns, self._tile_columns)]
            return layouts.spread(layouts.load(part.reshape(shape[1:]), _TILE.reduce(0)), (1, 2), shape, _TILE)

        in_registers = vector_part(0) if self._column_tiles == 1 else None

        def add_tile(column: jax.Array, sums: jax.Array) -> jax.Array:
            x = vector_part(column) if in_registers is None else in_registers
            with self.ring.take() as slot:
                return sums + (layouts.load_float32(self.tiles_smem.at[slot].reshape(shape), _TILE) * x).sum(axis=1)

        def band(rows: pl.Slice) -> None:
            zeros = layouts.full((TILE_ROWS, _STEP), 0, _SUMS)
            by_lane = [self.ring.loop(self._column_tiles, add_tile, zeros) for _ in self.matrices_gmem]
            scale = vector.scale()
            finish(rows, *(sums.sum(axis=1) * scale for sums in by_lane))

        self.each_band(band)

    def each_band(self, body: Callable[[pl.Slice], None]) -> None:
        bands = share(self.matrices_gmem[0].shape[0] // TILE_ROWS, self.block, self.blocks)
        self.ring.each(bands, lambda turn: body(pl.ds((turn * self.blocks + self.block) * TILE_ROWS, TILE_ROWS)))

    @property
    def padded_columns(self) -> int:
        return self._column_tiles * self._tile_columns

    @property
    def _columns(self) -> int:
        return math.prod(self.matrices_gmem[0].shape[1:])

    @property
    def _tile_columns(self) -> int:
        return self.tiles_smem.shape[-1]

    @property
    def _column_tiles(self) -> int:
        return pl.cdiv(self._columns, self._tile_columns)
