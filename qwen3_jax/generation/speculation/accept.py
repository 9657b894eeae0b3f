"""The rule for accepting: a drafted token is kept if it is the one that the target chooses in its place.

The target chooses as it would without a draft, since a draw's noise depends only on the row, the token's index and the
candidate. So the output is the same, token for token. A draft draws with that noise too, which makes the two agree
about as often as their distributions do.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int32, UInt32

from qwen3_jax.generation.next_token import choose_token
from qwen3_jax.generation.results import SCORE_FIELDS
from qwen3_jax.generation.sampling_params import SamplingBatch
from qwen3_jax.generation.speculation.picker import Drafted, noting, supposing
from qwen3_jax.generation.state import State


def accept(
    params: SamplingBatch,
    state: State,
    drafted: Drafted,
    counts: Int32[Array, " batch"],
    logits: Float32[Array, "batch width+1 vocab"],
    free_slots: Int32[Array, " batch"],
    masks: UInt32[Array, "batch width+1 words"] | None,
) -> tuple[State, Int32[Array, " batch"]]:
    """Each running row takes the right ones of its `counts` drafted tokens, and one more unless it has ended.

    `free_slots` is how many tokens its cache could still take, and `masks` are a grammar's. Also says how many of the
    drafted ones were kept.
    """
    batch, time, vocab = logits.shape
    places = jnp.broadcast_to(jnp.arange(time), (batch, time))
    full, checked = (places + 1 >= free_slots[:, None]).ravel(), (places <= counts[:, None]).ravel()
    params, supposed = supposing(params, state, drafted, places)
    if masks is not None:
        params = params.restricted(masks.reshape(batch * time, -1))
    chosen = choose_token(params, supposed, logits.reshape(-1, vocab), {}, full, branch=True, rows=checked)
    after, moved = jax.tree.map(lambda leaf: leaf.reshape(batch, time, *leaf.shape[1:]), chosen)

    right = is_right(drafted, after.token[:, :-1]) & moved[:, 1:] & (after.output.lengths[:, :-1] > 0)
    reached = moved & jnp.pad((right & after.running[:, :-1]).cumprod(1) > 0, ((0, 0), (1, 0)), constant_values=True)
    return _taking(state, after, reached), (right & reached[:, :-1]).sum(1, dtype=jnp.int32)


def is_right(drafted: Drafted, chosen: Drafted) -> Bool[Array, "batch width"]:
    return drafted == chosen


def _taking(state: State, after: State, reached: Bool[Array, "batch time"]) -> State:
    """`after` has each place's state once it has chosen, on an axis after the batch."""
    output, (batch, time) = state.output, reached.shape
    rows, taken = jnp.arange(batch), reached.sum(1, dtype=jnp.int32)
    last, written = (rows, (taken - 1).clip(0)), reached & (after.output.lengths > 0)
    slots = rows[:, None], jnp.where(written, output.lengths[:, None] + jnp.arange(time), output.tokens.shape[1])
    filled = {
        name: buffer.at[slots].set(getattr(after.output, name)[:, :, 0], mode="drop")
        for name in ("tokens", *SCORE_FIELDS)
        if (buffer := getattr(output, name)) is not None
    }
    lengths, reasons = output.lengths + written.sum(1, dtype=jnp.int32), after.output.finish_reasons[last]
    return State(
        generated=state.generated + taken,
        token=after.token[last],
        history=noting(state.history, jnp.where(reached, after.token, state.history.shape[1])),
        output=dataclasses.replace(output, lengths=lengths, finish_reasons=reasons, **filled),
    )
