"""A text that is read as it comes."""

import threading
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

from qwen3_jax.errors import Qwen3Error
from qwen3_jax.interrupts import interruptible
from qwen3_jax.text.call import Call
from qwen3_jax.text.results import Completion

Result = TypeVar("Result", bound=Completion)


def _unchanged(completion: Any) -> tuple[str, Any]:
    return "", completion


class Stream(Generic[Result]):
    """Pieces of text, for `for` or `async for`. Once it has ended, `result` is what the call without streaming returns.

    Generating starts at the first piece that is asked for. It stops when the stream is closed, which leaving a `with`
    block does, or is no longer referred to.
    """

    def __init__(
        self,
        call: Call,
        convert: Callable[[str], str] = str,
        conclude: Callable[[Completion], tuple[str, Result]] = _unchanged,
    ):
        """`convert` gives what a piece adds to the text, and `conclude` a last piece and the result."""
        self._call, self._convert, self._conclude = call, convert, conclude
        self._lock = threading.RLock()
        self._taken = 0
        self._ended = self._waiting = False
        self._result: Result | None = None

    def __iter__(self) -> Self:
        return self

    @interruptible()
    def __next__(self) -> str:
        try:
            self._waiting = True
            while (piece := self._poll()) is None:
                self._call.wait()
        except BaseException:
            self._fail()
            raise
        finally:
            self._waiting = False
        if not piece:
            raise StopIteration
        return piece

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        try:
            self._waiting = True
            while (piece := self._poll()) is None:
                await self._call.await_more()
        except BaseException:
            self._fail()
            raise
        finally:
            self._waiting = False
        if not piece:
            raise StopAsyncIteration
        return piece

    @property
    def result(self) -> Result:
        if self._result is None:
            raise Qwen3Error("This stream has no result, since it has not run to its end. Iterate over it first.")
        return self._result

    def close(self) -> None:
        """Stops generating; any thread may call it. `result` then has the text that was read, as "cancelled"."""
        with self._lock:
            if not self._ended:
                self._ended = True
                self._result = self._conclude(self._call.transcripts[0].completion(cancelled_after=self._taken))[1]
        self._call.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self._call.cancel()

    def _poll(self) -> str | None:
        """The next piece; None if it is yet to come, and empty if none will."""
        with self._lock:
            pieces = self._call.transcripts[0].pieces
            done = self._ended or self._call.done
            while not self._ended and self._taken < len(pieces):
                self._taken += 1
                if piece := self._convert(pieces[self._taken - 1][0]):
                    return piece
            if self._ended or not done:
                return "" if self._ended else None
            self._ended = True
            self._call.close()
            last, self._result = self._conclude(self._call.results()[0])
            return last

    def _fail(self) -> None:
        self._ended = True
        self._call.close()


def is_open(stream: Stream) -> bool:
    return not stream._ended


def is_being_read(stream: Stream) -> bool:
    return stream._waiting
