"""A checkpoint that has been found, in any format: first its config, then its weights."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from qwen3_jax.checkpoint import layout
from qwen3_jax.checkpoint.companions import Companions, find_companions
from qwen3_jax.checkpoint.locate import shards, unsupported_formats
from qwen3_jax.checkpoint.locate.source import Location, Source, find, is_gguf
from qwen3_jax.checkpoint.orbax.manifest import Manifest, read_manifest
from qwen3_jax.checkpoint.peft import Adapter, find_adapter, open_adapter
from qwen3_jax.checkpoint.safetensors.quantized.estimate import estimated_params
from qwen3_jax.checkpoint.safetensors.reader import DraftReader, SafetensorsReader
from qwen3_jax.checkpoint.tensors.named_reader import ModelReader, NamedReader, lacks_head
from qwen3_jax.checkpoint.tensors.quantizing_reader import QuantizingReader
from qwen3_jax.checkpoint.tensors.reader import NoDraft, Reader, params_in
from qwen3_jax.config import ModelConfig, RopeScaling, read_config, read_packings
from qwen3_jax.config.architectures import ARCHITECTURES
from qwen3_jax.config.drafts import is_dflash
from qwen3_jax.config.quantization import modelopt_fields
from qwen3_jax.dtypes import FLOATS
from qwen3_jax.errors import Qwen3Error, prefixed
from qwen3_jax.files import read_json_object
from qwen3_jax.model.parameters import names
from qwen3_jax.model.parameters.mtp import mtp_config, mtp_pieces, mtp_shapes
from qwen3_jax.model.parameters.paths import Abstract, abstract_by_path, in_dtype, narrowed
from qwen3_jax.quantization.scheme import Scheme, commonest_levels, optional_scheme, quantized_as

if TYPE_CHECKING:
    from qwen3_jax.checkpoint.gguf.files import GgufLocation


@dataclasses.dataclass(frozen=True, kw_only=True)
class Checkpoint(Location):
    config: ModelConfig
    config_fields: dict[str, Any]
    manifest: Manifest | None
    adapter: Adapter | None
    gguf: "GgufLocation | None"

    @property
    def name(self) -> str:
        return self.gguf.name if self.gguf else super().name

    @property
    def companions(self) -> Companions:
        own = self.gguf or Location(self.folder, self.hub_id, self.unfetched)  # An `LLM` keeps it, and needs no reader.
        return find_companions(own, self.adapter.location if self.adapter else None)

    @property
    def quantized(self) -> str | None:
        """The levels that most of the layers' weights have, for a checkpoint that stays quantized."""
        if self.manifest:
            return self.manifest.quantized
        if self.gguf:
            return commonest_levels(self._as_stored.stored_params())
        levels = [each.levels for each in read_packings(self.config_fields)]
        return min(levels, key=lambda name: name[-1], default=None)  # An embedding in 8 bits may come first.

    def with_head_as_stored(self) -> "Checkpoint":
        """Only the tensors tell whether there is a head, and whether it is tied. Before a download, their index may."""
        try:
            config = self._as_stored.config
        except shards.MissingWeights:
            config, index = self.config, shards.read_index(self.folder)
            if index and lacks_head(config, index):
                config = dataclasses.replace(config, has_head=False)
        return self if config == self.config else dataclasses.replace(self, config=config)

    def expected_params(self, dtype: np.dtype, keep_16_bits: bool = False) -> dict[str, Abstract]:
        """By path, as far as they can be told without a download."""
        plain = abstract_by_path(self.config, dtype)
        if (self.gguf or self.quantized) and not self.is_estimated:
            stored = params_in(self._as_stored, dtype, keep_16_bits)
            return {path: stored.get(path, plain[path]) for path in plain}
        if packings := read_packings(self.config_fields):
            return in_dtype(estimated_params(self.config, packings, shards.read_index(self.folder)), dtype)
        declared = self.config_fields.get("dtype") or self.config_fields.get("torch_dtype") or "bfloat16"
        if keep_16_bits and declared in FLOATS:
            plain = narrowed(plain, lambda _: declared)
        return quantized_as(optional_scheme("int4" if self.quantized == "fp4" else self.quantized), plain)

    @property
    def is_estimated(self) -> bool:
        """Whether `expected_params` may be off, as only a quantized checkpoint's tensors tell their types."""
        try:
            if self.quantized:
                self._reader(None)
        except shards.MissingWeights:
            return True
        return False

    def open_weights(self, progress: bool, scheme: Scheme | None = None) -> Reader:
        """Downloads what a hub snapshot still lacks, and checks the weights against the config without reading them.

        With a `scheme`, they are quantized as they are read.
        """
        return self.open_or_download(lambda: self._reader(scheme), progress)

    def open_or_download(self, open_reader: Callable[[], Reader], progress: bool) -> Reader:
        reader = super().open_or_download(open_reader, progress)
        if self.gguf:  # Its headers have been enough to make the reader.
            self.gguf.download_weights(progress)
        return reader

    @property
    def may_have_mtp_head(self) -> bool:
        """As far as can be told without a download."""
        if self.gguf:
            return bool(self.config.delta_net and self.config_fields.get("mtp_num_hidden_layers"))
        return self.manifest.has_mtp_head if self.manifest else ARCHITECTURES[self.config.architecture].hybrid

    def open_mtp_head(self, progress: bool) -> Reader | None:
        """As `open_weights`, by the paths of `mtp_shapes`. None if the checkpoint has no such head."""
        try:
            return self.open_or_download(self._mtp_reader, progress) if self.may_have_mtp_head else None
        except NoDraft:
            return None

    def _mtp_reader(self) -> Reader:
        config = mtp_config(self.config)
        pieces, shapes = mtp_pieces(config), mtp_shapes(config)
        if self.gguf:
            return NamedReader(self.gguf.named_tensors(self.config, of_mtp_head=True), config, pieces, shapes)
        if self.manifest is None:
            return DraftReader(self.folder, config, read_packings(self.config_fields), _is_mtp, pieces, shapes)
        from qwen3_jax.checkpoint.orbax.reader import OrbaxReader

        return OrbaxReader(self.folder, config, self.manifest, mtp_head=True)

    def _reader(self, scheme: Scheme | None) -> Reader:
        return self._as_stored if scheme is None else QuantizingReader(self._as_stored, scheme)

    @functools.cached_property
    def _as_stored(self) -> Reader:
        if self.gguf:
            return ModelReader(self.gguf.named_tensors(self.config, of_mtp_head=False), self.config)
        if self.manifest is None:
            return SafetensorsReader(self.folder, self.config, read_packings(self.config_fields))
        from qwen3_jax.checkpoint.orbax.reader import OrbaxReader  # Spares other loads the import of TensorStore.

        return OrbaxReader(self.folder, self.config, self.manifest)


def find_model(source: Source | Location, revision: str | None, needs: str | None = None) -> Location:
    if isinstance(source, Location):
        return source
    if not is_gguf(source):
        return find(source, revision, needs)
    from qwen3_jax.checkpoint.gguf.files import find_gguf  # Spares other loads the import of the gguf package.

    return find_gguf(source, revision)


def open_checkpoint(
    source: Source | Location,
    revision: str | None,
    rope_scaling: RopeScaling | Mapping[str, Any] | None = None,
    adapter: Source | None = None,
) -> Checkpoint:
    """An adapter may be named apart, lie beside the weights, or be the source itself and name its base."""
    location = find_model(source, revision)
    found = None if adapter is None else find_adapter(adapter)
    if (location.folder / layout.ADAPTER_CONFIG).exists():
        if found and found.location.folder != location.folder:
            raise Qwen3Error(f"{source} has an adapter of its own, and only one is applied. Merge it with convert")
        found = open_adapter(location)
        if not _has_weights(location):
            location = _base_of(found)
    # First, as a newer format may have a config that this release cannot read.
    manifest = read_manifest(location.folder)
    path = location.folder / layout.CONFIG
    if is_dflash(fields := read_json_object(path)):
        raise Qwen3Error(
            f"{location.name} is a DFlash or DSpark draft. Load the model that it is for, and pass it as draft="
        )
    config = read_config(path, rope_scaling)
    if not fields.get("quantization_config") and (own := location.folder / layout.MODELOPT_CONFIG).exists():
        with prefixed(own):
            fields |= modelopt_fields(read_json_object(own))
    place = location.folder, location.hub_id, location.unfetched
    gguf = None if type(location) is Location else cast("GgufLocation", location)
    checkpoint = Checkpoint(*place, config=config, config_fields=fields, manifest=manifest, adapter=found, gguf=gguf)
    return checkpoint.with_head_as_stored() if found else checkpoint  # An adapter is checked against it.


def _is_mtp(tensor: str) -> bool:
    return tensor.startswith(names.MTP)


def _has_weights(location: Location) -> bool:
    """Some trainers save the base's `config.json` with an adapter, so that alone does not tell."""

    def are_among(names: Iterable[str]) -> bool:
        return any(
            name in (layout.MANIFEST, layout.SHARD_INDEX)
            or shards.may_hold_the_model(name)
            or unsupported_formats.is_a_model(name)
            for name in names
        )

    if not (location.folder / layout.CONFIG).exists():
        return False
    return are_among(os.listdir(location.folder)) or are_among(location.file_names())


def _base_of(adapter: Adapter) -> Location:
    name, place = adapter.settings.base_model_name_or_path, adapter.location.name
    advice = "Name the base as the model, and the adapter with adapter= (--adapter)"
    if not name:
        raise Qwen3Error(f"{place} holds only an adapter, which does not name its base. {advice}")
    try:
        base = find_model(name, None if os.path.exists(name) else adapter.settings.revision, needs=layout.CONFIG)
        read_packings(read_json_object(base.folder / layout.CONFIG))  # Many name a copy that bitsandbytes has made.
    except Qwen3Error as error:
        raise Qwen3Error(
            f"{place} holds only an adapter, and its base cannot be used. {advice}. {name}: {error}"
        ) from None
    if (base.folder / layout.ADAPTER_CONFIG).exists():
        raise Qwen3Error(f"{place} holds only an adapter, and its base, {name}, has one too. {advice}")
    return base
