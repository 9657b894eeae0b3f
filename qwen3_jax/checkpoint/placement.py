"""Building arrays on their devices from a checkpoint, with no second copy of the model on the host."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qwen3_jax.checkpoint.reader import THREADS, Advance, Reader, Region, empty_region, read_region, region_shape

# JAX sends an array through pinned host memory of the same size, which is slow to get and is never given back.
SLAB_BYTES = 16 << 20
# How far the reading may run ahead while the programs that join the slabs are compiled.
_AHEAD_BYTES = 1 << 30


@dataclasses.dataclass
class _Part:
    """A region of a parameter, and the devices of this process that hold it."""

    path: str
    region: Region
    dtype: np.dtype
    devices: list[Any]
    arrays: list[jax.Array] = dataclasses.field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return math.prod(region_shape(self.region)) * self.dtype.itemsize

    @property
    def slab_shape(self) -> tuple[int, ...]:
        rows, *rest = region_shape(self.region)
        return math.ceil(rows / math.ceil(self.nbytes / SLAB_BYTES)), *rest

    @property
    def slab_starts(self) -> list[int]:
        """The last slab overlaps the one before it, so that all have one shape."""
        rows, step = region_shape(self.region)[0], self.slab_shape[0]
        return [*range(0, rows - step, step), rows - step]


def read_to_devices(reader: Reader, wanted: dict[str, jax.ShapeDtypeStruct], advance: Advance) -> dict[str, jax.Array]:
    """Reads only the regions that this process's devices hold, each of them once."""
    parts = [part for path, array in wanted.items() for part in _parts(path, array)]
    if shares_host_memory(parts[0].devices[0]):
        for part in parts:
            values = read_region(reader, part.path, part.region, part.dtype, advance)
            part.arrays = [jax.device_put(values, device) for device in part.devices]
    else:
        _send_in_slabs(reader, parts, advance)
    return {
        path: jax.make_array_from_single_device_arrays(
            array.shape, array.sharding, [held for part in parts if part.path == path for held in part.arrays]
        )
        for path, array in wanted.items()
    }


def shares_host_memory(device: Any) -> bool:
    return device.platform == "cpu"


def shard_bytes(array: jax.ShapeDtypeStruct) -> int:
    return math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize


def bytes_to_read(wanted: dict[str, jax.ShapeDtypeStruct]) -> int:
    return sum(part.nbytes for path, array in wanted.items() for part in _parts(path, array))


def _parts(path: str, array: jax.ShapeDtypeStruct) -> list[_Part]:
    holders: dict[tuple[tuple[int, int], ...], list[Any]] = {}
    for device, index in array.sharding.addressable_devices_indices_map(array.shape).items():
        bounds = tuple(part.indices(size)[:2] for part, size in zip(index, array.shape, strict=True))
        holders.setdefault(bounds, []).append(device)
    return [
        _Part(path, tuple(slice(*pair) for pair in bounds), array.dtype, devices) for bounds, devices in holders.items()
    ]


def _send_in_slabs(reader: Reader, parts: list[_Part], advance: Advance) -> None:
    """The host holds one slab for each thread. Slabs are written into their arrays in place."""
    with ThreadPoolExecutor(THREADS) as compilers, ThreadPoolExecutor(THREADS) as senders:
        joined = [part for part in parts if len(part.slab_starts) > 1]
        empties = {id(part): compilers.submit(_empty_arrays, part) for part in joined}
        writers = {id(part): compilers.submit(_slab_writers, part) for part in joined}
        try:
            for part, start, slabs in _slabs_in_order(reader, parts, senders):
                if id(part) in writers:
                    arrays = part.arrays or empties[id(part)].result()
                    steps = zip(writers[id(part)].result(), arrays, slabs, strict=True)
                    part.arrays = [write(array, slab, np.int32(start)) for write, array, slab in steps]
                else:
                    part.arrays = slabs
                advance(part.nbytes // len(part.slab_starts))
        finally:
            senders.shutdown(cancel_futures=True)


def _slabs_in_order(
    reader: Reader, parts: list[_Part], senders: ThreadPoolExecutor
) -> Iterator[tuple[_Part, int, list[jax.Array]]]:
    queue: collections.deque[tuple[_Part, int, Future[list[jax.Array]]]] = collections.deque()

    def oldest() -> tuple[_Part, int, list[jax.Array]]:
        part, start, sent = queue.popleft()
        return part, start, sent.result()

    for part in parts:
        ahead = _AHEAD_BYTES // max(SLAB_BYTES, part.nbytes // len(part.slab_starts))
        for start in part.slab_starts:
            queue.append((part, start, senders.submit(_send_slab, reader, part, start)))
            while len(queue) > ahead:
                yield oldest()
    while queue:
        yield oldest()


def _send_slab(reader: Reader, part: _Part, start: int) -> list[jax.Array]:
    first = part.region[0].start + start
    region = (slice(first, first + part.slab_shape[0]), *part.region[1:])
    values = empty_region(region, part.dtype)
    for read in reader.reads(part.path, region, values):
        read()
    return jax.block_until_ready([jax.device_put(values, device) for device in part.devices])


def _empty_arrays(part: _Part) -> list[jax.Array]:
    return [jnp.zeros(region_shape(part.region), part.dtype, device=device) for device in part.devices]


def _slab_writers(part: _Part) -> list[Callable[..., jax.Array]]:
    def compiled(device: Any) -> Callable[..., jax.Array]:
        place = jax.sharding.make_single_device_sharding(device)
        shapes = (region_shape(part.region), part.slab_shape)
        arrays = [jax.ShapeDtypeStruct(shape, part.dtype, sharding=place) for shape in shapes]
        return _write_slab.lower(*arrays, np.int32(0)).compile()

    return [compiled(device) for device in part.devices]


@jax.jit(donate_argnums=0)
def _write_slab(array: jax.Array, slab: jax.Array, start: jax.Array) -> jax.Array:
    return lax.dynamic_update_slice_in_dim(array, slab, start, axis=0, allow_negative_indices=False)
