"""A draft's checkpoint: a smaller model's, or DFlash's as it is published."""

import dataclasses

from qwen3_jax import sharding
from qwen3_jax.checkpoint import hub, layout, placement, shards
from qwen3_jax.checkpoint.folder import Checkpoint, open_checkpoint
from qwen3_jax.checkpoint.load import read_model
from qwen3_jax.checkpoint.safetensors_reader import SafetensorsReader
from qwen3_jax.checkpoint.source import Location, Source, find
from qwen3_jax.config.drafts import DFlashConfig, check_vocabulary, is_dflash, parse_dflash_config
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.files import read_json_object
from qwen3_jax.memory import require_memory
from qwen3_jax.model import Decoder, names, vocab_size
from qwen3_jax.model.dflash import DFlash, dflash_shapes
from qwen3_jax.model.params import in_dtype
from qwen3_jax.progress import progress_bar

_OWN_TENSORS = {"context/weight": "fc.weight", "context_norm/gain": "hidden_norm.weight"}


def load_draft(
    source: Source, model: Decoder, *, revision: str | None = None, progress: bool = True
) -> Decoder | DFlash:
    """A draft for `generate(model, ..., draft=)`, in the model's type and on its devices.

    `source` is a smaller model with the same tokenizer, or a DFlash checkpoint that was made for this one.
    """
    return open_draft(source, model, revision).read(model, progress)


@dataclasses.dataclass(frozen=True)
class DraftCheckpoint:
    location: Location
    dflash: DFlashConfig | None

    def read(self, target: Decoder, progress: bool) -> Decoder | DFlash:
        if self.dflash is not None:
            return _read_dflash(self.location, self.dflash, target, progress)
        assert isinstance(self.location, Checkpoint)
        return read_model(self.location, target.dtype, None, target.mesh, progress)


def open_draft(source: Source, target: Decoder, revision: str | None = None) -> DraftCheckpoint:
    """Refuses one that does not suit the target, which needs only shapes. No weights are read or downloaded."""
    target_size, location = vocab_size(target), find(source, revision)
    path = location.folder / layout.CONFIG
    if not (path.exists() and is_dflash(fields := read_json_object(path))):
        checkpoint = open_checkpoint(source, revision)
        check_vocabulary(target_size, checkpoint.config.vocab_size)
        sharding.check_mesh(target.mesh, checkpoint.config)
        return DraftCheckpoint(checkpoint, None)
    try:
        config = parse_dflash_config(fields)
        config.check_target(target.config)
        sharding.check_mesh(target.mesh, config.layers)
    except Qwen3Error as error:
        raise Qwen3Error(f"{path}: {error}") from None
    return DraftCheckpoint(location, config)


class _DFlashReader(SafetensorsReader):
    def __init__(self, location: Location, dflash: DFlashConfig):
        self._dflash = dflash
        super().__init__(location.folder, dflash.layers, packings=(), keep_fp8=False)

    def _layout(self) -> tuple[dict[str, list[names.Piece]], dict[str, tuple[int, ...]]]:
        shapes, pieces = dflash_shapes(self._dflash), names.pieces_by_path(self.config)
        for path, tensor in _OWN_TENSORS.items():
            pieces[path] = [names.Piece(tensor, shapes[path], None, rows=shapes[path][0])]
        pieces = {path: pieces[path] for path in shapes}
        if unused := self._tensors.keys() - {piece.tensor for each in pieces.values() for piece in each}:
            raise Qwen3Error(f"{self._tensors[min(unused)]} has no place in DFlash. Use a plain DFlash checkpoint")
        return pieces, shapes


def _read_dflash(location: Location, config: DFlashConfig, target: Decoder, progress: bool) -> DFlash:
    try:
        reader = _DFlashReader(location, config)
    except shards.MissingWeights:
        if location.hub_id is None:
            raise
        commit = location.folder.name
        files = shards.choose_shards(location.folder, hub.file_names(location.hub_id, commit))
        hub.download_files(location.hub_id, commit, files, progress)
        reader = _DFlashReader(location, config)
    wanted = sharding.placed(target.mesh, in_dtype(reader.stored_params(), target.dtype))
    require_memory("the draft", sharding.bytes_on_a_device(target.mesh, wanted))
    with progress_bar("Loading the draft", placement.bytes_to_read(wanted), enabled=progress) as bar:
        return DFlash(config, placement.read_to_devices(reader, wanted, bar.update))
