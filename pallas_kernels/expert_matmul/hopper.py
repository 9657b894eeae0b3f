"""Blocks of rows, each times its own expert's matrix, on Hopper.

The weights are the tensor cores' 64-row operand, so a block may have as few as 8 rows. Neighbours in the grid have the
same rows or the same expert, and find them in L2.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.common import routing
from pallas_kernels.common.matrix import Matrix
from pallas_kernels.common.tiles import EXPERT_WEIGHT_ROWS
from pallas_kernels.hopper import layouts
from pallas_kernels.hopper.bands import Bands
from pallas_kernels.hopper.layouts import Ref
from pallas_kernels.hopper.projection import swiglu
from pallas_kernels.hopper.tensor_cores import operand_buffer
from pallas_kernels.hopper.weight_operand import WeightBuffers, WeightOperand

_BLOCK_ROWS = (8, 16, 32, 64, 128)
_RING_BYTES = 108 * 1024
"""Two rings fit on a multiprocessor, so that one streams while the other starts or ends."""


def run_experts(x: Array, chosen: Array, gate: Matrix, up: Matrix, down: Matrix) -> Array:
    """The matrices are one layer's of their stacks."""
    experts, [layer] = up.shape[0], up.index
    rows = next((rows for rows in _BLOCK_ROWS if rows * experts >= chosen.size), _BLOCK_ROWS[-1])
    blocks = routing.in_blocks(chosen, experts, rows)
    project = functools.partial(_project_blocks, layer=jnp.int32(layer), owners=blocks.owners, used=blocks.used)
    activations = project(x[blocks.tokens], (up, gate), x.dtype)
    return project(activations, (down,), jnp.float32).reshape(-1, x.shape[1])[blocks.places]


def _project_blocks(
    x: Array, matrices: tuple[Matrix, ...], out_dtype: DTypeLike, *, layer: Array, owners: Array, used: Array
) -> Array:
    """A second matrix is the first one's gate. Only the first `used` blocks of the result mean anything."""
    (blocks, rows, channels), outputs = x.shape, matrices[0].shape[1]
    stacks = [Bands.of(dataclasses.replace(matrix, index=())) for matrix in matrices]
    cut = stacks[0].cut
    features = EXPERT_WEIGHT_ROWS // len(matrices)
    tile_channels = math.gcd(channels, (256 if rows <= 16 else 128) * channels // cut.row_bytes)
    stage_bytes = (EXPERT_WEIGHT_ROWS * cut.row_bytes // channels + 2 * rows) * tile_channels
    stages = min(max(2, (_RING_BYTES - cut.bytes_of_numbers(EXPERT_WEIGHT_ROWS)) // stage_bytes), channels // tile_channels)
    return plgpu.kernel(
        _if_used,
        out_type=jax.ShapeDtypeStruct((blocks, rows, outputs), out_dtype),
        scratch_types=[
            WeightBuffers.types(stacks, stages, features, tile_channels),
            operand_buffer((stages, rows, tile_channels), x.dtype),
            plgpu.Barrier(num_barriers=stages, num_arrivals=len(matrices) + 1),
        ],
        grid=(blocks * outputs // features,),
        grid_names=("job",),
        compiler_params=layouts.COMPILER_PARAMS,
        kernel_name="expert_matmul",
    )(x, stacks, layer[None], owners, used[None])


def _if_used(
    x_gmem: Ref,
    stacks: list[Bands],
    layer_gmem: Ref,
    owners_gmem: Ref,
    used_gmem: Ref,
    out_gmem: Ref,
    weights_smem: WeightBuffers,
    x_smem: Ref,
    landed: Ref,
) -> None:
    width, job = weights_smem.tiles.shape[2], lax.axis_index("job")
    jobs_each = out_gmem.shape[2] // width
    block, turn = lax.div(job, jobs_each), lax.rem(job, jobs_each)
    weights = WeightOperand([stack.at(layer_gmem[0], owners_gmem[block]) for stack in stacks], turn, weights_smem)
    refs = (x_gmem.at[block], weights, out_gmem.at[block, :, pl.ds(turn * width, width)], x_smem, landed)
    pl.when(block < used_gmem[0])(functools.partial(_project, *refs))


def _project(x_gmem: Ref, weights: WeightOperand, out_gmem: Ref, x_smem: Ref, landed: Ref) -> None:
    stages, rows, tile_channels = x_smem.shape
    steps = x_gmem.shape[1] // tile_channels

    def fetch(step: Array) -> None:
        stage, channels = lax.rem(step, stages), pl.ds(step * tile_channels, tile_channels)
        weights.fetch(step, stage, landed.at[stage], plgpu.copy_gmem_to_smem)
        plgpu.copy_gmem_to_smem(x_gmem.at[:, channels], x_smem.at[stage], landed.at[stage])

    def multiply(*accumulators: Ref) -> list[Array]:
        weights.wait_for_numbers()

        @pl.loop(0, steps)
        def _(step: Array) -> None:
            stage = lax.rem(step, stages)
            plgpu.barrier_wait(landed.at[stage])
            weights.multiply(accumulators, step, stage, x_smem.at[stage])
            plgpu.wgmma_wait(0)
            pl.when(step + stages < steps)(lambda: fetch(step + stages))

        return [accumulator[...] for accumulator in accumulators]

    weights.fetch_numbers()
    pl.loop(0, stages)(fetch)
    out, *gate = pl.run_scoped(multiply, *[plgpu.ACC((out_gmem.shape[1], rows))] * len(weights.matrices))
    out = plgpu.layout_cast(swiglu(gate[0], out) if gate else out, plgpu.Layout.WGMMA_TRANSPOSED)
    out_gmem.transpose((1, 0))[...] = out.astype(out_gmem.dtype)
