"""`load`: the small files first, so that a mistake is found before any weight is read."""

import os
from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from qwen3_jax.backends import choose_backend
from qwen3_jax.checkpoint import load_model
from qwen3_jax.checkpoint.folder import open_checkpoint
from qwen3_jax.config import ModelConfig, RopeScaling
from qwen3_jax.dtypes import resolve_dtype, resolve_kv_dtype
from qwen3_jax.model import Decoder
from qwen3_jax.model.params import abstract_params
from qwen3_jax.sharding import check_mesh
from qwen3_jax.text.defaults import read_defaults
from qwen3_jax.text.llm import LLM
from qwen3_jax.text.request import RequestReader
from qwen3_jax.text.runtime import Runtime
from qwen3_jax.text.tokenizer.tokenizer import Tokenizer


def load(
    source: str | os.PathLike[str],
    *,
    dtype: DTypeLike = "auto",
    kv_dtype: DTypeLike | None = None,
    backend: str = "auto",
    revision: str | None = None,
    window: int | None = None,
    keep_first: int = 0,
    rope_scaling: RopeScaling | Mapping[str, Any] | None = None,
    mesh: Mesh | None = None,
    progress: bool = True,
) -> LLM:
    """Loads a model and its tokenizer from a hub id, a Hugging Face folder or a converted folder.

    Args:
        dtype: of the weights: "bfloat16", "float16" or "float32"; "auto" suits the device.
        kv_dtype: of the cache: one of those or "int8". The weights' by default.
        backend: "xla", "pallas" or "megakernel"; "auto" is the fastest that can run.
        revision: a branch, tag or commit on the hub.
        window: keep only this many of the last tokens, so that a text of any length fits in fixed memory.
        keep_first: with a window, also keep this many of the first tokens.
        rope_scaling: as in `config.json`, such as `{"rope_type": "yarn", "factor": 4.0,
            "original_max_position_embeddings": 32768}`.
        mesh: shard over these devices, with axes `data` and `model`.
        progress: show bars while loading and while reading a long prompt.
    """
    return Unloaded(
        source,
        dtype=dtype,
        kv_dtype=kv_dtype,
        backend=backend,
        revision=revision,
        window=window,
        keep_first=keep_first,
        rope_scaling=rope_scaling,
        mesh=mesh,
        progress=progress,
    ).load()


class Unloaded:
    """All of an `LLM` but its weights. The command line checks its prompt against this."""

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        revision: str | None = None,
        rope_scaling: RopeScaling | Mapping[str, Any] | None = None,
        **settings: Any,
    ):
        self._source, self._revision, self._rope_scaling = source, revision, rope_scaling
        checkpoint = open_checkpoint(source, revision)
        self._folder, config = checkpoint.folder, checkpoint.config
        if rope_scaling is not None:
            config = config.with_rope_scaling(rope_scaling)
        self.runtime = weightless_runtime(config, **settings)
        tokenizer = Tokenizer(self._folder)
        defaults = read_defaults(self._folder, tokenizer.eos_token_id)
        self.reader = RequestReader(tokenizer, defaults, None if self.runtime.window else config.max_context)

    def load(self) -> LLM:
        return LLM(os.fspath(self._source), self._folder, self.reader, self.load_runtime())

    def load_runtime(self) -> Runtime:
        model = load_model(
            self._source,
            dtype=self.runtime.model.dtype,
            revision=self._revision,
            rope_scaling=self._rope_scaling,
            mesh=self.runtime.model.mesh,
            progress=self.runtime.progress,
        )
        return self.runtime.with_model(model)


def weightless_runtime(
    config: ModelConfig,
    *,
    dtype: DTypeLike = "auto",
    kv_dtype: DTypeLike | None = None,
    backend: str = "auto",
    window: int | None = None,
    keep_first: int = 0,
    mesh: Mesh | None = None,
    progress: bool = True,
) -> Runtime:
    """Checks these settings against a model that has only shapes."""
    check_mesh(mesh, config)
    dtype = resolve_dtype(dtype)
    model = Decoder(config, abstract_params(config, dtype), mesh=mesh)
    choose_backend(backend, model, 1)
    kv_dtype = None if kv_dtype is None else resolve_kv_dtype(kv_dtype, dtype)
    capacity = 1 if window is None else None
    jax.eval_shape(lambda model: model.init_cache(capacity=capacity, window=window, keep_first=keep_first), model)
    return Runtime(
        model=model, backend=backend, kv_dtype=kv_dtype, window=window, keep_first=keep_first, progress=progress
    )
