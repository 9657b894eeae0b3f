"""A tensor of a GGUF file, or some of its rows, in another order than the file's."""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from pallas_kernels.common.matrix import Matrix, pack
from qwen3_jax.checkpoint.gguf.blocks import BLOCK_TYPES, PLAIN_TYPES
from qwen3_jax.checkpoint.gguf.header import Entry
from qwen3_jax.checkpoint.tensors.stored_weight import Levels
from qwen3_jax.checkpoint.tensors.tensor_file import StoredTensor
from qwen3_jax.errors import Qwen3Error


@dataclasses.dataclass(frozen=True, eq=False)
class GgufTensor:
    """A `QuantizedWeight`. The rows of a vector are its numbers, and those of stacked experts follow one another."""

    file: Path
    entry: Entry
    rows: range | np.ndarray
    """For each row, the file's."""
    row_shape: tuple[int, ...]
    column_runs: np.ndarray | None = None
    """The columns are so many equal runs. For each, the file's."""
    restore: Callable[[np.ndarray], np.ndarray] | None = None
    """From the stored numbers to transformers'."""
    factor: "GgufTensor | None" = None
    """One number by which all weights are multiplied."""

    @staticmethod
    def of(file: Path, entry: Entry) -> "GgufTensor":
        rows, *columns = entry.shape if len(entry.shape) == 1 else (math.prod(entry.shape[:-1]), entry.shape[-1])
        tensor = GgufTensor(file, entry, range(rows), tuple(columns))
        weights, size = gguf.GGML_QUANT_SIZES[entry.kind]
        try:
            gguf.dequantize(np.zeros(size, np.uint8), entry.kind)
        except NotImplementedError:
            raise Qwen3Error(f"{tensor} is {entry.kind.name}, which is not read. Use another quantization") from None
        if weights > 1 and not columns:
            raise Qwen3Error(f"{tensor} is {entry.kind.name}, which only a matrix can be")
        return tensor

    def __str__(self) -> str:
        return f"{self.file}: the tensor {self.name}"

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.row_shape

    @property
    def dtype(self) -> np.dtype:
        is_as_stored = self.entry.kind in PLAIN_TYPES and not (self.restore or self.factor)
        return PLAIN_TYPES[self.entry.kind] if is_as_stored else np.dtype(np.float32)

    @property
    def storage(self) -> Levels | str | None:
        if self.entry.kind not in BLOCK_TYPES:
            return None if self.entry.kind in PLAIN_TYPES else f"{self.name} is {self.entry.kind.name}"
        storage = BLOCK_TYPES[self.entry.kind].storage
        if self.column_runs is not None and self.shape[-1] // len(self.column_runs) % storage.group_size:
            return f"the groups of {self.name} span several heads"
        if self.factor:
            offsets = storage.offsets and np.dtype(np.float32)
            return storage._replace(scales=np.dtype(np.float32), offsets=offsets, two_level=True)
        return storage

    def taken(self, rows: slice | np.ndarray) -> "GgufTensor":
        own = self.rows[rows] if isinstance(rows, slice) else np.asarray(self.rows)[rows]
        return dataclasses.replace(self, rows=own)

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        data, kind = self._read_bytes(start, stop), self.entry.kind
        weights = data.view(PLAIN_TYPES[kind]) if kind in PLAIN_TYPES else gguf.dequantize(data, kind)
        weights = self._scaled(self._in_order(weights)).reshape(-1, *self.row_shape)
        return self.restore(weights.astype(np.float32)) if self.restore else weights

    def read_matrix(self, start: int, stop: int) -> Matrix:
        kind = BLOCK_TYPES[self.entry.kind]
        blocks = self._read_bytes(start, stop).reshape(-1, sum(kind.field_bytes))
        levels, *scaling = (self._in_order(array.reshape(stop - start, -1)) for array in kind.unpacked(blocks))
        arrays: list[Any] = [levels.view(np.int8) if kind.storage.levels == "int8" else pack(levels)]
        return dataclasses.replace(Matrix(*arrays, *map(self._scaled, scaling)), fp4=kind.storage.levels == "fp4")

    def _in_order(self, rows: np.ndarray) -> np.ndarray:
        if self.column_runs is None:
            return rows
        return rows.reshape(len(rows), len(self.column_runs), -1)[:, self.column_runs].reshape(rows.shape)

    def _scaled(self, numbers: np.ndarray) -> np.ndarray:
        return numbers * self.factor.read_rows(0, 1).astype(np.float32) if self.factor else numbers

    def _read_bytes(self, start: int, stop: int) -> np.ndarray:
        """Neighbours in the file are read together, in whatever order they are wanted."""
        weights, size = gguf.GGML_QUANT_SIZES[self.entry.kind]
        row_bytes = math.prod(self.row_shape) // weights * size
        stored = StoredTensor(
            self.name, self.file, "U8", (self.entry.nbytes // row_bytes, row_bytes), self.entry.offset
        )
        rows, places = np.unique(self.rows[start:stop], return_inverse=True)
        runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
        return np.concatenate([stored.read_rows(int(run[0]), int(run[-1]) + 1) for run in runs])[places]
