"""A block for each chunk and key head convolves it, and solves its triangular systems."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.delta_rule import UNIT_EPS
from pallas_kernels.common.operands import of_layer
from pallas_kernels.common.recurrent import DeltaWeights
from pallas_kernels.delta_step import reference
from pallas_kernels.delta_step.kernel.operands import Chunks, DeltaRows
from pallas_kernels.gpu import copies, layouts, tensor_cores
from pallas_kernels.gpu.layouts import LANES, WARPS, Ref
from pallas_kernels.gpu.matmul.projection import swiglu
from pallas_kernels.gpu.tensor_cores import BY_ROW, PRODUCT, operand_buffer, product
from pallas_kernels.gpu.tiles import DELTA_CHUNK as CHUNK
from pallas_kernels.gpu.tiles import DELTA_HEAD_DIM

_BY_CHANNEL = layouts.tiled([1, WARPS], [1, LANES])
_SQUARE = (CHUNK, CHUNK)
_LEAST_LOG_DECAY = -30.0
"""It leaves nothing that float32 can see, and keeps a chunk's running sums small enough to subtract."""


class PrepareBuffers(NamedTuple):
    convolved: Ref
    keys: Ref
    queries: Ref
    below: Ref
    inverse: Ref


def prepare(tokens: Array, rows: DeltaRows, weights: DeltaWeights, past_ref: Ref, dtype: jnp.dtype) -> Chunks:
    strengths, log_decays = _gates(tokens, rows, of_layer(weights, rows.layers[0]))
    chunks, heads, value_heads = len(tokens) // CHUNK, tokens.shape[1], len(log_decays)
    shapes = (
        (chunks * heads, 2 * CHUNK, DELTA_HEAD_DIM),
        (value_heads, CHUNK, DELTA_HEAD_DIM),
        (value_heads, 2 * CHUNK, CHUNK),
    )
    buffers = PrepareBuffers(
        plgpu.SMEM((CHUNK, DELTA_HEAD_DIM), jnp.float32),
        *[operand_buffer((CHUNK, DELTA_HEAD_DIM), dtype)] * 2,
        *[operand_buffer(_SQUARE, jnp.float16)] * 2,
    )
    keys_and_queries, values, mixes = plgpu.kernel(
        _prepare,
        out_type=[jax.ShapeDtypeStruct(shape, dtype) for shape in shapes],
        scratch_types=[buffers],
        grid=(chunks * heads,),
        grid_names=("job",),
        compiler_params=layouts.COMPILER_PARAMS,
        kernel_name="delta_prepare",
    )(tokens, past_ref, weights.taps, strengths, log_decays, rows)
    return Chunks(keys_and_queries, values, mixes, log_decays)


def _gates(tokens: Array, rows: DeltaRows, weights: DeltaWeights) -> tuple[Array, Array]:
    """The strengths and `Chunks.log_decays`, in the same order. They are so few that XLA computes them."""
    real = (jnp.arange(rows.time) < rows.counts[:, None]).reshape(-1, 1, 1)
    *_, strength, step = reference.parts(tokens, weights.rate.shape[1], DELTA_HEAD_DIM)
    strength, log_decay = (
        part.reshape(-1, CHUNK, weights.rate.size).mT.reshape(-1, CHUNK)
        for part in reference.gates(strength, step, real, weights.rate, weights.step_bias)
    )
    return strength, jnp.maximum(log_decay, _LEAST_LOG_DECAY).cumsum(-1)


def _prepare(
    tokens_gmem: Ref,
    past_gmem: Ref,
    taps_gmem: Ref,
    strengths_gmem: Ref,
    log_decays_gmem: Ref,
    rows_gmem: DeltaRows,
    keys_and_queries_gmem: Ref,
    values_gmem: Ref,
    mixes_gmem: Ref,
    smem: PrepareBuffers,
) -> None:
    job, heads, group = lax.axis_index("job"), tokens_gmem.shape[1], taps_gmem.shape[3] // DELTA_HEAD_DIM - 2
    row, chunk, head = layouts.unravel(job, (rows_gmem.batch, rows_gmem.time // CHUNK, heads))
    (layer, place), start = rows_gmem.state_of(row), lax.div(job, heads) * CHUNK
    real, opens = rows_gmem.counts[row] - chunk * CHUNK, (chunk == 0) & (rows_gmem.spans[row] > 0)
    past, taps = past_gmem.at[layer, place, head], taps_gmem.at[layer, head]

    def convolved(number: Array | int) -> Array:
        """The query, the key, or one of the values. Padding gives zeros."""
        channels, width = pl.ds(number * DELTA_HEAD_DIM, DELTA_HEAD_DIM), taps.shape[0]
        x = layouts.load(tokens_gmem.at[pl.ds(start, CHUNK), head, channels], _BY_CHANNEL)
        before = lax.cond(
            opens,
            lambda: layouts.load(past.at[:, channels], _BY_CHANNEL),
            lambda: layouts.load(tokens_gmem.at[pl.ds(start - width + 1, width - 1), head, channels], _BY_CHANNEL),
        )
        smem.convolved[...] = _convolve(jnp.concatenate([before, x]), taps.at[:, channels])
        token = plgpu.broadcasted_iota(jnp.int32, x.shape, 0, layout=BY_ROW)
        return jnp.where(token < real, layouts.load(smem.convolved, BY_ROW), 0.0)

    @pl.when(real > 0)
    def _() -> None:
        @pl.loop(0, group)
        def _(member: Array) -> None:
            layouts.store(values_gmem.at[job * group + member], convolved(2 + member).astype(values_gmem.dtype))

        for number, first, vectors_smem in ((1, 0, smem.keys), (0, CHUNK, smem.queries)):
            vectors_smem[...] = vectors = _unit(convolved(number)).astype(vectors_smem.dtype)
            layouts.store(keys_and_queries_gmem.at[job, pl.ds(first, CHUNK)], vectors)
        copies.commit()
        overlaps, scores = (product(left, smem.keys, transposed=True) for left in (smem.keys, smem.queries))

        @pl.loop(job * group, (job + 1) * group)
        def _(at: Array) -> None:
            _mix(overlaps, scores, strengths_gmem.at[at], log_decays_gmem.at[at], mixes_gmem.at[at], smem)


def _convolve(line: Array, taps_gmem: Ref) -> Array:
    """`line` is the chunk after the tokens before it. A thread has all of a channel, so a shift costs nothing."""
    taps = (layouts.load(taps_gmem.at[i], _BY_CHANNEL.reduce(0)) for i in range(taps_gmem.shape[0]))
    first, *rest = (
        line[i : i + CHUNK] * layouts.spread(tap, [1], (CHUNK, DELTA_HEAD_DIM), _BY_CHANNEL)
        for i, tap in enumerate(taps)
    )
    return swiglu(sum(rest, first), 1.0)


def _unit(x: Array) -> Array:
    return x * layouts.spread(lax.rsqrt((x * x).sum(axis=1) + UNIT_EPS), [0], x.shape, BY_ROW)


def _mix(
    overlaps: Array, scores: Array, strengths_gmem: Ref, log_decays_gmem: Ref, mixes_gmem: Ref, smem: PrepareBuffers
) -> None:
    """One value head's `Chunks.mixes`, from the keys' products with themselves and with the queries."""
    token, other = (tensor_cores.iota(_SQUARE, axis) for axis in (0, 1))
    (strength, others_strength), (to_token, to_other) = (
        [tensor_cores.load_along(vector, axis, _SQUARE) for axis in (0, 1)]
        for vector in (strengths_gmem, log_decays_gmem)
    )
    between = jnp.where(other <= token, jnp.exp(to_token - to_other), 0.0)
    layouts.store(mixes_gmem.at[CHUNK:], (scores * between).astype(mixes_gmem.dtype))
    inverse = _inverse_of_identity_minus(jnp.where(other < token, -strength * overlaps * between, 0.0), smem)
    layouts.store(mixes_gmem.at[:CHUNK], (inverse * others_strength).astype(mixes_gmem.dtype))


def _inverse_of_identity_minus(below: Array, smem: PrepareBuffers) -> Array:
    """By joining the inverses of ever larger diagonal blocks in pairs.

    No entry passes 1, so float16 has the range. With bfloat16's few digits, the errors of repeated keys would add up.
    """
    differing = tensor_cores.iota(_SQUARE, 0) ^ tensor_cores.iota(_SQUARE, 1)
    smem.below[...] = below.astype(jnp.float16)

    def join(bit: Array, inverse: Array) -> Array:
        smem.inverse[...] = rounded = inverse.astype(jnp.float16)
        copies.commit()
        corners = jnp.where(differing >> bit == 1, product(rounded, smem.below), 0.0)
        return product(corners.astype(jnp.float16), smem.inverse, plus=inverse)

    in_pairs = jnp.where(differing == 0, layouts.full(_SQUARE, 1, PRODUCT), jnp.where(differing == 1, below, 0.0))
    return lax.fori_loop(1, (CHUNK - 1).bit_length(), join, in_pairs)
