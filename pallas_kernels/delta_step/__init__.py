"""All of Gated DeltaNet between its two projections."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float32, Int32

from pallas_kernels.common import operands, samples
from pallas_kernels.common.dispatch import Implementation, uses_kernel
from pallas_kernels.common.recurrent import DeltaWeights, Recurrent
from pallas_kernels.common.samples import Tokens
from pallas_kernels.common.trials import Trial
from pallas_kernels.delta_step import reference
from pallas_kernels.gpu import limits

_FEW_IN_A_ROW = 16
"""Up to this many are faster one after another than in the chunks of the tensor cores."""
_FEW_TOKENS = 128
"""The same for the reference's chunks, in all rows together."""


def delta_step(
    inputs: Float32[Array, "batch tokens key_heads rows"],
    past: Float32[Array, "layers states key_heads taps channels"],
    state: Float32[Array, "layers states key_heads group key_dim value_dim"],
    layer: ArrayLike,
    active: Int32[Array, " batch"],
    weights: DeltaWeights,
    *,
    eps: float,
    places: Int32[Array, " batch"] | None = None,
    operand_dtype: DTypeLike = jnp.float32,
    implementation: Implementation = "xla",
) -> tuple[Float32[Array, "batch tokens key_heads group value_dim"], Array, Array]:
    """The heads' outputs, and `past` and `state`, which have taken in each row's first `active` tokens.

    A key head's inputs are its query and key, then its value heads' values, gates, strengths and steps. The outputs
    for padding mean nothing. The products of many tokens may round their operands to `operand_dtype`.

    Row `i` has state `places[i]`, or else state `i`. Rows of several tokens that follow each other may share a state.
    Each then continues the one before it, which must have no padding.
    """
    layers, states, heads, group, key_dim, value_dim = state.shape
    tokens, (rows, _) = inputs.shape[1], weights.check(Recurrent(past, state))
    batch, dtype, width = states if places is None else len(places), jnp.dtype(operand_dtype), weights.taps.shape[2]
    operands.check_shape("inputs", inputs, (batch, tokens, heads, rows))
    counts = jnp.clip(operands.per_row("active", active, batch), 0, tokens)
    if places is not None:
        places = jnp.clip(operands.per_row("places", places, batch), 0, states - 1)

    has_16_bits, may_continue = dtype in (jnp.bfloat16, jnp.float16), places is not None and tokens > 1
    in_chunks = may_continue or (tokens > _FEW_IN_A_ROW and has_16_bits)
    reason = limits.unsupported_delta_net(key_dim, value_dim, width)
    is_slow = implementation != "pallas" and tokens > _FEW_IN_A_ROW and batch * tokens > _FEW_TOKENS
    if (in_chunks or is_slow) and not has_16_bits:
        reason = f"DeltaNet's kernel for prompts needs bfloat16 or float16 operands, got {dtype}"
    form = Tokens(200, dtype.name) if in_chunks else Tokens.like(tokens, jnp.float32, forms=(1, 8))

    run: Callable[..., tuple[Array, Array, Array]] = reference.delta_step
    trial = Trial(delta_step, samples.delta_inputs, (form, group, width, key_dim))
    if uses_kernel("delta_step", implementation, reason, trial):
        from pallas_kernels.delta_step import chunk_kernels, kernel

        run = functools.partial(chunk_kernels.delta_step, dtype=dtype) if in_chunks else kernel.delta_step
    return run(inputs, past, state, operands.layer_index(layer, layers), counts, places, weights, eps)
