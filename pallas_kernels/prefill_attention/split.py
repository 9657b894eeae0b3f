"""Attention of a few tokens on the tensor cores, with the context split over the GPU.

A job is some tokens of all the query heads that share a KV head, so a tile of the cache is read once for all of them.
Each tile passes through the registers on its way to the tensor cores, which widens int8 and clears unused slots.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int32

from pallas_kernels.common.key_values import PAGE_STEP, KeyValues
from pallas_kernels.gpu import copies, layouts, tensor_cores
from pallas_kernels.gpu.attention import cache_tiles
from pallas_kernels.gpu.attention.cache_tiles import CachedHead
from pallas_kernels.gpu.attention.merge_splits import merge_splits, split_count
from pallas_kernels.gpu.attention.softmax import Partial
from pallas_kernels.gpu.copies import Copy
from pallas_kernels.gpu.layouts import Ref
from pallas_kernels.gpu.ring import share
from pallas_kernels.gpu.tensor_cores import BY_ROW, PRODUCT, SWIZZLE, Sum, iota, operand_buffer
from pallas_kernels.gpu.tiles import ROW_GROUP
from pallas_kernels.prefill_attention.scores import across, no_scores, weigh

_QUERIES = 64
"""The rows of a tensor-core operand: a job's tokens of its first query head, then those of the next."""
_RINGS = ((2, PAGE_STEP), (1, PAGE_STEP), (2, 32), (1, 32))
"""Tiles, and the slots of each. A block has the first that fits."""
_WIDEST_IN_REGISTERS, _SLOTS_OF_WIDER_HEADS = 128, 16


@dataclasses.dataclass(frozen=True)
class _Jobs:
    """They are numbered by row, then by run of tokens, then by KV head."""

    batch: int
    time: int
    kv_heads: int
    group: int

    @property
    def tokens(self) -> int:
        """Of one job."""
        return min(_QUERIES // self.group // ROW_GROUP, pl.cdiv(self.time, ROW_GROUP)) * ROW_GROUP

    @property
    def runs(self) -> int:
        return pl.cdiv(self.time, self.tokens)

    @property
    def count(self) -> int:
        return self.batch * self.runs * self.kv_heads

    def find(self, query: Array) -> tuple[Array, Array]:
        row, token, head, member = _unravel(query, self.time, self.kv_heads, self.group)
        job = (row * self.runs + lax.div(token, self.tokens)) * self.kv_heads + head
        return job, member * self.tokens + lax.rem(token, self.tokens)


class _Buffers(NamedTuple):
    queries: Ref
    queries_landed: Ref
    tiles: Ref
    """A ring of `KeyValues`, as the cache stores them."""
    tiles_landed: Ref
    keys: Ref
    values: Ref


def prefill_attention(
    q: Float[Array, "batch time q_heads head_dim"],
    stack: KeyValues,
    layer: Int32[Array, ""],
    offsets: Int32[Array, " batch"],
    counts: Int32[Array, " batch"],
    *,
    causal: bool,
) -> Float[Array, "batch time q_heads head_dim"]:
    (batch, time, q_heads, head_dim), kv_heads = q.shape, stack.keys.shape[2]
    jobs = _Jobs(batch, time, kv_heads, q_heads // kv_heads)
    splits = split_count(jobs.count, blocks_per_multiprocessor=1)

    def buffers(stages: int, slots: int) -> _Buffers:
        return _Buffers(
            operand_buffer((_QUERIES, head_dim), q.dtype),
            plgpu.Barrier(num_arrivals=jobs.group),
            cache_tiles.tile_buffers(stack, stages, slots),
            plgpu.Barrier(num_arrivals=len(stack.stored), num_barriers=stages),
            *[operand_buffer((slots, head_dim), q.dtype)] * 2,
        )

    shapes = Partial.shapes(jobs.count, splits, _QUERIES, head_dim)
    rows = jnp.pad(q.reshape(batch, time, -1), ((0, 0), (0, copies.missing_rows(time)), (0, 0)))
    [parts] = plgpu.kernel(
        functools.partial(_attend, jobs, splits, causal),
        out_type=[[jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]],
        scratch_types=[next(filter(layouts.fit, (buffers(*ring) for ring in _RINGS)))],
        grid=(jobs.count * splits,),
        grid_names=("block",),
        compiler_params=layouts.COMPILER_PARAMS,
        kernel_name="split_prefill_attention",
    )(rows, cache_tiles.with_aligned_scales(stack), layer[None], offsets, counts)
    return merge_splits(Partial(*parts), jax.ShapeDtypeStruct(q.shape, q.dtype), jobs.find)


def _attend(
    jobs: _Jobs,
    splits: int,
    causal: bool,
    q_gmem: Ref,
    stack_gmem: KeyValues,
    layer_gmem: Ref,
    offsets_gmem: Ref,
    counts_gmem: Ref,
    parts_gmem: list[Ref],
    smem: _Buffers,
) -> None:
    job, split = _unravel(lax.axis_index("block"), splits)
    row, run, head = _unravel(job, jobs.runs, jobs.kv_heads)
    stages, slots, head_dim = smem.tiles.keys.shape
    for member in range(jobs.group):
        source = q_gmem.at[
            row, pl.ds(run * jobs.tokens, jobs.tokens), pl.ds((head * jobs.group + member) * head_dim, head_dim)
        ]
        copies.fetch(
            Copy(source, smem.queries.at[pl.ds(member * jobs.tokens, jobs.tokens)], SWIZZLE), smem.queries_landed
        )

    cached = CachedHead(stack_gmem, layer_gmem[0], row, head)
    own_slot, left = offsets_gmem[row] + run * jobs.tokens, jnp.minimum(counts_gmem[row], jobs.time) - run * jobs.tokens
    real = jnp.clip(left, 0, jobs.tokens)
    length = jnp.clip(own_slot + (real if causal else left), 0, stack_gmem.capacity) * jnp.minimum(real, 1)
    turns = share(lax.div(length + slots - 1, slots), split, splits)

    def first_slot(turn: Array) -> Array:
        return (turn * splits + split) * slots

    def fetch(turn: Array) -> None:
        stage = lax.rem(turn, stages)
        for copy in cached.copies(first_slot(turn), cache_tiles.at(smem.tiles, stage)):
            copies.fetch(copy, smem.tiles_landed.at[stage])

    def hide_future(scores: Array, first: Array) -> Array:
        token, slot = lax.rem(iota(scores.shape, 0), jobs.tokens), first + iota(scores.shape, 1)
        seen = (slot < length) & (token < real)
        return jnp.where(seen & (slot <= own_slot + token) if causal else seen, scores, -jnp.inf)

    def add_tile(turn: Array, sums: Partial) -> Partial:
        stage, first = lax.rem(turn, stages), first_slot(turn)
        tile = cache_tiles.at(smem.tiles, stage)
        plgpu.barrier_wait(smem.tiles_landed.at[stage])
        _to_operand(tile.keys, tile.key_scales, length - first, smem.keys)

        def score(scores: Sum) -> Array:
            scores = scores.plus(smem.queries, smem.keys, transposed=True)
            _to_operand(tile.values, tile.value_scales, length - first, smem.values)
            pl.when(turn + stages < turns)(lambda: fetch(turn + stages))
            return scores.total()

        scores = tensor_cores.accumulate(score, (_QUERIES, slots))
        (peak, total, weights), decay = weigh(hide_future(scores, first), sums.peak, sums.total, head_dim)
        weighted = tensor_cores.accumulate(
            lambda earlier: earlier.plus(weights.astype(smem.values.dtype), smem.values).total(),
            sums.weighted * across(decay, sums.weighted),
        )
        return Partial(peak, total, weighted)

    pl.loop(0, jnp.minimum(turns, stages))(fetch)
    plgpu.barrier_wait(smem.queries_landed)
    peak, total = no_scores(_QUERIES)
    nothing = Partial(peak, total, layouts.full((_QUERIES, head_dim), 0, PRODUCT))
    Partial(*parts_gmem).at(job, split).store(lax.fori_loop(0, turns, add_tile, nothing))


def _to_operand(vectors_smem: Ref, scales_smem: Ref | None, used: Array, operand_smem: Ref) -> None:
    """With zeros in the slots from `used` on, since a weight of zero does not silence a NaN."""
    tile_slots, head_dim = vectors_smem.shape
    count = tile_slots if head_dim <= _WIDEST_IN_REGISTERS else _SLOTS_OF_WIDER_HEADS
    for first in range(0, tile_slots, count):
        slots = pl.ds(first, count)
        scales = None if scales_smem is None else scales_smem.at[slots]
        x = cache_tiles.load_as(operand_smem.dtype, vectors_smem.at[slots], scales, BY_ROW)
        operand_smem[slots] = jnp.where(
            plgpu.broadcasted_iota(jnp.int32, x.shape, 0, layout=BY_ROW) < used - first, x, 0
        )
    copies.commit()


def _unravel(index: Array, *sizes: int) -> list[Array]:
    """The coordinates of `index` along a first axis of any size, and then axes of these sizes."""
    inner: list[Array] = []
    for size in reversed(sizes):
        index, inner = lax.div(index, size), [lax.rem(index, size), *inner]
    return [index, *inner]
