"""From what a user names, a folder or a hub id, to a local folder."""

import contextlib
import dataclasses
import difflib
import os
import re
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path

from qwen3_jax.checkpoint import layout
from qwen3_jax.checkpoint.locate import hub, shards, unsupported_formats
from qwen3_jax.checkpoint.tensors.reader import Reader
from qwen3_jax.config import config_names
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.files import read_json_object

Source = str | os.PathLike[str]

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclasses.dataclass(frozen=True)
class Location:
    folder: Path
    hub_id: str | None = None
    """If set, the folder is a snapshot in the hub's cache, and its weights may not be there yet."""
    unfetched: tuple[str, ...] = ()
    """The files of the repository that the snapshot lacks, if the hub cannot be reached."""

    @property
    def name(self) -> str:
        return self.hub_id or str(self.folder)

    def file_names(self) -> list[str]:
        """Those that are not downloaded yet too."""
        return hub.file_names(self.hub_id, self.folder.name) if self.hub_id else os.listdir(self.folder)

    def has(self, name: str) -> bool:
        """For a small file, which has been downloaded unless the hub cannot be reached."""
        return name in self.unfetched or (self.folder / name).exists()

    def download(self, *patterns: str) -> None:
        """Fetches what a hub snapshot lacks of these files."""
        if self.hub_id and patterns:
            self.require(*patterns)
            wanted = (name for name in self.file_names() if any(fnmatch(name, pattern) for pattern in patterns))
            if lacking := [name for name in wanted if not (self.folder / name).exists()]:
                hub.download_files(self.hub_id, self.folder.name, lacking, progress=False)

    def open_or_download(self, open_reader: Callable[[], Reader], progress: bool) -> Reader:
        """If `open_reader` misses weights in a hub snapshot, they are downloaded, and it is called again."""
        try:
            return open_reader()
        except shards.MissingWeights:
            if self.hub_id is None:
                raise
        is_orbax = (self.folder / layout.MANIFEST).exists()
        in_folders = [f"{name}/*" for name in layout.ORBAX_FOLDERS]
        files = in_folders if is_orbax else shards.choose_shards(self.folder, self.file_names())
        hub.download_files(self.hub_id, self.folder.name, files, progress)
        return open_reader()

    def require(self, *patterns: str) -> None:
        """Going on without such a file would look like a checkpoint that never had it, and give other results."""
        lacking = {name for name in self.unfetched if any(fnmatch(name, pattern) for pattern in patterns)}
        if lacking and (needed := lacking - _unread_files(self.folder)):
            raise Qwen3Error(
                f"the cached copy of {self.hub_id} lacks {', '.join(sorted(needed))}, and the hub cannot be reached. "
                "Load it once with a connection and without HF_HUB_OFFLINE, or name a folder"
            )


def find(source: Source, revision: str | None = None, needs: str | None = None) -> Location:
    """A folder that exists wins over a hub id with the same spelling. Of a hub id, only small files are downloaded.

    It must have the file `needs`, or by default the config of a model or of an adapter.
    """
    configs = [needs] if needs else [layout.CONFIG, layout.ADAPTER_CONFIG]
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise Qwen3Error(f"the model must be a folder or a hub id such as 'Qwen/Qwen3-0.6B', got {source!r:.80}")
    if not isinstance(revision, str | None):
        raise Qwen3Error(f"revision must be the name of a branch, tag or commit, got {revision!r:.80}")
    path = Path(os.path.expanduser(source))
    if os.path.isdir(path):
        if revision is not None:
            raise Qwen3Error(f"revision={revision!r} is for hub ids, but {path} is a local folder; leave it out")
        return Location(_checked(path.resolve(), configs))
    if os.path.exists(path):
        unsupported_formats.refuse(str(path), [path.name])
        raise Qwen3Error(f"{path} is a file. Name the folder that holds {configs[0]} and the weights")
    if not isinstance(source, str) or not _HUB_ID.fullmatch(source):
        if path.suffix.lower() == ".gguf":
            advice = _suggestion(path, hub_form="owner/name:Q4_K_M")
            raise Qwen3Error(f"there is no file {path.absolute()}. {advice}")
        raise Qwen3Error(f"there is no folder {path.absolute()}. {_suggestion(path)}")
    try:
        folder, unfetched = hub.download_small_files(source, revision)
    except Qwen3Error as error:
        if os.path.isdir(path.parent):
            raise Qwen3Error(
                f"there is no folder {path.absolute()}. {_suggestion(path)} As a hub id: {error}"
            ) from None
        raise
    if not any((folder / name).exists() for name in configs):
        unsupported_formats.refuse(source, hub.file_names(source, folder.name))
        raise Qwen3Error(f"{source} on the hub has no {configs[0]}, so it is not a checkpoint that can be loaded")
    return Location(folder, source, tuple(unfetched))


def is_gguf(source: object) -> bool:
    """Whether it is such a file, even without the suffix as Ollama's are, or a hub id with the tag of one."""
    if not isinstance(source, str | os.PathLike):
        return False
    if not os.path.exists(path := os.path.expanduser(source)):
        return isinstance(source, str) and bool(re.fullmatch(f"{_HUB_ID.pattern}:.+", source, re.ASCII))
    if not os.path.isfile(path):
        return False
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if file.read(4) == b"GGUF":
            return True
    return path.lower().endswith(".gguf")


def _unread_files(folder: Path) -> set[str]:
    """The companions that the tokenizer does not open, as other files of the folder say the same."""
    unread = {"tokenizer.model", "chat_template.json"}
    if (folder / "tokenizer.json").exists():
        unread |= {"vocab.json", "merges.txt", "added_tokens.json"}
    if (config := folder / layout.TOKENIZER_CONFIG).exists() and "added_tokens_decoder" in read_json_object(config):
        unread |= {"special_tokens_map.json", "added_tokens.json"}
    return unread


def _checked(folder: Path, configs: list[str]) -> Path:
    try:
        names = os.listdir(folder)
    except OSError as error:
        raise Qwen3Error(f"cannot read the folder {folder}: {error.strerror}") from None
    if set(configs) & set(names):
        return folder
    unsupported_formats.refuse(str(folder), names)
    inner = [*folder.glob(f"*/{configs[0]}"), *folder.glob(f"snapshots/*/{configs[0]}")]
    inner = inner or list(folder.parent.glob(configs[0]))
    advice = f"Did you mean {min(inner).parent}?" if inner else "It is not a checkpoint, or is an incomplete one"
    raise Qwen3Error(f"{folder} has no {configs[0]}. {advice}")


def _suggestion(path: Path, hub_form: str = "owner/name") -> str:
    if str(path).lower() in config_names():
        return f"For the trained model, use the hub id 'Qwen/Qwen3-{path.name[len('qwen3-') :].upper()}'."
    siblings = os.listdir(path.parent) if os.path.isdir(path.parent) and os.access(path.parent, os.R_OK) else []
    if close := difflib.get_close_matches(path.name, siblings, n=1):
        return f"Did you mean {path.parent / close[0]}?"
    return f"Check the path; a hub id has the form {hub_form!r}."
