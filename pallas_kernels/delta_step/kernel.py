"""Gated DeltaNet: a block for each row and key head, and a thread for each column of a state.

A value head's state stays in the registers while the row's tokens pass through it.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.recurrent import DeltaWeights
from pallas_kernels.gpu import copies, delta, layouts
from pallas_kernels.gpu.delta import BY_THREAD, COLUMN_BY_THREAD, Columns, Convolution, vector_at
from pallas_kernels.gpu.layouts import Ref
from pallas_kernels.gpu.matmul.projection import swiglu
from pallas_kernels.gpu.tiles import DELTA_HEAD_DIM


def delta_step(
    inputs: Array,
    past: Array,
    state: Array,
    layer: Array,
    counts: Array,
    places: Array | None,
    weights: DeltaWeights,
    eps: float,
) -> tuple[Array, Array, Array]:
    batch, tokens, heads, _ = inputs.shape
    out = jax.ShapeDtypeStruct((batch, tokens, heads, state.shape[3], DELTA_HEAD_DIM), jnp.float32)
    launch = plgpu.kernel(
        functools.partial(_delta_step, eps),
        out_type=out,
        scratch_types=[plgpu.SMEM((DELTA_HEAD_DIM,), jnp.float32)] * 3,
        grid=(batch, heads),
        grid_names=("row", "head"),
        compiler_params=layouts.COMPILER_PARAMS,
        kernel_name="delta_step",
    )

    def run(refs: tuple[Ref, ...]) -> None:
        out_ref, *stacks = refs
        out_ref[...] = launch(inputs, *stacks, layer[None], counts, places, weights)

    # Unlike `jax.new_ref`, this leaves no effect behind, so it may run under `custom_jvp` and `custom_vmap`.
    return pl.run_state(run)((jnp.zeros_like(out), past, state))


def _delta_step(
    eps: float,
    inputs_gmem: Ref,
    past_gmem: Ref,
    state_gmem: Ref,
    layer_gmem: Ref,
    counts_gmem: Ref,
    places_gmem: Ref | None,
    weights_gmem: DeltaWeights,
    out_gmem: Ref,
    q_smem: Ref,
    k_smem: Ref,
    out_smem: Ref,
) -> None:
    row, head, layer = lax.axis_index("row"), lax.axis_index("head"), layer_gmem[0]
    place = layer, row if places_gmem is None else places_gmem[row], head
    past, states, count = past_gmem.at[place], state_gmem.at[place], counts_gmem[row]
    tokens, group = inputs_gmem.shape[1], states.shape[0]
    taps = weights_gmem.taps.at[layer, head]  # type: ignore[attr-defined]

    # A store is a barrier, so what can be loaded is asked for before the first.
    if group > 1:
        copies.prefetch(states.at[1:])
    before = [Convolution.load(past, taps, number) for number in range(2 + group)]
    gain = layouts.load_float32(weights_gmem.gain.at[layer], BY_THREAD)

    def take_in(member: int, token: Array | int, carry: tuple[Columns, list[Convolution]]) -> tuple:
        (columns, convolutions), inputs = carry, inputs_gmem.at[row, token, head]
        *vectors, gate = (layouts.load(vector_at(inputs, n), BY_THREAD) for n in (0, 1, 2 + member, 2 + group + member))
        strength, step = (inputs[(2 + 2 * group) * DELTA_HEAD_DIM + first + member] for first in (0, group))
        q_smem[...], k_smem[...], v = (convolve(x) for convolve, x in zip(convolutions, vectors, strict=True))
        out, state = columns.advance(q_smem, k_smem, v, strength, step)
        out_smem[...] = out
        scale = lax.rsqrt(delta.dot(out_smem, out_smem) * (1 / DELTA_HEAD_DIM) + eps)
        layouts.store(out_gmem.at[row, token, head, member], swiglu(gate, out * gain * scale))
        return dataclasses.replace(columns, state=state), list(map(Convolution.after, convolutions, vectors))

    def pad(member: int, token: Array) -> None:
        layouts.store(out_gmem.at[row, token, head, member], layouts.full([DELTA_HEAD_DIM], 0, BY_THREAD))

    for member in range(group):
        columns = Columns.load(states.at[member], COLUMN_BY_THREAD, weights_gmem, (layer, head, member))
        start = columns, [*before[:2], before[2 + member]]
        if tokens == 1:
            columns, after = take_in(member, 0, start)
        else:
            columns, after = lax.fori_loop(0, count, functools.partial(take_in, member), start)
            pl.loop(count, tokens)(functools.partial(pad, member))
        pl.when(count > 0)(functools.partial(_store, columns, states.at[member], after[2 if member else 0 :], past))


def _store(columns: Columns, state_gmem: Ref, convolutions: list[Convolution], past_gmem: Ref) -> None:
    layouts.store(state_gmem, columns.state)
    for convolution in convolutions:
        convolution.store(past_gmem)
