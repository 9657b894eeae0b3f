"""The projection of a single row on Hopper: the megakernel's `Projection` as a launch of its own."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import device, tiles
from pallas_kernels.hopper import layouts, projection
from pallas_kernels.hopper.layouts import Ref
from pallas_kernels.hopper.projection import ROWS, Projection
from pallas_kernels.hopper.ring import Ring

_MOST_SLOTS = 6


def project(
    x: jax.Array,
    weights: jax.Array,
    layer: jax.Array | None,
    *,
    gain: jax.Array | None,
    eps: float,
    bias: jax.Array | None,
    gate: jax.Array | None,
    residual: jax.Array | None,
    out_dtype: jnp.dtype,
) -> jax.Array:
    _, rows, columns = weights.shape
    # A power of two divides a model's sizes evenly, and 128 of an H100's 132 multiprocessors saturate its memory.
    blocks = min(rows // tiles.TILE_ROWS, 1 << device.multiprocessors().bit_length() - 1)
    slots = min(_MOST_SLOTS, 2 + 4 * (tiles.MOST_COLUMNS - columns) // tiles.TILE_BYTES)
    matrices = [projection.in_boxes(matrix) for matrix in (gate, weights) if matrix is not None]
    return plgpu.kernel(
        functools.partial(_matvec, blocks, eps),
        out_type=jax.ShapeDtypeStruct((1, rows), out_dtype),
        scratch_types=[
            projection.tile_slots(slots, weights.dtype),
            projection.vector_buffer(columns, weights.dtype),
            projection.squares_buffer(),
            Ring.barriers(slots, copies=1),
        ],
        grid=(blocks,),
        grid_names=("block",),
        num_threads=2,
        thread_name="role",
        compiler_params=layouts.COMPILER_PARAMS,
        kernel_name="matvec",
    )(x, matrices, None if layer is None else layer[None], gain, bias, residual)


def _matvec(
    blocks: int,
    eps: float,
    x_gmem: Ref,
    matrices_gmem: list[Ref],
    layer_gmem: Ref | None,
    gain_gmem: Ref | None,
    bias_gmem: Ref | None,
    residual_gmem: Ref | None,
    out_gmem: Ref,
    tiles_smem: Ref,
    vector_smem: Ref,
    squares_smem: Ref,
    barriers: list[Ref],
) -> None:
    layer = 0 if layer_gmem is None else layer_gmem[0]
    block = lax.axis_index("block")

    def share() -> Projection:
        return Projection([matrix.at[layer] for matrix in matrices_gmem], block, blocks, Ring(barriers), tiles_smem)

    def finish(rows: pl.Slice, *products: jax.Array) -> None:
        out = products[-1]
        if bias_gmem is not None:
            out += layouts.load_float32(bias_gmem.at[layer, rows], ROWS)
        if len(products) == 2:
            out = projection.swiglu(products[0], out)
        if residual_gmem is not None:
            out += layouts.load(residual_gmem.at[0, rows], ROWS)
        out_gmem[0, rows] = out.astype(out_gmem.dtype)

    @pl.when(lax.axis_index("role") == 0)
    def _produce() -> None:
        mine = share()
        mine.fetch()
        mine.ring.drain()

    @pl.when(lax.axis_index("role") == 1)
    def _consume() -> None:
        layout = layouts.flat(x_gmem.shape[1])
        x = layouts.load_float32(x_gmem.at[0], layout)
        if gain_gmem is None:
            vector_smem[: x.size] = x
            vector = projection.Vector(vector_smem)
        else:
            gain = layouts.load(gain_gmem.at[layer], layout)
            vector = projection.stage_normed(x, gain, eps, vector_smem, squares_smem)
        share().multiply(vector, finish)
