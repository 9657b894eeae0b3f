"""Sharing the event loop between long jobs and short ones.

Python parses and writes JSON without releasing the GIL, so a thread would hold the loop up just the same. Such work is
done in short turns instead.
"""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

Json = dict[str, Any]

SILENT_SECONDS = 10.0
"""The longest that a stream's client goes without a sign of life."""
_TURN_SECONDS = 0.01
_ROUNDS_BETWEEN_TURNS = 8
"""Of the loop. A request for `/health` takes fewer, from its connection to its answer."""
_PLACEHOLDER = secrets.token_hex(16)


class Pacer:
    def __init__(self) -> None:
        self._lock = asyncio.Lock()

    async def turn(self) -> None:
        """Comes before a slice of work. However many wait here, the loop runs freely between any two of them."""
        async with self._lock:
            for _ in range(_ROUNDS_BETWEEN_TURNS):
                await asyncio.sleep(0.001)

    async def chunks(self, pieces: Iterable[str]) -> AsyncIterator[str]:
        """Joins as many pieces as can be made in a turn. The first chunk, mostly the only one, does not wait."""
        chunk, end = [], time.perf_counter() + _TURN_SECONDS
        for piece in pieces:
            chunk.append(piece)
            if time.perf_counter() > end:
                yield "".join(chunk)
                await self.turn()
                chunk, end = [], time.perf_counter() + _TURN_SECONDS
        if chunk:
            yield "".join(chunk)


def json_pieces(value: Any) -> Iterator[str]:
    """`json.dumps`, in which an iterator stands for a list. Its items are made, written and dropped one at a time."""
    iterators: list[Iterator[Any]] = []

    def set_aside(items: Iterator[Any]) -> str:
        iterators.append(items)
        return _PLACEHOLDER

    first, *others = json.dumps(value, default=set_aside).split(f'"{_PLACEHOLDER}"')
    yield first
    for items, after in zip(iterators, others, strict=True):
        yield "["
        for index, item in enumerate(items):
            yield (", " if index else "") + json.dumps(item)
        yield "]" + after
