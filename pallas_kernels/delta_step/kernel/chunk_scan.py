"""A block passes half of the columns of a value head's state through its row's chunks.

All is transposed, with a row for each of those columns. So whatever depends on the state is a left operand, which stays
in the registers, and all else is fetched ahead.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.delta_step.kernel.operands import Chunks, DeltaRows
from pallas_kernels.gpu import card, copies, layouts, tensor_cores
from pallas_kernels.gpu.copies import Copy
from pallas_kernels.gpu.layouts import Ref
from pallas_kernels.gpu.tensor_cores import SWIZZLE, Sum, operand_buffer, product
from pallas_kernels.gpu.tiles import DELTA_CHUNK as CHUNK
from pallas_kernels.gpu.tiles import DELTA_HEAD_DIM

_COLUMNS = 64
_PARTS = DELTA_HEAD_DIM // _COLUMNS
_MOST_STAGES = 3


def scan(chunks: Chunks, rows: DeltaRows, state_ref: Ref) -> Array:
    """The outputs before their norm, `[tokens, value_heads * value_dim]`."""
    value_heads, dtype = state_ref.shape[2] * state_ref.shape[3], chunks.values.dtype
    tiles = (2 * CHUNK, DELTA_HEAD_DIM), (CHUNK, _COLUMNS), (2 * CHUNK, CHUNK)
    stages = min(card.current().room // sum(2 * height * width for height, width in tiles), _MOST_STAGES)
    ring = [*(operand_buffer((stages, *tile), dtype) for tile in tiles), plgpu.SMEM((stages, CHUNK), jnp.float32)]
    return plgpu.kernel(
        _scan,
        out_type=jax.ShapeDtypeStruct((rows.batch * rows.time, value_heads * DELTA_HEAD_DIM), jnp.float32),
        scratch_types=[Chunks(*ring), plgpu.Barrier(num_barriers=stages, num_arrivals=len(ring))],
        grid=(rows.batch * value_heads * _PARTS,),
        grid_names=("job",),
        compiler_params=layouts.COMPILER_PARAMS,
        kernel_name="delta_scan",
    )(chunks, rows, state_ref)


def _scan(
    chunks_gmem: Chunks, rows_gmem: DeltaRows, state_gmem: Ref, out_gmem: Ref, ring_smem: Chunks, landed: Ref
) -> None:
    (heads, group), stages = state_gmem.shape[2:4], ring_smem.values.shape[0]
    row, head, member, part = layouts.unravel(lax.axis_index("job"), (rows_gmem.batch, heads, group, _PARTS))
    value_head, columns = head * group + member, pl.ds(part * _COLUMNS, _COLUMNS)
    first_chunk, steps = row * (rows_gmem.time // CHUNK), lax.div(rows_gmem.spans[row] + CHUNK - 1, CHUNK)
    own_state = state_gmem.at[*rows_gmem.state_of(row), head, member, :, columns]
    outs = out_gmem.at[:, pl.ds(value_head * DELTA_HEAD_DIM + columns.start, _COLUMNS)]

    def fetch(step: Array) -> None:
        stage, chunk = lax.rem(step, stages), first_chunk + step
        at = chunk * heads * group + value_head
        sources = (
            (chunks_gmem.keys_and_queries.at[chunk * heads + head], SWIZZLE),
            (chunks_gmem.values.at[at, :, columns], SWIZZLE),
            (chunks_gmem.mixes.at[at], SWIZZLE),
            (chunks_gmem.log_decays.at[at], 0),
        )
        for (source, swizzle), buffer in zip(sources, ring_smem, strict=True):
            copies.fetch(Copy(source, buffer.at[stage], swizzle), landed.at[stage])

    def take_in(step: Array, state: Array) -> Array:
        stage, tokens = lax.rem(step, stages), pl.ds((first_chunk + step) * CHUNK, CHUNK)
        plgpu.barrier_wait(landed.at[stage])
        out, state = _advance(state, Chunks(*(buffer.at[stage] for buffer in ring_smem)))
        tensor_cores.store_transposed(outs.at[tokens], out)
        pl.when(step + stages < steps)(lambda: fetch(step + stages))
        return state

    @pl.when(steps > 0)
    def _() -> None:
        pl.loop(0, jnp.minimum(stages, steps))(fetch)
        state = tensor_cores.load_transposed(own_state)
        tensor_cores.store_transposed(own_state, lax.fori_loop(0, steps, take_in, state))


def _advance(state: Array, chunk_smem: Chunks) -> tuple[Array, Array]:
    """The chunk's outputs, `[columns, tokens]`, and the state after it, `[columns, key_dim]`."""
    dtype, shape = chunk_smem.values.dtype, (_COLUMNS, CHUNK)
    to_token, to_end = tensor_cores.load_along(chunk_smem.log_decays, 1, shape), chunk_smem.log_decays[CHUNK - 1]
    from_start, values = jnp.exp(to_token), tensor_cores.load_transposed(chunk_smem.values)
    recalled = product(state.astype(dtype), chunk_smem.keys_and_queries, transposed=True)
    missed = values.astype(jnp.float32) - from_start * recalled[:, :CHUNK]
    changes = product(missed.astype(dtype), chunk_smem.mixes.at[:CHUNK], transposed=True)
    written, lasting = changes.astype(dtype), (changes * jnp.exp(to_end - to_token)).astype(dtype)

    def add(out: Sum, state: Sum) -> tuple[Array, Array]:
        out = out.plus(written, chunk_smem.mixes.at[CHUNK:], transposed=True)
        state = state.plus(lasting, chunk_smem.keys_and_queries.at[:CHUNK])
        return out.total(), state.total()

    out, state = tensor_cores.accumulate(add, from_start * recalled[:, CHUNK:], state * jnp.exp(to_end))
    return out * DELTA_HEAD_DIM**-0.5, state
