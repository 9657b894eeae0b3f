"""A step or a round, cut into programs where it needs the host's masks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int32, UInt32

from qwen3_jax.cache.pool import Pool
from qwen3_jax.engine.programs import Adapters, Rows, model_of, packed, rows_of, speculation_of, state_of, unpacked
from qwen3_jax.engine.served_model import Constants
from qwen3_jax.engine.shapes import DecodeShape
from qwen3_jax.generation.next_token import choose_token
from qwen3_jax.generation.results import Output
from qwen3_jax.generation.sampling_params import SamplingBatch
from qwen3_jax.generation.speculation import rounds
from qwen3_jax.generation.speculation.drafting import Drafting
from qwen3_jax.generation.speculation.rounds import Masks, Proposal
from qwen3_jax.generation.state import State
from qwen3_jax.generation.step import FOR_DRAFT, Stepped, free_slots, step
from qwen3_jax.sampling import Logits


class GrammarPrograms(NamedTuple):
    """The functions below, compiled. The last three are only for a batch that drafts."""

    forward: Callable[..., Any]
    choose: Callable[..., Any]
    propose: Any = None
    check: Any = None
    conclude: Any = None


class Forwarded(NamedTuple):
    logits: Logits
    free_slots: Int32[Array, " batch"]
    residuals: Array | None


Outcome = Int32[Array, "batch 3+most"]
"""What the host must know of a step or a round, in one array, since each copy costs it tens of microseconds.

For each row: whether it goes on, whether a round would pay now, its count of tokens, and those.
"""


def forward(
    shape: DecodeShape, constants: Constants, pool: Pool, rows: Rows, adapters: Adapters
) -> tuple[Pool, Rows, Forwarded]:
    model, draft = model_of(constants, adapters), constants.draft
    state, cache, drafting = unpacked(shape, constants, pool, rows)
    if draft and drafting:
        drafting = drafting.caught_up(draft, model, shape.backend, drafting.room < 1)
    layers = draft.layers if draft else ()
    logits, cache, recorded = step(model, shape.backend, state.token[:, None], state.running, cache, layers=layers)
    return *packed(state, cache, drafting), Forwarded(logits[:, 0], free_slots(model, cache), recorded.get(FOR_DRAFT))


def choose(
    shape: DecodeShape,
    constants: Constants,
    rows: Rows,
    output: Output,
    params: SamplingBatch,
    forwarded: Forwarded,
    masks: UInt32[Array, "batch words"],
) -> tuple[Rows, Output, Outcome]:
    (logits, free, residuals), before = forwarded, state_of(rows, output)
    state, moved = choose_token(params.restricted(masks), before, logits, {}, free <= 0, branch=True)
    drafting = rows.drafting and rows.drafting.after_step(state.token, moved, residuals)
    outcome = _outcome(shape, constants, params, before, state, state.token[:, None], free, drafting)
    return rows_of(state, rows.lengths, rows.recurrent, drafting), state.output, outcome


def propose(
    shape: DecodeShape, constants: Constants, pool: Pool, rows: Rows, params: SamplingBatch
) -> tuple[Pool, Rows, Proposal]:
    speculation, (state, cache, drafting) = speculation_of(shape, constants), unpacked(shape, constants, pool, rows)
    assert speculation and drafting
    drafting = drafting.caught_up(speculation.draft, constants.model, shape.backend)
    proposal, drafting = rounds.propose(constants.model, shape.backend, speculation, params, state, cache, drafting)
    return *packed(state, cache, drafting), proposal


def check(
    shape: DecodeShape, constants: Constants, pool: Pool, rows: Rows, adapters: Adapters, proposal: Proposal
) -> tuple[Pool, Stepped]:
    """What it gives has no cache: the keys are in the pool, and the rest follows from the tokens that are kept."""
    speculation, (state, cache, _) = speculation_of(shape, constants), unpacked(shape, constants, pool, rows)
    assert speculation
    checked = rounds.check(model_of(constants, adapters), shape.backend, speculation, state, cache, proposal)
    return pool._replace(kv=checked.cache.kv), checked._replace(cache=None)  # type: ignore[arg-type]


def conclude(
    shape: DecodeShape,
    constants: Constants,
    pool: Pool,
    rows: Rows,
    adapters: Adapters,
    output: Output,
    params: SamplingBatch,
    proposal: Proposal,
    checked: Stepped,
    masks: Masks,
) -> tuple[Pool, Rows, Output, Outcome]:
    model, speculation = model_of(constants, adapters), speculation_of(shape, constants)
    before, cache, drafting = unpacked(shape, constants, pool, rows, output)
    assert speculation and drafting
    arguments = speculation, params, before, cache, drafting, proposal, checked._replace(cache=cache)
    state, cache, drafting = rounds.conclude(model, shape.backend, *arguments, masks)
    places = output.lengths[:, None] + jnp.arange(shape.draft_width + 1)
    tokens = jnp.take_along_axis(state.output.tokens, places, axis=1, mode="clip")
    outcome = _outcome(shape, constants, params, before, state, tokens, free_slots(model, cache), drafting)
    return *packed(state, cache, drafting), state.output, outcome


def _outcome(
    shape: DecodeShape,
    constants: Constants,
    params: SamplingBatch,
    before: State,
    after: State,
    tokens: Array,
    free: Array,
    drafting: Drafting | None,
) -> Outcome:
    drafts = jnp.zeros_like(after.running)
    if (speculation := speculation_of(shape, constants)) and drafting:
        drafts = rounds.draft_counts(speculation, params, after, free, drafting) > 0
    return jnp.column_stack([after.running, drafts, after.generated - before.generated, tokens])
