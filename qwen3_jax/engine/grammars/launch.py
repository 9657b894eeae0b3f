"""The host's side of a launch. The model's pass needs no mask, so the device runs it while the host makes them."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from qwen3_jax.cache.pool import Pool
from qwen3_jax.engine.grammars.programs import GrammarPrograms, Outcome
from qwen3_jax.engine.programs import Adapters, Rows
from qwen3_jax.engine.sequence import Sequence
from qwen3_jax.engine.served_model import ServedModel
from qwen3_jax.engine.shapes import DecodeShape
from qwen3_jax.generation.results import Output
from qwen3_jax.generation.sampling_params import SamplingBatch
from qwen3_jax.generation.speculation.rounds import Masks

_ANY_ID = 2**32 - 1
_KEPT_MASKS = 256


class GrammarState:
    """What a batch keeps from launch to launch."""

    def __init__(self, served: ServedModel, shape: DecodeShape):
        self.pending: Outcome | None = None
        """The last outcome, until the host has read it. So a launch need not wait for its own end."""
        self.round_is_due = False
        remembering = functools.lru_cache(max(_KEPT_MASKS // shape.rows, 1))
        self.placed_masks = remembering(functools.partial(_placed_masks, served))
        """The same few recur, as within a string, and a copy to the device holds a launch up for longer than a mask
        takes to make."""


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
    state: GrammarState

    def run(self, steps: int) -> None:
        while steps > 0 and (made := self._round() if self.state.round_is_due else self._step()):
            steps -= made

    def _step(self) -> int:
        """It is launched before the last one's outcome has been read, so a round may come one step late."""
        self.pool, self.rows, forwarded = self.programs.forward(self.constants, self.pool, self.rows, self.adapters)
        if not self._read_outcome():
            return 0
        by_row = tuple((row, matcher.allowed().tobytes()) for row, matcher in self._matchers())
        masks = self.state.placed_masks(self._mask_shape(), by_row)
        arguments = self.rows, self.output, self.params, forwarded, masks
        self.rows, self.output, outcome = self.programs.choose(self.constants, *arguments)
        self.state.pending = jax.copy_to_host_async(outcome)
        return 1

    def _round(self) -> int:
        if not self._read_outcome():
            return 0
        self.pool, self.rows, proposal = self.programs.propose(self.constants, self.pool, self.rows, self.params)
        jax.copy_to_host_async(proposal)
        self.pool, checked = self.programs.check(self.constants, self.pool, self.rows, self.adapters, proposal)
        drafted, counts = map(np.array, proposal)
        masks = np.full(self._mask_shape(self.shape.draft_width + 1), _ANY_ID, np.uint32)
        for row, matcher in self._matchers():
            along = matcher.allowed_along(drafted[row, : counts[row]].tolist())
            masks[row, : len(along)], counts[row] = along, len(along) - 1
        arguments = self.adapters, self.output, self.params, proposal, checked, Masks(masks, counts)
        self.pool, self.rows, self.output, outcome = self.programs.conclude(
            self.constants, self.pool, self.rows, *arguments
        )
        self.state.pending = outcome
        return self._read_outcome() * int(np.asarray(outcome)[:, 2].max())

    def _read_outcome(self) -> bool:
        """Advances the matchers over the last outcome, and says whether any row goes on."""
        if self.state.pending is None:
            return True
        outcome, self.state.pending = np.asarray(self.state.pending), None
        self.state.round_is_due = bool(outcome[:, 1].any())
        for row, sequence in self.constrained.items():
            goes_on, _, count, *tokens = outcome[row].tolist()
            sequence.advance_matcher(tokens[: count * goes_on])
        return bool(outcome[:, 0].any())

    def _matchers(self) -> list[tuple[int, Any]]:
        return [(row, sequence.matcher) for row, sequence in self.constrained.items()]

    def _mask_shape(self, *places: int) -> tuple[int, ...]:
        assert self.params.allowed is not None
        return self.shape.rows, *places, self.params.allowed.shape[1]


def _placed_masks(served: ServedModel, shape: tuple[int, ...], by_row: tuple[tuple[int, bytes], ...]) -> jax.Array:
    masks = np.full(shape, _ANY_ID, np.uint32)
    for row, bits in by_row:
        masks[row] = np.frombuffer(bits, np.uint32)
    return served.place(masks)
