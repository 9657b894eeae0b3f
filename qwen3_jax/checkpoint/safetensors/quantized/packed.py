"""A quantized matrix in a checkpoint's tensors, read as our levels, scales and offsets, or as its weights."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_kernels.common.matrix import Matrix, pack
from qwen3_jax.checkpoint.safetensors.quantized.fields import Field
from qwen3_jax.checkpoint.safetensors.quantized.formats import ModuleLayout, layout_of
from qwen3_jax.checkpoint.tensors.stacks import levels_of, unpair
from qwen3_jax.checkpoint.tensors.stored_weight import Levels
from qwen3_jax.checkpoint.tensors.tensor_file import StoredTensor
from qwen3_jax.config import Packing
from qwen3_jax.errors import Qwen3Error

_FLOAT32 = np.dtype(np.float32)


@dataclasses.dataclass(frozen=True)
class PackedMatrix:
    """A `QuantizedWeight`."""

    module: str
    shape: tuple[int, ...]
    packing: Packing
    tensors: Mapping[str, StoredTensor]
    """By suffix."""

    def __str__(self) -> str:
        return str(self._first)

    @property
    def name(self) -> str:
        return self._first.name

    @property
    def dtype(self) -> np.dtype:
        return _FLOAT32

    @functools.cached_property
    def storage(self) -> Levels | str:
        """This reads the zero points and the order of the columns."""
        if self._order is not None:
            return f"the groups of {self.name} are not runs of columns (desc_act)"
        two_level = bool(self._layout.factor or self._layout.divisor)
        levels = "int8" if self.packing.levels == "int4" and self.shape[1] % 2 else self.packing.levels
        # If a row's last group is shorter, the others are split to match.
        group_size = math.gcd(self._block[1], self.shape[1])
        return Levels(levels, group_size, _FLOAT32 if two_level else self._scale_dtype, self._offset_dtype, two_level)

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        """Weights, in float32."""
        rows = self._read_matrix(start, stop, self._column_groups)
        weights = levels_of(rows).astype(_FLOAT32) * rows.arrays["scales"]
        return weights if rows.offsets is None else weights + rows.arrays["offsets"]

    def read_matrix(self, start: int, stop: int) -> Matrix:
        return self._read_matrix(start, stop, self._column_groups[:: math.gcd(self._block[1], self.shape[1])])

    def _read_matrix(self, start: int, stop: int, groups: np.ndarray) -> Matrix:
        """With the scales and offsets of these of the stored groups."""
        scaling = (each.take(groups, axis=1) for each in self._read_scales(start, stop) if each is not None)
        arrays: list[Any] = [self._read_levels(start, stop), *scaling]
        return dataclasses.replace(Matrix(*arrays), fp4=self.packing.levels == "fp4")

    def _read_levels(self, start: int, stop: int) -> np.ndarray:
        field, columns = self._layout.levels, self.shape[1]
        levels = self._read(field, start, stop)
        if not field.packs:
            return levels
        if self.packing.bits == 8:  # Unsigned, so 128 is taken off; `_read_scales` makes up for that.
            return (levels[:, :columns] ^ 128).view(np.int8)
        if columns % 2:
            return (levels if field.packs == "rows" else unpair(levels)[:, :columns]).view(np.int8)
        return pack(levels) if field.packs == "rows" else levels[:, : columns // 2]

    def _read_scales(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray | None]:
        """The scales and the offsets of `_read_levels`, in float32, for each row and each of the stored groups."""
        layout = self._layout
        scales = self._read_groups(layout.scales, start, stop)
        if layout.scales.dtype_codes == ("U8",):
            scales = np.exp2(scales - 127)
        if layout.factor:
            scales *= self._read(layout.factor, 0, 1).astype(_FLOAT32)
        if layout.divisor:
            scales /= self._read(layout.divisor, 0, 1).astype(_FLOAT32)
        if not layout.levels.packs and not layout.zeros:
            return scales, None
        taken_off = 128 if layout.levels.packs and self.packing.bits == 8 else 0
        if layout.biases:
            return scales, self._read_groups(layout.biases, start, stop) + taken_off * scales
        zeros = self._read_groups(layout.zeros, start, stop) if layout.zeros else self._middle
        return scales, (taken_off - zeros) * scales

    @property
    def transposed(self) -> bool:
        return self._layout.levels.transposed

    @property
    def _scale_dtype(self) -> np.dtype:
        """bfloat16 holds every power of two that an exponent stands for."""
        stored = self.tensors[self._layout.scales.suffix].dtype
        return np.dtype(jnp.bfloat16) if stored == np.uint8 else stored

    @property
    def _offset_dtype(self) -> np.dtype | None:
        """A type that holds the offsets, or None if they are all 0."""
        layout, narrow = self._layout, self.packing.levels == "int4"
        if layout.biases:
            return self.tensors[layout.biases.suffix].dtype if narrow else _FLOAT32
        if layout.zeros and (self._read_groups(layout.zeros, 0, self.shape[0]) != self._middle).any():
            return _FLOAT32  # A zero point times a scale has more digits than the scale.
        return self._scale_dtype if narrow else None

    @property
    def _column_groups(self) -> np.ndarray:
        """For each column, which of a row's stored scales it has."""
        return np.arange(self.shape[1]) // self._block[1] if self._order is None else self._order

    @functools.cached_property
    def _order(self) -> np.ndarray | None:
        """`_column_groups`, if the columns of a group are not neighbours."""
        field = self._layout.column_groups
        if not field or not (tensor := self.tensors.get(field.suffix)):
            return None
        groups, in_order = tensor.read_rows(0, self.shape[1]), np.arange(self.shape[1]) // self._block[1]
        if groups.min() < 0 or groups.max() > in_order[-1]:
            raise Qwen3Error(f"{tensor} names groups other than 0 to {in_order[-1]}. Download or copy it again")
        return None if np.array_equal(groups, in_order) else groups

    def faults(self) -> Iterator[str]:
        """Every way in which the tensors differ from what the packing calls for."""
        layout, shapes = self._layout, self._shapes()
        for field, shape in shapes.items():
            if not (tensor := self.tensors.get(field.suffix)):
                if field != layout.size and (field != layout.column_groups or self.packing.reordered):
                    name = f"{self.module}.{field.suffix}"
                    yield f"{self._first.file} lacks the tensor {name}, which config.json calls for"
                continue
            if tensor.dtype_code not in field.dtype_codes:
                codes = " or ".join(field.dtype_codes)
                yield f"{tensor} has the type {tensor.dtype_code}, but config.json calls for {codes}"
            if tensor.shape != shape:
                yield f"{tensor} has the shape {list(tensor.shape)}, but config.json calls for {list(shape)}"
            elif field == layout.size and (size := tensor.read_rows(0, 2).tolist()) != list(self.shape):
                yield f"{tensor} says {size}, but config.json calls for {list(self.shape)}"
        for suffix in self.tensors.keys() - {field.suffix for field in shapes}:
            yield f"{self.tensors[suffix]} has no place in the quantization that config.json describes"

    def _shapes(self) -> dict[Field, tuple[int, ...]]:
        layout, bits, (rows, columns), (height, width) = self._layout, self.packing.bits, self.shape, self._block
        shapes: dict[Field | None, tuple[int, ...]] = {layout.levels: layout.levels.shape(rows, columns, bits)}
        for field in filter(None, (layout.scales, layout.zeros, layout.biases)):
            shapes[field] = field.shape(-(-rows // height), -(-columns // width), bits)
        shapes |= {layout.column_groups: (columns,), layout.size: (2,), layout.factor: (1, 1), layout.divisor: (1, 1)}
        return {field: shape for field, shape in shapes.items() if field}

    def _read(self, field: Field, start: int, stop: int) -> np.ndarray:
        return field.read(self.tensors[field.suffix], start, stop, self.packing.bits)

    def _read_groups(self, field: Field, start: int, stop: int) -> np.ndarray:
        blocks = np.arange(start, stop) // self._block[0]
        return self._read(field, int(blocks[0]), int(blocks[-1]) + 1).astype(np.float32)[blocks - blocks[0]]

    @property
    def _layout(self) -> ModuleLayout:
        return layout_of(self.packing)

    @property
    def _block(self) -> tuple[int, int]:
        height, width = (min(side or size, size) for side, size in zip(self.packing.block, self.shape, strict=True))
        return height, width

    @property
    def _middle(self) -> int:
        """The zero point of a symmetric matrix."""
        return 1 << self.packing.bits - 1 if self._layout.levels.packs else 0

    @property
    def _first(self) -> StoredTensor:
        return self.tensors.get(self._layout.levels.suffix) or next(iter(self.tensors.values()))
