"""Shaping prompts for the token floor, in few enough sizes that little is compiled."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from pallas_kernels.common.tiles import round_up
from qwen3_jax.progress import progress_bar

_SMALLEST_CACHE = 2048
"""Slots over the whole batch: room for a prompt of 1,000 tokens and the default limit."""
_SMALLEST_ROW = 128
_LARGEST_STEP = 8192
LONG_PROMPT = 1024


def padded(rows: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.array([len(row) for row in rows], np.int32)
    tokens = np.zeros((len(rows), lengths.max()), np.int32)
    for index, row in enumerate(rows):
        tokens[index, : len(row)] = row
    return tokens, lengths


def capacity_for(tokens: int, batch: int, context: int) -> int:
    """Each capacity compiles its own programs, so they double, until doubling would waste too much memory."""
    wanted = max(tokens, _SMALLEST_CACHE // batch, _SMALLEST_ROW)
    doubled = 1 << (wanted - 1).bit_length()
    return min(doubled, round_up(wanted, _LARGEST_STEP), round_up(context, _SMALLEST_ROW))


@contextlib.contextmanager
def prefill_progress(tokens: int, enabled: bool) -> Iterator[Callable[[int, int], None] | None]:
    if not enabled or tokens <= LONG_PROMPT:
        yield None
        return
    with progress_bar("Reading the text", tokens, unit="token") as bar:
        yield lambda done, total: bar.update(done * tokens // total - bar.n)
