"""The file that marks an Orbax folder as ours: its format version, and the files that must be there."""

import os
from pathlib import Path

import pydantic

from qwen3_jax.checkpoint import layout
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.files import read_json_object

FORMAT_VERSION = 2
"""The newest. It is written only for a quantized model, so that earlier releases open every other."""


class Manifest(pydantic.BaseModel):
    format_version: pydantic.PositiveInt
    repeats_tied_head: bool = False
    quantized: str | None = None
    """The levels that most weights have, by which a model is sized before it is downloaded."""
    headless: bool | None = None
    """True for a model that was saved without its output head."""
    weight_files: dict[str, int]
    """The size of each file below the weights' folders, by its path from the checkpoint's folder."""

    @property
    def has_mtp_head(self) -> bool:
        return any(name.startswith(f"{layout.ORBAX_MTP}/") for name in self.weight_files)


def write_manifest(folder: Path, repeats_tied_head: bool, quantized: str | None, has_head: bool) -> None:
    files = sorted(path for name in layout.ORBAX_FOLDERS for path in (folder / name).rglob("*") if path.is_file())
    # Some ways to copy a folder drop empty files, and reading needs none of those.
    sizes = {path.relative_to(folder).as_posix(): size for path in files if (size := path.stat().st_size)}
    manifest = Manifest(
        format_version=FORMAT_VERSION if quantized else 1,
        repeats_tied_head=repeats_tied_head,
        quantized=quantized,
        headless=None if has_head else True,
        weight_files=sizes,
    )
    (folder / layout.MANIFEST).write_text(
        manifest.model_dump_json(indent=2, exclude_none=True) + "\n", encoding="utf-8"
    )


def read_manifest(folder: Path) -> Manifest | None:
    """None for a folder that is not in the Orbax format."""
    path = folder / layout.MANIFEST
    if not os.path.lexists(path):
        if (folder / layout.ORBAX_WEIGHTS / "_CHECKPOINT_METADATA").exists():
            raise Qwen3Error(f"{folder} is an incomplete Orbax checkpoint: it lacks {path.name}. Copy it again")
        return None
    fields = read_json_object(path)
    if isinstance(version := fields.get("format_version"), int) and version > FORMAT_VERSION:
        raise Qwen3Error(
            f"{path} has format version {version}, which is newer than the {FORMAT_VERSION} that this release reads. "
            "Upgrade qwen3-jax"
        )
    try:
        return Manifest.model_validate(fields)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise Qwen3Error(f"{path} is damaged ({fault['loc'][0]}: {fault['msg']}). Copy or convert it again") from None
