"""An adapter as the two files that PEFT loads."""

import json
import os
import statistics
from pathlib import Path
from typing import Any

import jax
import numpy as np

from qwen3_jax.checkpoint import layout
from qwen3_jax.checkpoint.commit import atomic
from qwen3_jax.checkpoint.commit.destination import explained, resolve_destination
from qwen3_jax.checkpoint.commit.hosts import on_first_process
from qwen3_jax.checkpoint.locate.source import Source
from qwen3_jax.checkpoint.peft.settings import EMBEDDING_MODULE, PREFIX, UNFINISHED, factor_names
from qwen3_jax.checkpoint.safetensors.writer import write_file
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.interrupts import uninterrupted
from qwen3_jax.model.parameters.lora import Lora, LoraModule, check_finite, check_lora

_LOCK = ".adapter.lock"


def save_lora(
    lora: Lora, folder: str | os.PathLike[str], *, base: Source | None = None, overwrite: bool = False
) -> Path:
    """Writes PEFT's two files, and leaves the folder's other files alone; returns the folder.

    Processes that write to one folder take turns.
    `base` is the hub id or path of the model that it adapts. With it, the adapter's folder can be loaded by itself.
    """
    check_lora(lora)
    if not isinstance(base, str | os.PathLike | None):
        raise Qwen3Error(f"base must be a hub id or a folder, got {base!r:.80}")
    if any(isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(lora)):
        raise Qwen3Error("the adapter has shapes but no values; call save_lora outside jit, grad and eval_shape")
    check_finite(lora)
    destination = resolve_destination(folder)
    weights, config = destination / layout.ADAPTER_WEIGHTS, destination / layout.ADAPTER_CONFIG
    tensors, fields = _tensors(jax.device_get(lora)), _settings(lora, base)

    def write() -> None:
        with explained(destination):
            destination.mkdir(parents=True, exist_ok=True)
        with explained(destination), atomic.locked(destination / _LOCK, wait=True), uninterrupted():
            if not overwrite and (weights.exists() or config.exists()):
                raise Qwen3Error(f"{destination} already holds an adapter. To replace it, pass overwrite=True")
            with atomic.replaced_file(config) as new_config, atomic.replaced_file(weights) as new_weights:
                new_config.write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")
                write_file(tensors, new_weights)
                if config.exists() and config.read_bytes() != new_config.read_bytes():
                    # A kill between the two renames must not leave the new weights under the old rank and alpha.
                    with atomic.replaced_file(config) as placeholder:
                        placeholder.write_text(json.dumps({UNFINISHED: True}), encoding="utf-8")

    on_first_process(write, jax.process_count() > 1)
    return destination


def _tensors(lora: Lora) -> dict[str, np.ndarray]:
    tensors = {_wrapped_name(name, lora): tensor for name, tensor in lora.replaced.items()}
    for name, factors in lora.factors.items():
        for layer, rank, a, b in zip(factors.layers, factors.ranks, factors.a, factors.b, strict=True):
            stored = (a[:rank].T, b[:, :rank].T) if name == EMBEDDING_MODULE else (a[:rank], b[:, :rank])
            tensors |= zip(factor_names(LoraModule(layer, name)), stored, strict=True)
    return {PREFIX + name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}


def _wrapped_name(tensor: str, lora: Lora) -> str:
    """An embedding or a head may be both replaced and adapted."""
    module, _, leaf = tensor.rpartition(".")
    return f"{module}.base_layer.{leaf}" if module.removeprefix("model.") in lora.factors else tensor


def _settings(lora: Lora, base: Source | None) -> dict[str, Any]:
    ranks: dict[str, int] = {}
    alphas: dict[str, float] = {}
    for name, factors in lora.factors.items():
        modules = [str(LoraModule(layer, name)) for layer in factors.layers]
        ranks |= zip(modules, factors.ranks, strict=True)
        alphas |= zip(modules, (int(alpha) if alpha % 1 == 0 else alpha for alpha in factors.alphas), strict=True)
    if base and os.path.exists(path := os.path.expanduser(base)):
        base = os.path.abspath(path)
    rank, alpha = (statistics.mode(each.values()) if each else 8 for each in (ranks, alphas))
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base and os.fspath(base),
        "r": rank,
        "lora_alpha": alpha,
        "use_rslora": lora.rslora,
        "rank_pattern": {module: own for module, own in ranks.items() if own != rank},
        "alpha_pattern": {module: own for module, own in alphas.items() if own != alpha},
        "target_modules": list(ranks),
        "modules_to_save": sorted({tensor.rpartition(".")[0] for tensor in lora.replaced} - ranks.keys()) or None,
    }
