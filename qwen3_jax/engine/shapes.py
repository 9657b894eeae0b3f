"""The few shapes of a launch. Each compiles a program."""

import dataclasses
from collections.abc import Hashable
from typing import Any

from qwen3_jax.backends import Backend
from qwen3_jax.cache.pool import pages_for
from qwen3_jax.cache.window import Window
from qwen3_jax.engine.compiling import signature
from qwen3_jax.engine.sequence import Sequence
from qwen3_jax.engine.served_model import DraftPlan, ServedModel
from qwen3_jax.engine.sizes import Sizes
from qwen3_jax.generation.sampling_params import TableWidths

MOST_STEPS = 256
"""Of one launch."""
_MOST_ALTERNATIVES = 4096 * TableWidths().alternatives
"""In a launch's output, over all its rows and steps."""
_FEWEST_EARLIER_TOKENS = 1024
_FIRST_ROWS = 32
"""The batch size that a server compiles before it is ready."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shape:
    """All that a launch's program depends on, beside the model. A request's options are data, and not among it."""

    rows: int
    width: int = 1
    pool_pages: int
    row_pages: int
    """The width of the page table."""
    backend: Backend
    window: Window | None
    adapters: bool
    """Whether any row has one of the named adapters."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrefillShape(Shape):
    pass


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodeShape(Shape):
    most_steps: int
    burst: int
    tables: TableWidths
    grammar: bool
    draft: DraftPlan | None
    logits_fn: Hashable = None
    earlier_tokens: int = 0
    """How many new tokens of each row a `logits_fn` can be shown."""

    @property
    def draft_width(self) -> int:
        """Also how far a launch's last round may go past its steps."""
        return self.draft.width if self.draft else 0


def prefill_shape(served: ServedModel, sequences: list[Sequence], rows: int, width: int, pages: int) -> PrefillShape:
    return PrefillShape(rows=rows, width=width, **_shared_fields(served, sequences, 1, pages))


def decode_shape(served: ServedModel, sequences: list[Sequence], rows: int, pages: int) -> DecodeShape:
    tables, draft = TableWidths.fitting([sequence.params for sequence in sequences]), served.draft_plan(rows)
    if draft and any(sequence.lockstep for sequence in sequences):
        draft = draft._replace(width=0)
    fewest_steps = 2 * (draft.width + 1) if draft else 1
    shape = DecodeShape(
        rows=rows,
        draft=draft,
        most_steps=max(min(_MOST_ALTERNATIVES // (rows * tables.alternatives), MOST_STEPS), fewest_steps),
        burst=served.burst,
        tables=tables,
        grammar=any(sequence.matcher for sequence in sequences),
        **_shared_fields(served, sequences, rows, pages),
    )
    if not (sequences and (logits_fn := sequences[0].logits_fn)):
        return shape
    earlier = max(_FEWEST_EARLIER_TOKENS, 1 << (sequences[0].generated + shape.most_steps).bit_length())
    return dataclasses.replace(shape, logits_fn=signature(logits_fn), earlier_tokens=earlier)


def usual_shapes(served: ServedModel, sizes: Sizes, pages: int) -> list[Shape]:
    """All that a server's requests need in a pool of this size, with the most needed first."""
    prefills = [prefill_shape(served, [], rows, width, pages) for rows, width in sizes.chunks]
    plain = [decode_shape(served, [], rows, pages) for rows in sizes.rows]
    grammars = [dataclasses.replace(shape, grammar=True) for shape in plain]
    first = [prefills[:2][-1], min(plain, key=lambda shape: abs(shape.rows - _FIRST_ROWS))]
    found = list(dict.fromkeys([*first, *prefills, *plain, *grammars]))
    if not served.adapters.names:
        return found
    backend = served.backend_for(1, adapted=True)
    return found + [dataclasses.replace(shape, adapters=True, backend=backend) for shape in found]


def in_larger_pool(shape: DecodeShape, sequences: list[Sequence], pages: int) -> DecodeShape:
    return dataclasses.replace(shape, pool_pages=pages, row_pages=_row_pages(sequences[0].served, sequences, pages))


def can_run(shape: Shape, sequence: Sequence) -> bool:
    """Whether a program that was made for other sequences of its group will do for this one."""
    served = sequence.served
    if shape.row_pages < _row_pages(served, [sequence], shape.pool_pages) or (
        sequence.adapter_name and not shape.adapters
    ):
        return False
    if not isinstance(shape, DecodeShape):
        return True
    return (shape.grammar or not sequence.matcher) and shape.tables == sequence.params.table_widths


def _shared_fields(served: ServedModel, sequences: list[Sequence], rows: int, pages: int) -> dict[str, Any]:
    adapters = any(sequence.adapter_name for sequence in sequences)
    return {
        "pool_pages": pages,
        "row_pages": _row_pages(served, sequences, pages),
        "backend": served.backend_for(rows, adapters),
        "window": served.window,
        "adapters": adapters,
    }


def _row_pages(served: ServedModel, sequences: list[Sequence], pool_pages: int) -> int:
    """Attention weights that are edited exist for each slot of the page table, so then it is narrow."""
    if served.window:
        return pages_for(served.window.capacity)
    most = min(pool_pages, pages_for(served.model.config.max_context))
    if "attention_weights" not in served.model.edits:
        return most
    needed = pages_for(_longest(sequences) + MOST_STEPS)
    return min(most, 1 << (needed - 1).bit_length())


def _longest(sequences: list[Sequence]) -> int:
    """The most tokens that any can have after the next launch."""
    return max((len(each.tokens) + min(each.remaining, MOST_STEPS + 1) for each in sequences), default=0)
