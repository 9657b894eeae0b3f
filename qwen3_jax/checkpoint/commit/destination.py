"""Which folders a checkpoint may be written to."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from qwen3_jax.checkpoint import layout, sentence_transformers
from qwen3_jax.errors import Qwen3Error

_WEIGHTS_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
_SMALL_FILES = {layout.CONFIG, layout.MANIFEST, layout.SHARD_INDEX, *layout.COMPANIONS}
_ORBAX_ENTRIES = {layout.ORBAX_TREE, "_CHECKPOINT_METADATA", "commit_success.txt", "orbax.checkpoint"}
_MODULE_FILES = {layout.CONFIG, layout.SINGLE_FILE}
# File browsers leave these behind.
_LITTER = {".DS_Store", "Thumbs.db"}


def resolve_destination(destination: str | os.PathLike[str]) -> Path:
    if not isinstance(destination, str | os.PathLike) or not os.fspath(destination) or "\0" in str(destination):
        raise Qwen3Error(f"the destination must be the path of a folder, got {destination!r}")
    if "://" in os.fspath(destination):
        raise Qwen3Error(f"the destination must be a local folder, got {destination}. Write it locally, then upload it")
    path = Path(os.path.realpath(os.path.expanduser(destination)))
    if os.path.ismount(path):
        raise Qwen3Error(f"the destination {path} is a mount point, which cannot be replaced. Name a folder inside it")
    return path


def check_destination(destination: Path, source: Path | None, overwrite: bool) -> None:
    """Only a folder that is absent, empty, or (with `overwrite`) a checkpoint and nothing else, may be replaced."""
    if not os.path.lexists(destination):
        return
    if not destination.is_dir():
        raise Qwen3Error(f"the destination {destination} exists and is not a folder. Choose another path")
    if source is not None and _holds(destination, source):
        raise Qwen3Error(f"the destination {destination} is or holds the source, {source}. Choose another folder")
    if destination.samefile(os.curdir):
        raise Qwen3Error(
            f"the destination {destination} is the working directory, which cannot be replaced. Name a folder inside it"
        )
    names = set(os.listdir(destination)) - _LITTER
    if not names:
        return
    if others := _other_things(destination, names):
        raise Qwen3Error(
            f"the destination {destination} exists and holds other things than a checkpoint "
            f"({', '.join(others[:3])}), so it is never overwritten. Choose another folder"
        )
    if not overwrite:
        raise Qwen3Error(f"the destination {destination} exists. To replace it, pass --overwrite (overwrite=True)")


def check_disk_space(destination: Path, nbytes: int) -> None:
    disk = shutil.disk_usage(destination.parent)
    if disk.total and disk.free < nbytes:  # Mounted buckets report a size of 0.
        raise Qwen3Error(
            f"writing {destination} needs {nbytes / 1e9:,.2f} GB, but its disk has {disk.free / 1e9:,.2f} GB free. "
            "Make room, or choose another disk"
        )


@contextlib.contextmanager
def explained(destination: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Qwen3Error(f"writing {destination} failed, and what was there is unchanged: {error}") from error


def _holds(destination: Path, source: Path) -> bool:
    """A source's files may be links into another folder."""
    places = [source, *(path.resolve() for path in source.glob("*"))]
    return any(folder.exists() and folder.samefile(destination) for path in places for folder in (path, *path.parents))


def _other_things(folder: Path, names: set[str]) -> list[str]:
    weights = {name for name in names if _WEIGHTS_FILE.fullmatch(name)} | (names & {layout.MANIFEST})
    if not weights:
        return sorted(names)
    others = {name for name in names if name not in _SMALL_FILES | weights or (folder / name).is_dir()}
    if (templates := folder / layout.TEMPLATES).is_dir():
        others.remove(templates.name)
        strays = {path.name for path in templates.iterdir() if path.suffix != ".jinja" or path.is_dir()} - _LITTER
        others |= {f"{templates.name}/{name}" for name in strays}
    subfolders = dict.fromkeys(sentence_transformers.module_folders(folder), _MODULE_FILES)
    if layout.MANIFEST in names:
        subfolders |= dict.fromkeys(layout.ORBAX_FOLDERS, _ORBAX_ENTRIES)
    for subfolder, entries in subfolders.items():
        if subfolder in others and (folder / subfolder).is_dir():
            others.remove(subfolder)
            others |= {f"{subfolder}/{name}" for name in set(os.listdir(folder / subfolder)) - entries - _LITTER}
    return sorted(others)
