"""Paths, text and JSON from users and checkpoints, with errors that name the file."""

import json
import os
from pathlib import Path
from typing import Any, Literal

from qwen3_jax.errors import Qwen3Error

Format = Literal["orbax", "safetensors"]
"""Those in which a checkpoint can be written."""


def user_path(path: object, name: str = "path") -> Path:
    if not isinstance(path, str | os.PathLike):
        raise Qwen3Error(f"{name} must be a str or a Path, got {path!r:.80}.")
    return Path(os.path.expanduser(path))


def decode_text(data: bytes, name: object) -> str:
    """UTF-8 without its byte-order mark and with Unix line ends, so that the editor does not change the tokens."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise Qwen3Error(
            f"{name} is not UTF-8 text ({error.reason} at byte {error.start}). Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise Qwen3Error(f"{name} holds NUL bytes, as UTF-16 and binary files do. Save it as UTF-8 text.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json_value(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise Qwen3Error(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        refuse_lfs_pointer(path)
        raise Qwen3Error(f"{path} is not valid JSON ({error}); correct it or download it again") from None


def read_json_object(path: Path) -> dict[str, Any]:
    if not isinstance(fields := read_json_value(path), dict):
        raise Qwen3Error(f"{path} must hold a JSON object, but holds a {type(fields).__name__}")
    return fields


def refuse_lfs_pointer(path: Path) -> None:
    """A clone made without Git LFS has a few lines of text in place of each large file."""
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise Qwen3Error(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in {path.parent}")
