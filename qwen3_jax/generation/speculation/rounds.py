"""A round of the loop: draft, check in one step, and take back what was wrong.

Its three parts can also be launched one by one, as a grammar needs, whose masks the host makes in between.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32, UInt32

from qwen3_jax.backends import Backend, run_on
from qwen3_jax.cache import Cache, Snapshot
from qwen3_jax.generation.sampling_params import SamplingBatch
from qwen3_jax.generation.speculation import accept
from qwen3_jax.generation.speculation.draft import Draft, Span
from qwen3_jax.generation.speculation.draft_length import Costs
from qwen3_jax.generation.speculation.drafting import Drafting, continued, extend
from qwen3_jax.generation.speculation.picker import Drafted, Picker
from qwen3_jax.generation.state import State
from qwen3_jax.generation.step import FOR_DRAFT, Stepped, free_slots, needed_to_rewind, rewind, step
from qwen3_jax.model import Decoder


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Speculation:
    draft: Draft
    costs: Costs
    width: int = dataclasses.field(metadata={"static": True})
    """The most tokens that a row drafts in a round. With 0, the draft only follows the text."""


class Proposal(NamedTuple):
    drafted: Drafted
    counts: Int32[Array, " batch"]


class Masks(NamedTuple):
    """A grammar's, for the places of a block, each supposing that the drafted tokens before it are kept."""

    allowed: UInt32[Any, "batch width+1 words"]
    counts: Int32[Any, " batch"]
    """How many of the drafted tokens the grammar can follow. The masks after those mean nothing."""


def draft_counts(
    speculation: Speculation, params: SamplingBatch, state: State, free: Int32[Array, " batch"], drafting: Drafting
) -> Int32[Array, " batch"]:
    """How many tokens each row would draft now: none, unless the round promises to pay for the batch as a whole."""
    if not speculation.width:
        return jnp.zeros_like(state.generated)
    # The round's last token is the target's own, and must fit the limit and the cache's `free` slots too.
    remaining = jnp.minimum(params.max_new_tokens - state.generated, free)
    best, speed = drafting.acceptance.best(speculation.costs, speculation.width)
    counts = jnp.minimum(best, remaining - 1).clip(0) * (state.running & speculation.draft.has_offer(drafting.text))
    is_due = (counts > 0) & (state.generated >= drafting.acceptance.resumes_at)
    gains = jnp.where(is_due, jnp.maximum(speed, 1), 1 / speculation.costs.round) - 1
    return counts * (is_due.any() & (gains.sum(where=state.running) >= 0))


def paused(state: State, drafting: Drafting, steps: Int32[Array, ""]) -> tuple[Drafting, Int32[Array, ""]]:
    """Where no round pays, rows that are due pause for these `steps`. Also says when the first row's pause ends.

    The rows carry their pauses, so that rounds, and with them the rounding, do not depend on where a launch ends.
    """
    waits = drafting.acceptance.resumes_at - state.generated
    waits = jnp.where((state.running & (waits <= 0)).any(), jnp.maximum(waits, steps), waits)
    acceptance = drafting.acceptance._replace(resumes_at=state.generated + waits)
    return drafting._replace(acceptance=acceptance), waits.min(where=state.running, initial=jnp.iinfo(jnp.int32).max)


def run_round(
    model: Decoder,
    backend: Backend,
    speculation: Speculation,
    params: SamplingBatch,
    state: State,
    cache: Cache,
    drafting: Drafting,
) -> tuple[State, Cache, Drafting]:
    """The draft must have caught up."""
    proposal, drafting = propose(model, backend, speculation, params, state, cache, drafting)
    checked = check(model, backend, speculation, state, cache, proposal)
    return conclude(model, backend, speculation, params, state, cache, drafting, proposal, checked)


def propose(
    model: Decoder,
    backend: Backend,
    speculation: Speculation,
    params: SamplingBatch,
    state: State,
    cache: Cache,
    drafting: Drafting,
) -> tuple[Proposal, Drafting]:
    def run(backend: Backend, draft: Draft, model: Decoder, *arguments: Any) -> Any:
        return draft.propose(model, backend, *arguments, width=speculation.width)  # type: ignore[misc]

    counts = draft_counts(speculation, params, state, free_slots(model, cache), drafting)
    arguments = drafting.cache, drafting.text, counts, Picker(params, state)
    drafted, draft_cache = run_on(backend, run, speculation.draft, model, *arguments)
    return Proposal(drafted, counts), drafting._replace(cache=draft_cache)


def check(
    model: Decoder, backend: Backend, speculation: Speculation, state: State, cache: Cache, proposal: Proposal
) -> Stepped:
    block, counts = jnp.concatenate([state.token[:, None], proposal.drafted], axis=1), proposal.counts + 1
    layers = speculation.draft.layers
    return step(model, backend, block, state.running * counts, cache, needed_to_rewind(model), layers=layers)


def conclude(
    model: Decoder,
    backend: Backend,
    speculation: Speculation,
    params: SamplingBatch,
    state: State,
    before: Cache,
    drafting: Drafting,
    proposal: Proposal,
    checked: Stepped,
    masks: Masks | None = None,
) -> tuple[State, Cache, Drafting]:
    """`before` is the cache as `check` was given it, whose keys and values are not read."""
    (drafted, counts), text, free = proposal, drafting.text, free_slots(model, before)
    followed, allowed = (counts, None) if masks is None else (jnp.minimum(counts, masks.counts), masks.allowed)
    after, accepted = accept.accept(params, state, drafted, followed, checked.x, free, allowed)
    taken = after.generated - state.generated
    cache = rewind(model, backend, Snapshot(before.lengths, before.recurrent), checked, taken)

    block = jnp.concatenate([state.token[:, None], drafted, after.token[:, None]], axis=1)
    tokens = jnp.where(jnp.arange(block.shape[1]) < taken[:, None], block, after.token[:, None])
    span = Span(tokens, checked.recorded.get(FOR_DRAFT), text.lengths - 1, taken)
    draft_cache = extend(speculation.draft, model, backend, drafting.cache, span, counts)

    acceptance = drafting.acceptance.after(speculation.costs, speculation.width, counts, accepted, after.generated)
    drafting = Drafting(continued(text, tokens, taken, after.token), acceptance, draft_cache, drafting.backlog)
    return _counting(after, counts, accepted), cache, drafting


def _counting(state: State, drafted: Array, accepted: Array) -> State:
    output: Any = state.output
    totals = {"drafted_tokens": output.drafted_tokens + drafted, "accepted_tokens": output.accepted_tokens + accepted}
    return dataclasses.replace(state, output=dataclasses.replace(output, **totals))
