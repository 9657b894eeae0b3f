"""The few sizes of a batch, of a chunk of prompts and of the pool. Each combination compiles a program."""

import dataclasses
import itertools
from typing import Self

import jax
import numpy as np
from jax.experimental import multihost_utils

from pallas_kernels.common.device import profile
from qwen3_jax import sharding
from qwen3_jax.cache.pool import PAGE_SIZE, pages_for
from qwen3_jax.engine.served_model import ServedModel
from qwen3_jax.memory import free_device_memory
from qwen3_jax.model.parameters.paths import tree_bytes

_GROWTH = 4
_FEWEST_PAGES = 32
_ALL_POOLS = 1 + 1 / 4 + 1 / 6
"""All sizes together, over the largest. A GPU's pool cannot use the gaps that the earlier ones have left."""
_STATE_COPIES = 3
"""A hybrid's state exists in the batch, for each sequence while a new batch is made, and as a snapshot."""
_FEWEST_SNAPSHOTS = 8
_SHARE_FOR_CHAT_STATES = 0.1
MOST_HYBRID_PROMPTS = 8
"""In one launch, which copies that many states in and out."""


@dataclasses.dataclass(frozen=True)
class Sizes:
    rows: tuple[int, ...]
    chunks: tuple[tuple[int, int], ...]
    """Rows and width."""
    pools: tuple[int, ...]
    """In pages."""
    page_bytes: int
    """On each device."""
    chat_states: int = 0
    """How many of a hybrid's the idle chats keep together, beside the newest chat's."""

    @classmethod
    def of(cls, served: ServedModel, share_of_memory: float, *, serving: bool = False) -> Self:
        page, mesh = served.empty_page, served.model.mesh
        on_cpu = profile().is_cpu
        # Each size of the pool has programs of its own, so it keeps one where the memory is a server's alone.
        grows = on_cpu or not serving
        rows, chunks = profile().batch_sizes, profile().chunk_sizes
        # A window's slots take turns, so it cannot hold two pieces of a prompt at once. A hybrid's state takes its
        # tokens in order, so without the kernel its rows would leave an accelerator idle.
        if served.window or (page.recurrent and not on_cpu and served.backend_for(1).name == "xla"):
            chunks = tuple((1, count * width) for count, width in chunks)
        if served.backend == "megakernel":
            rows = (1,)

        ways = sharding.cache_ways(mesh, 1)
        page_bytes = tree_bytes(served.empty_pool) // ways
        state_bytes = tree_bytes(served.empty_state) // ways
        budget = share_of_memory * free_memory(served)
        rows = tuple(count for count in rows if count == 1 or count * _STATE_COPIES * state_bytes <= budget / 2)
        chat_states = state_bytes and int(_SHARE_FOR_CHAT_STATES * budget / state_bytes)
        budget -= (rows[-1] * _STATE_COPIES + chat_states) * state_bytes
        # The attention kernel of a prefill reads one layer of an int8 pool in 16 bits, from a buffer of its own.
        widened = 4 * page.kv.keys.size // len(page.kv.keys) // ways if page.kv.quantized and not on_cpu else 0
        affordable = int(budget / (page_bytes * (_ALL_POOLS if grows else 1) + widened))
        largest = _rounded(min(max(affordable, 1), 2 * rows[-1] * pages_for(served.model.config.max_context)))
        return cls(rows, chunks, _pool_sizes(largest, on_cpu) if grows else (largest,), page_bytes, chat_states)

    @property
    def most_tokens(self) -> int:
        return self.pools[-1] * PAGE_SIZE

    @property
    def snapshots(self) -> int:
        """How many of a hybrid's the prefix cache keeps."""
        return max(self.rows[-1], _FEWEST_SNAPSHOTS)


def free_memory(served: ServedModel) -> int:
    """Bytes on each of the model's devices."""
    free = free_device_memory(served.empty_page.lengths.addressable_shards[0].device)
    if jax.process_count() == 1:
        return free
    return int(multihost_utils.process_allgather(np.int32(free // 2**20)).min()) * 2**20  # Hosts must decide alike.


def _pool_sizes(largest: int, on_cpu: bool) -> tuple[int, ...]:
    """The small ones are the same on every machine."""
    if (before := largest // _GROWTH) < _FEWEST_PAGES:
        return (largest,)
    growth = 2 if on_cpu else _GROWTH  # Other programs need a CPU's memory too, and it keeps no gaps.
    small = itertools.chain([_FEWEST_PAGES], (_FEWEST_PAGES * _GROWTH * growth**power for power in itertools.count()))
    return (*itertools.takewhile(lambda size: 2 * size <= before, small), before, largest)


def _rounded(pages: int) -> int:
    """Down to four binary digits, so that the next process finds the programs that this one has stored."""
    dropped = max(pages.bit_length() - 4, 0)
    return pages >> dropped << dropped
