"""A saved chat: a safetensors file with the cache, and the rest as JSON in its metadata. See docs/chat.md."""

import dataclasses
import json
import os
import warnings
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pydantic
import safetensors
import safetensors.numpy

from qwen3_jax.checkpoint.commit.atomic import replaced_file
from qwen3_jax.config import ModelConfig
from qwen3_jax.dtypes import resolve_kv_dtype
from qwen3_jax.engine import CachedPrefix
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.text.chat.fingerprint import Fingerprint, model_fingerprint, widened_fingerprints
from qwen3_jax.text.chat.saved_cache import as_prefix, as_tensors
from qwen3_jax.text.options.keywords import overridden
from qwen3_jax.text.runtime import Runtime
from qwen3_jax.text.schemas import as_schema

_FORMAT = "qwen3-jax chat"
_VERSION = 1


@dataclasses.dataclass(frozen=True)
class SavedChat:
    messages: list[dict[str, Any]]
    options: dict[str, Any]
    prefix: CachedPrefix | None


class _ChatHeader(pydantic.BaseModel):
    model: str
    unquantized: str | None = None
    rounding: str | None = None
    """How adapters are merged into 16-bit weights. Without it, they were rounded to nearest."""
    messages: list[dict[str, Any]]
    options: dict[str, Any]
    cache: dict[str, Any]
    """The settings that the cache's contents depend on."""


def write(path: Path, chat: SavedChat, runtime: Runtime) -> None:
    if os.path.exists(path) and not _replaceable(path):
        raise Qwen3Error(f"{path} exists and is not a saved chat, so it was left alone. Choose another name.")
    options = dict(chat.options)
    if options.pop("logits_fn", None):
        warnings.warn("logits_fn is code and is not saved; pass it to open_chat again", stacklevel=3)
    if "json_schema" in options:
        options["json_schema"] = as_schema(options["json_schema"])
    fingerprint = model_fingerprint(runtime.model)
    header = {
        "model": fingerprint.whole,
        "unquantized": fingerprint.unquantized,
        "rounding": "stochastic",
        "messages": chat.messages,
        "options": options,
        "cache": cache_settings(runtime),
    }
    try:
        metadata = {"format": _FORMAT, "version": str(_VERSION), "chat": json.dumps(header, default=np.generic.item)}
        _ChatHeader.model_validate_json(metadata["chat"])  # What could not be opened must not replace what can.
    except (TypeError, ValueError):
        raise Qwen3Error(
            "To be saved, a chat's messages must be dicts, and they and its options must hold only JSON values "
            "and valid Unicode."
        ) from None
    tensors = as_tensors(chat.prefix, chat.options, runtime) if chat.prefix else {}
    metadata |= {"chat_checksum": _text_checksum(metadata["chat"]), "cache_checksum": _cache_checksum(tensors)}
    try:
        with replaced_file(path) as new:
            safetensors.numpy.save_file(tensors, new, metadata)
    except (OSError, safetensors.SafetensorError) as error:
        raise Qwen3Error(f"Cannot write {path}: {getattr(error, 'strerror', None) or error}.") from None


def read_header(path: Path) -> tuple[_ChatHeader, dict[str, str]]:
    """With the metadata that it is part of."""
    if not os.path.isfile(path):
        raise Qwen3Error(f"There is no file {path}. Give the path that Chat.save wrote.")
    metadata = _metadata(path)
    if metadata.get("format") != _FORMAT:
        raise Qwen3Error(f"{path} is not a saved chat, or was cut short. Give a whole file that Chat.save wrote.")
    if (version := metadata.get("version")) != str(_VERSION):
        raise Qwen3Error(f"{path} has format version {version}, and this release reads {_VERSION}. Upgrade qwen3-jax.")
    text = metadata.get("chat", "")
    if _differs(metadata.get("chat_checksum"), _text_checksum(text)):
        raise Qwen3Error(f"{path} is damaged: its messages and options do not match their checksum. Use another copy.")
    try:
        return _ChatHeader.model_validate_json(text), metadata
    except pydantic.ValidationError:
        raise Qwen3Error(f"{path} is damaged: its messages cannot be read.") from None


def read(path: Path, runtime: Runtime, options: Mapping[str, Any]) -> SavedChat:
    """`options` replace the stored ones."""
    header, metadata = read_header(path)
    fingerprint = model_fingerprint(runtime.model)
    if header.model != fingerprint.whole:
        weights = _other_rounding(header, fingerprint, runtime)
        if weights is None:
            raise Qwen3Error(
                f"{path} was saved with another model: the weights differ. Load the one it was saved with."
            )
        warnings.warn(f"{path} was saved with {weights}, so its cache is computed again", stacklevel=3)
    usable = (header.model, header.cache) == (fingerprint.whole, cache_settings(runtime)) and not runtime.model.edits
    tensors = safetensors.numpy.load_file(path) if usable else {}
    if usable and _differs(metadata.get("cache_checksum"), _cache_checksum(tensors)):
        warnings.warn(f"the cache in {path} is damaged, so the next turn computes it again", stacklevel=3)
        tensors = {}
    options = overridden(header.options, options)
    try:
        return SavedChat(header.messages, options, as_prefix(tensors, options, runtime) if tensors else None)
    except (KeyError, ValueError, IndexError):
        raise Qwen3Error(f"{path} is damaged: its cache does not fit the model.") from None


def _other_rounding(header: _ChatHeader, fingerprint: Fingerprint, runtime: Runtime) -> str | None:
    """How the same model could have had other weights when the chat was saved, if it could."""
    if fingerprint.whole != fingerprint.unquantized and not _differs(header.unquantized, fingerprint.unquantized):
        return "other quantized weights"
    if header.rounding is None and (header.unquantized or header.model) in widened_fingerprints(runtime.model):
        return "weights that an earlier release dequantized"
    # Merged weights do not show that they are merged, so any 16-bit model of the same build may be the one.
    settings = cache_settings(runtime)
    same_build = all(header.cache.get(key) == settings.get(key) for key in ("layer_windows", "norm_eps", "block"))
    if header.rounding is None and runtime.model.dtype != np.float32 and same_build:
        return "other weights, perhaps as an earlier release merged an adapter"
    return None


def _differs(stored: str | None, computed: str) -> bool:
    """Earlier releases stored fewer checksums."""
    return stored is not None and stored != computed


def _text_checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"


def _cache_checksum(tensors: dict[str, np.ndarray]) -> str:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(name.encode(), checksum)
        checksum = zlib.crc32(tensors[name].reshape(-1).view(np.uint8).data, checksum)
    return f"{checksum:08x}"


def _replaceable(path: Path) -> bool:
    return path.is_file() and (path.stat().st_size == 0 or _metadata(path).get("format") == _FORMAT)


def _metadata(path: Path) -> dict[str, str]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return file.metadata() or {}
    except safetensors.SafetensorError:
        return {}
    except OSError as error:
        raise Qwen3Error(f"Cannot read {path}: {error}.") from None


def cache_settings(runtime: Runtime) -> dict[str, Any]:
    config = runtime.model.config
    scaling = config.rope_scaling and dataclasses.asdict(config.rope_scaling)
    block = _block_settings(config)
    return {
        "dtype": resolve_kv_dtype(runtime.kv_dtype, runtime.model.dtype).name,
        "window": runtime.options.window,
        "keep_first": runtime.keep_first,
        "rope_theta": config.rope_theta,
        "rope_scaling": scaling,
        "norm_eps": config.norm_eps,
        "layer_windows": list(config.layer_windows),
        **({} if block == ["rms", "swiglu", None, None, []] else {"block": block}),
    }


def _block_settings(config: ModelConfig) -> list[Any]:
    """The options that the weights' shapes do not show. Chats with the dense block are stored without them."""
    experts = config.experts and dataclasses.asdict(config.experts)
    return [config.norm, config.activation, config.rope_dim, experts, list(config.layers_with("delta_net"))]
