"""Blocks of rows, each times its own expert's matrix.

The weights are the tensor cores' large operand, so a block may have as few as 8 rows. Neighbours in the grid have the
same rows or the same expert, and find them in L2.
"""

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
from pallas_kernels.expert_matmul.scatter import scatter
from pallas_kernels.gpu import card, copies, layouts, tensor_cores
from pallas_kernels.gpu.layouts import Ref
from pallas_kernels.gpu.matmul.projection import swiglu
from pallas_kernels.gpu.matmul.row_bands import Bands
from pallas_kernels.gpu.matmul.tiling import Cut
from pallas_kernels.gpu.matmul.weight_stream import StreamBuffers, WeightStream, tokens_buffer
from pallas_kernels.gpu.tiles import EXPERT_WEIGHT_ROWS

_BLOCK_ROWS = (8, 16, 32, 64, 128)


def run_experts(
    x: Array,
    chosen: Array,
    gate: Matrix,
    up: Matrix,
    down: Matrix,
    layer: Array,
    gain: Array | None,
    eps: float,
    dtype: DTypeLike,
) -> Array:
    _, experts, _, hidden = up.shape
    rows = _block_rows(chosen.size, experts)
    owners, places, used = routing.in_blocks(chosen, experts, rows)
    project = functools.partial(_project_blocks, layer=layer, owners=owners, used=used)
    blocks = scatter(x, places, layer, gain, eps, jax.ShapeDtypeStruct((len(owners) * rows, hidden), dtype))
    activations = project(blocks.reshape(-1, rows, hidden), (up, gate), dtype)
    out = project(activations, (down,), dtype if dtype == jnp.bfloat16 else jnp.float32)  # float16 could overflow.
    return (
        out.reshape(-1, hidden)
        .at[places]
        .get(mode="promise_in_bounds", wrap_negative_indices=False)
        .astype(jnp.float32)
    )


def _block_rows(choices: int, experts: int) -> int:
    return next((rows for rows in _BLOCK_ROWS if rows * experts >= choices), _BLOCK_ROWS[-1])


def _project_blocks(
    x: Array, matrices: tuple[Matrix, ...], out_dtype: DTypeLike, *, layer: Array, owners: Array, used: Array
) -> Array:
    """A second matrix is the first one's gate. Only the first `used` blocks of the result mean anything."""
    (blocks, rows, _), outputs = x.shape, matrices[0].shape[2]
    stacks = [Bands.of(matrix) for matrix in matrices]
    cut = stacks[0].cut
    features = EXPERT_WEIGHT_ROWS // len(matrices)
    stages, tile_channels = _ring(cut, rows)
    return plgpu.kernel(
        _if_used,
        out_type=jax.ShapeDtypeStruct((blocks, rows, outputs), out_dtype),
        scratch_types=[
            StreamBuffers.types(cut, (stages, len(matrices), features, tile_channels), with_tokens=True),
            tokens_buffer((stages, rows, tile_channels), x.dtype, cut),
        ],
        grid=(blocks * outputs // features,),
        grid_names=("job",),
        compiler_params=layouts.COMPILER_PARAMS,
        kernel_name="expert_matmul",
    )(x, stacks, layer[None], owners, used[None])


def _ring(cut: Cut, rows: int) -> tuple[int, int]:
    """Its stages, and their channels. If two rings fit on an SM, one streams while the other starts or ends."""
    room, scaling_bytes = card.current().room, cut.scaling_bytes_of(EXPERT_WEIGHT_ROWS)
    channels = math.gcd(cut.columns, (256 if rows <= 16 else 128) * cut.columns // cut.row_bytes)
    half = room // 2 - 2048 - scaling_bytes
    while 2 * (stage_bytes := cut.stage_bytes(EXPERT_WEIGHT_ROWS, rows, channels)) > (
        half if channels > 128 else room - scaling_bytes
    ):
        channels //= 2
    return min(max(2, half // stage_bytes), cut.columns // channels), channels


def _if_used(
    x_gmem: Ref,
    stacks: list[Bands],
    layer_gmem: Ref,
    owners_gmem: Ref,
    used_gmem: Ref,
    out_gmem: Ref,
    stages: StreamBuffers,
    x_smem: Ref,
) -> None:
    width, job = stages.tiles.shape[2], lax.axis_index("job")
    jobs_each, tiles = out_gmem.shape[2] // width, x_gmem.shape[2] // x_smem.shape[2]
    block, turn = lax.div(job, jobs_each), lax.rem(job, jobs_each)
    matrices = [stack.at(layer_gmem[0], owners_gmem[block]) for stack in stacks]

    @pl.when(block < used_gmem[0])
    def _() -> None:
        weights = WeightStream(matrices, turn, 0, tiles, stages, x_gmem.at[block], x_smem, copies.fetch)
        weights.start()
        out, *gate = weights.products()
        out = swiglu(gate[0], out) if gate else out
        tensor_cores.store_transposed(out_gmem.at[block, :, pl.ds(turn * width, width)], out)
