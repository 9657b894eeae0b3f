"""How the kernels cut a matrix into bands of 8 rows, and a band into tiles. Needs no Mosaic."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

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
_MANY_GROUPS, _GROUPS_IN_A_CHUNK = 128, CHUNK_BYTES // 2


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
    def tile_groups(self) -> int:
        """A tile's in each row, if it comes with only their scales. If 0, it has all of its rows', in one copy."""
        own, rest = divmod(self.tile_columns, self.group_size)
        is_aligned = not (rest or own % _GROUPS_IN_A_CHUNK or self.groups % _GROUPS_IN_A_CHUNK)
        return own if is_aligned and _MANY_GROUPS <= own <= self.groups else 0

    @property
    def scaling_stride(self) -> int:
        """From row to row in a slot. Without the gap, the lanes of all rows would read one bank."""
        return self.tile_groups + _GROUPS_IN_A_CHUNK if self.tile_groups else self.groups

    def first_group(self, tile: Any) -> Any:
        """Of those that come with a tile."""
        return jnp.minimum(tile * self.tile_groups, self.groups - self.tile_groups) if self.tile_groups else 0

    @property
    def scaling_bytes(self) -> int:
        """Room for a tile's scales, or for its offsets."""
        return TILE_ROWS * self.scaling_stride * self._scale_bytes

    def scaling_bytes_of(self, rows: int) -> int:
        """Room for the scales and offsets of whole rows."""
        return rows * self.groups * len(self.scaling) * self._scale_bytes

    @property
    def _scale_bytes(self) -> int:
        return max((dtype.itemsize for dtype in self.scaling), default=0)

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
