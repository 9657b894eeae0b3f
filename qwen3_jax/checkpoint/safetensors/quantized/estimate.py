"""The parameters of a quantized checkpoint that is not downloaded, from its config and the index of its shards."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from qwen3_jax.checkpoint.safetensors.quantized.formats import layout_of
from qwen3_jax.checkpoint.tensors.stacks import Stacks
from qwen3_jax.checkpoint.tensors.stored_weight import Levels
from qwen3_jax.config import ModelConfig, Packing
from qwen3_jax.model.parameters import names
from qwen3_jax.model.parameters.paths import Abstract, shapes_by_path
from qwen3_jax.quantization.scheme import is_matrix

_F16, _F32 = np.dtype(np.float16), np.dtype(np.float32)


class ExpectedTensor(NamedTuple):
    name: str
    storage: Levels | None
    dtype: np.dtype = _F16


def estimated_params(config: ModelConfig, packings: tuple[Packing, ...], index: Iterable[str]) -> dict[str, Abstract]:
    """A module has the narrowest packing whose tensors the index lists. Without one, all of the layers' are packed."""
    listed, pieces = {*map(names.plain_name, index)}, names.pieces_by_path(config)
    narrowest_first = sorted(packings, key=lambda packing: (packing.bits, -len(_needed(packing))))

    def expected(path: str, piece: names.Piece) -> Any:
        module = piece.tensor.removesuffix("weight")
        found = [each for each in narrowest_first if all(module + field.suffix in listed for field in _needed(each))]
        if not found and piece.tensor not in listed and piece.layer is not None:
            found = narrowest_first
        stays_quantized = is_matrix(path) and found and not found[0].reordered
        return ExpectedTensor(piece.tensor, _levels(found[0], piece.tensor_shape[-1]) if stays_quantized else None)

    tensors = {piece.tensor: expected(path, piece) for path in pieces for piece in pieces[path]}
    return Stacks(tensors, pieces, shapes_by_path(config)).params


def _needed(packing: Packing) -> list[Any]:
    layout = layout_of(packing)
    return [*filter(None, (layout.levels, layout.scales, layout.factor, layout.divisor))]


def _levels(packing: Packing, columns: int) -> Levels:
    """The types of scales and offsets are those that are usual."""
    offsets = _F32 if packing.zero_points else _F16
    group_size = math.gcd(packing.block[1] or columns, columns)
    scales = _F32 if packing.format == "fp8" else _F16
    return Levels(packing.levels, group_size, scales, offsets if packing.levels == "int4" else None)
