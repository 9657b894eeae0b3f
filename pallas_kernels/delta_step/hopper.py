"""One token's Gated DeltaNet on Hopper: a block for each key head, and a thread for each column of a state."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.delta_step.reference import UNIT_EPS
from pallas_kernels.hopper import layouts
from pallas_kernels.hopper.layouts import LANES, WARPS, Ref
from pallas_kernels.hopper.projection import swiglu

_DIM = WARPS * LANES
_STATE = layouts.tiled(warps=[1, WARPS], lanes=[1, LANES])
_BY_THREAD = _STATE.reduce(0)
_IN_EACH_THREAD = _STATE.reduce(1)
_IN_EACH_WARP = layouts.tiled([1], [LANES], 4)


def delta_step(
    inputs: Array, past: Array, state: Array, layer: Array, active: Array, weights: tuple[Array, ...], eps: float
) -> tuple[Array, Array, Array]:
    heads, group = state.shape[2:4]
    out = jax.ShapeDtypeStruct((heads, group, _DIM), jnp.float32)
    launch = plgpu.kernel(
        functools.partial(_delta_step, eps),
        out_type=out,
        scratch_types=[plgpu.SMEM((_DIM,), jnp.float32)] * 3,
        grid=(heads,),
        grid_names=("head",),
        compiler_params=layouts.COMPILER_PARAMS,
        kernel_name="delta_step",
    )

    def run(refs: tuple[Ref, ...]) -> None:
        out_ref, *stacks = refs
        out_ref[...] = launch(inputs, *stacks, layer[None], active.astype(jnp.int32), weights)

    # Unlike `jax.new_ref`, this leaves no effect behind, so it may run under `custom_jvp` and `custom_vmap`.
    return pl.run_state(run)((jnp.zeros_like(out), past, state))


def _delta_step(
    eps: float,
    inputs_gmem: Ref,
    past_gmem: Ref,
    state_gmem: Ref,
    layer_gmem: Ref,
    active_gmem: Ref,
    weights_gmem: tuple[Ref, ...],
    out_gmem: Ref,
    q_smem: Ref,
    k_smem: Ref,
    out_smem: Ref,
) -> None:
    taps_gmem, rate_gmem, step_bias_gmem, gain_gmem = weights_gmem
    layer, head, active = layer_gmem[0], lax.axis_index("head"), active_gmem[0] != 0
    group, width = state_gmem.shape[3], taps_gmem.shape[2]

    def vector(ref: Ref, number: int) -> Array:
        return layouts.load(ref.at[pl.ds(number * _DIM, _DIM)], _BY_THREAD)

    def scalar(number: int) -> Array:
        """One of the strengths and steps, which come after the vectors."""
        return layouts.full([_DIM], 0, _BY_THREAD) + inputs_gmem[head, (2 + 2 * group) * _DIM + number]

    def convolved(number: int) -> Array:
        first, *rest = (x * vector(taps_gmem.at[layer, head, tap], number) for tap, x in enumerate(lines[number]))
        return swiglu(sum(rest, first), 1.0)

    def down_the_rows(ref: Ref) -> Array:
        return layouts.spread(layouts.load(ref, _IN_EACH_THREAD), (0,), (_DIM, _DIM), _STATE)

    def dot(first: Ref, second: Ref) -> Array:
        return (layouts.load(first, _IN_EACH_WARP) * layouts.load(second, _IN_EACH_WARP)).sum()

    # A store is a barrier, so what can be loaded is asked for before the first.
    rows = [*(past_gmem.at[layer, 0, head, tap] for tap in range(width - 1)), inputs_gmem.at[head]]
    lines = [[vector(row, number) for row in rows] for number in range(2 + group)]
    q, k, *values = map(convolved, range(2 + group))
    gain = vector(gain_gmem.at[layer], 0)

    for member, v in enumerate(values):
        state = layouts.load(state_gmem.at[layer, 0, head, member], _STATE)
        gate = vector(inputs_gmem.at[head], 2 + group + member)
        strength = layouts.reciprocal(1 + jnp.exp(-scalar(member)))
        step = scalar(group + member) + step_bias_gmem[layer, head, member]
        decay = jnp.exp(-rate_gmem[layer, head, member] * _softplus(step))
        if member == 0:
            q_smem[...], k_smem[...] = q, k
        q_scale, k_scale = (lax.rsqrt(dot(ref, ref) + UNIT_EPS) for ref in (q_smem, k_smem))

        recalled, answer = ((state * down_the_rows(ref)).sum(axis=0) * decay for ref in (k_smem, q_smem))
        change = strength * (v - recalled * k_scale) * k_scale
        out = (answer + change * dot(q_smem, k_smem)) * (q_scale * _DIM**-0.5)
        out_smem[...] = out
        out_gmem[head, member] = swiglu(gate, out * gain * lax.rsqrt(dot(out_smem, out_smem) * (1 / _DIM) + eps))

        kept, written = (layouts.spread(x, (1,), (_DIM, _DIM), _STATE) for x in (decay, change))
        new = state * kept + down_the_rows(k_smem) * written
        pl.when(active)(functools.partial(layouts.store, state_gmem.at[layer, 0, head, member], new))

    @pl.when(active)
    def _() -> None:
        for number, line in enumerate(lines):
            for tap, x in enumerate(line[1:]):
                past_gmem[layer, 0, head, tap, pl.ds(number * _DIM, _DIM)] = x


def _softplus(x: Array) -> Array:
    """The hardware's logarithm is too coarse near 1 for the small steps of heads with a long memory."""
    small = jnp.exp(-jnp.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small * (1 / 4))))
    return jnp.maximum(x, 0) + jnp.where(small < 0.03, series, jnp.log(1 + small))
