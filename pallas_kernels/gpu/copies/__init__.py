"""Copies between global and shared memory, in the card's own way: by its copy engine (TMA), or by the threads.

Either way, a slice of global memory starts inside its array, at a multiple of its own size, and may pass the array's
end. There, a copy reads zeros and writes nothing.
"""

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.gpu import card
from pallas_kernels.gpu.copies import threads, tma
from pallas_kernels.gpu.copies.copy import Copy
from pallas_kernels.gpu.layouts import Ref
from pallas_kernels.gpu.tiles import ROW_GROUP


def fetch(copy: Copy, landed: Ref, *, zeros: bool = True) -> None:
    """Starts a copy, whose end is one arrival at the barrier. Without `zeros`, what passes the end is undefined."""
    if card.current().has_tma:
        tma.fetch(copy, landed, zeros)
    else:
        threads.fetch(copy, landed)


def fetch_once(copy: Copy, landed: Ref) -> None:
    """`fetch` of bytes that will not be read again."""
    (tma.fetch_once if card.current().has_tma else threads.fetch)(copy, landed)


def prefetch(row_gmem: Ref) -> None:
    """Into the L2 cache. `row_gmem` is contiguous, and a multiple of 16 bytes in both place and size."""
    (tma if card.current().has_tma else threads).prefetch(row_gmem)


def store(source_smem: Ref, destination_gmem: Ref) -> None:
    """Returns once the source has been read."""
    (tma if card.current().has_tma else threads).store(source_smem, destination_gmem)


def commit() -> None:
    """Follows stores to shared memory that the tensor cores read, or that a later copy overwrites."""
    if card.current().has_tma:
        plgpu.commit_smem()


def missing_rows(rows: int, multiple: int = ROW_GROUP) -> int:
    """To pad an operand with. The copy engine fills up its only group of rows, but not the last of several."""
    return -rows % multiple if rows > ROW_GROUP else 0


def padded(count: int, dtype: DTypeLike) -> int:
    """The length of a buffer into which so many numbers are fetched."""
    return max(count, tma.LEAST_BYTES // jnp.dtype(dtype).itemsize) if card.current().has_tma else count
