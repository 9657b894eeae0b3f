"""All of a decode step's Gated DeltaNet between its two projections."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float32, Shaped

from pallas_kernels.common import limits, operands
from pallas_kernels.common.recurrent import DeltaWeights, Recurrent
from pallas_kernels.delta_step import reference

__all__ = ["DeltaWeights", "delta_step"]


def delta_step(
    inputs: Float32[Array, "*heads rows"],
    past: Float32[Array, "layers batch key_heads taps channels"],
    state: Float32[Array, "layers batch key_heads group key_dim value_dim"],
    layer: ArrayLike,
    active: Shaped[Array, " batch"],
    weights: DeltaWeights,
    *,
    eps: float,
    implementation: operands.Implementation = "xla",
) -> tuple[Float32[Array, "*heads group value_dim"], Array, Array]:
    """The heads' outputs, and `past` and `state`, which have taken in each row's first `active` tokens.

    `heads` is `[batch, tokens, key_heads]`, or for a single token `[batch * key_heads]`. A key head's inputs are its
    query and key, then its value heads' values, gates, strengths and steps. The outputs for padding mean nothing.
    """
    layers, batch, heads, group, key_dim, value_dim = state.shape
    rows, _ = weights.check(Recurrent(past, state))
    leading = (batch, inputs.shape[1], heads) if inputs.ndim == 4 else (batch * heads,)
    operands.check_shape("inputs", inputs, (*leading, rows))
    inputs = inputs.reshape(batch, -1, heads, rows)
    counts = jnp.clip(operands.per_row("active", active, batch), 0, inputs.shape[1])
    run = reference.delta_step
    if operands.wants_kernel(implementation):
        operands.require(limits.unsupported_delta_net(key_dim, value_dim, weights.taps.shape[2]))
        from pallas_kernels.delta_step import hopper

        run = hopper.delta_step
    out, past, state = run(inputs, past, state, operands.layer_index(layer, layers), counts, weights, eps)
    return out.reshape(*leading, group, value_dim), past, state
