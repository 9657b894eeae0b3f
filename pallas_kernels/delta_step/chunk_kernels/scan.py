"""The second launch: a block passes half of the columns of a value head's state through its row's chunks.

All is transposed, with a row for each of those columns. So whatever depends on the state is a left operand, which stays
in the registers, and all else is fetched ahead.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.delta_step.chunk_kernels.operands import CHUNK, Chunks, Rows
from pallas_kernels.gpu import card, copies, layouts, tensor_cores
from pallas_kernels.gpu.copies import Copy
from pallas_kernels.gpu.delta import BY_THREAD
from pallas_kernels.gpu.layouts import Ref
from pallas_kernels.gpu.tensor_cores import SWIZZLE, Sum, operand_buffer, product
from pallas_kernels.gpu.tiles import DELTA_HEAD_DIM

_COLUMNS = 64
_PARTS = DELTA_HEAD_DIM // _COLUMNS
_MOST_STAGES = 3


def scan(chunks: Chunks, tokens: Array, rows: Rows, past_ref: Ref, state_ref: Ref) -> Array:
    """The outputs before their norm, `[tokens, value_heads * value_dim]`. It also moves on the convolution's past."""
    value_heads, dtype = state_ref.shape[2] * state_ref.shape[3], chunks.values.dtype
    tiles = (2 * CHUNK, DELTA_HEAD_DIM), (CHUNK, _COLUMNS), (2 * CHUNK, CHUNK)
    stages = min(card.current().room // sum(2 * height * width for height, width in tiles), _MOST_STAGES)
    ring = [*(operand_buffer((stages, *tile), dtype) for tile in tiles), plgpu.SMEM((stages, CHUNK), jnp.float32)]
    return plgpu.kernel(
        _scan,
        out_type=jax.ShapeDtypeStruct((len(tokens), value_heads * DELTA_HEAD_DIM), jnp.float32),
        scratch_types=[Chunks(*ring), plgpu.Barrier(num_barriers=stages, num_arrivals=len(ring))],
        grid=(len(rows.counts), value_heads * _PARTS),
        grid_names=("row", "columns"),
        compiler_params=layouts.COMPILER_PARAMS,
        kernel_name="delta_scan",
    )(chunks, tokens, rows, past_ref, state_ref)


def _scan(
    chunks_gmem: Chunks,
    tokens_gmem: Ref,
    rows_gmem: Rows,
    past_gmem: Ref,
    state_gmem: Ref,
    out_gmem: Ref,
    ring_smem: Chunks,
    landed: Ref,
) -> None:
    row, part, (heads, group) = lax.axis_index("row"), lax.axis_index("columns"), state_gmem.shape[2:4]
    value_head, columns = lax.div(part, _PARTS), pl.ds(lax.rem(part, _PARTS) * _COLUMNS, _COLUMNS)
    head, span, stages = lax.div(value_head, group), rows_gmem.spans[row], ring_smem.values.shape[0]
    first_chunk, steps = (
        row * (tokens_gmem.shape[0] // rows_gmem.spans.shape[0] // CHUNK),
        lax.div(span + CHUNK - 1, CHUNK),
    )
    place = rows_gmem.layer[0], rows_gmem.places[row], head
    own_state = state_gmem.at[*place, lax.rem(value_head, group), :, columns]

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
        tensor_cores.store_transposed(out_gmem.at[tokens, pl.ds(part * _COLUMNS, _COLUMNS)], out)
        pl.when(step + stages < steps)(lambda: fetch(step + stages))
        return state

    @pl.when(span > 0)
    def _() -> None:
        pl.loop(0, jnp.minimum(stages, steps))(fetch)
        state = tensor_cores.load_transposed(own_state)
        pl.when(lax.rem(part, group * _PARTS) == 0)(
            lambda: _move_past(past_gmem.at[place], tokens_gmem.at[:, head], first_chunk * CHUNK, span)
        )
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


def _move_past(past_gmem: Ref, tokens_gmem: Ref, first: Array, count: Array) -> None:
    """Leaves the newest inputs in the past, of those that it has and of `count` tokens from the `first`."""
    kept, channels = past_gmem.shape

    def newest(age: int) -> Array:
        token = layouts.load(tokens_gmem.at[first + jnp.maximum(count - age, 0), :channels], BY_THREAD)
        return jnp.where(
            age <= count, token, layouts.load(past_gmem.at[kept + jnp.minimum(count - age, -1)], BY_THREAD)
        )

    for row, vector in enumerate([newest(age) for age in range(kept, 0, -1)]):
        layouts.store(past_gmem.at[row], vector)
