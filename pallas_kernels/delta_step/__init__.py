"""All of Gated DeltaNet between its two projections."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Float32, Int32

from pallas_kernels.common import operands, samples
from pallas_kernels.common.dispatch import Implementation, uses_kernel
from pallas_kernels.common.recurrent import DeltaWeights, Recurrent
from pallas_kernels.common.samples import Tokens
from pallas_kernels.common.trials import Trial
from pallas_kernels.delta_step import reference
from pallas_kernels.gpu import limits
from pallas_kernels.gpu.tiles import DELTA_CHUNK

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
    out_dtype: DTypeLike = jnp.float32,
    implementation: Implementation = "xla",
) -> tuple[Float[Array, "batch tokens key_heads group value_dim"], Array, Array]:
    """The heads' outputs, and `past` and `state`, which have taken in each row's first `active` tokens.

    A key head's inputs are its query and key, then its value heads' values, gates, strengths and steps. The outputs
    for padding mean nothing. The products of many tokens may round their operands to `operand_dtype`.

    Row `i` has state `places[i]`, or else state `i`. Rows of several tokens that follow each other may share a state.
    Each then continues the one before it, which must have no padding.
    """
    layers, states, heads = state.shape[:3]
    tokens, (rows, _) = inputs.shape[1], weights.check(Recurrent(past, state))
    batch, dtype = states if places is None else len(places), jnp.dtype(operand_dtype)
    operands.check_shape("inputs", inputs, (batch, tokens, heads, rows))
    counts = jnp.clip(operands.per_row("active", active, batch), 0, tokens)
    if places is not None:
        places = jnp.clip(operands.per_row("places", places, batch), 0, states - 1)

    in_chunks = tokens > _FEW_IN_A_ROW and dtype in (jnp.bfloat16, jnp.float16)
    reason = None
    if implementation != "pallas" and not in_chunks and tokens > _FEW_IN_A_ROW and batch * tokens > _FEW_TOKENS:
        reason = f"in {dtype}, DeltaNet's kernel is slower than XLA for more than {_FEW_TOKENS} tokens of prompts"
    if in_chunks and places is not None and tokens % DELTA_CHUNK:
        reason = f"rows that may continue each other need a multiple of {DELTA_CHUNK} tokens, got {tokens}"

    run: Callable[..., tuple[Array, Array, Array]] = reference.delta_step
    if _uses_kernel(Tokens(200, dtype.name) if in_chunks else _few(tokens), state, weights, implementation, reason):
        from pallas_kernels.delta_step import kernel

        run = functools.partial(kernel.delta_step, chunks_dtype=dtype if in_chunks else None)
    return run(inputs, past, state, operands.layer_index(layer, layers), counts, places, weights, eps, out_dtype)


def replay(
    inputs: Float32[Array, "layers batch tokens key_heads rows"],
    before: Recurrent,
    active: Int32[Array, " batch"],
    weights: DeltaWeights,
    *,
    operand_dtype: DTypeLike,
    implementation: Implementation,
) -> Recurrent:
    """`delta_step` of every layer, for its states alone, on which `eps` has no effect.

    With a few tokens, all layers share the launches of one.
    """
    (layers, batch, tokens), stacks = inputs.shape[:3], (before.conv, before.state)
    active = jnp.clip(operands.per_row("active", active, batch), 0, tokens)
    if tokens <= _FEW_IN_A_ROW and _uses_kernel(_few(tokens), before.state, weights, implementation):
        from pallas_kernels.delta_step import kernel

        rows, counts = inputs.reshape(-1, *inputs.shape[2:]), jnp.tile(active, layers)
        _, *after = kernel.delta_step(
            rows, *stacks, jnp.arange(layers), counts, None, weights, eps=1, out_dtype=jnp.float32, chunks_dtype=None
        )
        return Recurrent(*after)

    def run_layer(layer: Array, stacks: tuple[Array, Array]) -> tuple[Array, Array]:
        how: dict = {"operand_dtype": operand_dtype, "implementation": implementation}
        return delta_step(inputs[layer], *stacks, layer, active, weights, eps=1, **how)[1:]

    return Recurrent(*lax.fori_loop(0, layers, run_layer, stacks))


def _few(tokens: int) -> Tokens:
    return Tokens.like(tokens, jnp.float32, forms=(1, 8))


def _uses_kernel(
    form: Tokens, state: Array, weights: DeltaWeights, implementation: Implementation, reason: str | None = None
) -> bool:
    (group, key_dim, value_dim), width = state.shape[3:], weights.taps.shape[2]
    trial = Trial(delta_step, samples.delta_inputs, (form, group, width, key_dim))
    reason = reason or limits.unsupported_delta_net(key_dim, value_dim, width)
    return uses_kernel("delta_step", implementation, reason, trial)
