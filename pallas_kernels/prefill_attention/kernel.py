"""Causal attention on the tensor cores, after FlashAttention-3.

One block stays on each SM and works through its jobs. A producer warpgroup copies tiles into shared memory and runs
ahead, into the next job too. Two consumer warpgroups hold 64 of a job's tokens each. On Hopper, a consumer computes one
tile's softmax while the tensor cores multiply the previous tile's weights and values.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int32

from pallas_kernels.common.key_values import KeyValues
from pallas_kernels.gpu import card, copies, layouts, tensor_cores
from pallas_kernels.gpu.attention.cache_tiles import CachedHead
from pallas_kernels.gpu.copies import Copy
from pallas_kernels.gpu.layouts import Ref
from pallas_kernels.gpu.tensor_cores import PRODUCT, SWIZZLE, Sum, iota, operand_buffer
from pallas_kernels.gpu.tiles import round_up
from pallas_kernels.prefill_attention.dequantize_kv import dequantize_layer, is_plain
from pallas_kernels.prefill_attention.schedule import JOB_TOKENS, QueryJob, Scalar, Schedule
from pallas_kernels.prefill_attention.scores import Softmax, across, no_scores, weigh

CONSUMERS = 2
CONSUMER_TOKENS = JOB_TOKENS // CONSUMERS

# With 128 threads in each warpgroup, these add up to nearly all of an SM's 64K registers.
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 24, 240


class Stages(NamedTuple):
    """Buffers between the producer and both consumers. A block's `n`th tile goes through stage `n % count`."""

    smem: Ref
    landed: Ref
    freed: Ref

    @classmethod
    def allocate(cls, count: int, tile_shape: tuple[int, int], dtype: jnp.dtype, pieces: int = 1) -> "Stages":
        return cls(
            operand_buffer((count, *tile_shape), dtype),
            plgpu.Barrier(num_barriers=count, num_arrivals=pieces),
            plgpu.Barrier(num_barriers=count, num_arrivals=CONSUMERS),
        )

    def fill(self, n: Scalar, *pieces_gmem: Ref) -> None:
        plgpu.barrier_wait(self.freed.at[self._stage(n)])
        for i, piece in enumerate(pieces_gmem):
            rows = pl.ds(i * piece.shape[0], piece.shape[0])
            copies.fetch(Copy(piece, self.smem.at[self._stage(n), rows], SWIZZLE), self.landed.at[self._stage(n)])

    def wait(self, n: Scalar) -> None:
        plgpu.barrier_wait(self.landed.at[self._stage(n)])

    def tile(self, n: Scalar) -> Ref:
        return self.smem.at[self._stage(n)]

    def free(self, n: Scalar) -> None:
        plgpu.barrier_arrive(self.freed.at[self._stage(n)])

    def free_all(self) -> None:
        """Begins a consumer, so that the first fills are like all others."""
        for stage in range(self.smem.shape[0]):
            plgpu.barrier_arrive(self.freed.at[stage])

    def drain(self) -> None:
        """Ends the producer. Pallas wants every arrival at a barrier awaited."""
        for stage in range(self.smem.shape[0]):
            plgpu.barrier_wait(self.freed.at[stage])

    def _stage(self, n: Scalar) -> Scalar:
        return n & (self.smem.shape[0] - 1)  # The count is a power of two.


class PrefillBuffers(NamedTuple):
    """A block's shared memory."""

    queries: Stages
    keys: Stages
    values: Stages
    out: Ref | None
    zeroed: Ref  # a barrier: both consumers have done their part of `_zero_unused`


def prefill_attention(
    q: Float[Array, "batch time q_heads head_dim"],
    stack: KeyValues,
    layer: Scalar,
    offsets: Int32[Array, " batch"],
    counts: Int32[Array, " batch"],
) -> Float[Array, "batch time q_heads head_dim"]:
    batch, time, q_heads, head_dim = q.shape
    is_roomy = _is_roomy(head_dim)
    slots = 128 if is_roomy else 64
    schedule = Schedule(batch, round_up(time, JOB_TOKENS), q_heads, stack.capacity, card.multiprocessors(), slots)
    if not is_plain(stack):
        stack, layer = dequantize_layer(stack, layer, offsets + counts, q.dtype), jnp.int32(0)
    q = jnp.pad(q.reshape(batch, time, -1), ((0, 0), (0, schedule.time - time), (0, 0)))
    # The copy engine takes five axes, and tiling needs four of them.
    heads = stack.map(lambda part: part.reshape(-1, *part.shape[-2:]))

    pieces = _pieces(stack, slots)
    shared = PrefillBuffers(
        queries=Stages.allocate(1, (JOB_TOKENS, head_dim), q.dtype),
        keys=Stages.allocate(2, (slots, head_dim), q.dtype, pieces),
        values=Stages.allocate(2, (slots, head_dim), q.dtype, pieces),
        out=operand_buffer((CONSUMERS, CONSUMER_TOKENS, head_dim), q.dtype) if is_roomy else None,
        zeroed=plgpu.Barrier(num_arrivals=CONSUMERS),
    )
    out = plgpu.kernel(
        functools.partial(_kernel, schedule),
        out_type=jax.ShapeDtypeStruct(q.shape, q.dtype),
        scratch_types=[shared],
        grid=(schedule.blocks,),
        grid_names=("block",),
        num_threads=CONSUMERS + 1,
        thread_name="warpgroup",
        compiler_params=layouts.COMPILER_PARAMS,
        kernel_name="prefill_attention",
    )(q, stack, heads, layer[None], offsets, counts)
    return out[:, :time].reshape(batch, time, q_heads, head_dim)


def _is_roomy(head_dim: int) -> bool:
    """Whether there is room for large tiles, for the queries in registers, and for the results in shared memory.

    Other cards than Hopper need registers for the operands too, and wide heads need them for their sums.
    """
    return card.current().has_wgmma and head_dim <= 128


def _kernel(
    schedule: Schedule,
    q_gmem: Ref,
    stack_gmem: KeyValues,
    heads_gmem: KeyValues,
    layer_gmem: Ref,
    offsets_gmem: Ref,
    counts_gmem: Ref,
    out_gmem: Ref,
    shared: PrefillBuffers,
) -> None:
    all_stages = (shared.queries, shared.keys, shared.values)

    def fetch(job: QueryJob) -> None:
        head = lax.div(job.head, schedule.q_heads // stack_gmem.keys.shape[2])
        _fetch(shared, job, q_gmem, CachedHead(stack_gmem, layer_gmem[0], job.row, head), heads_gmem)

    @pl.when(lax.axis_index("warpgroup") == CONSUMERS)
    def _producer() -> None:
        if card.current().has_tma:
            plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
        schedule.for_each_job(offsets_gmem, counts_gmem, fetch)
        for stages in all_stages:
            stages.drain()

    @pl.when(lax.axis_index("warpgroup") < CONSUMERS)
    def _consumer() -> None:
        if card.current().has_tma:
            plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
        for stages in all_stages:
            stages.free_all()
        schedule.for_each_job(
            offsets_gmem, counts_gmem, lambda job: _store(shared, job, _attend(shared, job), out_gmem)
        )
        if shared.out is not None:
            plgpu.wait_smem_to_gmem(0)


def _pieces(stack: KeyValues, slots: int) -> int:
    """How many copies a tile takes, as it may lie on several pages."""
    return 1 if stack.page_table is None else slots // math.gcd(slots, stack.page_size)


def _fetch(shared: PrefillBuffers, job: QueryJob, q_gmem: Ref, cached: CachedHead, heads_gmem: KeyValues) -> None:
    stack, size = cached.stack_gmem, job.tile_slots // _pieces(cached.stack_gmem, job.tile_slots)
    (pages, kv_heads), head_dim = stack.keys.shape[1:3], stack.keys.shape[-1]

    def piece(first: Scalar) -> tuple:
        page, place = stack.locate(job.row, first)
        return (cached.layer * pages + page) * kv_heads + cached.head, pl.ds(place, size)

    tokens, channels = pl.ds(job.start, JOB_TOKENS), pl.ds(job.head * head_dim, head_dim)
    shared.queries.fill(job.earlier_steps, q_gmem.at[job.row, tokens, channels])

    @pl.loop(0, job.steps)
    def _(step: Scalar) -> None:
        pieces = [piece(job.first_slot(step) + first) for first in range(0, job.tile_slots, size)]
        shared.keys.fill(job.earlier_steps + step, *(heads_gmem.keys.at[index] for index in pieces))
        shared.values.fill(job.earlier_steps + step, *(heads_gmem.values.at[index] for index in pieces))


def _attend(shared: PrefillBuffers, job: QueryJob) -> Float[Array, "tokens head_dim"]:
    """This consumer's tokens of a job."""
    keys, values, first = shared.keys, shared.values, job.earlier_steps
    scores_shape = (CONSUMER_TOKENS, job.tile_slots)
    shared.queries.wait(first)
    q = shared.queries.tile(first).at[pl.ds(_first_token(), CONSUMER_TOKENS)]
    if holds_queries := _is_roomy(q.shape[1]):
        q = q[...]
    weigh_tile = functools.partial(weigh, head_dim=q.shape[1])

    def first_tile(scores_sum: Sum) -> Softmax:
        keys.wait(first)
        scores = scores_sum.plus(q, keys.tile(first), transposed=True).total()
        if holds_queries:
            shared.queries.free(first)
        keys.free(first)
        softmax, _ = weigh_tile(_hide_future(scores, job, 0), *no_scores(CONSUMER_TOKENS))
        values.wait(first)
        _zero_unused(values.tile(first), job.length - job.first_slot(0), shared.zeroed)
        return softmax._replace(weights=softmax.weights.astype(q.dtype))

    def next_tile(step: Scalar, carry: tuple[Softmax, Array], *, masked: bool) -> tuple[Softmax, Array]:
        (before, out), n = carry, first + step

        def overlap(out_sum: Sum, scores_sum: Sum) -> tuple[Softmax, Array, Array]:
            keys.wait(n)
            scores_sum = scores_sum.plus(q, keys.tile(n), transposed=True)
            out_sum = out_sum.plus(before.weights, values.tile(n - 1))
            scores = scores_sum.total(pending=1)
            keys.free(n)
            weighed = weigh_tile(_hide_future(scores, job, step) if masked else scores, before.peak, before.total)
            # The compilers would wait for the second product before the softmax, which undoes the overlap.
            # The barrier stops LLVM, and the loop in which `wait` spins stops ptxas.
            softmax, decay = lax.optimization_barrier(weighed)
            values.wait(n)
            return softmax, decay, out_sum.total()

        softmax, decay, out = tensor_cores.accumulate(overlap, out, scores_shape)
        values.free(n - 1)
        return softmax._replace(weights=softmax.weights.astype(q.dtype)), out * across(decay, out)

    wholly_visible = lax.div(jnp.minimum(job.offset + job.start + _first_token() + 1, job.length), job.tile_slots)
    masked_steps = jnp.clip(job.steps - wholly_visible, 1, job.steps)
    carry = tensor_cores.accumulate(first_tile, scores_shape), layouts.full(q.shape, 0, PRODUCT)
    carry = lax.fori_loop(1, masked_steps, functools.partial(next_tile, masked=True), carry)
    softmax, out = lax.fori_loop(masked_steps, job.steps, functools.partial(next_tile, masked=False), carry)

    if not holds_queries:
        shared.queries.free(first)
    last = first + job.steps - 1
    out = tensor_cores.product(softmax.weights, values.tile(last), plus=out)
    values.free(last)
    return out * across(1 / softmax.total, out)


def _hide_future(scores: Array, job: QueryJob, step: Scalar | int) -> Array:
    own_slot = job.offset + job.start + _first_token() + iota(scores.shape, 0)
    last_visible = jnp.minimum(own_slot, job.length - 1) - job.first_slot(step)
    # This is `slot <= last_visible`. Only bits 1 and 2 of a slot depend on the lane, so with those moved across,
    # the left side is a constant of the instruction and does not take a register for each column.
    slot = iota(scores.shape, 1)
    return jnp.where(slot & ~6 <= last_visible - (slot & 6), scores, -jnp.inf)


def _zero_unused(values_smem: Ref, used: Scalar, zeroed: Ref) -> None:
    """Zeroes a tile's slots from `used` on, since a weight of zero does not silence a NaN."""

    @pl.when(used < values_smem.shape[0])
    def _() -> None:
        # One consumer takes the first 64 slots, and one the last. If those are the same, both store the same bits.
        first = lax.axis_index("warpgroup") * (values_smem.shape[0] - CONSUMER_TOKENS)
        part = values_smem.at[pl.ds(first, CONSUMER_TOKENS)]
        part[...] = jnp.where(first + iota(part.shape, 0) < used, part[...], 0)
        copies.commit()
        plgpu.barrier_arrive(zeroed)
        plgpu.barrier_wait(zeroed)


def _store(shared: PrefillBuffers, job: QueryJob, out: Array, out_gmem: Ref) -> None:
    """With a buffer, it only starts a copy, for which the next job waits before it reuses the buffer."""
    start, head_dim = job.start + _first_token(), out.shape[1]
    out_gmem = out_gmem.at[job.row, pl.ds(start, CONSUMER_TOKENS), pl.ds(job.head * head_dim, head_dim)]
    out = jnp.where(start + iota(out.shape, 0) < job.count, out, 0)
    if shared.out is None:
        layouts.store(out_gmem, out.astype(out_gmem.dtype))
        return
    out_smem = shared.out.at[lax.axis_index("warpgroup")]
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    out_smem[...] = out.astype(out_smem.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(out_smem, out_gmem)


def _first_token() -> Scalar:
    """This consumer's, within a job."""
    return lax.axis_index("warpgroup") * CONSUMER_TOKENS
