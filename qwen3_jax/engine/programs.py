"""What the engine launches: pure functions of the pool and a batch's rows."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Int32

from pallas_kernels.common.recurrent import Recurrent
from qwen3_jax.cache import Cache
from qwen3_jax.cache.pool import Pool, with_table
from qwen3_jax.config import ModelConfig
from qwen3_jax.engine.served_model import Constants, RowState
from qwen3_jax.engine.shapes import DecodeShape, PrefillShape, Shape
from qwen3_jax.generation import loop
from qwen3_jax.generation.results import FinishReason, Output
from qwen3_jax.generation.sampling_params import SamplingBatch
from qwen3_jax.generation.speculation.draft import Draft, DraftCache, Span, Text, map_rows
from qwen3_jax.generation.speculation.draft_length import Acceptance
from qwen3_jax.generation.speculation.drafting import Drafting, extend
from qwen3_jax.generation.speculation.rounds import Speculation
from qwen3_jax.generation.state import State
from qwen3_jax.generation.step import FOR_DRAFT, step
from qwen3_jax.model import Decoder
from qwen3_jax.sampling.penalties import History

Adapters = Bool[Array, "batch adapters"] | None
"""Which of the named adapters each row has."""
Columns = Int32[Array, "4 most_rows"]
"""The first four fields of `Rows`, as wide for any batch, so that one program can write them for all others."""


class Rows(NamedTuple):
    """What a batch carries from launch to launch, on the device."""

    token: Int32[Array, " batch"]
    generated: Int32[Array, " batch"]
    lengths: Int32[Array, " batch"]
    finish_reasons: Int32[Array, " batch"]
    history: History
    recurrent: Recurrent | None
    drafting: Drafting | None
    """Without the draft's keys and values, which are in the pool."""

    @property
    def states(self) -> RowState:
        return RowState(self.recurrent, self.drafting and self.drafting.cache.state)


def prefill(
    shape: PrefillShape,
    constants: Constants,
    pool: Pool,
    adapters: Adapters,
    tokens: Int32[Array, "rows width+1"],
    starts: Int32[Array, " rows"],
    counts: Int32[Array, " rows"],
    places: Int32[Array, " rows"] | None,
    states: list[RowState],
) -> tuple[Pool, list[RowState], Array]:
    """Also gives a number for the host to wait for."""
    model, draft, state = model_of(constants, adapters), constants.draft, _concat_rows(states)
    recurrent = state.recurrent and state.recurrent.at_places(places)
    cache, draft_cache = _cache(shape, constants, pool, starts, recurrent), _draft_cache(pool, state.draft)
    layers = draft.layers if draft else ()
    x, cache, recorded = step(model, shape.backend, tokens[:, :-1], counts, cache, head=False, layers=layers)
    if draft:
        span = Span(tokens, recorded.get(FOR_DRAFT), starts, counts, places)
        draft_cache = extend(draft, model, shape.backend, draft_cache, span)
    state = RowState(cache.recurrent and cache.recurrent.at_places(None), draft_cache.state)
    return _pool(cache, draft_cache), [state_of_row(state, row) for row in range(len(states))], x[0, 0, 0]


def first_rows(
    config: ModelConfig,
    draft: Draft | None,
    batch: int,
    columns: Columns,
    state: RowState,
    texts: Int32[Array, "batch capacity"] | None,
    acceptance: Acceptance,
) -> Rows:
    """`draft` needs no weights."""
    columns, drafting = columns[:, :batch], None
    token, _, lengths, _ = columns
    if draft:
        text, draft_cache = Text(texts, lengths + 1, token), DraftCache(None, state.draft)
        drafting = Drafting.first(draft, config.hidden_size, text, acceptance, draft_cache)
    history = jnp.zeros((len(token), config.vocab_size), jnp.int32)
    return Rows(*columns, history, state.recurrent, drafting)  # type: ignore[call-arg]


def hand_over(own: tuple[Array, ...], places: Int32[Array, " batch"], columns: Columns) -> Columns:
    """Writes a batch's rows into the next one's `columns`, but for those whose places lie past the end."""
    return columns.at[:, places].set(jnp.stack(own), mode="drop")


def empty_states(state: RowState, rows: int) -> RowState:
    return map_rows(lambda axis, leaf: jnp.repeat(leaf, rows, axis).copy(), state)


def state_of_row(states: RowState, row: ArrayLike) -> RowState:
    return map_rows(lambda axis, leaf: lax.dynamic_index_in_dim(leaf, row, axis).copy(), states)


def with_row(states: RowState, row: ArrayLike, state: RowState) -> RowState:
    return map_rows(lambda axis, leaf, own: lax.dynamic_update_index_in_dim(leaf, own, row, axis), states, state)


def count_tokens(history: History, entries: Int32[Array, "3 entries"]) -> History:
    rows, tokens, amounts = entries
    return history.at[rows, tokens].add(amounts, mode="drop")


def decode(
    shape: DecodeShape,
    constants: Constants,
    pool: Pool,
    rows: Rows,
    adapters: Adapters,
    params: SamplingBatch,
    steps: Int32[Array, ""],
) -> tuple[Pool, Rows, Output]:
    """Up to `steps` of the one loop."""
    model, speculation = model_of(constants, adapters), speculation_of(shape, constants)
    state, cache, drafting = unpacked(shape, constants, pool, rows)
    state, cache, drafting = loop.run_steps(
        model, shape.backend, shape.burst, params, state, cache, steps, speculation, drafting
    )
    return *packed(state, cache, drafting), state.output


def catch_up(shape: DecodeShape, constants: Constants, pool: Pool, rows: Rows) -> tuple[Pool, Rows]:
    """The draft reads its backlog, so that the rows' pages and states are whole."""
    state, cache, drafting = unpacked(shape, constants, pool, rows)
    assert constants.draft and drafting
    return packed(state, cache, drafting.caught_up(constants.draft, constants.model, shape.backend))


def empty_output(shape: DecodeShape, vocab_size: int, zeros: Callable[..., Any] = jnp.zeros) -> Output:
    tokens = shape.rows, shape.most_steps
    alternatives = *tokens, min(shape.tables.alternatives, vocab_size)
    return Output(
        tokens=zeros(tokens, np.int32),
        lengths=zeros(shape.rows, np.int32),
        finish_reasons=zeros(shape.rows, np.int32),
        logprobs=zeros(tokens, np.float32),
        top_tokens=zeros(alternatives, np.int32),
        top_logprobs=zeros(alternatives, np.float32),
        activations={},
        drafted_tokens=zeros(shape.rows, np.int32) if shape.draft else None,
        accepted_tokens=zeros(shape.rows, np.int32) if shape.draft else None,
    )


def model_of(constants: Constants, adapters: Adapters) -> Decoder:
    return constants.model if adapters is None else constants.model.with_updates(constants.adapters, adapters)


def speculation_of(shape: DecodeShape, constants: Constants) -> Speculation | None:
    return Speculation(constants.draft, *shape.draft) if constants.draft and shape.draft else None


def unpacked(
    shape: DecodeShape, constants: Constants, pool: Pool, rows: Rows, output: Output | None = None
) -> tuple[State, Cache, Drafting | None]:
    """What the loop carries. The host ends a row by giving it no pages."""
    assert pool.kv.page_table is not None
    reasons = jnp.where(pool.kv.page_table[:, 0] < 0, np.int32(FinishReason.LENGTH), rows.finish_reasons)
    output = output or empty_output(shape, constants.model.config.vocab_size)
    state = state_of(rows._replace(finish_reasons=reasons), output)
    drafting = rows.drafting and rows.drafting._replace(cache=_draft_cache(pool, rows.drafting.cache.state))
    return state, _cache(shape, constants, pool, rows.lengths, rows.recurrent), drafting


def packed(state: State, cache: Cache, drafting: Drafting | None) -> tuple[Pool, Rows]:
    pool = _pool(cache, drafting.cache if drafting else DraftCache())
    drafting = drafting and drafting._replace(cache=drafting.cache._replace(kv=None))
    return pool, rows_of(state, cache.lengths, cache.recurrent, drafting)


def state_of(rows: Rows, output: Output) -> State:
    return State(
        rows.generated, rows.token, rows.history, dataclasses.replace(output, finish_reasons=rows.finish_reasons)
    )


def rows_of(state: State, lengths: Array, recurrent: Recurrent | None, drafting: Drafting | None) -> Rows:
    return Rows(state.token, state.generated, lengths, state.output.finish_reasons, state.history, recurrent, drafting)


def _concat_rows(states: list[RowState]) -> RowState:
    """In new buffers."""
    return map_rows(lambda axis, *parts: jnp.concatenate(parts, axis).copy(), *states) if states else RowState(None)


def _cache(shape: Shape, constants: Constants, pool: Pool, lengths: Array, recurrent: Recurrent | None) -> Cache:
    window, keep_first = (shape.window.size, shape.window.keep_first) if shape.window else (None, 0)
    return Cache(pool.kv, lengths, constants.key_balance, window, keep_first, recurrent)


def _draft_cache(pool: Pool, state: Any) -> DraftCache:
    return DraftCache(pool.draft and with_table(pool.draft, pool.kv.page_table), state)


def _pool(cache: Cache, draft_cache: DraftCache) -> Pool:
    return Pool(cache.kv, draft_cache.kv and with_table(draft_cache.kv))
