"""The sequences of one call while they run, as their caller sees them."""

import asyncio
import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

import tqdm

from qwen3_jax import inputs
from qwen3_jax.engine import Engine
from qwen3_jax.errors import DeadEndError, GenerationError, InvalidAnswerError, NanLogitsError, Qwen3Error
from qwen3_jax.interrupts import interruptible
from qwen3_jax.progress import progress_bar
from qwen3_jax.text.batching import LONG_PROMPT
from qwen3_jax.text.results.types import Completion
from qwen3_jax.text.running.compiling_line import CompilingLine
from qwen3_jax.text.runtime import Runtime
from qwen3_jax.text.sequence import TextSequence

_MOST_TOKENS_ON_THE_EVENT_LOOP = 256


class Inbox:
    """Which sequences have news. It refers to none of them, so that a call is freed as soon as it is dropped."""

    def __init__(self) -> None:
        self.indices: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self.wake_task: Callable[[], object] | None = None

    def watch(self, index: int, sequence: TextSequence, *, streamed: bool = False) -> TextSequence:
        sequence.call, sequence.notify = self, functools.partial(self.put, index)
        sequence.streaming |= streamed or bool(sequence.stops)
        sequence.started = time.perf_counter()
        return sequence

    @property
    def has_news(self) -> bool:
        return not self.indices.empty()

    def wait(self, engine: Engine, *, progress: bool) -> set[int]:
        engine.run_until(lambda: self.has_news)
        with CompilingLine(engine, enabled=progress) as line:
            while True:
                with contextlib.suppress(queue.Empty):
                    return self.take_all(self.indices.get(timeout=line.timeout))
                line.update()

    async def await_news(self, engine: Engine, *, progress: bool) -> set[int]:
        loop, woken = asyncio.get_running_loop(), asyncio.Event()
        self.wake_task = lambda: loop.call_soon_threadsafe(woken.set)
        try:
            with CompilingLine(engine, enabled=progress) as line:
                while not (self.has_news or woken.is_set()):
                    try:
                        await asyncio.wait_for(woken.wait(), line.timeout)
                    except TimeoutError:
                        line.update()
        finally:
            self.wake_task = None
        return self.take_all()

    def put(self, index: int | None) -> None:
        self.indices.put(index)
        if wake_task := self.wake_task:
            with contextlib.suppress(RuntimeError):  # Its event loop may have been closed.
                wake_task()

    def take_all(self, first: int | None = None) -> set[int]:
        found = [first]
        with contextlib.suppress(queue.Empty):
            while True:
                found.append(self.indices.get_nowait())
        return {index for index in found if index is not None}


class Call:
    """Nothing runs before the first wait."""

    def __init__(self, runtime: Runtime, sequences: list[TextSequence], *, streamed: bool = False):
        refuse_tracing()
        self.sequences, self._runtime, self._inbox = sequences, runtime, Inbox()
        for index, sequence in enumerate(sequences):
            self._inbox.watch(index, sequence, streamed=streamed)
        self._lock = threading.Lock()
        self._has_started = self._is_cancelled = False
        self._ended = 0
        self._error: BaseException | None = None
        self._bar: tqdm.tqdm | None = None

    @property
    def done(self) -> bool:
        """Whether all texts are whole. A fault that has ended the call is raised here."""
        if self._error is not None:
            raise self._error
        return self._ended == len(self.sequences)

    def wait(self) -> None:
        """Returns when there may be more to see, or the call was cancelled."""
        self._start()
        self._update(self._inbox.wait(self._runtime.engine, progress=self._may_say_why))

    async def await_more(self) -> None:
        """`wait`, for a task."""
        if not self._runtime.engine.has_thread:
            return await asyncio.to_thread(self.wait)
        self._start()
        news = await self._inbox.await_news(self._runtime.engine, progress=self._may_say_why)
        if sum(self.sequences[index].backlog for index in news) > _MOST_TOKENS_ON_THE_EVENT_LOOP:
            return await asyncio.to_thread(self._update, news)
        self._update(news)

    def cancel(self) -> None:
        """From any thread, and from a finalizer. It does not wait."""
        self._is_cancelled = True
        self._runtime.engine.cancel([sequence for sequence in self.sequences if sequence.submitted])
        self._inbox.put(None)

    def close(self) -> None:
        self.cancel()
        if self._bar is not None:
            self._bar.close()

    def join(self) -> None:
        """Cancels it, and waits until the engine has let go of its sequences."""
        self.close()
        with self._lock:
            submitted = [sequence for sequence in self.sequences if sequence.submitted]
        self._runtime.engine.run_until(lambda: all(sequence.has_left for sequence in submitted))
        while not all(sequence.has_left for sequence in submitted):
            with contextlib.suppress(queue.Empty):  # A reader that is still leaving may take the news.
                self._inbox.indices.get(timeout=0.05)
        self._inbox.put(None)

    @interruptible()
    def finish(self) -> list[Completion]:
        try:
            while not self.done:
                self.wait()
        finally:
            self.close()
        return self.results()

    async def afinish(self) -> list[Completion]:
        try:
            while not self.done:
                await self.await_more()
        finally:
            self.close()
        return self.results()

    def results(self) -> list[Completion]:
        """Raises the error of the first request that has failed, with the others' results."""
        which = " in result {} (the error's `results` has the others)" if len(self.sequences) > 1 else ""
        outcomes = [outcome_of(sequence, which.format(index)) for index, sequence in enumerate(self.sequences)]
        results: list[Any] = [None if isinstance(outcome, GenerationError) else outcome for outcome in outcomes]
        for outcome in outcomes:
            if isinstance(outcome, GenerationError):
                outcome.results = results
                raise outcome
        return results

    @property
    def _may_say_why(self) -> bool:
        """Once a stream has text, its reader may be in the middle of a line."""
        return self._runtime.options.progress and not self.sequences[0].pieces

    def _start(self) -> None:
        with self._lock:
            if self._has_started or self._is_cancelled:
                return
            self._has_started, now = True, time.perf_counter()
            for sequence in self.sequences:
                sequence.started = now
            served = self._runtime.served(self.sequences[0].tokenizer.vocab_size)
            self._runtime.engine.submit(served, [*self.sequences])
        if self._is_cancelled:  # By another thread, meanwhile.
            self.cancel()

    def _update(self, news: set[int]) -> None:
        with self._lock:
            for sequence in (self.sequences[index] for index in sorted(news)):
                if sequence.ending:
                    continue
                self._error = self._error or sequence.error
                self._ended += catch_up(self._runtime.engine, sequence)
            first = self.sequences[0]
            if len(self.sequences) > 1:
                self._show("Generating", self._ended, len(self.sequences), "text")
            elif (length := len(first.prompt)) > LONG_PROMPT and (first.computed or self._bar is not None):
                self._show("Reading the text", length if first.generated else first.computed, length, "token")

    def _show(self, description: str, done: int, total: int, unit: str) -> None:
        if self._bar is None:
            self._bar = progress_bar(description, total, unit=unit, enabled=self._runtime.options.progress)
        self._bar.update(done - self._bar.n)
        if done >= total:
            self._bar.close()


def catch_up(engine: Engine, sequence: TextSequence) -> bool:
    """Adds its new tokens to its text, and says whether that has ended."""
    sequence.update()
    if sequence.ending:
        engine.cancel([sequence])  # It may have met a stop string.
    return bool(sequence.ending)


def refuse_tracing() -> None:
    if not inputs.is_outermost():
        raise Qwen3Error("Text cannot be generated inside jax.jit. There, call qj.generate(llm.model, tokens).")


def outcome_of(sequence: TextSequence, which: str = "") -> Completion | GenerationError:
    """Of a sequence that has ended."""
    try:
        return no_token_error(sequence, which) if sequence.ending == "nan" else sequence.completion()
    except InvalidAnswerError as error:
        error.args = (f"{error} The fault is{which}." if which else str(error),)
        return error


def no_token_error(sequence: TextSequence, which: str = "") -> GenerationError:
    """Why a sequence was left with no token to choose."""
    if fault := getattr(sequence.matcher, "fault", None):
        return DeadEndError(f"The answer's grammar could not be followed{which}: {fault}. Simplify it.")
    return NanLogitsError(
        f"The logits were NaN after {len(sequence.output)} new tokens{which}. The weights may be damaged, an "
        "edit or logits_fn may have left no token possible, or float16 overflowed: try dtype='bfloat16'."
    )
