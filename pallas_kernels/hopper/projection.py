"""Matrix times vector on the CUDA cores, with the matrix streamed through a `Ring`.

Blocks take bands of rows in turn. A band is a few tiles high, so that they share the loads of the vector and one
round of shuffles. A warp holds whole rows, so a row's sum never leaves it.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.hopper import layouts
from pallas_kernels.hopper.layouts import LANES, WARPS, Ref
from pallas_kernels.hopper.ring import Ring, share
from pallas_kernels.tiles import TILE_BYTES, TILE_ROWS

_VECTOR = 4
_STEP = LANES * _VECTOR
_TILE = layouts.tiled(warps=[WARPS, 1, 1], lanes=[1, 1, LANES], vector=_VECTOR)  # [rows, steps, _STEP]
_SUMS = _TILE.reduce(1)
ROWS = _SUMS.reduce(1)
"""The layout of a band's results."""

_TALLEST_BAND = 4
_TMA_BOX_WIDTH = 256


def tile_columns(dtype: DTypeLike) -> int:
    return TILE_BYTES // (TILE_ROWS * jnp.dtype(dtype).itemsize)


def tile_slots(slots: int, dtype: DTypeLike) -> Ref:
    return plgpu.SMEM((slots, TILE_ROWS, tile_columns(dtype)), dtype)


def vector_buffer(columns: int, dtype: DTypeLike) -> Ref:
    """Room for a vector that multiplies weights of `dtype`, in whole tiles."""
    return plgpu.SMEM((pl.cdiv(columns, tile_columns(dtype)) * tile_columns(dtype),), jnp.float32)


def in_boxes(weights: jax.Array) -> jax.Array:
    """Views `[..., columns]` as `[..., boxes, width]`, because the copy engine takes at most 256 along an axis."""
    return weights.reshape(*weights.shape[:-1], -1, math.gcd(weights.shape[-1], _TMA_BOX_WIDTH))


def rms_norm(x: jax.Array, gain: jax.Array, eps: float) -> jax.Array:
    return x * lax.rsqrt(jnp.sum(x * x) * (1 / x.size) + eps) * gain.astype(jnp.float32)


def swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return gate / (1 + jnp.exp(-gate)) * up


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

        def fetch_column(rows: pl.Slice, column: jax.Array) -> None:
            for matrix in self.matrices_gmem:
                for tile in range(self._band_tiles):
                    # Past the last column the copy engine fills in zeros.
                    source = matrix.at[pl.ds(rows.start + tile * TILE_ROWS, TILE_ROWS), pl.ds(column * boxes, boxes)]
                    self.ring.fill(
                        lambda slot, source=source: [(source, self.tiles_smem.at[slot].reshape(source.shape))]
                    )  # type: ignore[misc]

        self.each_band(lambda rows: self.ring.each(self._column_tiles, lambda column: fetch_column(rows, column)))

    def multiply(self, vector_smem: Ref, finish: Callable[..., None]) -> None:
        """The consumer's half. For each band, calls `finish(rows, *products)` with a product for each matrix."""
        if padding := self._column_tiles * self._tile_columns - self.columns:
            vector_smem[pl.ds(self.columns, padding)] = layouts.full([padding], 0, layouts.flat(padding))
        shape = (TILE_ROWS, self._tile_columns // _STEP, _STEP)

        def add_column(column: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            part = vector_smem.at[pl.ds(column * self._tile_columns, self._tile_columns)]
            x = layouts.spread(layouts.load(part.reshape(shape[1:]), _TILE.reduce(0)), (1, 2), shape, _TILE)
            return [total + (self._take_tile(shape) * x).sum(axis=1) for total in sums]

        def band(rows: pl.Slice) -> None:
            tiles = self._band_tiles
            zeros = [layouts.full((TILE_ROWS, _STEP), 0, _SUMS)] * (tiles * len(self.matrices_gmem))
            sums = self.ring.loop(self._column_tiles, add_column, zeros)
            finish(rows, *(jnp.concatenate(sums[at : at + tiles]).sum(axis=1) for at in range(0, len(sums), tiles)))

        self.each_band(band)

    def each_band(self, body: Callable[[pl.Slice], None]) -> None:
        height = self._band_tiles * TILE_ROWS
        bands = share(self.rows // height, self.block, self.blocks)
        self.ring.each(bands, lambda turn: body(pl.ds((turn * self.blocks + self.block) * height, height)))

    @property
    def rows(self) -> int:
        return self.matrices_gmem[0].shape[0]

    @property
    def columns(self) -> int:
        return math.prod(self.matrices_gmem[0].shape[1:])

    @property
    def _tile_columns(self) -> int:
        return self.tiles_smem.shape[-1]

    @property
    def _column_tiles(self) -> int:
        return pl.cdiv(self.columns, self._tile_columns)

    @property
    def _band_tiles(self) -> int:
        """The tallest band that leaves no block idle and gives the busiest one the least to do."""
        tiles = self.rows // TILE_ROWS
        heights = [h for h in range(_TALLEST_BAND, 0, -1) if tiles % h == 0 and tiles // h >= self.blocks]
        return min(heights, key=lambda height: pl.cdiv(tiles // height, self.blocks) * height)

    def _take_tile(self, shape: tuple[int, ...]) -> jax.Array:
        with self.ring.take() as slot:
            return layouts.load_float32(self.tiles_smem.at[slot].reshape(shape), _TILE)
