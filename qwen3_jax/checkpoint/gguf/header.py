"""The keys and the list of tensors at the start of a GGUF file.

`gguf.GGUFReader` maps a whole file, so it cannot look at one before it is downloaded. It also believes the counts in a
damaged one, and makes several arrays for each of a vocabulary's tokens.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType

from qwen3_jax.errors import Qwen3Error

_MOST_BYTES = 100_000_000
_MOST_ITEMS = 2_000_000
"""Of keys, of tensors, and of strings in a list."""
_VERSIONS = (2, 3)
AGAIN = "Download or copy it again"


class Entry(NamedTuple):
    name: str
    kind: GGMLQuantizationType
    shape: tuple[int, ...]
    """In NumPy's order."""
    offset: int

    @property
    def nbytes(self) -> int:
        weights, size = gguf.GGML_QUANT_SIZES[self.kind]
        return math.prod(self.shape) // weights * size


class Header(NamedTuple):
    keys: dict[str, Any]
    entries: list[Entry]


def read_header(read: Callable[[int], bytes], file_size: int, name: str) -> Header:
    """`read` gives the file's next so many bytes. The tensors are checked against its size."""
    fields = _Fields(read, name)
    if (magic := read(4)) != b"GGUF":
        found = "a Git LFS pointer. Run `git lfs pull`" if magic == b"vers" else f"not a GGUF file. {AGAIN}"
        raise Qwen3Error(f"{name} is {found}")
    if (version := fields.number(4)) not in _VERSIONS:
        raise Qwen3Error(f"{name} has GGUF version {version}, or is big-endian. Versions 2 and 3 are read")
    tensors, keys = fields.count(), fields.count()
    found_keys = {fields.text(): fields.value(fields.number(4)) for _ in range(keys)}
    entries = [fields.entry() for _ in range(tensors)]
    alignment = found_keys.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1:
        raise fields.damaged(f"general.alignment is {alignment!r:.40}")
    start = end = -(-fields.position // alignment) * alignment
    entries = sorted((entry._replace(offset=start + entry.offset) for entry in entries), key=lambda each: each.offset)
    for entry in entries:
        if entry.offset < end or (entry.offset - start) % alignment:
            raise fields.damaged(f"the tensor {entry.name} does not start where one can")
        if (end := entry.offset + entry.nbytes) > file_size:
            raise Qwen3Error(
                f"{name}: the tensor {entry.name} ends at byte {end:,}, but the file has {file_size:,}: "
                f"it is truncated. {AGAIN}"
            )
    return Header(found_keys, entries)


class _Fields:
    def __init__(self, read: Callable[[int], bytes], name: str) -> None:
        self._read, self._name, self.position = read, name, len("GGUF")

    def damaged(self, fault: str) -> Qwen3Error:
        return Qwen3Error(f"{self._name} has a damaged GGUF header: {fault}. {AGAIN}")

    def take(self, size: int) -> bytes:
        self.position += size
        if self.position > _MOST_BYTES:
            raise self.damaged(f"it would take over {_MOST_BYTES:,} bytes")
        if len(data := self._read(size)) < size:
            raise Qwen3Error(f"{self._name} ends inside its GGUF header: it is truncated or damaged. {AGAIN}")
        return data

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self) -> int:
        if (count := self.number(8)) > _MOST_ITEMS:
            raise self.damaged(f"it counts {count:,} items")
        return count

    def text(self) -> str:
        try:
            return self.take(self.number(8)).decode()
        except UnicodeDecodeError:
            raise self.damaged("a string is not UTF-8") from None

    def value(self, kind: int) -> Any:
        if kind == GGUFValueType.ARRAY:
            kind, count = self.number(4), self.count()
            return [self.text() for _ in range(count)] if kind == GGUFValueType.STRING else self._numbers(kind, count)
        if kind == GGUFValueType.STRING:
            return self.text()
        (number,) = self._numbers(kind, 1)
        # The shortest decimal that gives a float32 is the one that it was made from: 1e-06, not 9.99999997e-07.
        return float(str(np.float32(number))) if kind == GGUFValueType.FLOAT32 else number

    def entry(self) -> Entry:
        name, rank = self.text(), self.number(4)
        if not 1 <= rank <= 4:
            raise self.damaged(f"the tensor {name:.80} has {rank} axes")
        shape, kind = tuple(self.number(8) for _ in range(rank))[::-1], self.number(4)
        if kind not in gguf.GGML_QUANT_SIZES:
            raise Qwen3Error(f"{self._name}: the tensor {name} has type {kind}, which the gguf package does not know")
        entry = Entry(name, GGMLQuantizationType(kind), shape, self.number(8))
        if not all(shape) or shape[-1] % gguf.GGML_QUANT_SIZES[entry.kind][0]:
            raise self.damaged(f"the tensor {name} of {list(shape)} cannot be {entry.kind.name}")
        return entry

    def _numbers(self, kind: int, count: int) -> list[Any]:
        types: dict[Any, Any] = gguf.GGUFReader.gguf_scalar_to_np
        if kind not in types:
            raise self.damaged(f"a value has type {kind}")
        return np.frombuffer(self.take(count * np.dtype(types[kind]).itemsize), types[kind]).tolist()
