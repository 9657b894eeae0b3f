"""Ctrl-C, where other libraries mishandle it."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Around calls of jitted functions, so that Ctrl-C is a `KeyboardInterrupt` there too. Also a decorator.

    To find a compiled program, JAX's C++ calls `__eq__` on static arguments and on pytrees' metadata, and turns what
    that raises into a `ValueError`. For metadata it keeps the original as the cause; for an argument, only its text.
    """
    try:
        yield
    except ValueError as error:
        last_line = str(error).rstrip().rpartition("\n")[2]
        if isinstance(error.__cause__, KeyboardInterrupt) or last_line.startswith("KeyboardInterrupt"):
            raise KeyboardInterrupt from None
        raise


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C back until the block has ended, for work that would go on or be left broken. Also a decorator."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield  # No exception can come of the signal here.
        return
    held: list[FrameType | None] = []
    signal.signal(signal.SIGINT, lambda _, frame: held.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(signal.SIGINT, held[0])
