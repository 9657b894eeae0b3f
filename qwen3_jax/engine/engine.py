"""The engine as its callers see it. Any thread hands it sequences; one thread of its own runs them.

That thread alone touches the rows and the pages, so an interrupt, which Python raises in the main thread, cannot
leave them half changed. `core.py` has what it does, `scheduler.py` hands out rows and pages, and `runner.py` launches.

On several hosts, all must launch the same programs in the same order. So there the one caller runs the engine itself.
"""

import contextlib
import functools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

import jax

from pallas_kernels import KeyValues
from qwen3_jax.engine.admission import admit
from qwen3_jax.engine.core import EngineCore
from qwen3_jax.engine.program_cache import program_for
from qwen3_jax.engine.sequence import CachedPrefix, Sequence
from qwen3_jax.engine.served_model import ServedModel
from qwen3_jax.engine.shapes import Shape, usual_shapes
from qwen3_jax.engine.sizes import Sizes
from qwen3_jax.engine.threads import EXITING, run_for, start_thread
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.interrupts import uninterrupted

Answer = TypeVar("Answer")

_COMPILER_POLL_SECONDS = 0.02


class Usage(NamedTuple):
    rows: int = 0
    waiting: int = 0
    pages_in_use: int = 0
    """By running sequences."""
    pages: int = 0


class Engine:
    def __init__(self, cache_memory: float = 0.8, prefix_cache: bool = True):
        if isinstance(cache_memory, bool) or not isinstance(cache_memory, int | float) or not 0 < cache_memory <= 1:
            raise Qwen3Error(f"cache_memory must be a share of free memory, above 0 and up to 1, got {cache_memory!r}")
        if not isinstance(prefix_cache, bool):
            raise Qwen3Error(f"prefix_cache must be True or False, got {prefix_cache!r}")
        self.cache_memory, self.prefix_cache = cache_memory, prefix_cache
        self.serving = False
        """Whether the device is a server's alone, to which a request may come at any moment."""
        self.is_compiling = False
        """Whether all that there is to do waits for the compiler."""
        self._orders: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._core: EngineCore | None = None
        self._is_running = False

    @property
    def has_thread(self) -> bool:
        return jax.process_count() == 1

    @property
    def usage(self) -> Usage:
        if (core := self._core) is None:
            return Usage()
        running, waiting = core.scheduler.running.copy(), list(core.scheduler.waiting.values())
        pages = set().union(*(sequence.pages for sequence in running))
        return Usage(len(running), sum(map(len, waiting)), len(pages), core.scheduler.pages.total)

    def submit(self, served: ServedModel, sequences: list[Sequence], *, independent: bool = False) -> list[Sequence]:
        """One call's. If one cannot run, its error is raised and none runs.

        Of `independent` ones the others do run, and the refused are given back, each with its `error`.
        """
        sizes = self._sizes(served)
        for together in [[sequence] for sequence in sequences] if independent else [sequences]:
            try:
                admit(served, together, sizes, self.cache_memory)
            except Qwen3Error as error:
                if not independent:
                    raise
                together[0].error = error
        refused = [sequence for sequence in sequences if sequence.error]
        if admitted := [sequence for sequence in sequences if not sequence.error]:
            with uninterrupted():
                self._order(lambda: self._core_of(sizes).scheduler.add(admitted))
                for sequence in admitted:
                    sequence.submitted = True
        return refused

    def cancel(self, sequences: list[Sequence]) -> None:
        """They leave after the launches that are under way. This takes no lock, so a finalizer may call it."""
        if present := [sequence for sequence in sequences if not (sequence.has_left or sequence.cancelled)]:
            for sequence in present:
                sequence.cancelled = True
            self._orders.put(lambda: self._core.remove_waiting(present) if self._core else None)

    def run_until(self, condition: Callable[[], bool]) -> None:
        """Comes before each wait for the engine. It does nothing where the engine has its own thread."""
        if self.has_thread:
            return
        with self._lock:
            if self._is_running:
                raise Qwen3Error("On several hosts, only one thread or task at a time may use an LLM.")
            self._is_running = True
        try:
            self._run(condition)
        finally:
            self._is_running = False

    def release(self) -> None:
        """Frees the pool. Sequences that are running go on in a new one."""

        def release() -> None:
            if self._core:
                self._core.reset()
                self._core = self._core if self._core.has_work else None

        self._ask(release)

    def read_prefix(self, prefix: CachedPrefix) -> KeyValues | None:
        """A chat's keys and values as one row on the host, unless they have been evicted."""

        def read() -> Future[KeyValues] | None:
            return self._core.runner.read_pages(prefix.pages.copy()) if self._core and prefix.pages else None

        return prefix.stored or (row.result() if (row := self._ask(read)) else None)

    def usual_programs(self, served: ServedModel) -> list[Callable[[], Future]]:
        """Each starts to compile one that requests may need. The first two can serve any plain request."""
        sizes = self._sizes(served)

        def shapes() -> list[Shape]:
            core = self._core_of(sizes)
            return usual_shapes(served, core.sizes, core.runner.grow(served, 1) or 0)

        return [functools.partial(program_for, served, shape) for shape in self._ask(shapes)]

    def _sizes(self, served: ServedModel) -> Sizes:
        return core.sizes if (core := self._core) else Sizes.of(served, self.cache_memory, serving=self.serving)

    def _core_of(self, sizes: Sizes) -> EngineCore:
        self._core = self._core or EngineCore(sizes, prefix_cache=self.prefix_cache, serving=self.serving)
        return self._core

    def _ask(self, question: Callable[[], Answer]) -> Answer:
        answer: Future[Answer] = Future()
        with uninterrupted():
            self._order(functools.partial(run_for, answer, question))
        self.run_until(answer.done)
        return answer.result()

    def _order(self, order: Callable[[], object]) -> None:
        if EXITING.is_set():
            raise Qwen3Error("The interpreter is exiting, so the engine takes no more work.")
        with self._lock:
            if self.has_thread and not self._is_running:
                start_thread("engine", self._run)
                self._is_running = True
            self._orders.put(order)

    def _run(self, until: Callable[[], bool] = EXITING.is_set) -> None:
        while not until():
            with self._lock:
                if self._orders.empty() and not (self._core and self._core.has_work):
                    self._is_running = False
                    return
            try:
                self._step()
            except BaseException as error:  # No sequence is to blame for this one, and none may wait for ever.
                core, self._core = self._core, None
                if core:
                    core.scheduler.abort(error)

    def _step(self) -> None:
        while not self._orders.empty():
            self._orders.get()()
        self.is_compiling = bool(self._core and not self._core.step() and self._core.has_work)
        if self.is_compiling:
            with contextlib.suppress(queue.Empty):
                self._orders.get(timeout=_COMPILER_POLL_SECONDS)()
