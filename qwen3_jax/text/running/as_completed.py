"""One call over an iterable of any length, of which only a window is held at a time."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Generic, TypeVar

from qwen3_jax.errors import Qwen3Error
from qwen3_jax.generation.edits_by_row import refuse_edits_by_row
from qwen3_jax.text.options.keywords import Options, checked_options
from qwen3_jax.text.request import Prompt, Request, RequestParser
from qwen3_jax.text.results.types import Completion
from qwen3_jax.text.running.call import Inbox, catch_up, outcome_of, refuse_tracing
from qwen3_jax.text.runtime import Runtime
from qwen3_jax.text.sequence import TextSequence

_READ_AHEAD = 512
"""Prompts are read this many at a time, whenever fewer are running or waiting. That keeps the largest batch full."""

Label = TypeVar("Label")
Labelled = tuple[Label, TextSequence | Qwen3Error]
"""A sequence, or why there is none, with what its owner knows it by."""


def as_completed(
    runtime: Runtime, parser: RequestParser, prompts: Iterable[Prompt | Request], options: Options
) -> Iterator[tuple[int, Completion | Qwen3Error]]:
    """What concerns all prompts is checked at once, and not at the first `next`."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        raise Qwen3Error(f"prompts must be an iterable of prompts, such as a list or a generator, got {prompts!r:.80}.")
    given = checked_options(options)
    parser.for_adapter(given.get("adapter_name")).sampling_of(given)
    refuse_tracing()
    refuse_edits_by_row(runtime.model, "as_completed has no fixed batch", "Use generate")

    def parsed(index: int, prompt: Prompt | Request) -> Labelled[int]:
        try:
            return index, parser.parse([prompt], options, first=index)[0]
        except Qwen3Error as error:
            return index, error

    ended = ReadAhead[int](runtime, parser).run(itertools.starmap(parsed, enumerate(prompts)))
    return ((index, each if isinstance(each, Qwen3Error) else outcome_of(each)) for index, each in ended)


class ReadAhead(Generic[Label]):
    def __init__(self, runtime: Runtime, parser: RequestParser):
        self._engine, self._served = runtime.engine, runtime.served(parser.tokenizer.vocab_size)
        self._inbox, self._numbers, self._progress = Inbox(), itertools.count(), runtime.options.progress
        self._running: dict[int, tuple[Label, TextSequence]] = {}

    def run(self, items: Iterator[Labelled[Label]]) -> Iterator[Labelled[Label]]:
        """Gives each back as it ends, or with its error. Closing this ends those that still run."""
        try:
            fault, has_more = None, True
            while has_more:
                some, fault = _read(items)
                has_more = len(some) == _READ_AHEAD
                self._start([(label, each) for label, each in some if isinstance(each, TextSequence)])
                some = [(label, each) for label, each in some if isinstance(each, Qwen3Error)]
                yield from some
                while len(self._running) >= (_READ_AHEAD if has_more else 1) or self._inbox.has_news:
                    yield from self._wait()
            if fault:
                raise fault
        finally:
            self._engine.cancel([sequence for _, sequence in self._running.values() if sequence.submitted])

    def _start(self, new: list[tuple[Label, TextSequence]]) -> None:
        for (label, sequence), number in zip(new, self._numbers, strict=False):
            self._running[number] = label, self._inbox.watch(number, sequence)
        for refused in self._engine.submit(self._served, [sequence for _, sequence in new], independent=True):
            refused.notify()

    def _wait(self) -> Iterator[Labelled[Label]]:
        for number in sorted(self._inbox.wait(self._engine, progress=self._progress) & self._running.keys()):
            label, sequence = self._running[number]
            if (error := sequence.error) is not None and not isinstance(error, Qwen3Error):
                raise error
            if error or catch_up(self._engine, sequence):
                del self._running[number]
                yield label, error or sequence


def _read(items: Iterator[Labelled[Label]]) -> tuple[list[Labelled[Label]], Exception | None]:
    """A fault of the iterable, such as a bad line of its file, must not cost the prompts before it."""
    some: list[Labelled[Label]] = []
    try:
        some.extend(itertools.islice(items, _READ_AHEAD))
    except Exception as fault:
        return some, fault
    return some, None
