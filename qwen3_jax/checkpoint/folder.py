"""A checkpoint that has been found, in either format: first its config, then its weights."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from qwen3_jax.checkpoint import hub, layout, shards
from qwen3_jax.checkpoint.manifest import Manifest, read_manifest
from qwen3_jax.checkpoint.quantizing_reader import quantizing
from qwen3_jax.checkpoint.reader import Reader
from qwen3_jax.checkpoint.safetensors_reader import SafetensorsReader
from qwen3_jax.checkpoint.source import Location, Source, find
from qwen3_jax.config import ModelConfig, RopeScaling, read_config, read_packings
from qwen3_jax.files import read_json_object
from qwen3_jax.model.params import Abstract, abstract_by_path, in_dtype
from qwen3_jax.quantization.scheme import Scheme, quantized_as


@dataclasses.dataclass(frozen=True, kw_only=True)
class Checkpoint(Location):
    config: ModelConfig
    config_fields: dict[str, Any]
    manifest: Manifest | None

    @property
    def quantized(self) -> str | None:
        """The levels that most weights have, for a checkpoint that stays quantized."""
        if self.manifest:
            return self.manifest.quantized
        return next((each.levels for each in read_packings(self.config_fields) if each.format != "fp8"), None)

    def expected_params(self, dtype: np.dtype) -> dict[str, Abstract]:
        """By path, as far as they can be told without a download."""
        plain = abstract_by_path(self.config, dtype)
        if self.quantized is None:
            return plain
        try:
            stored = in_dtype(self._reader().stored_params(), dtype)
        except shards.MissingWeights:
            return quantized_as(Scheme(self.quantized), plain)
        return {path: stored[path] for path in plain}

    def open_weights(self, progress: bool, scheme: Scheme | None = None) -> Reader:
        """Downloads what a hub snapshot still lacks, and checks the weights against the config without reading them.

        With a `scheme`, they are quantized as they are read.
        """
        try:
            return self._reader(scheme)
        except shards.MissingWeights:
            if self.hub_id is None:
                raise
        commit = self.folder.name
        if self.manifest:
            files = [f"{layout.ORBAX_WEIGHTS}/*"]
        else:
            files = shards.choose_shards(self.folder, hub.file_names(self.hub_id, commit))
        hub.download_files(self.hub_id, commit, files, progress)
        return self._reader(scheme)

    def _reader(self, scheme: Scheme | None = None) -> Reader:
        if self.manifest is None:
            packings, keep_fp8 = read_packings(self.config_fields), scheme is not None and scheme.name == "fp8"
            return quantizing(SafetensorsReader(self.folder, self.config, packings, keep_fp8), scheme)
        from qwen3_jax.checkpoint.orbax_reader import OrbaxReader  # Spares other loads the import of TensorStore.

        return quantizing(OrbaxReader(self.folder, self.config, self.manifest), scheme)


def open_checkpoint(
    source: Source, revision: str | None, rope_scaling: RopeScaling | Mapping[str, Any] | None = None
) -> Checkpoint:
    location = find(source, revision)
    # First, as a newer format may have a config that this release cannot read.
    manifest = read_manifest(location.folder)
    path = location.folder / layout.CONFIG
    config = read_config(path, rope_scaling)
    return Checkpoint(**vars(location), config=config, config_fields=read_json_object(path), manifest=manifest)
