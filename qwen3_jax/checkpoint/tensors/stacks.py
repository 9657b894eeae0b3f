"""The form in which the tensors of a stacked parameter each keep their own numbers, and reading them in it."""

import functools
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.common.matrix import Matrix
from pallas_kernels.common.mixed import Mixed, as_patterns
from qwen3_jax.checkpoint.tensors.reader import cast_into
from qwen3_jax.checkpoint.tensors.stored_weight import Levels, StoredWeight
from qwen3_jax.model.parameters.names import Piece, pieces_in_parts
from qwen3_jax.model.parameters.paths import Abstract
from qwen3_jax.quantization.parts import part_path
from qwen3_jax.quantization.scheme import LEVELS, ROUTERS, levels_name

_Format = tuple[str, int] | None
"""The levels and the group size, or None for plain numbers."""

_EXPERTS = "layers/mlp/experts/"


class Stacks:
    """A checkpoint's parameters, with no values."""

    def __init__(
        self,
        tensors: Mapping[str, StoredWeight],
        pieces: Mapping[str, list[Piece]],
        shapes: Mapping[str, tuple[int, ...]],
    ) -> None:
        self._tensors = tensors
        self.params: dict[str, Abstract] = {}
        self.pieces: dict[str, list[Piece]] = {}
        """By the paths of `in_parts(params)`."""
        self.two_level: set[str] = set()
        """Those of these paths whose scales a 16-bit model rounds."""
        self._widened: dict[str, str] = {}
        runs = {path: self._runs(path, own) for path, own in pieces.items()}
        # One operation takes a layer's three stacks of experts with one index, so they are cut into parts alike.
        experts = zip(*(layers for path, layers in runs.items() if path.startswith(_EXPERTS)), strict=True)
        together = [[(tuple(run for (run,) in layer), 1)] for layer in experts]
        for path, layers in runs.items():
            kinds: Any = together if path.startswith(_EXPERTS) else layers
            self.params[path] = self._stack(path, pieces[path], shapes[path], kinds, layers)
        if self._widened:
            reasons = "; ".join(f"{path}, as {reason}" for path, reason in self._widened.items())
            warnings.warn(f"these load dequantized, and so take more memory: {reasons}", stacklevel=2)

    def _runs(self, path: str, pieces: list[Piece]) -> list[list[tuple[_Format, int]]]:
        """For each layer, the format and length of each run of its rows. Its experts all get one format."""
        layers: dict[int | None, list[Piece]] = {}
        for piece in pieces:
            layers.setdefault(piece.layer, []).append(piece)
        if path.startswith(_EXPERTS):
            return [[(self._format(path, own), own[0].rows)] for own in layers.values()]
        return [[(self._format(path, [piece]), piece.rows) for piece in own] for own in layers.values()]

    def _format(self, path: str, pieces: list[Piece]) -> _Format:
        """The narrowest that holds all these exactly. A router has none: kernels read it as plain numbers."""
        found = {tensor.storage: tensor.name for tensor in self._of(pieces)}
        if path in ROUTERS or found.keys() == {None}:
            return None
        storages = [each for each in found if isinstance(each, Levels)]
        levels = {each.levels for each in storages}
        if len(storages) < len(found) or ("int8" in levels and levels & {"fp4", "fp8"}):
            unlike = f"no format holds all of {', '.join(found.values())}"
            self._widened.setdefault(path, next((each for each in found if isinstance(each, str)), unlike))
            return None
        widest = next(iter(levels)) if len(levels) == 1 else "int8" if "int8" in levels else "fp8"
        return widest, math.gcd(*(each.group_size for each in storages))

    def _stack(self, path: str, pieces: list[Piece], shape: tuple[int, ...], kinds: list, formats: list) -> Abstract:
        if len({kind for runs in kinds for kind, _ in runs}) == 1:
            return self._part(path, pieces, shape, formats[0][0][0])
        patterns, parts = as_patterns(kinds), {}
        for pattern, runs in zip(patterns, formats, strict=True):  # Both have a layer's formats in the same order.
            for number, format in zip(dict(pattern), dict(runs), strict=True):
                layers = sum(number in dict(each) for each in patterns)
                rows = sum(rows for each, rows in runs if each == format)
                parts[number] = jax.ShapeDtypeStruct((layers, *shape[1:-2], rows, shape[-1]), np.float32), format
        plain = Mixed(tuple(part for part, _ in parts.values()), patterns)
        own = pieces_in_parts({path: pieces}, {path: plain})
        by_path = {part_path(path, number): found for number, found in parts.items()}
        return Mixed(tuple(self._part(at, own[at], part.shape, form) for at, (part, form) in by_path.items()), patterns)

    def _part(self, path: str, pieces: list[Piece], shape: tuple[int, ...], format: _Format) -> Abstract:
        self.pieces[path], tensors = pieces, self._of(pieces)
        if format is None:
            found = {tensor.dtype for tensor in tensors}
            is_one = len(found) == 1 and np.dtype(np.float64) not in found
            return jax.ShapeDtypeStruct(shape, found.pop() if is_one else np.float32)
        (levels, group_size), (*leading, columns) = format, shape
        storages = [tensor.storage for tensor in tensors if isinstance(tensor.storage, Levels)]
        if any(each.two_level for each in storages):
            self.two_level.add(path)
        dtype, groups = LEVELS["int4" if levels == "fp4" else levels], (*leading, columns // group_size)
        offsets = [each.offsets for each in storages if each.offsets is not None]
        arrays: dict[str, Any] = {
            "values": jax.ShapeDtypeStruct((*leading, columns // 2 if dtype == np.uint8 else columns), dtype),
            "scales": jax.ShapeDtypeStruct(groups, _widest(each.scales for each in storages)),
            "offsets": jax.ShapeDtypeStruct(groups, _widest(offsets)) if offsets else None,
        }
        return Matrix(**arrays, fp4=levels == "fp4")

    def _of(self, pieces: Sequence[Piece]) -> list[StoredWeight]:
        return [self._tensors[name] for name in dict.fromkeys(piece.tensor for piece in pieces)]


def fill(out: Matrix, rows: Matrix, name: str) -> None:
    """Copies rows, in NumPy, to a matrix whose levels may be wider and whose groups may be smaller."""
    arrays, rows = out.arrays, rows.split(out.groups)
    arrays["values"][...] = rows.values if levels_name(rows) == levels_name(out) else levels_of(rows)
    cast_into(arrays["scales"], rows.arrays["scales"], name)
    if "offsets" in arrays:
        cast_into(arrays["offsets"], rows.arrays.get("offsets", np.zeros(())), name)


def levels_of(rows: Matrix) -> np.ndarray:
    """One number for each weight, in NumPy."""
    levels = np.asarray(rows.values) if rows.packing == 1 else unpair(np.asarray(rows.values))
    return levels.view(jnp.float4_e2m1fn).astype(np.float32) if rows.fp4 else levels


def unpair(rows: np.ndarray) -> np.ndarray:
    """Rows with two numbers in each byte, as rows with one."""
    return np.stack([rows & 15, rows >> 4], axis=-1).reshape(len(rows), -1)


def _widest(dtypes: Iterable[np.dtype]) -> np.dtype:
    widest = functools.reduce(jnp.promote_types, set(dtypes))
    return np.dtype(np.float32) if widest.itemsize > 2 else widest
