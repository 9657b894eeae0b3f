"""From a step's logits to the loop's next state: each running row takes a token, and may end with it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from qwen3_jax.generation.results import FinishReason
from qwen3_jax.generation.rules import Rules
from qwen3_jax.generation.state import IN_OUTPUT, State, appended
from qwen3_jax.model.hooks import Activations, same_shape
from qwen3_jax.sampling import Logits, penalize, sample


def choose_token(
    rules: Rules, state: State, logits: Logits, recorded: Activations, full: Bool[Array, " batch"], *, branch: bool
) -> tuple[State, Bool[Array, " batch"]]:
    """Also says which rows moved on: none, if the choice needs a `branch` that it may not take."""
    key = None if rules.key is None else jax.random.fold_in(rules.key, state.step)
    adjusted = _adjusted(logits, rules, state)
    token, sound, settled = sample(adjusted, rules.sampling, key, rows=state.running, branch=branch)
    moved = state.running & settled

    endings = {
        FinishReason.NAN: ~sound,
        FinishReason.STOP: (token[:, None] == rules.eos_token_ids).any(-1),
        FinishReason.LENGTH: state.step + 1 >= rules.max_new_tokens,
        FinishReason.CACHE_FULL: full,
    }
    reasons = state.output.finish_reasons
    for reason, applies in endings.items():
        reasons = jnp.where(moved & (reasons == FinishReason.RUNNING) & applies, np.int32(reason), reasons)

    output = appended(state.output, state.step, moved & sound, token, logits, recorded)
    is_new = moved[:, None] & (jnp.arange(logits.shape[-1]) == token[:, None])
    return State(
        step=state.step + moved.any(),
        token=jnp.where(moved, token, state.token),
        history=jnp.where(is_new, IN_OUTPUT, state.history),
        output=dataclasses.replace(output, finish_reasons=reasons),
    ), moved


def _adjusted(logits: Logits, rules: Rules, state: State) -> Logits:
    logits = penalize(logits, rules.sampling, seen=state.history != 0, generated=state.history == IN_OUTPUT)
    if rules.logits_fn is not None:
        logits = same_shape("logits_fn", rules.logits_fn(logits, state.output.tokens, state.step), logits)
    return logits if rules.allowed is None else jnp.where(rules.allowed, logits, -jnp.inf)
