"""A matrix in global memory as bands of 8 rows, and the ring's slots that its tiles are copied to."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.matrix import Matrix
from pallas_kernels.gpu import card
from pallas_kernels.gpu.copies import Copy
from pallas_kernels.gpu.layouts import Ref
from pallas_kernels.gpu.matmul.tiling import Cut, tile_bytes
from pallas_kernels.gpu.tensor_cores import operand_buffer
from pallas_kernels.gpu.tiles import TILE_ROWS

_TMA_BOX_WIDTH = 256

Slots = dict[Cut, Sequence[Ref]]
"""The same shared memory as tiles of each cut: the values, then any scales and offsets."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bands:
    values: Ref
    scaling: Sequence[Ref]
    """Scales and offsets, each `[..., bands, 8 * groups]`."""
    rows: int = dataclasses.field(metadata={"static": True})
    cut: Cut = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(matrix: Matrix) -> "Bands":
        """Outside the kernel. Nothing is copied."""
        *stack, rows, _ = matrix.shape
        scaling = [array.reshape(*stack, rows // TILE_ROWS, -1) for array in matrix.scaling]
        return Bands(matrix.values, scaling, rows, Cut.of(matrix))

    def in_boxes(self) -> "Bands":
        """For `copies`. The copy engine takes at most 256 along an axis, so plain rows become `[boxes, width]`."""
        boxed = (*self.values.shape[:-1], -1, math.gcd(self.cut.columns, _TMA_BOX_WIDTH))
        needs_boxes = card.current().has_tma and not self.scaling
        return dataclasses.replace(self, values=self.values.reshape(boxed)) if needs_boxes else self

    def at(self, *index: Any) -> "Bands":
        """One matrix of a stack."""
        return dataclasses.replace(self, values=self.values.at[index], scaling=[n.at[index] for n in self.scaling])

    def copies(self, band: jax.Array, tile: jax.Array, slots: Slots, slot: jax.Array) -> list[Copy]:
        """Past the last column, zeros are filled in."""
        values_smem, *scaling_smem = in_slot(slots, self.cut, slot)
        width = self.cut.tile_row_bytes if self.scaling else self.cut.tile_columns // math.prod(self.values.shape[2:])
        source = self.values.at[rows_of(band), pl.ds(tile * width, width)]
        destination = values_smem.at[:, :width] if self.scaling else values_smem.reshape(source.shape)
        pairs = zip(self.scaling, scaling_smem, strict=True)
        along = [piece for gmem, smem in pairs for piece in self._scaling_pieces(gmem, band, tile, smem)]
        return [Copy(source, destination, self.cut.swizzle if self.scaling else 0, along)]

    def _scaling_pieces(self, gmem: Ref, band: jax.Array, tile: jax.Array, smem: Ref) -> list[tuple[Ref, Ref]]:
        cut = self.cut
        if not (count := cut.tile_groups):
            return [(gmem.at[band], smem)]
        first = cut.first_group(tile)
        return [
            (gmem.at[band, pl.ds(row * cut.groups + first, count)], smem.at[pl.ds(row * cut.scaling_stride, count)])
            for row in range(TILE_ROWS)
        ]


def rows_of(band: jax.Array) -> pl.Slice:
    return pl.ds(band * TILE_ROWS, TILE_ROWS)


def slot_types(count: int, cuts: Sequence[Cut], *others: Ref) -> Ref:
    """Scratch for `count` slots. `others` are further uses of the memory of their tiles."""
    room = max(cut.scaling_bytes for cut in cuts)

    def buffers(cut: Cut) -> list[Ref]:
        if not cut.scaling:
            return [plgpu.SMEM((count, tile_bytes(cuts) // cut.tile_row_bytes, cut.tile_columns), cut.dtype)]
        levels = operand_buffer((count, TILE_ROWS, tile_bytes(cuts) // TILE_ROWS), cut.dtype, cut.swizzle)
        return [levels, *(plgpu.SMEM((count, room // dtype.itemsize), dtype) for dtype in cut.scaling)]

    return plgpu.RefUnion(*({cut: buffers(cut)} for cut in dict.fromkeys(cuts)), *others)


def in_slot(slots: Slots, cut: Cut, slot: jax.Array) -> list[Ref]:
    values, *scaling = slots[cut]
    return [values.at[slot, :TILE_ROWS], *(ref.at[slot] for ref in scaling)]


def slots_of(union: Iterable[Any]) -> tuple[Slots, list[Ref]]:
    """Inside the kernel, what `slot_types` has become: the slots, and the others."""
    views = list(union)
    slots = {cut: refs for view in views if isinstance(view, dict) for cut, refs in view.items()}
    return slots, views[len(slots) :]
