"""How the kernels cut a matrix into bands of 8 rows, and a band into tiles. Needs no Mosaic."""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp

from pallas_kernels.common.matrix import Matrix
from pallas_kernels.gpu import card
from pallas_kernels.gpu.tiles import CHUNK_BYTES, TILE_BYTES, TILE_ROWS, round_up

SPANS_AT_ONCE = 16
"""Four for each warp."""
PARTIAL_SUMS = (2, TILE_ROWS, SPANS_AT_ONCE)
"""The shape of the buffer through which warps add up their spans, for two matrices."""
_WIDEST_SPAN_BYTES, _WIDEST_SWIZZLE = 64, 128
_ROW_BYTES = TILE_BYTES // TILE_ROWS
_WIDE_ROW_BYTES = 2560
"""Sizes such as 5,120 would leave over a third of the usual tiles empty."""


@dataclasses.dataclass(frozen=True)
class Cut:
    dtype: jnp.dtype
    """Of the weights or levels as they are stored."""
    packing: int
    columns: int
    groups: int
    scaling: tuple[jnp.dtype, ...]
    """The types of the scales and of the offsets, as far as the matrix has them."""
    fp4: bool = False

    @staticmethod
    def of(matrix: Matrix) -> "Cut":
        scaling = tuple(jnp.dtype(array.dtype) for array in matrix.scaling)
        return Cut(jnp.dtype(matrix.values.dtype), matrix.packing, matrix.shape[-1], matrix.groups, scaling, matrix.fp4)

    @property
    def group_size(self) -> int:
        return self.columns // self.groups

    @property
    def row_bytes(self) -> int:
        return self.columns * self.dtype.itemsize // self.packing

    @property
    def tiles(self) -> int:
        fits_wide_tiles = self.scaling and self.row_bytes % _WIDE_ROW_BYTES == 0
        return -(-self.row_bytes // (_WIDE_ROW_BYTES if fits_wide_tiles else _ROW_BYTES))

    @property
    def tile_row_bytes(self) -> int:
        """Levels are shared evenly among a band's tiles, since padding costs as much to unpack as they do."""
        if not self.scaling:
            return _ROW_BYTES
        return round_up(-(-self.row_bytes // self.tiles), SPANS_AT_ONCE * 2 * CHUNK_BYTES)

    @property
    def tile_columns(self) -> int:
        return self.tile_row_bytes * self.packing // self.dtype.itemsize

    @property
    def padded_columns(self) -> int:
        return self.tiles * self.tile_columns

    @property
    def halved(self) -> bool:
        """Whether a group may end in the middle of a chunk, as one of 16 levels of 4 bits does."""
        return self.row_bytes // self.groups % CHUNK_BYTES != 0

    @property
    def span_bytes(self) -> int:
        """A span is a run of levels within one group, which are summed before they are scaled; or two, if `halved`."""
        if self.halved:
            return CHUNK_BYTES
        return math.gcd(self.row_bytes // self.groups, self.tile_row_bytes // SPANS_AT_ONCE, _WIDEST_SPAN_BYTES)

    @property
    def swizzle(self) -> int:
        return math.gcd(self.row_bytes, _WIDEST_SWIZZLE)

    @property
    def scaling_bytes(self) -> int:
        """Room for a band's scales, or for its offsets. Each tile comes with all of them, as they lie in one piece."""
        widest = max((dtype.itemsize for dtype in self.scaling), default=0)
        return TILE_ROWS * self.groups * widest

    def scaling_bytes_of(self, rows: int) -> int:
        return rows // TILE_ROWS * len(self.scaling) * self.scaling_bytes

    def stage_bytes(self, rows: int, tokens: int, channels: int) -> int:
        """Of these channels of so many rows, and of 16-bit tokens."""
        return (rows * self.row_bytes // self.columns + 2 * tokens) * channels

    def least_ring_bytes(self, rows: int, tokens: int) -> int:
        return 2 * self.stage_bytes(rows, tokens, 64)

    @property
    def most_slots(self) -> int:
        """That fit in a block's memory beside the vector."""
        return (card.current().room - 4 * self.padded_columns) // slot_bytes([self])


def tile_bytes(cuts: Sequence[Cut]) -> int:
    """Room for a tile of any of these, or of the cache."""
    return max(TILE_BYTES, *(TILE_ROWS * cut.tile_row_bytes for cut in cuts))


def slot_bytes(cuts: Sequence[Cut]) -> int:
    """With room for the scales and offsets."""
    return tile_bytes(cuts) + max(len(cut.scaling) for cut in cuts) * max(cut.scaling_bytes for cut in cuts)
