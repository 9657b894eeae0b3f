"""Building arrays on their devices from a checkpoint, with no second copy and no compilation."""

import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import jax
import numpy as np

from qwen3_jax.config import ModelConfig
from qwen3_jax.errors import Qwen3Error

Region = tuple[slice, ...]
Read = Callable[[], int]
"""Fills a few megabytes of an array, and returns how many bytes. Reads may run side by side."""
Advance = Callable[[int], object]

THREADS = min(8, os.cpu_count() or 1)
# JAX's CPU back end adopts a host buffer with this alignment, and copies any other.
_ALIGNMENT = 64


class Reader(Protocol):
    """The weights of a folder, in either format, by our parameter paths."""

    config: ModelConfig
    repeats_tied_head: bool
    """Whether the safetensors original stored its tied embedding a second time, as the head."""

    def stored_dtypes(self) -> dict[str, np.dtype]: ...

    def reads(self, path: str, region: Region, out: np.ndarray) -> Iterator[Read]:
        """What fills `out` with a region of a parameter, converted to `out`'s type."""


def read_to_devices(reader: Reader, wanted: dict[str, jax.ShapeDtypeStruct], advance: Advance) -> dict[str, jax.Array]:
    """Reads only the regions that this process's devices hold. For an accelerator, the host holds one at a time."""
    arrays = {}
    staging = np.empty(0, np.uint8)
    for path, array in sorted(wanted.items(), key=lambda item: -shard_bytes(item[1])):
        parts = []
        size = shard_bytes(array)
        for region, devices in _regions(array):
            if devices[0].platform == "cpu":
                memory = _aligned_bytes(size)
            else:
                # Reused, because touching fresh pages costs more than reading into them.
                memory = staging = staging if staging.size >= size else _aligned_bytes(size)
            out = memory[:size].view(array.dtype).reshape(array.sharding.shard_shape(array.shape))
            _run(reader.reads(path, region, out), advance)
            parts += jax.block_until_ready([jax.device_put(out, device) for device in devices])
        arrays[path] = jax.make_array_from_single_device_arrays(array.shape, array.sharding, parts)
    return arrays


def read_to_host(reader: Reader, path: str, region: Region, dtype: np.dtype) -> np.ndarray:
    out = np.empty([part.stop - part.start for part in region], dtype)
    _run(reader.reads(path, region, out), lambda _: None)
    return out


def shard_bytes(array: jax.ShapeDtypeStruct) -> int:
    return math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize


def bytes_to_read(array: jax.ShapeDtypeStruct) -> int:
    return len(_regions(array)) * shard_bytes(array)


def cast_into(out: np.ndarray, values: np.ndarray, name: str) -> None:
    try:
        with np.errstate(over="raise"):
            np.copyto(out, values, casting="unsafe")
    except FloatingPointError:
        raise Qwen3Error(f"{name} has values too large for {out.dtype}. Use dtype bfloat16 or float32") from None


def _run(reads: Iterator[Read], advance: Advance) -> None:
    with ThreadPoolExecutor(THREADS) as threads:
        for size in threads.map(lambda read: read(), reads):
            advance(size)


def _regions(array: jax.ShapeDtypeStruct) -> list[tuple[Region, list[Any]]]:
    """Each distinct part of the array in this process, with the devices that hold it."""
    holders: dict[tuple[tuple[int, int], ...], list[Any]] = {}
    for device, index in array.sharding.addressable_devices_indices_map(array.shape).items():
        bounds = tuple(part.indices(size)[:2] for part, size in zip(index, array.shape, strict=True))
        holders.setdefault(bounds, []).append(device)
    return [(tuple(slice(*pair) for pair in bounds), devices) for bounds, devices in holders.items()]


def _aligned_bytes(size: int) -> np.ndarray:
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size]
