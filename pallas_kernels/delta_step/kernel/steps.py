"""The rule for a few tokens: a block keeps some columns of a state in registers while its row's tokens pass through."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.recurrent import DeltaWeights
from pallas_kernels.delta_step.kernel.operands import DeltaRows
from pallas_kernels.gpu import layouts
from pallas_kernels.gpu.delta import BY_THREAD, Columns, Convolution, vector_at
from pallas_kernels.gpu.layouts import WARPS, Ref
from pallas_kernels.gpu.tiles import DELTA_HEAD_DIM

_COLUMNS = 64
_PARTS = DELTA_HEAD_DIM // _COLUMNS
# A warp holds whole columns, so their sums never leave it.
_STATE = layouts.tiled(warps=[1, WARPS], lanes=[8, 4], vector=4)


def steps(tokens: Array, rows: DeltaRows, weights: DeltaWeights, past_ref: Ref, state_ref: Ref) -> Array:
    """The outputs before their norm, `[tokens, value_heads * value_dim]`."""
    value_heads = state_ref.shape[2] * state_ref.shape[3]
    return plgpu.kernel(
        _steps,
        out_type=jax.ShapeDtypeStruct((len(tokens), value_heads * DELTA_HEAD_DIM), jnp.float32),
        scratch_types=[plgpu.SMEM((DELTA_HEAD_DIM,), jnp.float32)] * 3,
        grid=(rows.batch * value_heads * _PARTS,),
        grid_names=("job",),
        compiler_params=layouts.COMPILER_PARAMS,
        kernel_name="delta_step",
    )(tokens, rows, weights, past_ref, state_ref)


def _steps(
    tokens_gmem: Ref,
    rows_gmem: DeltaRows,
    weights_gmem: DeltaWeights,
    past_gmem: Ref,
    state_gmem: Ref,
    out_gmem: Ref,
    q_smem: Ref,
    k_smem: Ref,
    v_smem: Ref,
) -> None:
    heads, group = state_gmem.shape[2:4]
    row, head, member, part = layouts.unravel(lax.axis_index("job"), (rows_gmem.batch, heads, group, _PARTS))
    (layer, place), span, first = rows_gmem.state_of(row), rows_gmem.spans[row], row * rows_gmem.time
    own, numbers = pl.ds(part * _COLUMNS, _COLUMNS), (0, 1, 2 + member)
    past, own_state = past_gmem.at[layer, place, head], state_gmem.at[layer, place, head, member, :, own]
    outs = out_gmem.at[:, pl.ds((head * group + member) * DELTA_HEAD_DIM + own.start, _COLUMNS)]
    taps = weights_gmem.taps.at[layer, head]  # type: ignore[attr-defined]

    def take_in(token: Array, carry: tuple[Columns, list[Convolution]]) -> tuple[Columns, list[Convolution]]:
        (columns, convolutions), inputs = carry, tokens_gmem.at[token, head]
        vectors = [layouts.load(vector_at(inputs, number), BY_THREAD) for number in numbers]
        strength, step = (inputs[(2 + 2 * group) * DELTA_HEAD_DIM + start + member] for start in (0, group))
        q_smem[...], k_smem[...], v_smem[...] = (convolve(x) for convolve, x in zip(convolutions, vectors, strict=True))
        out, state = columns.advance(q_smem, k_smem, layouts.load(v_smem.at[own], _STATE.reduce(0)), strength, step)
        layouts.store(outs.at[token], out)
        return dataclasses.replace(columns, state=state), list(map(Convolution.after, convolutions, vectors))

    @pl.when(span > 0)
    def _() -> None:
        columns = Columns.load(own_state, _STATE, weights_gmem, (layer, head, member))
        start = columns, [Convolution.load(past, taps, number) for number in numbers]
        columns, _ = (
            take_in(first, start) if rows_gmem.time == 1 else lax.fori_loop(first, first + span, take_in, start)
        )
        layouts.store(own_state, columns.state)
