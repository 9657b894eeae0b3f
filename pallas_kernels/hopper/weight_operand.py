"""Some rows of one or two matrices as the tensor cores' left operand, streamed through stages in shared memory.

Plain weights are multiplied where they land. Levels pass through the registers, where they become the same weights
as in plain JAX: scaled in float32, and rounded once.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.cut import Cut
from pallas_kernels.common.tiles import TILE_ROWS
from pallas_kernels.hopper import layouts, widen
from pallas_kernels.hopper.bands import Bands
from pallas_kernels.hopper.layouts import Ref
from pallas_kernels.hopper.tensor_cores import PRODUCT, operand_buffer

_MOST_PIECE_CHANNELS = 128
"""A piece is widened while the one before it is multiplied."""
_PAIRS = plgpu.Layout.TILED(plgpu.Tiling(((64, 4), (16, 4), (8, 4), (1,))), (-7,), (-3, -2), -1)
"""`PRODUCT`, with one element for each two that lie side by side."""


class WeightBuffers(NamedTuple):
    tiles: Ref
    """`[stages, matrices, features, stored channels]`"""
    numbers: Sequence[Sequence[Ref]]
    """For each matrix, the scales and offsets of the whole rows."""
    numbers_landed: Ref

    @staticmethod
    def types(matrices: Sequence[Bands], stages: int, features: int, channels: int) -> "WeightBuffers":
        cut, count = matrices[0].cut, len(matrices)
        stored = channels // cut.packing
        tiles = operand_buffer((stages, count, features, stored), cut.dtype, math.gcd(stored * cut.dtype.itemsize, 128))
        numbers = [plgpu.SMEM((features // TILE_ROWS, TILE_ROWS * cut.groups), dtype) for dtype in cut.numbers]
        return WeightBuffers(tiles, [numbers] * count, plgpu.Barrier(num_arrivals=count * len(numbers)) if numbers else None)


class WeightOperand(NamedTuple):
    matrices: Sequence[Bands]
    block: jax.Array
    """Which run of as many features as `smem` holds."""
    smem: WeightBuffers

    def fetch_numbers(self) -> None:
        for matrix, buffers in zip(self.matrices, self.smem.numbers, strict=True):
            for gmem, smem in zip(matrix.numbers, buffers, strict=True):
                bands = pl.ds(self.block * smem.shape[0], smem.shape[0])
                plgpu.copy_gmem_to_smem(gmem.at[bands], smem, self.smem.numbers_landed, oob_mode=plgpu.OOBFillMode.UNDEFINED)

    def wait_for_numbers(self) -> None:
        if self.smem.numbers_landed is not None:
            plgpu.barrier_wait(self.smem.numbers_landed)

    def fetch(self, tile: jax.Array, stage: jax.Array, landed: Ref, copy: Callable[[Ref, Ref, Ref], None]) -> None:
        """`landed` gets an arrival for each matrix."""
        features, width = self.smem.tiles.shape[2:]
        for i, matrix in enumerate(self.matrices):
            source = matrix.values.at[pl.ds(self.block * features, features), pl.ds(tile * width, width)]
            copy(source, self.smem.tiles.at[stage, i], landed)

    def multiply(self, accumulators: Sequence[Ref], tile: jax.Array, stage: jax.Array, x_smem: Ref) -> None:
        """Adds each matrix's tile times `x_smem`, `[rows, channels]`, and may return before that is done."""
        cut, channels = self.matrices[0].cut, x_smem.shape[1]
        if not cut.numbers:
            for i, accumulator in enumerate(accumulators):
                plgpu.wgmma(accumulator, self.smem.tiles.at[stage, i], x_smem.transpose((1, 0)))
            return
        size = math.gcd(channels, _MOST_PIECE_CHANNELS)
        for start in range(0, channels, size):
            for i, accumulator in enumerate(accumulators):
                levels = _levels(cut, self.smem.tiles.at[stage, i], start, size)
                weights = _scaled(cut, levels, self.smem.numbers[i], tile * channels + start)
                plgpu.wgmma(accumulator, weights.astype(x_smem.dtype), x_smem.at[:, pl.ds(start, size)].transpose((1, 0)))
                plgpu.wgmma_wait(1)
        plgpu.wgmma_wait(0)  # The caller's next turn of its loop would overwrite the registers that are being read.


def _levels(cut: Cut, tile_smem: Ref, start: int, size: int) -> jax.Array:
    """Some channels. A swizzled ref cannot be cut so finely, but the compiler drops the loads that go unused."""
    start, size, whole = start // cut.packing, size // cut.packing, math.gcd(tile_smem.shape[1], 128)
    slab = layouts.load(tile_smem.at[:, pl.ds(start - start % whole, whole)], _PAIRS if cut.packing == 2 else PRODUCT)
    stored = slab[:, start % whole : start % whole + size]
    if cut.packing == 2:
        return widen.widen_pairs(stored, _PAIRS, PRODUCT)
    return stored.astype(jnp.bfloat16 if cut.dtype == jnp.int8 else jnp.float16)  # Mosaic has no fast way to 32 bits.


def _scaled(cut: Cut, levels: jax.Array, numbers_smem: Sequence[Ref], first_channel: jax.Array) -> jax.Array:
    (features, channels), group_size = levels.shape, cut.columns // cut.groups
    row = plgpu.broadcasted_iota(jnp.int32, (features,), 0, layout=PRODUCT.reduce(1))

    def scaled(start: int, size: int) -> jax.Array:
        places = row * cut.groups + lax.div(first_channel + start, group_size)
        numbers = (layouts.gather(ref.reshape(-1), places, PRODUCT.reduce(1)) for ref in numbers_smem)
        scales, *offsets = (layouts.spread(n.astype(jnp.float32), [0], (features, size), PRODUCT) for n in numbers)
        return sum(offsets, levels[:, start : start + size].astype(jnp.float32) * scales)

    size = math.gcd(channels, group_size)
    parts = [scaled(start, size) for start in range(0, channels, size)]
    return jnp.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]
