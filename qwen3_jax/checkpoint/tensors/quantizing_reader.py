"""`quantize=`: a reader that rounds another one's matrices as they are read, a few rows at a time."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from pallas_kernels.common.matrix import Matrix
from qwen3_jax.checkpoint.tensors.reader import Read, Reader, Region, read_alone, runs_of_rows
from qwen3_jax.model.parameters.paths import Abstract, in_dtype, tree_bytes
from qwen3_jax.quantization.parts import from_parts, in_parts
from qwen3_jax.quantization.scheme import Scheme, levels_name
from qwen3_jax.quantization.search import quantize_rows

# Groups are searched in batches of one of two sizes, so that matrices of every shape share their programs.
_SMALL_BATCH, _LARGE_BATCH = 2**14, 2**20


class QuantizingReader:
    def __init__(self, source: Reader, scheme: Scheme) -> None:
        self.config, self.repeats_tied_head = source.config, source.repeats_tied_head
        self._source = source
        self._originals = in_parts(in_dtype(source.stored_params(), np.float32))
        self._changes = scheme.changes(self._originals)
        self.two_level = source.two_level - self._changes.keys()

    def stored_params(self) -> dict[str, Abstract]:
        return from_parts(self._source.stored_params(), self._changes)

    def reads(self, path: str, region: Region, out: Any) -> Iterator[Read]:
        if path not in self._changes:
            return self._source.reads(path, region, out)
        runs = runs_of_rows(region, out, _LARGE_BATCH)
        return (functools.partial(self._read_run, path, run, part) for run, part in runs)

    def _read_run(self, path: str, run: Region, out: Matrix) -> int:
        original = Matrix.of(read_alone(self._source, path, run, self._originals[path]))
        weights = np.asarray(_weights(original) if original.quantized else original.values)
        groups = weights.reshape(-1, out.group_size)
        batch = max(1, (_SMALL_BATCH if groups.size <= _SMALL_BATCH else _LARGE_BATCH) // out.group_size)
        padded = np.pad(groups, [(0, max(0, batch - len(groups))), (0, 0)])
        made = quantize_rows(padded, levels_name(out), out.group_size)
        for name, array in out.arrays.items():
            array[...] = np.asarray(made.arrays[name])[: len(groups)].reshape(array.shape)
        return tree_bytes(out)


_weights = jax.jit(Matrix.weights)
