"""The engine's threads. They exist only while there is work, and never keep a process alive."""

import atexit
import collections
import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")

EXITING = threading.Event()
_THREADS: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_TURN_SECONDS = 0.00005
_earlier_turns: list[float] = []
"""One for each thread in `short_turns`, so that the last to leave restores what the first found."""
_turns_lock = threading.Lock()


@contextlib.contextmanager
def short_turns() -> Iterator[None]:
    """Meanwhile a busy thread soon yields Python's lock. A launch takes it back some twenty times, and the device would
    stand idle for the usual 5 ms at each."""
    with _turns_lock:
        _earlier_turns.append(sys.getswitchinterval())
        sys.setswitchinterval(_TURN_SECONDS)
    try:
        yield
    finally:
        with _turns_lock:
            sys.setswitchinterval(_earlier_turns.pop())


def start_thread(name: str, target: Callable[[], object]) -> None:
    thread = threading.Thread(target=target, name=f"qwen3-jax {name}", daemon=True)
    thread.start()
    _THREADS.add(thread)


class Workers:
    """Runs functions on up to `count` threads, in their order; with none, in the caller's.

    A `ThreadPoolExecutor` would finish all its work at exit, and refuse more once the main thread has ended.
    """

    def __init__(self, name: str, count: int):
        self._name, self._count, self._busy = name, count, 0
        self._queue: collections.deque[tuple[Callable[[], object], Future]] = collections.deque()
        self._lock = threading.Lock()

    def submit(self, function: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        future.set_running_or_notify_cancel()  # Several may wait for it, so none may cancel it.
        if not self._count:
            run_for(future, function)
            return future
        with self._lock:
            if self._busy < self._count:
                start_thread(self._name, self._work)
                self._busy += 1
            self._queue.append((function, future))
        return future

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._busy -= 1
                    return
                function, future = self._queue.popleft()
            run_for(future, function)


def run_for(future: Future, function: Callable[[], object]) -> None:
    try:
        if EXITING.is_set():
            raise SystemExit
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)


@atexit.register
def _join_threads() -> None:
    """A thread that is still inside XLA when the interpreter ends would crash it."""
    EXITING.set()
    while alive := [thread for thread in _THREADS if thread.is_alive()]:
        alive[0].join()
