"""How the tensor-core kernel cuts a projection into blocks and tiles. The constants were measured on Hopper."""

import dataclasses
import math

from pallas_kernels.gpu import card
from pallas_kernels.gpu.matmul.tiling import Cut
from pallas_kernels.gpu.tiles import MOST_BLOCK_ROWS, ROW_GROUP, round_up

BLOCK_FEATURES = 64
"""The rows of a tensor-core operand."""

SMALL_MATRIX = 12 * 2**20
"""Weights, as many as in the 1.7B's largest."""

_SATURATING_SHARE = 1 / 3
"""Blocks that read only weights keep the memory busy from this share of the SMs. More just take longer to start."""

_BUSY_SHARE = 0.965
"""Unpacking levels keeps a multiprocessor as busy as reading does, so nearly every one should have a block."""

_SHARE_WITHOUT_CLUSTERS = 2 / 3
"""For weights and for levels. Threads copy more slowly than the copy engine, but parts cost a further launch."""

_MANY_ROWS, _SHARE_FOR_MANY_ROWS, _LEAST_CHANNELS_FOR_MANY_ROWS = 64, 1.4, 2048
"""With more rows than that, an SM needs two blocks to keep its tensor cores busy, and each all its memory for tiles."""

_MOST_PARTS = 4
_SHARE_FOR_WIDE_CLUSTERS = 0.73
"""Clusters of more than two blocks cannot be placed on every SM, and a second wave costs half as much again."""
_MOST_SHARING_ROWS = 32
"""With more, or with a norm, two blocks of such clusters leave each other too little memory for tiles."""

_MOST_BYTES_BESIDE_THE_RING = 170 * 1024
_LEAST_BYTES_OF_A_SHARING_BLOCK = 80 * 1024
"""With less, its tiles would be too narrow for the memory."""
_MOST_STAGES = 32
"""Mosaic has no more barriers in one group."""
_MOST_STAGE_BYTES = 48 * 1024
_MOST_WEIGHT_BYTES_IN_FLIGHT = 128 * 1024
"""For one block. A deeper ring was slower."""

_MOST_FUSED_NORM_ROWS = 32
_MOST_FUSED_NORM_ELEMENTS = 16 * 1024
"""Every block normalises all of x for itself. Past this size, a launch of its own is cheaper."""


@dataclasses.dataclass(frozen=True)
class Tiling:
    rows: int
    """Of a block, in whole groups."""
    row_blocks: int
    channels: int
    parts: int
    """The blocks that have the same features, and each a part of the channels."""
    tile_channels: int
    stages: int
    fused_norm: bool
    fused_finish: bool
    """Whether those blocks, as a cluster, add up their parts and store the result through shared memory.

    If not, XLA adds up the parts and the residual."""

    @property
    def all_rows(self) -> int:
        return self.rows * self.row_blocks

    @property
    def part_channels(self) -> int:
        return self.channels // self.parts

    @property
    def steps(self) -> int:
        return self.part_channels // self.tile_channels

    @property
    def finishers(self) -> int:
        """The blocks of a cluster that add up the parts and store the result, each for some of the rows."""
        return math.gcd(self.parts, self.rows // ROW_GROUP)

    @property
    def finisher_rows(self) -> int:
        return self.rows // self.finishers


def plan_projection(batch: int, features: int, cut: Cut, *, matrices: int, normed: bool) -> Tiling:
    row_blocks, channels = _row_blocks(batch, features, cut), cut.columns
    rows, clusters = round_up(-(-batch // row_blocks), ROW_GROUP), row_blocks * -(-features // BLOCK_FEATURES)
    scaling_bytes = cut.scaling_bytes_of(matrices * BLOCK_FEATURES)
    if paired_parts := _parts_for_many_rows(clusters, channels) if rows > _MANY_ROWS else 0:
        parts = paired_parts
    elif cut.scaling:
        crowded = scaling_bytes + 4 * rows * BLOCK_FEATURES * (2 + matrices) > _MOST_BYTES_BESIDE_THE_RING
        parts = 1 if crowded else _parts_of_levels(clusters, cut)
    else:
        parts = _parts(clusters, channels, x_per_weight=rows / (matrices * BLOCK_FEATURES))
    gpu, one_wave = card.current(), clusters * parts <= card.multiprocessors()

    spare = gpu.room - scaling_bytes - cut.least_ring_bytes(matrices * BLOCK_FEATURES, rows)
    finish_bytes = 4 * rows * BLOCK_FEATURES * (2 + matrices * (parts > 1))  # the result, the residual and the parts
    fused_finish = (parts == 1 or gpu.has_tma) and finish_bytes <= spare and not paired_parts
    norm_bytes = (4 + 2) * rows * channels  # x before and after the norm
    is_small = rows <= _MOST_FUSED_NORM_ROWS and rows * channels <= _MOST_FUSED_NORM_ELEMENTS
    fused_norm = normed and one_wave and is_small and norm_bytes <= spare - finish_bytes * fused_finish

    # Two blocks share an SM if there are more blocks than places, so that one streams while the other starts or ends.
    places = card.multiprocessors() if rows > _MOST_SHARING_ROWS or fused_norm else _places(parts)
    shares = clusters * parts > places and gpu.shared_memory // 2 >= _LEAST_BYTES_OF_A_SHARING_BLOCK
    ring_bytes = gpu.shared_memory // 2 - 2048 if shares else gpu.room
    ring_bytes -= scaling_bytes + finish_bytes * fused_finish + norm_bytes * fused_norm
    weight_bytes = matrices * BLOCK_FEATURES * cut.row_bytes // channels
    bytes_per_channel = weight_bytes + (0 if fused_norm else 2 * rows)

    # Wide tiles suit the memory better than many tiles do.
    widest = min(_MOST_STAGE_BYTES, ring_bytes // 2) // bytes_per_channel
    widest = widest if cut.scaling else min(widest, 256)
    widths = [width for width in (512, 256, 128, 64) if channels // parts % width == 0]
    tile_channels = next((width for width in widths if width <= widest), widths[-1])
    stages = min(
        max(2, ring_bytes // (bytes_per_channel * tile_channels)),
        _MOST_WEIGHT_BYTES_IN_FLIGHT // (weight_bytes * tile_channels),
        channels // parts // tile_channels,
        _MOST_STAGES,
    )
    return Tiling(rows, row_blocks, channels, parts, tile_channels, stages, fused_norm, fused_finish)


def _row_blocks(batch: int, features: int, cut: Cut) -> int:
    """A block of many rows reads more of x than of the weights, so SMs that a small matrix leaves idle take half."""
    is_small = not cut.scaling and features * cut.columns <= SMALL_MATRIX
    leaves_half = 2 * features <= BLOCK_FEATURES * card.multiprocessors()
    return max(-(-batch // MOST_BLOCK_ROWS), 2 if batch > _MANY_ROWS and is_small and leaves_half else 1)


def _places(parts: int) -> float:
    """How many blocks can have an SM each."""
    return card.multiprocessors() * (_SHARE_FOR_WIDE_CLUSTERS if card.current().has_tma and parts > 2 else 1)


def _parts_for_many_rows(clusters: int, channels: int) -> int:
    """The fewest with which most SMs have two blocks, or 0 if the matrix is too small for that."""
    fitting = [1] + [n for n in (2, 4) if channels % (128 * n) == 0 and channels // n >= _LEAST_CHANNELS_FOR_MANY_ROWS]
    return next((parts for parts in fitting if clusters * parts >= card.multiprocessors() * _SHARE_FOR_MANY_ROWS), 0)


def _parts_of_levels(clusters: int, cut: Cut) -> int:
    fitting = [parts for parts in range(1, _MOST_PARTS + 1) if cut.columns % (256 * parts) == 0] or [1]
    enough = card.multiprocessors() * (_BUSY_SHARE if card.current().has_tma else _SHARE_WITHOUT_CLUSTERS)
    return next((parts for parts in fitting if clusters * parts >= enough), fitting[-1])


def _parts(clusters: int, channels: int, x_per_weight: float) -> int:
    """The fewest that saturate the memory, or else the most that fit. Reading x takes up an SM's bandwidth too."""
    fitting = [1] + [n for n in range(2, _MOST_PARTS + 1) if channels % (64 * n) == 0 and clusters * n <= _places(n)]
    share = _SATURATING_SHARE * (1 + x_per_weight) if card.current().has_tma else _SHARE_WITHOUT_CLUSTERS
    return next((parts for parts in fitting if clusters * parts >= card.multiprocessors() * share), fitting[-1])
