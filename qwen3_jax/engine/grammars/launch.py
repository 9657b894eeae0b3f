"""The host's side of a launch. The model's pass needs no mask, so the device runs it while the host makes them."""

import dataclasses
from typing import Any

import jax
import numpy as np

from qwen3_jax.cache.pool import Pool
from qwen3_jax.engine.grammars.programs import GrammarPrograms, Outcome
from qwen3_jax.engine.programs import Adapters, Rows
from qwen3_jax.engine.sequence import Sequence
from qwen3_jax.engine.shapes import DecodeShape
from qwen3_jax.generation.results import Output
from qwen3_jax.generation.sampling_params import SamplingBatch
from qwen3_jax.generation.speculation.rounds import Masks

_ANY_ID = 2**32 - 1


@dataclasses.dataclass
class LastOutcome:
    """A batch keeps it, so that a launch need not wait for its own end before the next is queued."""

    pending: Outcome | None = None
    """Until the host has read it."""
    round_is_due: bool = False


@dataclasses.dataclass
class GrammarLaunch:
    """On the device's thread."""

    shape: DecodeShape
    programs: GrammarPrograms
    constants: list[Any]
    adapters: Adapters
    params: SamplingBatch
    constrained: dict[int, Sequence]
    """By row."""
    pool: Pool
    rows: Rows
    output: Output
    last: LastOutcome

    def run(self, steps: int) -> None:
        while steps > 0 and (made := self._round() if self.last.round_is_due else self._step()):
            steps -= made

    def _step(self) -> int:
        """It is launched before the last one's outcome has been read, so a round may come one step late."""
        self.pool, self.rows, forwarded = self.programs.forward(self.constants, self.pool, self.rows, self.adapters)
        if not self._read_outcome():
            return 0
        masks = self._any_ids(self.shape.rows)
        for row, matcher in self._matchers():
            masks[row] = matcher.allowed()
        arguments = self.rows, self.output, self.params, forwarded, masks
        self.rows, self.output, outcome = self.programs.choose(self.constants, *arguments)
        self.last.pending = jax.copy_to_host_async(outcome)
        return 1

    def _round(self) -> int:
        if not self._read_outcome():
            return 0
        self.pool, self.rows, proposal = self.programs.propose(self.constants, self.pool, self.rows, self.params)
        jax.copy_to_host_async(proposal)
        self.pool, checked = self.programs.check(self.constants, self.pool, self.rows, self.adapters, proposal)
        drafted, counts = map(np.array, proposal)
        masks = self._any_ids(self.shape.rows, self.shape.draft_width + 1)
        for row, matcher in self._matchers():
            along = matcher.allowed_along(drafted[row, : counts[row]].tolist())
            masks[row, : len(along)], counts[row] = along, len(along) - 1
        arguments = self.adapters, self.output, self.params, proposal, checked, Masks(masks, counts)
        self.pool, self.rows, self.output, outcome = self.programs.conclude(
            self.constants, self.pool, self.rows, *arguments
        )
        self.last.pending = outcome
        return self._read_outcome() * int(np.asarray(outcome)[:, 2].max())

    def _read_outcome(self) -> bool:
        """Advances the matchers over the last outcome, and says whether any row goes on."""
        if self.last.pending is None:
            return True
        outcome, self.last.pending = np.asarray(self.last.pending), None
        self.last.round_is_due = bool(outcome[:, 1].any())
        for row, sequence in self.constrained.items():
            goes_on, _, count, *tokens = outcome[row].tolist()
            sequence.advance_matcher(tokens[: count * goes_on])
        return bool(outcome[:, 0].any())

    def _matchers(self) -> list[tuple[int, Any]]:
        return [(row, sequence.matcher) for row, sequence in self.constrained.items()]

    def _any_ids(self, *shape: int) -> np.ndarray:
        assert self.params.allowed is not None
        return np.full((*shape, self.params.allowed.shape[1]), _ANY_ID, np.uint32)
