"""Which of a checkpoint's tensors make up quantized matrices, and in which packing."""

import dataclasses
import warnings
from collections.abc import Mapping

from qwen3_jax.checkpoint.safetensors.quantized.formats import layout_of
from qwen3_jax.checkpoint.safetensors.quantized.packed import PackedMatrix
from qwen3_jax.checkpoint.tensors.reader import MISMATCH_ADVICE
from qwen3_jax.checkpoint.tensors.stored_weight import StoredWeight
from qwen3_jax.checkpoint.tensors.tensor_file import FLOAT_CODES, StoredTensor
from qwen3_jax.config import Packing
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.model.parameters import names

_FOR_ACTIVATIONS = tuple(
    f".{of}_{kind}" for of in ("input", "k", "v") for kind in ("scale", "global_scale", "zero_point")
)


def with_packed_matrices(
    tensors: Mapping[str, StoredTensor], pieces: Mapping[str, list[names.Piece]], packings: tuple[Packing, ...]
) -> dict[str, StoredWeight]:
    """A checkpoint's tensors by name, with those of each quantized matrix as one, under the name of its weight."""
    found: dict[str, StoredWeight] = dict(tensors)
    if not packings:
        return found
    shapes = {piece.tensor: piece.tensor_shape for path in pieces for piece in pieces[path]}
    for name, shape in shapes.items():
        module = name.removesuffix(".weight")
        if len(shape) != 2 or not (matrix := _find(module, shape, packings, tensors)):
            continue
        for suffix in matrix.tensors:
            del found[f"{module}.{suffix}"]
        found[name] = matrix
        # AutoGPTQ gives every matrix a bias, of zeros if it had none.
        bias = tensors.get(f"{module}.bias") if f"{module}.bias" not in shapes else None
        if bias and bias.shape == shape[:1] and not bias.read_rows(0, shape[0]).any():
            del found[f"{module}.bias"]
    if any(packing.rounds_activations for packing in packings):
        warnings.warn("config.json asks to quantize activations or the cache, and neither is done here", stacklevel=2)
        return {name: tensor for name, tensor in found.items() if not name.endswith(_FOR_ACTIVATIONS)}
    return found


def _find(
    module: str, shape: tuple[int, ...], packings: tuple[Packing, ...], tensors: Mapping[str, StoredTensor]
) -> PackedMatrix | None:
    """A module's matrix, in the packing that its tensors fit; None if it was left unquantized, or is absent."""
    suffixes = [*(field.suffix for packing in packings for field in layout_of(packing).fields), "weight"]
    own = {suffix: _as_table(tensor) for suffix in suffixes if (tensor := tensors.get(f"{module}.{suffix}"))}
    if all(suffix == "weight" and tensor.dtype_code in FLOAT_CODES for suffix, tensor in own.items()):
        return None
    candidates = [PackedMatrix(module, shape, packing, own) for packing in packings]
    matrix, faults = min(((each, list(each.faults())) for each in candidates), key=lambda pair: len(pair[1]))
    if faults:
        raise Qwen3Error(f"{faults[0]}. {MISMATCH_ADVICE}, and that no shard is missing")
    return matrix


def _as_table(tensor: StoredTensor) -> StoredTensor:
    """The one scale of a whole matrix is stored with one axis, or none."""
    return dataclasses.replace(tensor, shape=(1, 1)) if tensor.shape in ((), (1,)) else tensor
