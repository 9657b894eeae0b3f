"""Our stacked parameters as the safetensors files that transformers loads."""

import json
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from qwen3_jax.checkpoint import layout, names
from qwen3_jax.checkpoint.lazy_params import LazyParams
from qwen3_jax.checkpoint.reader import Advance
from qwen3_jax.model.params import shapes_by_path

# The library writes a file from tensors that are all in memory, so this is also the memory that writing takes.
SHARD_BYTES = 2_000_000_000

_Unit = tuple[str, int | None]
"""A parameter's path, and its layer if it is stacked."""


def write_safetensors(weights: LazyParams, folder: Path, advance: Advance) -> None:
    units: dict[_Unit, list[names.Piece]] = {}
    for path, pieces in names.pieces_by_path(weights.config).items():
        for piece in pieces:
            units.setdefault((path, piece.layer), []).append(piece)
    # Units that share a tensor, as a fused gate and up do, must be written together.
    groups: dict[str, list[_Unit]] = {}
    for unit in sorted(units, key=lambda unit: -1 if unit[1] is None else unit[1]):
        groups.setdefault(units[unit][0].tensor, []).append(unit)
    shards = _split(weights, list(groups.values()))

    index: dict[str, str] = {}
    total = 0
    for number, shard in enumerate(shards, 1):
        file_name = layout.SINGLE_FILE if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors: dict[str, np.ndarray] = {}
        for group in shard:
            tensors |= _unfuse([(np.asarray(weights.fetch(*unit)), units[unit]) for unit in group])
        size = sum(tensor.nbytes for tensor in tensors.values())
        if weights.repeats_tied_head and names.EMBEDDING in tensors:
            tensors[names.HEAD] = tensors[names.EMBEDDING]
        tensors = {names.stored_name(weights.config, name): tensor for name, tensor in tensors.items()}
        _write_file(tensors, folder / file_name)
        index |= dict.fromkeys(tensors, file_name)
        total += sum(tensor.nbytes for tensor in tensors.values())
        advance(size)
    if len(shards) > 1:
        fields = {"metadata": {"total_size": total}, "weight_map": dict(sorted(index.items()))}
        (folder / layout.SHARD_INDEX).write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")


def _split(weights: LazyParams, groups: list[list[_Unit]]) -> list[list[list[_Unit]]]:
    shards: list[list[list[_Unit]]] = []
    sizes, shapes, room = weights.sizes, shapes_by_path(weights.config), 0
    for group in groups:
        size = sum(sizes[path] // (1 if layer is None else shapes[path][0]) for path, layer in group)
        if size > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(group)
        room -= size
    return shards


def _unfuse(params: list[tuple[np.ndarray, list[names.Piece]]]) -> dict[str, np.ndarray]:
    runs: dict[str, dict[int, np.ndarray]] = {}
    for param, pieces in params:
        for piece in pieces:
            rows = (param if piece.expert is None else param[piece.expert])[piece.param_start :][: piece.rows]
            runs.setdefault(piece.tensor, {})[piece.tensor_start] = rows.reshape(-1, *piece.tensor_shape[1:])
    return {
        name: np.ascontiguousarray(rows[0] if len(rows) == 1 else np.concatenate([rows[at] for at in sorted(rows)]))
        for name, rows in runs.items()
    }


def _write_file(tensors: dict[str, np.ndarray], path: Path) -> None:
    # The library makes its file private; this gives it the permissions of any other new file.
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(mode)
