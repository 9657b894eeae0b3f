"""Reading the text files that checkpoints bring."""

from pathlib import Path
from typing import TypeVar

import pydantic

from qwen3_jax.errors import Qwen3Error
from qwen3_jax.files import decode_text, read_json_object

Schema = TypeVar("Schema", bound=pydantic.BaseModel)


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), path)
    except OSError as error:
        raise Qwen3Error(f"Cannot read {path}: {error.strerror}.") from None


def read_json(path: Path, schema: type[Schema]) -> Schema:
    try:
        return schema.model_validate(read_json_object(path))
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        found = "" if fault["type"] == "missing" else f", found {fault['input']!r:.80}"
        raise Qwen3Error(f"{path}: {fault['loc'][0]}: {fault['msg']}{found}. Correct that key.") from None
