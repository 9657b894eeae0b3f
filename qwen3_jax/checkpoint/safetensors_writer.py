"""Our stacked parameters as the safetensors files that transformers loads."""

import json
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from qwen3_jax.checkpoint import layout, names
from qwen3_jax.checkpoint.reader import Advance
from qwen3_jax.checkpoint.weights import Weights

# The library writes a file from tensors that are all in memory, so this is also the memory that writing takes.
SHARD_BYTES = 2_000_000_000

_Unit = tuple[str, int | None]
"""A parameter's path, and its layer if it is stacked."""


def write_safetensors(weights: Weights, folder: Path, advance: Advance) -> None:
    units: dict[_Unit, list[names.Piece]] = {}
    for path, pieces in names.pieces_by_path(weights.config).items():
        for piece in pieces:
            units.setdefault((path, piece.layer), []).append(piece)
    shards = _split(weights, sorted(units, key=lambda unit: -1 if unit[1] is None else unit[1]))

    index: dict[str, str] = {}
    total = 0
    for number, shard in enumerate(shards, 1):
        file_name = layout.SINGLE_FILE if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors: dict[str, np.ndarray] = {}
        for unit in shard:
            tensors |= _unfuse(np.asarray(weights.fetch(*unit)), units[unit])
        size = sum(tensor.nbytes for tensor in tensors.values())
        if weights.repeats_tied_head and names.EMBEDDING in tensors:
            tensors[names.HEAD] = tensors[names.EMBEDDING]
        _write_file(tensors, folder / file_name)
        index |= dict.fromkeys(tensors, file_name)
        total += sum(tensor.nbytes for tensor in tensors.values())
        advance(size)
    if len(shards) > 1:
        fields = {"metadata": {"total_size": total}, "weight_map": dict(sorted(index.items()))}
        (folder / layout.SHARD_INDEX).write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")


def _split(weights: Weights, units: list[_Unit]) -> list[list[_Unit]]:
    shards: list[list[_Unit]] = []
    sizes, room = weights.sizes, 0
    for path, layer in units:
        size = sizes[path] // (1 if layer is None else weights.config.num_layers)
        if size > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append((path, layer))
        room -= size
    return shards


def _unfuse(param: np.ndarray, pieces: list[names.Piece]) -> dict[str, np.ndarray]:
    if len(pieces) == 1:
        return {pieces[0].tensor: np.ascontiguousarray(param)}
    runs: dict[str, list[np.ndarray]] = {}
    for piece in sorted(pieces, key=lambda piece: piece.tensor_start):
        runs.setdefault(piece.tensor, []).append(param[piece.param_start : piece.param_start + piece.rows])
    return {name: np.ascontiguousarray(np.concatenate(rows)) for name, rows in runs.items()}


def _write_file(tensors: dict[str, np.ndarray], path: Path) -> None:
    # The library makes its file private; this gives it the permissions of any other new file.
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(mode)
