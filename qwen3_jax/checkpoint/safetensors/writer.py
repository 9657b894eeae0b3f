"""Our stacked parameters as the safetensors files that transformers loads."""

import functools
import json
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from pallas_kernels.common.matrix import Matrix
from qwen3_jax.checkpoint import layout
from qwen3_jax.checkpoint.safetensors.quantized.export import as_tensors, warn_of_experts
from qwen3_jax.checkpoint.tensors.lazy_params import LazyParams
from qwen3_jax.checkpoint.tensors.reader import Advance
from qwen3_jax.config import ModelConfig, Packing, quantization_fields
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.files import read_json_object
from qwen3_jax.model.parameters import names
from qwen3_jax.model.parameters.mtp import mtp_pieces
from qwen3_jax.model.parameters.paths import tree_bytes

# The library writes a file from tensors that are all in memory, so this is also the memory that writing takes.
SHARD_BYTES = 2_000_000_000

_Group = list[tuple[Callable[[], Any], list[names.Piece]]]
"""What fetches a parameter, or one layer of it, and its pieces. Those that share a tensor, as a fused gate and up do,
must be written together."""


def write_safetensors(weights: LazyParams, folder: Path, advance: Advance) -> None:
    """The folder already has its config, but for how quantized matrices are packed, which only their values tell."""
    shards = _split(weights, names.pieces_by_path(weights.config))
    if weights.mtp_head:
        shards += _split(weights.mtp_head, mtp_pieces(weights.mtp_head.config))

    index: dict[str, str] = {}
    packings: dict[str, Packing] = {}
    # transformers ties a head to the embedding's levels, but not to its scales.
    ties_levels = weights.config.tied_head and isinstance(weights.params["embedding"], Matrix)
    repeats_head, total = weights.repeats_tied_head or ties_levels, 0
    for number, shard in enumerate(shards, 1):
        file_name = layout.SINGLE_FILE if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        unfused: dict[str, Any] = {}
        for group in shard:
            unfused |= _unfuse([(jax.tree.map(np.asarray, fetch()), pieces) for fetch, pieces in group])
        size = tree_bytes(unfused)
        if repeats_head and names.EMBEDDING in unfused:
            unfused[names.HEAD] = unfused[names.EMBEDDING]
        tensors = _stored_tensors(weights.config, unfused, packings)
        write_file(tensors, folder / file_name)
        index |= dict.fromkeys(tensors, file_name)
        total += sum(tensor.nbytes for tensor in tensors.values())
        advance(size)
    if len(shards) > 1:
        fields = {"metadata": {"total_size": total}, "weight_map": dict(sorted(index.items()))}
        _write_json(fields, folder / layout.SHARD_INDEX)
    if packings:
        warn_of_experts(packings)
        modules = (names.plain_name(name).removesuffix(".weight") for name in index if name.endswith(".weight"))
        plain = [module for module in modules if module not in packings]
        config, fields = folder / layout.CONFIG, quantization_fields(packings, plain)
        _write_json(read_json_object(config) | {"quantization_config": fields}, config)


def _split(weights: LazyParams, pieces_by_path: dict[str, list[names.Piece]]) -> list[list[_Group]]:
    units: dict[tuple[str, int | None], list[names.Piece]] = {}
    for path, pieces in names.pieces_in_parts(pieces_by_path, weights.params).items():
        for piece in pieces:
            units.setdefault((path, piece.layer), []).append(piece)
    groups: dict[str, list[tuple[str, int | None]]] = {}
    for unit in sorted(units, key=lambda unit: -1 if unit[1] is None else unit[1]):
        groups.setdefault(units[unit][0].tensor, []).append(unit)

    shards: list[list[_Group]] = []
    sizes, stacks, room = weights.sizes, weights.stacks, 0
    for group in groups.values():
        size = sum(sizes[path] // (1 if layer is None else stacks[path].shape[0]) for path, layer in group)
        if size > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append([(functools.partial(weights.fetch, *unit), units[unit]) for unit in group])
        room -= size
    return shards


def _unfuse(params: list[tuple[Any, list[names.Piece]]]) -> dict[str, Any]:
    """transformers' weights by name, each an array or a `Matrix`."""
    runs: dict[str, dict[int, Any]] = {}
    for param, pieces in params:
        for piece in pieces:
            rows = slice(piece.param_start, piece.param_start + piece.rows)
            run = jax.tree.map(operator.itemgetter(rows if piece.expert is None else (piece.expert, rows)), param)
            shaped = run if isinstance(run, Matrix) else run.reshape(-1, *piece.tensor_shape[1:])
            runs.setdefault(piece.tensor, {})[piece.tensor_start] = shaped
    return {name: _joined(name, [rows[at] for at in sorted(rows)]) for name, rows in runs.items()}


def _joined(name: str, runs: list[Any]) -> Any:
    forms = [jax.tree.map(lambda array: (array.shape[1:], array.dtype), run) for run in runs]
    if any(isinstance(run, Matrix) for run in runs) and any(form != forms[0] for form in forms):
        raise Qwen3Error(f"{name} is one tensor, but its parts are not quantized alike. Save with to='orbax'")
    return jax.tree.map(lambda *rows: np.ascontiguousarray(rows[0] if len(rows) == 1 else np.concatenate(rows)), *runs)


def _stored_tensors(config: ModelConfig, weights: dict[str, Any], packings: dict[str, Packing]) -> dict[str, Any]:
    """Under the names that the file has. Empties `weights`, to free them, and adds to `packings`."""
    # transformers looks for a `weight` in these modules, which packing in words renames.
    in_bytes = (names.EMBEDDING, names.HEAD) if config.tied_head else (names.EMBEDDING,)
    tensors: dict[str, np.ndarray] = {}
    for name in list(weights):
        stored, weight = names.stored_name(config, name), weights.pop(name)
        if isinstance(weight, Matrix):
            packing, parts = as_tensors(stored.removesuffix(".weight"), weight, in_words=name not in in_bytes)
            packings[name.removesuffix(".weight")] = packing
            tensors |= parts
        else:
            tensors[stored] = weight
    return tensors


def _write_json(fields: dict[str, Any], path: Path) -> None:
    path.write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")


def write_file(tensors: dict[str, np.ndarray], path: Path) -> None:
    # The library makes its file private; this gives it the permissions of any other new file.
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(mode)
