"""Gated DeltaNet in plain JAX: the kernels' reference, and what runs gradients and every other device."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float32, Int32

from pallas_kernels.common.delta_rule import delta_rule, unit
from pallas_kernels.common.operands import of_layer
from pallas_kernels.common.recurrent import DeltaWeights, Recurrent
from pallas_kernels.delta_step.chunked import chunked
from pallas_kernels.matmul.reference import normalize

Channels = Float32[Array, "batch key_heads time channels"]
Segments = Int32[Array, "batch time"]

_FORGET = -1e4
"""A log-decay that leaves nothing."""


def delta_step(
    inputs: Array,
    past: Array,
    state: Array,
    layer: Array,
    counts: Array,
    places: Array | None,
    weights: DeltaWeights,
    eps: float,
    out_dtype: DTypeLike,
) -> tuple[Array, Array, Array]:
    stacks, weights = Recurrent(past, state), of_layer(weights, layer)

    def run_rows(stacks: Recurrent, rows: tuple[Array, Array, Array]) -> tuple[Recurrent, Array]:
        inputs, counts, places = rows
        out, after = delta_net(inputs, jax.tree.map(lambda stack: stack[layer, places], stacks), counts, weights, eps)
        written = jnp.where(counts > 0, places, state.shape[1])
        return jax.tree.map(lambda stack, new: stack.at[layer, written].set(new, mode="drop"), stacks, after), out

    if places is None:
        out, after = delta_net(inputs, of_layer(stacks, layer), counts, weights, eps)
        stacks = jax.tree.map(lambda stack, new: lax.dynamic_update_index_in_dim(stack, new, layer, 0), stacks, after)
    elif inputs.shape[1] == 1:
        stacks, out = run_rows(stacks, (inputs, counts, places))
    else:  # One by one, as a row may continue the one before it.
        stacks, outs = lax.scan(run_rows, stacks, (inputs[:, None], counts[:, None], places[:, None]))
        out = outs[:, 0]
    return out.astype(out_dtype), stacks.conv, stacks.state


def delta_net(
    inputs: Float32[Array, "batch time key_heads rows"],
    before: Recurrent,
    counts: Int32[Array, " batch"],
    weights: DeltaWeights,
    eps: float,
    segment_ids: Segments | None = None,
) -> tuple[Float32[Array, "batch time key_heads group value_dim"], Recurrent]:
    """`delta_step` for one layer's state and weights. Nothing passes from a segment to the next."""
    time, (group, key_dim, value_dim) = inputs.shape[1], before.state.shape[2:]
    real = (jnp.arange(time) < counts[:, None])[:, None, :, None]
    qkv, gate, strength, step = parts(jnp.where(real, inputs.swapaxes(1, 2), 0), group, value_dim)

    qkv, conv = _convolve(qkv, before.conv, weights.taps, counts, segment_ids)
    q, k, v = jnp.split(jax.nn.silu(qkv), [key_dim, 2 * key_dim], axis=-1)
    v, gate = (part.reshape(*part.shape[:3], group, -1).swapaxes(2, 3) for part in (v, gate))

    strength, log_decay = (
        part.mT for part in gates(strength, step, real, weights.rate[:, None], weights.step_bias[:, None])
    )
    if segment_ids is not None:
        log_decay = jnp.where((segment_ids != jnp.roll(segment_ids, 1, axis=1))[:, None, None], _FORGET, log_decay)
    rule = delta_rule if time == 1 else chunked
    out, state = rule(unit(q) * key_dim**-0.5, unit(k), v, strength, log_decay, before.state)
    return jnp.moveaxis(normalize(out, weights.gain, eps) * jax.nn.silu(gate), 3, 1), Recurrent(conv, state)


def parts(inputs: Array, group: int, value_dim: int) -> list[Array]:
    """A key head's inputs: those of the convolution, the gates, the strengths and the steps."""
    return jnp.split(inputs, inputs.shape[-1] - group * np.array([value_dim + 2, 2, 1]), axis=-1)


def gates(strength: Array, step: Array, real: Array, rate: Array, step_bias: Array) -> tuple[Array, Array]:
    """The strengths and the log-decays. Padding neither writes to the state nor lets it decay."""
    return jnp.where(real, jax.nn.sigmoid(strength), 0), jnp.where(real, -rate * jax.nn.softplus(step + step_bias), 0)


def _convolve(
    x: Channels, past: Channels, taps: Array, counts: Array, ids: Segments | None
) -> tuple[Channels, Channels]:
    """Each channel with its own last few values, and the `past` for the tokens after each row's last real one."""
    time, width = x.shape[2], taps.shape[1]
    line = jnp.concatenate([past, x], axis=2)

    def tap(offset: int) -> Channels:
        term = line[:, :, offset : offset + time] * taps[:, offset, None]
        if ids is None:
            return term
        return jnp.where((ids == jnp.roll(ids, width - 1 - offset, axis=1))[:, None, :, None], term, 0)

    if time == 1:
        past = jnp.where(counts[:, None, None, None] > 0, line[:, :, 1:], past)
    else:
        newest = counts[:, None] + jnp.arange(width - 1)
        past = jnp.take_along_axis(line, newest[:, None, :, None], axis=2)
    return sum(map(tap, range(1, width)), tap(0)), past
