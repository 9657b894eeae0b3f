"""A draft's checkpoint: a smaller model's, or DFlash's as it is published."""

import dataclasses

from qwen3_jax import sharding
from qwen3_jax.checkpoint import layout
from qwen3_jax.checkpoint.folder import Checkpoint, find_model, open_checkpoint
from qwen3_jax.checkpoint.load import load_weights
from qwen3_jax.checkpoint.locate.source import Location, Source
from qwen3_jax.checkpoint.safetensors.reader import DraftReader
from qwen3_jax.checkpoint.tensors import placement
from qwen3_jax.checkpoint.tensors.reader import Reader, params_in
from qwen3_jax.config.drafts import DFlashConfig, check_vocabulary, is_dflash, parse_dflash_config
from qwen3_jax.errors import prefixed
from qwen3_jax.files import read_json_object
from qwen3_jax.generation.speculation.dflash_network import DFlash, dflash_shapes
from qwen3_jax.memory import require_memory
from qwen3_jax.model import Decoder, vocab_size
from qwen3_jax.model.parameters import names
from qwen3_jax.model.parameters.paths import narrow_matrices

_OWN_TENSORS = {"context/weight": "fc.weight", "context_norm/gain": "hidden_norm.weight"}


def load_draft(
    source: Source, model: Decoder, *, revision: str | None = None, progress: bool = True
) -> Decoder | DFlash:
    """A draft for `generate(model, ..., draft=)`, in the model's type and on its devices.

    `source` is a smaller model with the same tokenizer, or a DFlash checkpoint that was made for this one.
    """
    return load_draft_weights(open_draft(source, model, revision), model, progress)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DFlashCheckpoint(Location):
    config: DFlashConfig

    def open_weights(self, progress: bool) -> Reader:
        return self.open_or_download(self._reader, progress)

    def _reader(self) -> Reader:
        shapes = dflash_shapes(self.config)
        pieces = names.draft_pieces(self.config.layers, shapes, _OWN_TENSORS)
        return DraftReader(self.folder, self.config.layers, (), lambda _: True, pieces, shapes)


DraftCheckpoint = Checkpoint | DFlashCheckpoint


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


def load_draft_weights(checkpoint: DraftCheckpoint, target: Decoder, progress: bool) -> Decoder | DFlash:
    if isinstance(checkpoint, Checkpoint):
        narrow = bool(narrow_matrices(target.params))
        return load_weights(checkpoint, target.dtype, None, target.mesh, progress, keep_16_bits=narrow)
    reader = checkpoint.open_weights(progress)
    wanted = sharding.placed(target.mesh, params_in(reader, target.dtype))
    require_memory("the draft", sharding.bytes_on_a_device(target.mesh, wanted))
    return DFlash(checkpoint.config, placement.read_to_devices(reader, wanted, "Loading the draft", progress))
