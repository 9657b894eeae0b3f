"""The last launch: a block for each token's gated norms, and one for each row's and key head's new past.

The past changes only here, since several blocks of the launches before read the same one.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.delta_step.kernel.operands import DeltaRows
from pallas_kernels.gpu import layouts
from pallas_kernels.gpu.delta import BY_THREAD
from pallas_kernels.gpu.layouts import LANES, WARPS, Ref
from pallas_kernels.gpu.matmul.projection import swiglu
from pallas_kernels.gpu.tiles import DELTA_HEAD_DIM


def finish(
    mixed: Array, tokens: Array, rows: DeltaRows, gain: Array, past_ref: Ref, eps: float, dtype: DTypeLike
) -> Array:
    mixed = mixed.reshape(*tokens.shape[:2], -1, DELTA_HEAD_DIM)
    return plgpu.kernel(
        functools.partial(_finish, eps),
        out_type=jax.ShapeDtypeStruct(mixed.shape, dtype),
        grid=(len(tokens) + rows.batch * tokens.shape[1],),
        grid_names=("job",),
        compiler_params=layouts.COMPILER_PARAMS,
        kernel_name="delta_finish",
    )(mixed, tokens, rows, gain, past_ref)


def _finish(
    eps: float, mixed_gmem: Ref, tokens_gmem: Ref, rows_gmem: DeltaRows, gain_gmem: Ref, past_gmem: Ref, out_gmem: Ref
) -> None:
    job, (tokens, heads, group) = lax.axis_index("job"), mixed_gmem.shape[:3]

    @pl.when(job < tokens)
    def _() -> None:
        row, earlier = layouts.unravel(job, (rows_gmem.batch, rows_gmem.time))
        gates = tokens_gmem.at[job, :, pl.ds((2 + group) * DELTA_HEAD_DIM, group * DELTA_HEAD_DIM)]
        gain, is_real = gain_gmem.at[rows_gmem.state_of(row)[0]], earlier < rows_gmem.counts[row]
        _gated_norm(mixed_gmem.at[job], gates, gain, eps, is_real, out_gmem.at[job])

    @pl.when(job >= tokens)
    def _() -> None:
        row, head = layouts.unravel(job - tokens, (rows_gmem.batch, heads))
        past, span = past_gmem.at[*rows_gmem.state_of(row), head], rows_gmem.spans[row]
        pl.when(span > 0)(lambda: _move_past(past, tokens_gmem.at[:, head], row * rows_gmem.time, span))


def _gated_norm(mixed_gmem: Ref, gates_gmem: Ref, gain_gmem: Ref, eps: float, is_real: Array, out_gmem: Ref) -> None:
    """Of one token. Padding gives zeros, as nothing has written its part of `mixed_gmem`."""
    heads, group, _ = mixed_gmem.shape
    layout = layouts.tiled([math.gcd(heads, WARPS), 1], [1, LANES], 2)  # A head's inputs start at an even place.
    gain = layouts.spread(layouts.load_float32(gain_gmem, layout.reduce(0)), [1], (heads, DELTA_HEAD_DIM), layout)

    def normed(member: int) -> Array:
        x = layouts.load(mixed_gmem.at[:, member], layout)
        gate = layouts.load(gates_gmem.at[:, pl.ds(member * DELTA_HEAD_DIM, DELTA_HEAD_DIM)], layout)
        scale = lax.rsqrt((x * x).sum(axis=1) * (1 / DELTA_HEAD_DIM) + eps)
        return jnp.where(is_real, swiglu(gate, x * gain * layouts.spread(scale, [0], x.shape, layout)), 0.0)

    for member, out in enumerate([normed(member) for member in range(group)]):  # A store would hold up later loads.
        layouts.store(out_gmem.at[:, member], out.astype(out_gmem.dtype))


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
