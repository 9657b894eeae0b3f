"""From sequences to the arrays of a launch. A row without a sequence is idle."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from pallas_kernels.common.device import PROFILES
from qwen3_jax.cache.pool import PAGE_SIZE
from qwen3_jax.engine import programs
from qwen3_jax.engine.sequence import Sequence
from qwen3_jax.engine.served_model import ServedModel
from qwen3_jax.engine.shapes import DecodeShape, PrefillShape, Shape
from qwen3_jax.engine.sizes import MOST_HYBRID_PROMPTS
from qwen3_jax.generation.results import FinishReason, Output
from qwen3_jax.generation.sampling_params import LogitsFn, SamplingBatch, SamplingParams, sampling_batch
from qwen3_jax.generation.speculation.draft_length import Acceptance
from qwen3_jax.sampling.penalties import IN_OUTPUT, IN_PROMPT, has_penalty

ByRow = list[Sequence | None]

HISTORY_ENTRIES = 2**14
_MOST_ROWS = max(each.batch_sizes[-1] for each in PROFILES.values())
_DROPPED = 2**31 - 1
"""An index past the end of any array."""
_IDLE = SamplingParams(max_new_tokens=0)


class Chunk(NamedTuple):
    """Tokens of a prompt that fill one row of a prefill."""

    sequence: Sequence
    start: int
    end: int


def page_table(shape: Shape, sequences: ByRow) -> np.ndarray:
    table = np.full((shape.rows, shape.row_pages), -1, np.int32)
    for row, sequence in enumerate(sequences):
        if sequence:
            table[row, : len(sequence.pages)] = sequence.pages
    return table


def adapters(served: ServedModel, shape: Shape, sequences: ByRow) -> np.ndarray | None:
    names = [sequence.adapter_name if sequence else None for sequence in _padded(shape, sequences)]
    return served.adapters.chosen(names) if shape.adapters else None


def prompt_tokens(shape: PrefillShape, chunks: list[Chunk | None]) -> tuple[np.ndarray, ...]:
    """With where each row's start, and their counts. After those comes the token that follows, for a draft."""
    tokens, (starts, counts) = np.zeros((shape.rows, shape.width + 1), np.int32), np.zeros((2, shape.rows), np.int32)
    for row, chunk in enumerate(chunks):
        if chunk:
            starts[row], counts[row] = chunk.start, chunk.end - chunk.start
            tokens[row, : counts[row] + 1] = chunk.sequence.tokens[chunk.start : chunk.end + 1]
    return tokens, starts, counts


def row_columns(shape: DecodeShape, sequences: ByRow) -> np.ndarray:
    """A batch's `Columns`, as the host knows them."""
    columns = np.zeros((4, max(shape.rows, _MOST_ROWS)), np.int32)
    columns[3] = FinishReason.LENGTH
    for row, each in enumerate(sequences):
        if each:
            columns[:, row] = each.tokens[-1], each.generated, each.computed, FinishReason.RUNNING
    return columns


def next_rows(shape: DecodeShape, before: ByRow, after: ByRow) -> np.ndarray:
    """The row that each of a batch's sequences has in the next, as `hand_over` takes them."""
    rows: dict[Sequence | None, int] = {sequence: row for row, sequence in enumerate(after) if sequence}
    return np.int32([rows.get(each, _DROPPED) for each in _padded(shape, before)])


def texts(served: ServedModel, shape: DecodeShape, sequences: ByRow) -> np.ndarray | None:
    """For a draft that searches them."""
    if not (served.draft and served.draft.searches_text and shape.draft_width):
        return None
    tokens = np.zeros((shape.rows, shape.row_pages * PAGE_SIZE), np.int32)
    for row, sequence in zip(tokens, sequences, strict=False):
        if sequence:
            row[: len(sequence.tokens)] = sequence.tokens[: len(row)]
    return tokens


def acceptance(shape: DecodeShape, sequences: ByRow) -> Acceptance | None:
    rows = (sequence.acceptance if sequence else Acceptance.first(1) for sequence in _padded(shape, sequences))
    return Acceptance(*map(np.concatenate, zip(*rows, strict=True))) if shape.draft else None


def history_entries(sequences: ByRow) -> Iterator[np.ndarray]:
    """What `count_tokens` takes, for the rows that have a penalty."""
    parts = []
    for row, sequence in enumerate(sequences):
        if sequence and has_penalty(sampling := sequence.params.sampling):
            in_prompt = np.unique(sequence.prompt if sampling.repetition_penalty != 1 else [])
            generated, times = np.unique(sequence.tokens[len(sequence.prompt) :], return_counts=True)
            parts.append(np.broadcast_arrays(row, in_prompt, IN_PROMPT))
            parts.append(np.broadcast_arrays(row, generated, times * IN_OUTPUT))
    entries = np.concatenate([np.zeros((3, 0)), *parts], axis=1).astype(np.int32)
    entries = np.pad(entries, ((0, 0), (0, -entries.shape[1] % HISTORY_ENTRIES)), constant_values=_DROPPED)
    return (entries[:, first : first + HISTORY_ENTRIES] for first in range(0, entries.shape[1], HISTORY_ENTRIES))


def params(served: ServedModel, shape: DecodeShape, sequences: ByRow) -> SamplingBatch:
    rows = [sequence.row_params if sequence else _IDLE for sequence in _padded(shape, sequences)]
    batch = served.place(sampling_batch(rows, shape.tables, served.allowed))
    return (
        dataclasses.replace(batch, logits_fn=_logits_fn(shape, [*filter(None, sequences)]))
        if shape.logits_fn
        else batch
    )


def empty_output(served: ServedModel, shape: DecodeShape) -> Output:
    return served.place(programs.empty_output(shape, served.model.config.vocab_size, np.zeros))


def state_owners(served: ServedModel, shape: PrefillShape, sequences: ByRow) -> tuple[ByRow, np.ndarray | None]:
    """Whose states a prefill takes, and which of them each row has, unless each has its own."""
    if not served.empty_state or shape.rows == 1 or served.edits_by_row:
        return _padded(shape, sequences), None
    owners: ByRow = [*dict.fromkeys(filter(None, sequences))]
    places = np.array([owners.index(each) if each else 0 for each in _padded(shape, sequences)], np.int32)
    return owners + [None] * (min(shape.rows, MOST_HYBRID_PROMPTS) - len(owners)), places


def states(served: ServedModel, sequences: ByRow) -> list[Any]:
    """Each one's `RowState`, or the future of it, if there are any."""
    empty = served.empty_state
    return [(each and each.recurrent) or empty for each in sequences] if empty else []


def _logits_fn(shape: DecodeShape, sequences: list[Sequence]) -> LogitsFn:
    """That of sequences in lockstep. A launch's output has only its own tokens, so this adds the earlier ones."""
    first, earlier = sequences[0], np.zeros((shape.rows, shape.earlier_tokens), np.int32)
    for sequence in sequences:
        earlier[sequence.row, : sequence.generated] = sequence.tokens[len(sequence.prompt) :]
    return jax.tree_util.Partial(_after_earlier_tokens, first.logits_fn, earlier, np.int32(first.generated))


def _after_earlier_tokens(
    function: LogitsFn, earlier: Array, count: Array, logits: Array, tokens: Array, step: Array
) -> Array:
    return function(logits, lax.dynamic_update_slice(earlier, tokens, (jnp.int32(0), count)), step)


def _padded(shape: Shape, sequences: ByRow) -> ByRow:
    return sequences + [None] * (shape.rows - len(sequences))
