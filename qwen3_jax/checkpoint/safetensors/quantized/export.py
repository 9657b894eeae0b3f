"""A quantized matrix as compressed-tensors stores it: exactly, or not at all."""

import warnings
from collections.abc import Mapping

import numpy as np

from pallas_kernels.common.matrix import Matrix, pack
from qwen3_jax.checkpoint.safetensors.quantized.formats import layout_of
from qwen3_jax.checkpoint.tensors.stacks import levels_of, unpair
from qwen3_jax.checkpoint.tensors.tensor_file import FP8
from qwen3_jax.config import Packing
from qwen3_jax.errors import Qwen3Error


def as_tensors(module: str, matrix: Matrix, *, in_words: bool) -> tuple[Packing, dict[str, np.ndarray]]:
    """The packing of one matrix on the host, and its tensors by name. Unless `in_words`, each level has a byte."""
    block = (1, None if matrix.groups == 1 else matrix.group_size)
    if matrix.fp4 or matrix.values.dtype.kind not in "iu":
        packing, levels, zeros = Packing("naive-quantized", 8, block, floats=True), _fp8_levels(module, matrix), None
    elif in_words:
        packing, levels, zeros = _in_words(module, matrix, block)
    else:
        packing, levels, zeros = _in_bytes(module, matrix, block)
    layout = layout_of(packing)
    size = np.array(matrix.shape, np.int64)
    tensors = {layout.levels: levels, layout.scales: matrix.scales, layout.zeros: zeros, layout.size: size}
    return packing, {f"{module}.{field.suffix}": np.ascontiguousarray(each) for field, each in tensors.items() if field}


def warn_of_experts(packings: Mapping[str, Packing]) -> None:
    """transformers reads experts with code of its own, which knows less than compressed-tensors does."""
    found = {packing for module, packing in packings.items() if ".experts." in module}
    if len(found) > 1 or any(packing.zero_points or (packing.floats and packing.block[1]) for packing in found):
        warnings.warn(
            "transformers 5.27 may not load these experts: it needs them all quantized alike, with no zero points, "
            "and in FP8 with one scale for each row. For transformers, save qj.dequantize(model)",
            stacklevel=2,
        )


def _in_words(module: str, matrix: Matrix, block: tuple[int, int | None]) -> tuple[Packing, np.ndarray, np.ndarray]:
    """Levels and zero points are unsigned there, and zero points are packed down each column."""
    values, bits = np.asarray(matrix.values), 8 // matrix.packing
    zeros = _zero_points(module, matrix, *((0, 15) if bits == 4 else (-128, 127))).T
    if bits == 4:
        symmetric, zeros = (zeros == 8).all(), pack(np.pad(zeros, ((0, 0), (0, zeros.shape[1] % 2))).view(np.uint8))
    else:
        symmetric, zeros, values = not zeros.any(), zeros.view(np.uint8) ^ 128, values.view(np.uint8) ^ 128
    return Packing("pack-quantized", bits, block, zero_points=not symmetric), _words(values), _words(zeros).T


def _in_bytes(module: str, matrix: Matrix, block: tuple[int, int | None]) -> tuple[Packing, np.ndarray, np.ndarray]:
    values, zeros = np.asarray(matrix.values), _zero_points(module, matrix, -128, 127)
    levels = unpair(values).view(np.int8) if matrix.packing == 2 else values
    return Packing("naive-quantized", 8, block, zero_points=bool(zeros.any())), levels, zeros


def _zero_points(module: str, matrix: Matrix, lowest: int, highest: int) -> np.ndarray:
    """For each group, the level that stands for a weight of 0."""
    scales = np.asarray(matrix.scales, np.float32)
    offsets = np.zeros_like(scales) if matrix.offsets is None else np.asarray(matrix.offsets, np.float32)
    # Any zero point suits a scale of 0, and the middle one keeps a matrix symmetric.
    middle = np.full_like(scales, (lowest + highest + 1) // 2)
    zeros = np.rint(np.divide(-offsets, scales, out=middle, where=scales != 0)).clip(lowest, highest)
    if not np.array_equal(-zeros * scales, offsets):
        raise _refusal(module, "offsets that are not a level times the scale")
    return zeros.astype(np.int8)


def _fp8_levels(module: str, matrix: Matrix) -> np.ndarray:
    """FP4's are among them. Casting a model's floats may have widened them."""
    values = levels_of(matrix)
    if matrix.offsets is not None and np.asarray(matrix.offsets).any():
        raise _refusal(module, "FP8 levels with offsets")
    if values.dtype != FP8 and not np.array_equal(values.astype(FP8).astype(values.dtype), values):
        raise _refusal(module, f"{values.dtype} levels that are not FP8's")
    return values.astype(FP8, copy=False)


def _words(rows: np.ndarray) -> np.ndarray:
    """Rows of bytes, padded to whole 32-bit words."""
    return np.ascontiguousarray(np.pad(rows, ((0, 0), (0, -rows.shape[1] % 4)))).view(np.int32)


def _refusal(module: str, found: str) -> Qwen3Error:
    return Qwen3Error(
        f"{module} has {found}, which compressed-tensors' form cannot hold exactly. "
        "Use to='orbax', or save qj.dequantize(model)"
    )
