"""Tensors in a safetensors file, read straight into the array that will hold them.

The safetensors library maps the file and returns copies. That doubles the resident memory, and it has no FP8 for NumPy.
"""

import dataclasses
import math
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pydantic

from qwen3_jax.errors import Qwen3Error
from qwen3_jax.files import refuse_lfs_pointer

FP8 = np.dtype(jnp.float8_e4m3fn)
_DTYPES = {
    "BF16": np.dtype(jnp.bfloat16),
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
    "F64": np.dtype(np.float64),
    "F8_E4M3": FP8,
    "U8": np.dtype(np.uint8),
    "I8": np.dtype(np.int8),
    "I32": np.dtype(np.int32),
    "I64": np.dtype(np.int64),
    "U32": np.dtype(np.uint32),
}
FLOAT_CODES = ("BF16", "F16", "F32", "F64")
"""The types that hold weights as they are. The others are parts of quantized matrices."""
_BLOCK_BYTES = 1 << 20
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    name: str
    file: Path
    dtype_code: str
    shape: tuple[int, ...]
    offset: int
    storage = None

    def __str__(self) -> str:
        return f"{self.file}: the tensor {self.name}"

    @property
    def dtype(self) -> np.dtype:
        if self.dtype_code not in _DTYPES:
            raise Qwen3Error(
                f"{self} has the type {self.dtype_code}, which is not implemented. Use an unquantized checkpoint"
            )
        return _DTYPES[self.dtype_code]

    def read_rows(self, start: int, stop: int, out: np.ndarray | None = None) -> np.ndarray:
        """`tensor[start:stop]`; into `out`, if given, which must be contiguous and of the stored type."""
        rows = np.empty((stop - start, *self.shape[1:]), self.dtype) if out is None else out
        try:
            with self.file.open("rb") as file:
                file.seek(self.offset + start * math.prod(self.shape[1:]) * self.dtype.itemsize)
                count = file.readinto(rows.view(np.uint8).data)
        except OSError as error:
            raise Qwen3Error(f"{self} cannot be read: {error.strerror}") from None
        if count != rows.nbytes:
            raise Qwen3Error(f"{self} is cut short: the file was truncated while it was being read")
        return rows

    def read_transposed(self, start: int, stop: int) -> np.ndarray:
        """`tensor.T[start:stop]`, for two axes. The whole tensor passes through memory, a block of rows at a time."""
        rows, columns = self.shape
        out, step = np.empty((stop - start, rows), self.dtype), max(1, _BLOCK_BYTES // (columns * self.dtype.itemsize))
        for first in range(0, rows, step):
            out[:, first : first + step] = self.read_rows(first, min(first + step, rows))[:, start:stop].T
        return out


class _Entry(pydantic.BaseModel):
    dtype: str
    shape: tuple[pydantic.NonNegativeInt, ...]
    data_offsets: tuple[pydantic.NonNegativeInt, pydantic.NonNegativeInt]


class _Header(pydantic.BaseModel, extra="allow"):
    __pydantic_extra__: dict[str, _Entry]
    metadata: object = pydantic.Field(None, alias="__metadata__")


def list_tensors(path: Path) -> list[StoredTensor]:
    """Reads only the header, and checks it against the size of the file."""
    try:
        refuse_lfs_pointer(path)
        file_size = path.stat().st_size
        with path.open("rb") as file:
            header_size = int.from_bytes(file.read(8), "little")
            if header_size > min(file_size - 8, _MAX_HEADER_BYTES):
                raise Qwen3Error(f"{path} is truncated, or is not a safetensors file. Download or copy it again")
            entries = _Header.model_validate_json(file.read(header_size)).__pydantic_extra__
    except OSError as error:
        raise Qwen3Error(f"cannot read {path}: {error.strerror}") from None
    except pydantic.ValidationError:
        raise Qwen3Error(f"{path} has a damaged safetensors header. Download or copy it again") from None

    tensors = []
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        start, stop = (8 + header_size + offset for offset in entry.data_offsets)
        tensor = StoredTensor(name, path, entry.dtype, entry.shape, start)
        if stop > file_size:
            raise Qwen3Error(
                f"{tensor} ends at byte {stop:,}, but the file has {file_size:,}: it is truncated. "
                "Download or copy it again"
            )
        if entry.dtype in _DTYPES and stop - start != math.prod(entry.shape) * tensor.dtype.itemsize:
            raise Qwen3Error(
                f"{tensor} has {stop - start:,} bytes, which does not suit {entry.dtype} {list(entry.shape)}: "
                "the file is damaged. Download or copy it again"
            )
        tensors.append(tensor)
    return tensors
