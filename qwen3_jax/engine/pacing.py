"""How long a launch runs. A long one wastes less between launches, and a short one lets a new prompt start sooner."""

import time
from collections import Counter

import jax

from qwen3_jax.engine.runner import Launch
from qwen3_jax.engine.scheduler import Scheduler
from qwen3_jax.engine.sequence import Sequence
from qwen3_jax.engine.shapes import DecodeShape
from qwen3_jax.engine.sizes import Sizes

_SECONDS, _SECONDS_WHEN_SHARED = 0.05, 0.01
_SECONDS_PER_STREAM = 0.0004
"""Each launch gives each stream a piece, for which its reader needs Python's lock."""
_MORE_SECONDS_WITH_GRAMMARS = 0.02
"""The host then needs that lock for each step too, and the device idles while it waits for the readers."""
_FREED_SHARE = 1 / 16
"""While sequences wait, a launch ends once this share of its rows have reached their limits."""
_STEPS_ON_SEVERAL_HOSTS = 8


class Pacing:
    def __init__(self, serving: bool):
        self.serving = serving
        """Whether another request may come at any moment."""
        self._step_seconds: dict[tuple[int, bool], float] = {}
        self._last_read = 0.0

    def chunk_sizes(self, sizes: Sizes, running: list[Sequence]) -> tuple[tuple[int, int], ...]:
        """The largest would hold streams up for too long."""
        is_watched = any((each.streaming or self.serving) and each.generated for each in running)
        return sizes.chunks[: 2 if is_watched else None]

    def steps(
        self, shape: DecodeShape, sequences: list[Sequence], ahead: Counter[Sequence], scheduler: Scheduler
    ) -> int:
        """`ahead` are each sequence's steps that are in flight. Some sequence must have more to come."""
        new = [sequence for sequence in sequences if not (sequence.generated or ahead[sequence])]
        if len(new) == len(sequences) or any(sequence.streaming for sequence in new):
            return 1
        if jax.process_count() > 1:  # Hosts must launch the same programs, so no clock may decide.
            return _STEPS_ON_SEVERAL_HOSTS
        streams, seconds = sum(sequence.streaming for sequence in scheduler.running), _SECONDS
        if self.serving or (streams and len(scheduler.running) > 1):
            seconds = max(_SECONDS_WHEN_SHARED, _SECONDS_PER_STREAM * streams)
            if shape.grammar and len({each.group for each in scheduler.running}) == 1:  # No other batch waits.
                seconds += _MORE_SECONDS_WITH_GRAMMARS
        steps = round(seconds / self._step_seconds.get(_kind(shape), seconds))
        steps = round(steps / shape.burst) * shape.burst or steps
        if scheduler.waiting:
            remaining = sorted(left for sequence in sequences if (left := sequence.remaining - ahead[sequence]) > 0)
            steps = min(steps, remaining[int(len(remaining) * _FREED_SHARE)] + shape.burst - 1)
        return max(steps - steps % shape.burst or steps, 1)  # Whole bursts are the fastest.

    def note(self, launch: Launch, steps_done: int) -> None:
        """When a launch has been read."""
        started, self._last_read = max(self._last_read, launch.queued_at), time.perf_counter()
        if isinstance(launch.shape, DecodeShape) and steps_done >= launch.steps:
            self._step_seconds[_kind(launch.shape)] = (self._last_read - started) / steps_done


def _kind(shape: DecodeShape) -> tuple[int, bool]:
    return shape.rows, shape.grammar
