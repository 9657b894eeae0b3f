"""A Hugging Face folder's tensors, under the names that transformers gives them when it stores them one by one."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from pathlib import Path

from qwen3_jax.checkpoint.locate import shards, unsupported_formats
from qwen3_jax.checkpoint.safetensors.quantized.finding import with_packed_matrices
from qwen3_jax.checkpoint.tensors.named_reader import ModelReader, NamedReader, NamedTensors, Pieces
from qwen3_jax.checkpoint.tensors.reader import NoDraft
from qwen3_jax.checkpoint.tensors.tensor_file import StoredTensor, list_tensors
from qwen3_jax.config import MAX_EXPERTS, ModelConfig, Packing
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.model.parameters import names

_STACKED_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class SafetensorsReader(ModelReader):
    def __init__(self, folder: Path, config: ModelConfig, packings: tuple[Packing, ...]) -> None:
        # A tied model may store a head all the same.
        pieces = names.pieces_by_path(dataclasses.replace(config, tied_head=False)) if packings else {}
        super().__init__(_find(folder, lambda name: not name.startswith(names.NOT_TEXT), pieces, packings), config)


class DraftReader(NamedReader):
    """Of a draft that is no whole model, from the tensors that are `is_own`."""

    def __init__(
        self,
        folder: Path,
        config: ModelConfig,
        packings: tuple[Packing, ...],
        is_own: Callable[[str], bool],
        pieces: Pieces,
        shapes: dict[str, tuple[int, ...]],
    ) -> None:
        if not (found := _find(folder, is_own, pieces, packings)).tensors:
            raise NoDraft(f"{found.place} has none of the draft's tensors")
        super().__init__(found, config, pieces, shapes)


def _find(
    folder: Path, is_wanted: Callable[[str], bool], pieces: Pieces, packings: tuple[Packing, ...]
) -> NamedTensors:
    # A snapshot's link whose target is gone counts as a missing file.
    files = shards.choose_shards(folder, (path.name for path in folder.iterdir() if path.exists()))
    stored = _tensors_by_name([folder / name for name in files], is_wanted)
    unsupported_formats.refuse_mlx(stored.values())
    place = folder / files[0] if len(files) == 1 else folder
    return NamedTensors(place, with_packed_matrices(stored, pieces, packings))


def _tensors_by_name(files: list[Path], is_wanted: Callable[[str], bool]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for tensor in (tensor for file in files for tensor in list_tensors(file)):
        if not is_wanted(tensor.name):
            continue
        for part in _by_expert(tensor):
            if (name := names.plain_name(part.name)) in tensors:
                raise Qwen3Error(f"{part} is also in {tensors[name].file.name}. Move the file that is out of date away")
            tensors[name] = part
    return tensors


def _by_expert(tensor: StoredTensor) -> list[StoredTensor]:
    """Some checkpoints stack a layer's experts. The parts of such a tensor are those that others store one by one."""
    mlp, _, rest = tensor.name.partition(".mlp.")
    kind, _, leaf = rest.partition(".")
    if kind == "experts" and leaf in _STACKED_EXPERTS:
        parts = [f"{part}.weight" for part in _STACKED_EXPERTS[leaf]]
    else:
        parts = [leaf] if kind == "switch_mlp" else []  # MLX's.
    if not parts or len(tensor.shape) != 3:
        return [tensor]
    experts, rows, columns = tensor.shape
    if not 0 < experts <= MAX_EXPERTS or rows % len(parts):
        return [tensor]
    shape = (rows // len(parts), columns)
    size = math.prod(shape) * tensor.dtype.itemsize
    return [
        dataclasses.replace(
            tensor, name=f"{mlp}.mlp.experts.{expert}.{part}", shape=shape, offset=tensor.offset + i * size
        )
        for i, (expert, part) in enumerate(itertools.product(range(experts), parts))
    ]
