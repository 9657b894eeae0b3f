"""Finding an adapter, and reading it against a model's config."""

import dataclasses
import itertools
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from qwen3_jax.checkpoint import layout
from qwen3_jax.checkpoint.locate import hub, unsupported_formats
from qwen3_jax.checkpoint.locate.source import Location, Source, find
from qwen3_jax.checkpoint.peft.settings import EMBEDDING_MODULE, PREFIX, AdapterSettings, factor_names, read_settings
from qwen3_jax.checkpoint.tensors.tensor_file import FLOAT_CODES, StoredTensor, list_tensors
from qwen3_jax.config import ModelConfig
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.model import Decoder, Lora, vocab_size
from qwen3_jax.model.parameters import names
from qwen3_jax.model.parameters.lora import (
    ANOTHER_BASE,
    NOT_FINITE,
    VOCABULARY,
    LoraFactors,
    LoraModule,
    adaptable_modules,
    has_one_matrix,
    resized,
    tensor_places,
)
from qwen3_jax.weights.adapt import ALL_LINEAR, beside

# What PEFT calls a module's own tensors, when it has wrapped the module.
_WRAPPED = re.compile(r"\.(base_layer|modules_to_save)(?=\.(weight|bias)$)")


@dataclasses.dataclass(frozen=True)
class Adapter:
    location: Location
    settings: AdapterSettings
    _loras: dict[ModelConfig, Lora] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    def read(self, config: ModelConfig, progress: bool) -> Lora:
        """On the host, in float32."""
        if config not in self._loras:
            self._loras[config] = self._read(config, progress)
        return self._loras[config]

    def _read(self, config: ModelConfig, progress: bool) -> Lora:
        file = self._weights_file(progress)
        before = file.stat()
        lora = self._matched(file, config)
        # A trainer may save meanwhile, and each tensor is read by itself.
        after, settings = file.stat(), read_settings(file.with_name(layout.ADAPTER_CONFIG))
        if (before.st_ino, before.st_mtime_ns, self.settings) != (after.st_ino, after.st_mtime_ns, settings):
            raise Qwen3Error(f"the adapter in {self.location.name} was replaced while it was being read. Load it again")
        return lora

    def _tensors(self, file: Path, config: ModelConfig) -> dict[str, StoredTensor]:
        """By the model's names. A module that is saved whole may come with its original, which PEFT does not use."""
        stored = {tensor.name.removeprefix(PREFIX): tensor for tensor in list_tensors(file)}
        named = {names.plain_name(_WRAPPED.sub("", name)): tensor for name, tensor in sorted(stored.items())}
        tensors = {n: t for n, t in named.items() if not n.startswith(names.NOT_TEXT) and ".original_module." not in n}
        # PEFT writes into the one matrix of a tied model, unless it has made a copy to train.
        for name, other in itertools.permutations(VOCABULARY.values()):
            is_copy = self.settings.saves(name) and not self.settings.ensure_weight_tying
            if config.tied_head and name in tensors and not is_copy:
                tensors.setdefault(other, tensors[name])
        return tensors

    def _matched(self, file: Path, config: ModelConfig) -> Lora:
        tensors = self._tensors(file, config)
        config = resized(config, {name: tensor.shape for name, tensor in tensors.items()})
        # Patterns are written for the names that the model had in training.
        layers = next((each.name.partition("layers.")[0] for each in tensors.values() if "layers." in each.name), None)
        stem = "model." if layers is None else layers.removeprefix(PREFIX)
        found: dict[str, list[tuple[int, np.ndarray, np.ndarray, float]]] = {}
        vocabulary = {LoraModule(0, name): tensor_places(config).get(tensor) for name, tensor in VOCABULARY.items()}
        for module, place in (adaptable_modules(config) | vocabulary).items():
            own_name, (a_name, b_name) = re.sub(r"^model\.", lambda _: stem, str(module)), factor_names(module)
            if place and self._adapts(module, own_name, is_stored=a_name in tensors):
                (rank, alpha), (outputs, inputs) = self.settings.rank_and_alpha(own_name), place.shape
                turn = -1 if module.name == EMBEDDING_MODULE else 1
                a = self._take(tensors, a_name, (rank, inputs)[::turn]).transpose((0, 1)[::turn])
                b = self._take(tensors, b_name, (outputs, rank)[::turn]).transpose((0, 1)[::turn])
                found.setdefault(module.name, []).append((module.layer, a, b, alpha))
        replaced = {
            name: self._take(tensors, name, place.shape)
            for name, place in tensor_places(config).items()
            if name in tensors and self._is_whole(tensors[name], name)
        }
        if unused := next(iter(tensors.values()), None):
            raise Qwen3Error(f"{unused} has no place in this model. {_why_not(unused)}")
        if not found and not replaced:
            raise Qwen3Error(f"the adapter in {self.location.folder} changes nothing of this model. {ANOTHER_BASE}")
        factors = {name: _stacked(*zip(*each, strict=True)) for name, each in found.items()}
        is_one_matrix = has_one_matrix(factors, config) and names.HEAD in replaced
        if is_one_matrix and np.array_equal(replaced[names.HEAD], replaced.get(names.EMBEDDING, ())):
            del replaced[names.HEAD]  # Training would otherwise part them, which PEFT cannot load.
        return Lora(factors, replaced, self.settings.use_rslora)

    def _adapts(self, module: LoraModule, own_name: str, is_stored: bool) -> bool:
        if module.name in VOCABULARY:  # "all-linear" leaves these out, and tying adds one without naming it.
            named = self.settings.adapts(own_name) and str(self.settings.target_modules).lower() != ALL_LINEAR
            return named or (is_stored and self.settings.ensure_weight_tying)
        # Only older versions of transformers have a router that PEFT takes for a linear module.
        return (is_stored or not module.is_router) and self.settings.adapts(own_name)

    def _weights_file(self, progress: bool) -> Path:
        location, file = self.location, self.location.folder / layout.ADAPTER_WEIGHTS
        if location.hub_id and not file.exists():
            hub.download_files(location.hub_id, location.folder.name, [file.name], progress)
        if not file.exists():
            unsupported_formats.refuse(
                location.name, [name for name in location.file_names() if name.startswith("adapter")]
            )
            raise Qwen3Error(f"{location.name} has {layout.ADAPTER_CONFIG}, but {file.name} is missing")
        return file

    def _is_whole(self, tensor: StoredTensor, name: str) -> bool:
        """PEFT may store the embedding and the head without being asked to."""
        return name in (*VOCABULARY.values(), "lm_head.bias") or self.settings.saves(tensor.name)

    def _take(self, tensors: dict[str, StoredTensor], name: str, shape: tuple[int, ...]) -> Any:
        if (tensor := tensors.pop(name, None)) is None:
            raise Qwen3Error(
                f"{self.location.folder / layout.ADAPTER_WEIGHTS} lacks the tensor {PREFIX}{name}, which "
                f"{layout.ADAPTER_CONFIG} calls for in this model. {ANOTHER_BASE}"
            )
        if tensor.shape != shape:
            raise Qwen3Error(
                f"{tensor} has the shape {list(tensor.shape)}, but this model and {layout.ADAPTER_CONFIG} call for "
                f"{list(shape)}. {ANOTHER_BASE}"
            )
        if tensor.dtype_code not in FLOAT_CODES:
            raise Qwen3Error(f"{tensor} has the type {tensor.dtype_code}. Save the adapter in 16 or 32 bits")
        values = tensor.read_rows(0, shape[0]).astype(np.float32, copy=False)
        if not np.isfinite(values).all():
            raise Qwen3Error(f"{tensor} {NOT_FINITE}")
        return values


def load_lora(folder: Source, model: Decoder, *, revision: str | None = None) -> Lora:
    """The adapter in a folder or hub repository that PEFT or `save_lora` wrote, checked against the model."""
    vocab_size(model)
    return beside(model, find_adapter(folder, revision).read(model.config, progress=True))


def find_adapter(source: Source, revision: str | None = None) -> Adapter:
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        advice = ". To apply one that is in memory, use model.with_lora" if isinstance(source, Lora) else ""
        raise Qwen3Error(f"the adapter must be a folder or a hub id, got {source!r:.80}{advice}")
    return open_adapter(find(source, revision, needs=layout.ADAPTER_CONFIG))


def open_adapter(location: Location) -> Adapter:
    return Adapter(location, read_settings(location.folder / layout.ADAPTER_CONFIG))


def _stacked(
    layers: tuple[int, ...], a: tuple[np.ndarray, ...], b: tuple[np.ndarray, ...], alphas: tuple[float, ...]
) -> LoraFactors:
    ranks = tuple(map(len, a))

    def padded(factors: tuple[np.ndarray, ...]) -> Any:
        return np.stack([np.pad(factor, [(0, max(ranks) - len(factor)), (0, 0)]) for factor in factors])

    return LoraFactors(padded(a), padded(tuple(factor.T for factor in b)).mT, layers, ranks, alphas)


def _why_not(tensor: StoredTensor) -> str:
    if tensor.name.endswith(".bias"):
        return f"Biases are read only as part of modules_to_save. {ANOTHER_BASE}"
    if ".experts." in tensor.name:
        return "LoRA on routed experts is not implemented. Merge it with PEFT's merge_and_unload(), and load the result"
    return f"{ANOTHER_BASE}, and that {layout.ADAPTER_CONFIG} names its module"
