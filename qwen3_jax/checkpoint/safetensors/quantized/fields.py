"""One tensor of a quantized matrix: its levels, scales or zero points, however they are packed and turned."""

import dataclasses
from typing import Literal

import numpy as np

from qwen3_jax.checkpoint.tensors.tensor_file import StoredTensor

WORD_BITS = 32


@dataclasses.dataclass(frozen=True)
class Field:
    """Rows and columns are the matrix's outputs and inputs, whichever way round the tensor is stored."""

    suffix: str
    """What follows the module's name."""
    dtype_codes: tuple[str, ...]
    transposed: bool = False
    packs: Literal["rows", "columns"] | None = None
    """The neighbours that share a 32-bit word, as unsigned numbers from its low bits up."""
    order: tuple[int, ...] | None = None
    """Which of its rows each place in a word holds, if not one after another."""
    less_one: bool = False
    """Whether 1 was taken from every place of the word at once, so that a 0 borrowed from its neighbour."""
    pairs: bool = False
    """Whether two neighbouring columns share a byte, the first in its low half."""

    def shape(self, rows: int, columns: int, bits: int) -> tuple[int, int]:
        """That of the tensor which holds so many numbers."""
        if self.packs == "rows":
            rows = -(-rows * bits // WORD_BITS)
        if self.packs == "columns":
            columns = -(-columns * bits // WORD_BITS)
        if self.pairs:
            columns = -(-columns // 2)
        return (columns, rows) if self.transposed else (rows, columns)

    def read(self, tensor: StoredTensor, start: int, stop: int, bits: int) -> np.ndarray:
        """Some rows. Packed rows come with a byte for each number; packed columns stay packed, as bytes."""
        read = tensor.read_transposed if self.transposed else tensor.read_rows
        if self.packs != "rows":
            return read(start, stop).view(np.uint8) if self.packs else read(start, stop)
        per_word = WORD_BITS // bits
        words = read(start // per_word, -(-stop // per_word)).view(np.uint32)
        if self.less_one:
            words += sum(1 << shift for shift in range(0, WORD_BITS, bits))
        numbers = np.empty((len(words), per_word, words.shape[1]), np.uint8)
        for place, row in enumerate(self.order or range(per_word)):
            numbers[:, row] = (words >> place * bits).astype(np.uint8) & (1 << bits) - 1
        return numbers.reshape(-1, words.shape[1])[start % per_word :][: stop - start]
