"""A model, and how the user asked for it to be run."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np

from pallas_kernels.common.device import profile
from pallas_kernels.gpu.tiles import round_up
from qwen3_jax import inputs
from qwen3_jax.backends import choose_backend
from qwen3_jax.cache.window import Window
from qwen3_jax.dtypes import resolve_kv_dtype
from qwen3_jax.engine import Engine, ServedModel, WeightsWatch
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.generation.sampling_params import as_bits
from qwen3_jax.generation.speculation.choosing import AnyDraft, as_draft, check_draft, declines
from qwen3_jax.model import Decoder, Lora
from qwen3_jax.text.options.loading import LoadOptions
from qwen3_jax.weights.named_adapters import NamedAdapters

_ATTENTION_SINKS = 4
_SMALLEST_CACHE, _SMALLEST_ROW, _LARGEST_STEP = 2048, 128, 8192


@dataclasses.dataclass(frozen=True, kw_only=True)
class Runtime:
    model: Decoder
    options: LoadOptions
    draft: AnyDraft | None = None
    draft_tokens: int | None = None
    adapters: NamedAdapters = dataclasses.field(default_factory=NamedAdapters)
    whole_pages: bool = False
    """As in `ServedModel`."""
    engine: Engine = dataclasses.field(default_factory=Engine)
    watch: WeightsWatch = dataclasses.field(default_factory=WeightsWatch)

    def with_model(self, model: Decoder) -> Self:
        """With the same engine, if the model's keys and values fit its pool."""
        check_draft(model, self.draft, self.draft_tokens)
        if self.adapters.names:
            if model.updates:
                raise Qwen3Error(
                    "This model has an adapter that is not merged, so it can take no named ones. Name all."
                )
            choose_backend(self.options.backend, model.with_updates(self.adapters.updates), 1)
        engine = self.engine
        if _storage(model) != _storage(self.model):
            engine = Engine(engine.cache_memory, engine.prefix_cache)
        return dataclasses.replace(self, model=model, engine=engine, watch=WeightsWatch())

    def with_draft(self, draft: AnyDraft | None, draft_tokens: int | None) -> Self:
        check_draft(self.model, draft, draft_tokens)
        if draft is not None and declines(window=self.options.window):
            draft = draft_tokens = None
        engine = self.engine
        if _draft_storage(draft) != _draft_storage(self.draft):
            engine = Engine(engine.cache_memory, engine.prefix_cache)
        return dataclasses.replace(self, draft=draft, draft_tokens=draft_tokens, engine=engine).with_model(self.model)

    def with_adapters(self, adapters: Mapping[str, Lora]) -> Self:
        return dataclasses.replace(self, adapters=NamedAdapters.of(self.model, adapters)).with_model(self.model)

    def adapted(self, name: str | None) -> Self:
        """For scoring and embedding with one of the named adapters."""
        return dataclasses.replace(self, model=self.adapters.applied(self.model, name)) if name else self

    def for_a_server(self) -> Self:
        self.engine.serving = True
        return dataclasses.replace(self, options=dataclasses.replace(self.options, progress=False), whole_pages=True)

    @property
    def kv_dtype(self) -> np.dtype:
        return resolve_kv_dtype(self.options.kv_dtype, self.model.dtype)

    @property
    def keep_first(self) -> int:
        config, window = self.model.config, self.options.window
        if self.options.keep_first is not None:
            return self.options.keep_first
        has_room = isinstance(window, int) and window + _ATTENTION_SINKS <= config.max_context
        return _ATTENTION_SINKS if has_room and config.sliding_window is None else 0

    @property
    def packed_width(self) -> int:
        return profile().packed_width

    def served(self, tokenizer_size: int | None = None) -> ServedModel:
        """The model as it is now. It chooses only ids that the tokenizer has."""
        model, version, memo = self.watch.current(self.model)
        return ServedModel(
            model=model,
            version=version,
            memo=memo,
            backend=self.options.backend,
            kv_dtype=self.kv_dtype,
            window=None if self.options.window is None else Window(self.options.window, self.keep_first),
            allowed=_text_ids(tokenizer_size or model.config.vocab_size, model.config.vocab_size),
            adapters=self.adapters,
            draft=None if self.draft is None else as_draft(self.draft),
            draft_tokens=self.draft_tokens,
            whole_pages=self.whole_pages,
        )

    def cache_options(self, tokens: int, batch: int) -> dict[str, Any]:
        """The keywords for a cache outside the pool, with room for this many tokens in each row."""
        if self.options.window is not None:
            return {"kv_dtype": self.kv_dtype, "window": self.options.window, "keep_first": self.keep_first}
        # Each capacity compiles its own programs, so they double, until doubling would waste too much memory.
        wanted = max(tokens, _SMALLEST_CACHE // batch, _SMALLEST_ROW)
        sizes = 1 << (wanted - 1).bit_length(), round_up(wanted, _LARGEST_STEP)
        return {
            "kv_dtype": self.kv_dtype,
            "capacity": min(*sizes, round_up(self.model.config.max_context, _SMALLEST_ROW)),
        }


@functools.cache
def _text_ids(tokenizer_size: int, model_size: int) -> np.ndarray:
    """As one row of bits. Embeddings are padded with rows that stand for no text."""
    return as_bits(np.arange(model_size) < tokenizer_size)[None]


def _storage(model: Decoder) -> tuple:
    gain = model.final_norm.gain.get_value()
    return model.dtype, model.mesh, gain.devices() if isinstance(gain, jax.Array) and not inputs.traced(gain) else None


def _draft_storage(draft: AnyDraft | None) -> list[Any]:
    """Its keys and values lie in the pool too."""
    return [] if draft is None else jax.tree.leaves(jax.eval_shape(lambda own: own.empty(1, 1), as_draft(draft)))
