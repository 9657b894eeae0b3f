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

from qwen3_jax.checkpoint.tensors.reader import (
    THREADS,
    Advance,
    Reader,
    Region,
    abstract_region,
    read_alone,
    read_region,
)
from qwen3_jax.model.parameters.paths import Abstract, tree_bytes
from qwen3_jax.progress import progress_bar
from qwen3_jax.quantization.parts import from_parts, in_parts

# JAX sends an array through pinned host memory of the same size, which is slow to get and is never given back.
SLAB_BYTES = 16 << 20
# How far the reading may run ahead while the programs that join the slabs are compiled.
_AHEAD_BYTES = 1 << 30


@dataclasses.dataclass
class _Part:
    """A region of a parameter, and the devices of this process that hold it."""

    path: str
    region: Region
    like: Abstract
    """The whole parameter."""
    devices: list[Any]
    arrays: list[Any] = dataclasses.field(default_factory=list)
    """For each device an array, or a `Matrix` of them."""

    @property
    def abstract(self) -> Abstract:
        return abstract_region(self.region, self.like)

    @property
    def nbytes(self) -> int:
        return tree_bytes(self.abstract)

    @property
    def slab_rows(self) -> int:
        return math.ceil(self.abstract.shape[0] / math.ceil(self.nbytes / SLAB_BYTES))

    def slab(self, start: int) -> Region:
        first = self.region[0].start + start
        return slice(first, first + self.slab_rows), *self.region[1:]

    @property
    def slab_starts(self) -> list[int]:
        """The last slab overlaps the one before it, so that all have one shape."""
        rows, step = self.abstract.shape[0], self.slab_rows
        return [*range(0, rows - step, step), rows - step]


def read_to_devices(reader: Reader, wanted: dict[str, Abstract], title: str, progress: bool) -> dict[str, Any]:
    """Reads only the regions that this process's devices hold, each of them once."""
    stacks = in_parts(wanted)
    parts = [part for path, param in stacks.items() for part in _parts(path, param)]
    with progress_bar(title, sum(part.nbytes for part in parts), enabled=progress) as bar:
        if shares_host_memory(parts[0].devices[0]):
            for part in parts:
                values = read_region(reader, part.path, part.region, part.like, bar.update)
                part.arrays = [jax.device_put(values, device) for device in part.devices]
        else:
            _send_in_slabs(reader, parts, bar.update)
    joined = {
        path: jax.tree.map(_joined, param, *(held for part in parts if part.path == path for held in part.arrays))
        for path, param in stacks.items()
    }
    return from_parts(wanted, joined)


def shares_host_memory(device: Any) -> bool:
    return device.platform == "cpu"


def _joined(array: jax.ShapeDtypeStruct, *shards: jax.Array) -> jax.Array:
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, list(shards))


def _parts(path: str, param: Abstract) -> list[_Part]:
    sharding = jax.tree.leaves(param)[0].sharding  # All arrays of a `Matrix` have the same.
    holders: dict[tuple[tuple[int, int], ...], list[Any]] = {}
    for device, index in sharding.addressable_devices_indices_map(param.shape).items():
        bounds = tuple(part.indices(size)[:2] for part, size in zip(index, param.shape, strict=True))
        holders.setdefault(bounds, []).append(device)
    return [_Part(path, tuple(slice(*pair) for pair in bounds), param, devices) for bounds, devices in holders.items()]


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
) -> Iterator[tuple[_Part, int, list[Any]]]:
    queue: collections.deque[tuple[_Part, int, Future[list[Any]]]] = collections.deque()

    def oldest() -> tuple[_Part, int, list[Any]]:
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


def _send_slab(reader: Reader, part: _Part, start: int) -> list[Any]:
    values = read_alone(reader, part.path, part.slab(start), part.like)
    return jax.block_until_ready([jax.device_put(values, device) for device in part.devices])


def _empty_arrays(part: _Part) -> list[Any]:
    def zeros(device: Any) -> Any:
        return jax.tree.map(lambda array: jnp.zeros(array.shape, array.dtype, device=device), part.abstract)

    return [zeros(device) for device in part.devices]


def _slab_writers(part: _Part) -> list[Callable[..., Any]]:
    def compiled(device: Any) -> Callable[..., Any]:
        place = jax.sharding.make_single_device_sharding(device)
        shapes = (part.abstract, abstract_region(part.slab(0), part.like))
        arrays = jax.tree.map(lambda array: array.update(sharding=place), shapes)
        return _write_slab.lower(*arrays, np.int32(0)).compile()

    return [compiled(device) for device in part.devices]


@jax.jit(donate_argnums=0)
def _write_slab(held: Any, slab: Any, start: jax.Array) -> Any:
    def write(array: jax.Array, rows: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(array, rows, start, axis=0, allow_negative_indices=False)

    return jax.tree.map(write, held, slab)
