"""From what a user names, a file or `owner/repo:Q4_K_M`, to a GGUF model whose small files have been written out."""

import contextlib
import dataclasses
import glob
import json
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from qwen3_jax.checkpoint import layout
from qwen3_jax.checkpoint.gguf import names
from qwen3_jax.checkpoint.gguf.blocks import BLOCK_TYPES, PLAIN_TYPES
from qwen3_jax.checkpoint.gguf.config import config_of
from qwen3_jax.checkpoint.gguf.header import AGAIN, Header, read_header
from qwen3_jax.checkpoint.gguf.tensor import GgufTensor
from qwen3_jax.checkpoint.gguf.tokenizer import text_files
from qwen3_jax.checkpoint.locate import hub
from qwen3_jax.checkpoint.locate.source import Location, Source
from qwen3_jax.checkpoint.tensors.named_reader import NamedTensors
from qwen3_jax.config import ModelConfig
from qwen3_jax.errors import Qwen3Error, prefixed
from qwen3_jax.model.parameters.names import MTP

_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")
# A vision tower, an MTP head by itself, and the statistics that a model was rounded with.
_NO_MODEL = re.compile(r"mmproj|^mtp-|imatrix\.gguf", re.IGNORECASE)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GgufLocation(Location):
    """Its `folder` lasts as long as it does, and has the small files of the checkpoint that it was converted from."""

    source: str
    """As the user spelled it."""
    origin: Location
    """The folder or the snapshot that has the files, or will have."""
    files: tuple[str, ...]
    tensors: dict[str, GgufTensor] = dataclasses.field(repr=False)

    @property
    def name(self) -> str:
        return self.source

    @property
    def widened(self) -> list[str]:
        """The quantized types in it that no `Matrix` holds."""
        kinds = {tensor.entry.kind for tensor in self.tensors.values()}
        return sorted(kind.name for kind in kinds - BLOCK_TYPES.keys() - PLAIN_TYPES.keys())

    def named_tensors(self, config: ModelConfig, *, of_mtp_head: bool) -> NamedTensors:
        found = names.renamed(self.tensors, config)
        own: dict[str, Any] = {name: tensor for name, tensor in found.items() if name.startswith(MTP) == of_mtp_head}
        return NamedTensors(self.source, own, "its header", names.NAMED_AS)

    def download_weights(self, progress: bool) -> None:
        if self.origin.hub_id and not all((self.origin.folder / name).exists() for name in self.files):
            hub.download_files(self.origin.hub_id, self.origin.folder.name, [*map(glob.escape, self.files)], progress)


def find_gguf(source: Source, revision: str | None) -> GgufLocation:
    """For a source that `is_gguf`. Of files on the hub, only the headers are read."""
    if os.path.isfile(path := Path(os.path.expanduser(source))):
        if revision is not None:
            raise Qwen3Error(f"revision={revision!r} is for hub ids, but {path} is a local file; leave it out")
        return _opened(os.fspath(source), Location(path.absolute().parent), _all_parts(path.name))
    hub_id, _, tag = os.fspath(source).partition(":")
    origin = Location(hub.snapshot_folder(hub_id, revision), hub_id)
    return _opened(os.fspath(source), origin, _all_parts(_with_tag(tag, origin)))


def _with_tag(tag: str, origin: Location) -> str:
    """The model whose name ends in the tag, as Qwen3-8B-Q4_K_M.gguf does in Q4_K_M."""
    files = sorted(name for name in origin.file_names() if name.lower().endswith(".gguf"))
    models = {_PART.sub("", name)[: -len(".gguf")]: name for name in files if not _NO_MODEL.search(Path(name).name)}
    ending = re.compile(rf"(^|[-._/]){re.escape(re.sub(r'[.]gguf$', '', _PART.sub('', tag)))}$", re.IGNORECASE)
    if len(found := [model for model in models if ending.search(model)]) == 1:
        return models[found[0]]
    fault = "several GGUF models" if found else "no GGUF model"
    advice = f". Use the end of one of these names: {', '.join(found or models)}" if models else ""
    raise Qwen3Error(f"{origin.hub_id} has {fault} whose name ends in {tag}{advice}")


def _all_parts(name: str) -> tuple[str, ...]:
    if not (part := _PART.search(name)) or not int(part[1]):
        return (name,)
    return tuple(_PART.sub(f"-{number + 1:05}-of-{part[1]}", name) for number in range(int(part[1])))


def _opened(source: str, origin: Location, files: tuple[str, ...]) -> GgufLocation:
    headers = {name: _header(origin, name) for name in files}
    keys = headers[files[0]].keys
    tensors = {
        entry.name: GgufTensor.of(origin.folder / name, entry) for name in files for entry in headers[name].entries
    }
    if keys.get("split.count", 1) not in (0, len(files)):
        raise Qwen3Error(
            f"{source} is one of {keys['split.count']} parts. Keep their names, as in -00001-of-00002.gguf"
        )
    if len(tensors) != sum(len(header.entries) for header in headers.values()):
        raise Qwen3Error(f"{source} has two tensors of one name. {AGAIN}")

    def read(name: str) -> np.ndarray:
        tensor = tensors[name]
        with _reading(origin, str(tensor.file.relative_to(origin.folder)), tensor.entry.offset) as (read_next, _):
            return np.frombuffer(read_next(tensor.entry.nbytes), tensor.dtype)

    with prefixed(source):
        if (kind := keys.get("general.type", "model")) != "model":
            raise Qwen3Error(f"general.type is {kind!r:.40}. Name a whole model")
        config = config_of(keys, {name: tensor.entry for name, tensor in tensors.items()}, read)
        contents = {layout.CONFIG: json.dumps(config, indent=2)} | text_files(keys)
    folder = Path(tempfile.mkdtemp(prefix=f"{Path(files[0]).name[-100:]}-"))  # Messages about these files name it.
    location = GgufLocation(folder, source=source, origin=origin, files=files, tensors=tensors)
    weakref.finalize(location, shutil.rmtree, folder, ignore_errors=True)
    for name, text in contents.items():
        (folder / name).write_text(text, encoding="utf-8")
    return location


def _header(origin: Location, name: str) -> Header:
    with _reading(origin, name) as (read, size):
        return read_header(read, size, f"{origin.hub_id}/{name}" if origin.hub_id else str(origin.folder / name))


@contextlib.contextmanager
def _reading(origin: Location, name: str, start: int = 0) -> Iterator[tuple[Callable[[int], bytes], int]]:
    """What reads on from that byte, and the file's size."""
    path = origin.folder / name
    if origin.hub_id and not path.exists():
        with hub.streamed(origin.hub_id, origin.folder.name, name, start) as found:
            yield found
        return
    try:
        with path.open("rb") as file:
            file.seek(start)
            yield file.read, path.stat().st_size
    except OSError as error:
        raise Qwen3Error(f"cannot read {path}: {error.strerror}") from None
