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

from pallas_kernels.common.matrix import Matrix
from pallas_kernels.expert_matmul.reference import Experts
from pallas_kernels.expert_matmul.scatter import scatter
from pallas_kernels.gpu import card, copies, layouts, tensor_cores
from pallas_kernels.gpu.layouts import Ref
from pallas_kernels.gpu.matmul.projection import swiglu
from pallas_kernels.gpu.matmul.row_bands import Bands
from pallas_kernels.gpu.matmul.tiling import Cut
from pallas_kernels.gpu.matmul.weight_stream import StreamBuffers, WeightStream, tokens_buffer
from pallas_kernels.gpu.tiles import EXPERT_WEIGHT_ROWS

_BLOCK_ROWS = (8, 16, 32, 64, 128)
_FEWEST_FAST_CHANNELS = 128


def run_experts(
    x: Array,
    chosen: Array,
    routed: Experts,
    shared: Experts | None,
    layer: Array,
    gain: Array | None,
    eps: float,
    dtype: DTypeLike,
) -> Array:
    _, experts, _, hidden = routed.up.shape
    rows = next((rows for rows in _BLOCK_ROWS if rows * experts >= chosen.size), _BLOCK_ROWS[-1])
    blocks, (owners, places) = scatter(
        x, chosen, layer, gain, eps=eps, experts=experts, rows=rows, shared=bool(shared), dtype=dtype
    )
    kinds, project = [routed, shared] if shared else [routed], functools.partial(_project_blocks, layer, owners)
    activations = project(blocks, [(each.up, each.gate) for each in kinds], dtype)
    # An expert's result could overflow float16.
    out = project(activations, [(each.down,) for each in kinds], dtype if dtype == jnp.bfloat16 else jnp.float32)
    if shared:
        places = jnp.column_stack([places, len(owners) * rows + jnp.arange(len(x))])
    return jnp.float32(out.reshape(-1, hidden).at[places].get(mode="promise_in_bounds", wrap_negative_indices=False))


def _project_blocks(
    layer: Array, owners: Array, x: Array, kinds: list[tuple[Matrix, ...]], out_dtype: DTypeLike
) -> Array:
    """`kinds` has the experts' matrices, and then any shared expert's. A second matrix is the first one's gate."""
    (blocks, rows, _), outputs, matrices = x.shape, kinds[0][0].shape[2], len(kinds[0])
    stacks = [[Bands.of(matrix) for matrix in kind] for kind in kinds]
    cut = stacks[0][0].cut
    features = EXPERT_WEIGHT_ROWS // matrices
    stages, tile_channels = _ring(cut, rows)
    return plgpu.kernel(
        _project_block,
        out_type=jax.ShapeDtypeStruct((blocks, rows, outputs), out_dtype),
        scratch_types=[
            StreamBuffers.types(cut, (stages, matrices, features, tile_channels), with_tokens=True),
            tokens_buffer((stages, rows, tile_channels), x.dtype, cut),
        ],
        grid=(blocks * outputs // features,),
        grid_names=("job",),
        compiler_params=layouts.COMPILER_PARAMS,
        kernel_name="expert_matmul",
    )(x, stacks, layer[None], owners)


def _ring(cut: Cut, rows: int) -> tuple[int, int]:
    """Its stages, and their channels. If two rings fit on an SM, one streams while the other starts or ends."""
    room, scaling_bytes = card.current().room, cut.scaling_bytes_of(EXPERT_WEIGHT_ROWS)
    whole, half = room - scaling_bytes, room // 2 - 2048 - scaling_bytes
    channels = math.gcd(cut.columns, (256 if rows <= 16 else 128) * cut.columns // cut.row_bytes)
    stage_bytes = functools.partial(cut.stage_bytes, EXPERT_WEIGHT_ROWS, rows)
    while 2 * stage_bytes(channels) > (half if channels > _FEWEST_FAST_CHANNELS else whole):
        channels //= 2
    return min(max(2, half // stage_bytes(channels)), cut.columns // channels), channels


def _project_block(
    x_gmem: Ref,
    stacks: list[list[Bands]],
    layer_gmem: Ref,
    owners_gmem: Ref,
    out_gmem: Ref,
    stages: StreamBuffers,
    x_smem: Ref,
) -> None:
    width, tiles = EXPERT_WEIGHT_ROWS // len(stacks[0]), x_gmem.shape[2] // x_smem.shape[2]
    routed = owners_gmem.shape[0]
    block, turn = layouts.unravel(lax.axis_index("job"), (out_gmem.shape[0], out_gmem.shape[2] // width))
    layer, owner = layer_gmem[0], owners_gmem[jnp.minimum(block, routed - 1)]

    def project(matrices: list[Bands]) -> None:
        weights = WeightStream(matrices, turn, 0, tiles, stages, x_gmem.at[block], x_smem, copies.fetch)
        weights.start()
        out, *gate = weights.products()
        out = swiglu(gate[0], out) if gate else out
        tensor_cores.store_transposed(out_gmem.at[block, :, pl.ds(turn * width, width)], out)

    experts, *shared = stacks
    has_tokens = (block < routed) & (owner < experts[0].values.shape[1])
    pl.when(has_tokens)(lambda: project([stack.at(layer, owner) for stack in experts]))
    if shared:
        pl.when(block >= routed)(lambda: project([stack.at(layer) for stack in shared[0]]))
