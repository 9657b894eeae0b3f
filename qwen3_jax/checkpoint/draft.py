"""A draft's weights: a smaller model's checkpoint, DFlash's or its kin's as published, or a model's own MTP head."""

import dataclasses
from typing import Any

from qwen3_jax import sharding
from qwen3_jax.checkpoint import layout
from qwen3_jax.checkpoint.folder import Checkpoint, find_model, open_checkpoint
from qwen3_jax.checkpoint.load import load_weights
from qwen3_jax.checkpoint.locate.source import Location, Source
from qwen3_jax.checkpoint.safetensors.reader import DraftReader
from qwen3_jax.checkpoint.tensors import placement
from qwen3_jax.checkpoint.tensors.quantizing_reader import QuantizingReader
from qwen3_jax.checkpoint.tensors.reader import Reader, params_in
from qwen3_jax.config.drafts import (
    DFlash2Config,
    DFlashConfig,
    DSparkConfig,
    check_vocabulary,
    is_dflash,
    parse_dflash_config,
)
from qwen3_jax.errors import Qwen3Error, prefixed
from qwen3_jax.files import read_json_object
from qwen3_jax.generation.speculation.draft import Draft
from qwen3_jax.generation.speculation.kinds.dflash import DFlash
from qwen3_jax.generation.speculation.kinds.dflash2 import DFlash2
from qwen3_jax.generation.speculation.kinds.dspark import DSpark
from qwen3_jax.generation.speculation.kinds.mtp import MtpHead
from qwen3_jax.memory import require_memory
from qwen3_jax.model import Decoder, vocab_size
from qwen3_jax.model.parameters import names
from qwen3_jax.model.parameters.paths import is_quantized, narrow_matrices
from qwen3_jax.quantization.scheme import Scheme

NETWORKS: dict[type[DFlashConfig], type[DFlash]] = {DFlashConfig: DFlash, DSparkConfig: DSpark, DFlash2Config: DFlash2}
ROUNDING = Scheme("int8")
"""Of a quantized model's draft. In 4 bits it would lose an eighth of a round's tokens: see docs/speculation.md."""


def load_draft(
    source: Source, model: Decoder, *, revision: str | None = None, progress: bool = True
) -> Decoder | Draft:
    """A draft for `generate(model, ..., draft=)`, in the model's type and on its devices.

    `source` is a smaller model with the same tokenizer, or a DFlash, DFlash 2 or DSpark checkpoint that was made for
    this one. If the model is quantized, the draft is rounded to 8 bits.
    """
    return load_draft_weights(open_draft(source, model, revision), model, progress)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DFlashCheckpoint(Location):
    config: DFlashConfig

    def open_weights(self, progress: bool) -> Reader:
        return self.open_or_download(self._reader, progress)

    def draft_of(self, params: dict[str, Any], target: Decoder) -> Draft:
        return NETWORKS[type(self.config)](params, self.config)

    def _reader(self) -> Reader:
        network, layers = NETWORKS[type(self.config)], self.config.layers
        shapes = network.shapes(self.config)
        pieces = names.draft_pieces(layers, shapes, network.TENSORS)
        return DraftReader(self.folder, layers, (), lambda name: not name.startswith(network.UNREAD), pieces, shapes)


@dataclasses.dataclass(frozen=True)
class MtpCheckpoint:
    """The head in a model's own."""

    model: Checkpoint

    def __post_init__(self) -> None:
        if not self.model.may_have_mtp_head:
            raise self._lack()

    def open_weights(self, progress: bool) -> Reader:
        if (reader := self.model.open_mtp_head(progress)) is None:
            raise self._lack()
        return reader

    def draft_of(self, params: dict[str, Any], target: Decoder) -> Draft:
        return MtpHead(params, target.config)

    def _lack(self) -> Qwen3Error:
        advice = "Qwen3.5 and later are published with one, which fine-tuning often drops"
        if self.model.manifest and self.model.config.delta_net:
            advice = "Earlier releases left it out, so convert the published checkpoint again"
        return Qwen3Error(
            f"draft='mtp' needs an MTP head, and {self.model.name} has none. {advice}. Or use another draft"
        )


DraftCheckpoint = Checkpoint | DFlashCheckpoint | MtpCheckpoint


def open_draft(source: Source, target: Decoder, revision: str | None = None) -> DraftCheckpoint:
    """Refuses one that does not suit the target, which needs only shapes. No weights are read or downloaded."""
    target_size, location = vocab_size(target), find_model(source, revision)
    path = location.folder / layout.CONFIG
    if not (path.exists() and is_dflash(fields := read_json_object(path))):
        checkpoint = open_checkpoint(location, None)
        check_vocabulary(target_size, checkpoint.config.vocab_size)
        sharding.check_mesh(target.mesh, checkpoint.config)
        return checkpoint
    with prefixed(path):
        config = parse_dflash_config(fields)
        config.check_target(target.config)
        sharding.check_mesh(target.mesh, config.layers)
    return DFlashCheckpoint(**vars(location), config=config)


def load_draft_weights(checkpoint: DraftCheckpoint, target: Decoder, progress: bool) -> Decoder | Draft:
    narrow, scheme = bool(narrow_matrices(target.params)), ROUNDING if target.quantized else None
    if isinstance(checkpoint, Checkpoint):
        scheme = None if checkpoint.quantized else scheme
        return load_weights(checkpoint, target.dtype, scheme, target.mesh, progress, keep_16_bits=narrow)
    reader = checkpoint.open_weights(progress)
    if scheme and not is_quantized(reader.stored_params()):
        reader = QuantizingReader(reader, scheme)
    wanted = sharding.placed(target.mesh, params_in(reader, target.dtype, narrow))
    require_memory("the draft", sharding.bytes_on_a_device(target.mesh, wanted))
    return checkpoint.draft_of(placement.read_to_devices(reader, wanted, "Loading the draft", progress), target)
