"""What the readers of both formats offer."""

import functools
import itertools
import operator
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import jax
import numpy as np

from pallas_kernels.common.matrix import Matrix
from qwen3_jax.config import ModelConfig
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.model.parameters.paths import Abstract, in_dtype, narrowed, tree_bytes
from qwen3_jax.quantization.parts import from_parts, in_parts

Region = tuple[slice, ...]
Read = Callable[[], int]
"""Fills a few megabytes of an array, and returns how many bytes. Reads may run side by side."""
Advance = Callable[[int], object]
"""Told of each further so many bytes."""

MISMATCH_ADVICE = "Check that the config and the weights belong together"
THREADS = min(8, os.cpu_count() or 1)
# JAX's CPU back end adopts a host buffer with this alignment, and copies any other.
_ALIGNMENT = 64
_RUN_WEIGHTS = 1 << 22


class NoDraft(Qwen3Error):
    """The files hold no part of the draft that was looked for, which is no fault in a model's."""


class Reader(Protocol):
    """The weights of a folder, by our parameter paths.

    A quantized parameter is declared and handed over as a `Matrix`, at the path of the weight:

    - `stored_params` gives it as a `Matrix` of `jax.ShapeDtypeStruct`s, or as a `Mixed` stack of those and plain ones.
      `reads` takes each part of that by its path in `in_parts`.
    - `reads` gets as `out` a `Matrix` of NumPy arrays, and fills them all. The region counts weights, not bytes. It may
      be any layers, experts and rows, but always has whole rows: cutting columns for a shard, and splitting the groups
      at its edges, is done by the caller.
    """

    config: ModelConfig
    repeats_tied_head: bool
    """Whether the safetensors original stored its tied embedding a second time, as the head."""
    two_level: set[str]
    """The paths of the matrices, or parts, whose float32 scales are products of two that the original stored."""

    def stored_params(self) -> dict[str, Abstract]:
        """Each parameter's shape, and types that hold it exactly."""

    def reads(self, path: str, region: Region, out: Any) -> Iterator[Read]:
        """What fills `out` with a region of a parameter. A plain one is converted to the type of that array."""


def params_in(reader: Reader, dtype: np.dtype, keep_16_bits: bool = False) -> dict[str, Abstract]:
    """As a model of this type has them. Rounding two-level scales changes a weight less than 16 bits of it would."""
    stored: dict[str, Any] = reader.stored_params()
    params = narrowed(in_dtype(stored, dtype), lambda path: stored[path].dtype if keep_16_bits else dtype)
    parts = in_parts(params)

    def rounded(array: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return array.update(dtype=np.float16) if array.dtype == np.float32 and dtype.itemsize == 2 else array

    return from_parts(params, {path: parts[path].map(rounded) for path in reader.two_level})


def read_region(reader: Reader, path: str, region: Region, like: Abstract, advance: Advance = lambda _: None) -> Any:
    """A region of a parameter on the host, in the types of `like`, which stands for the whole of it."""
    out = empty_region(region, like)
    with ThreadPoolExecutor(THREADS) as threads:
        for size in threads.map(lambda read: read(), _reads(reader, path, region, like, out)):
            advance(size)
    return out


def read_alone(reader: Reader, path: str, region: Region, like: Abstract) -> Any:
    """`read_region` for a caller that is itself one of several threads."""
    out = empty_region(region, like)
    for read in _reads(reader, path, region, like, out):
        read()
    return out


def _reads(reader: Reader, path: str, region: Region, like: Abstract, out: Any) -> Iterator[Read]:
    """`reader.reads`, which here also cuts a shard's columns from a quantized matrix, in the groups of `like`."""
    if not isinstance(like, Matrix) or region_shape(region)[-1] == like.shape[-1]:
        return reader.reads(path, region, out)
    stored = in_parts(reader.stored_params())[path]

    def read_run(run: Region, part: Matrix) -> int:
        rows = read_alone(reader, path, (*run[:-1], slice(0, like.shape[-1])), stored).split(like.groups)
        for name, array in part.arrays.items():
            cast_into(array, rows.arrays[name][..., stored_region(run, like, like.arrays[name])[-1]], path)
        return tree_bytes(part)

    return (functools.partial(read_run, run, part) for run, part in runs_of_rows(region, out, _RUN_WEIGHTS))


def runs_of_rows(region: Region, out: Matrix, weights: int) -> Iterator[tuple[Region, Matrix]]:
    """Cuts a region, and with it `out`, into runs of one matrix's rows, each of at most so many weights or one row."""
    *stack, rows, width = out.shape
    step = max(1, weights // width)
    for *index, first in itertools.product(*map(range, stack), range(0, rows, step)):
        within = (*(slice(i, i + 1) for i in index), slice(first, min(first + step, rows)))
        run = [slice(of.start + cut.start, of.start + cut.stop) for cut, of in zip(within, region, strict=False)]
        yield (*run, region[-1]), out.map(operator.itemgetter(within))


def region_shape(region: Region) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in region)


def whole(shape: tuple[int, ...]) -> Region:
    return tuple(slice(0, size) for size in shape)


def stored_region(region: Region, like: Abstract, array: Any) -> Region:
    """Where a region of a parameter lies in one of its arrays, in which a column may stand for several weights."""
    *leading, columns = region
    weights = like.shape[-1] // array.shape[-1]
    return *leading, slice(columns.start // weights, columns.stop // weights)


def abstract_region(region: Region, like: Abstract) -> Abstract:
    return jax.tree.map(
        lambda array: jax.ShapeDtypeStruct(region_shape(stored_region(region, like, array)), array.dtype), like
    )


def empty_region(region: Region, like: Abstract) -> Any:
    return jax.tree.map(lambda array: _aligned(array.shape, array.dtype), abstract_region(region, like))


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = int(np.prod(shape)) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def cast_into(out: np.ndarray, values: np.ndarray, name: str) -> None:
    try:
        with np.errstate(over="raise"):
            np.copyto(out, values, casting="unsafe")
    except FloatingPointError:
        raise Qwen3Error(f"{name} has values too large for {out.dtype}. Use dtype bfloat16 or float32") from None
