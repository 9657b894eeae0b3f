"""A model as the engine runs it, under a version that changes whenever its weights or edits do."""

import dataclasses
import functools
import secrets
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Array

from pallas_kernels.common.matrix import LowRank
from pallas_kernels.common.recurrent import Recurrent
from qwen3_jax.backends import Backend, choose_backend
from qwen3_jax.cache import Cache, place_like
from qwen3_jax.cache.pool import PAGE_SIZE, Pool, pages_for
from qwen3_jax.cache.window import Window
from qwen3_jax.engine.compiling import signature
from qwen3_jax.generation.edits_by_row import edits_by_row
from qwen3_jax.generation.loop import burst_length
from qwen3_jax.generation.speculation.choosing import speculation_for
from qwen3_jax.generation.speculation.draft import Draft, DraftCache
from qwen3_jax.generation.speculation.draft_length import Costs
from qwen3_jax.generation.speculation.prompt import empty_draft_cache
from qwen3_jax.model import Decoder
from qwen3_jax.weights.named_adapters import NamedAdapters

Value = TypeVar("Value")


class Constants(NamedTuple):
    """What every launch reads."""

    model: Decoder
    key_balance: Array | None
    adapters: dict[str, LowRank]
    draft: Draft | None


class RowState(NamedTuple):
    """What a sequence keeps outside its pages."""

    recurrent: Recurrent | None
    draft: Any = None
    """As in `DraftCache`."""


class DraftPlan(NamedTuple):
    """A `Speculation` without its weights."""

    costs: Costs
    width: int


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ServedModel:
    model: Decoder
    version: bytes
    memo: dict[Hashable, Any] = dataclasses.field(default_factory=dict)
    """What has been worked out for this version. It outlasts the call, so it holds no weights."""
    backend: str = "auto"
    kv_dtype: np.dtype | None = None
    window: Window | None = None
    allowed: np.ndarray | None = None
    """The ids that stand for text, as bits."""
    adapters: NamedAdapters = dataclasses.field(default_factory=NamedAdapters)
    draft: Draft | None = None
    draft_tokens: int | None = None
    whole_pages: bool = False
    """Whether sequences start only from whole pages of others. Otherwise a count of cached tokens, or the speed, would
    let one client guess another's prompt a token at a time."""
    jax_settings: str = dataclasses.field(default_factory=lambda: repr(jax.config.values))
    """A program depends on some, such as the precision of products."""

    @functools.cached_property
    def constants(self) -> tuple[list[Any], Any]:
        """Flattened, which takes too long to do for each launch."""
        return jax.tree.flatten(Constants(self.model, self.empty_page.key_balance, self.adapters.updates, self.draft))

    @property
    def signature(self) -> Hashable:
        """Models share programs if this is the same."""
        return self._remembered(
            "signature", lambda: (signature(self.constants), signature(self.empty_page), self.window, self.draft_tokens)
        )

    @property
    def empty_page(self) -> Cache:
        """It also has the model's `key_balance`, and the recurrent state that a row starts with."""
        return self._remembered("empty page", lambda: self.model.init_cache(1, PAGE_SIZE, self.kv_dtype))

    @property
    def empty_pool(self) -> Pool:
        """Of one page."""
        return Pool(self.empty_page.kv, self._empty_draft_page.kv)

    @property
    def empty_state(self) -> RowState | None:
        """None if pages are all that a sequence needs."""
        state = RowState(self.empty_page.recurrent, self._empty_draft_page.state)
        return None if all(part is None for part in state) else state

    @property
    def _empty_draft_page(self) -> DraftCache:
        def make() -> DraftCache:
            return empty_draft_cache(self.model, self.draft, 1, PAGE_SIZE) if self.draft else DraftCache()

        return self._remembered("empty draft page", make)

    @property
    def burst(self) -> int:
        return self._remembered("burst", lambda: burst_length(self.model))

    @property
    def edits_by_row(self) -> bool:
        return self._remembered("edits by row", lambda: edits_by_row(self.model))

    def backend_for(self, rows: int, adapted: bool = False) -> Backend:
        def choose() -> Backend:
            model = self.model.with_updates(self.adapters.updates) if adapted else self.model
            return choose_backend(self.backend, model, rows)

        return self._remembered((rows, adapted), choose)

    def draft_plan(self, rows: int) -> DraftPlan | None:
        def plan(draft: Draft) -> DraftPlan:
            speculation = speculation_for(self.model, draft, self.draft_tokens, rows)
            return DraftPlan(speculation.costs, speculation.width)

        return self._remembered(("draft", rows), functools.partial(plan, self.draft)) if self.draft else None

    def pages_for(self, tokens: int) -> int:
        return pages_for(min(tokens, self.window.capacity) if self.window else tokens)

    def place(self, arrays: Any) -> Any:
        """On each of the model's devices."""
        return place_like(arrays, self._remembered("scalar", self.empty_page.lengths.sum))

    def _remembered(self, name: Hashable, find: Callable[[], Value]) -> Value:
        if name not in self.memo:
            self.memo[name] = find()
        return self.memo[name]


class WeightsWatch:
    """Notices that a model was changed in place, as an optimizer does. It keeps no weights alive."""

    def __init__(self) -> None:
        self._seen: tuple[Any, list[Any], bytes, dict] = (jax.tree.structure(None), [], b"", {})

    def current(self, model: Decoder) -> tuple[Decoder, bytes, dict]:
        """The model in a form that later changes do not reach, its version, and the `memo` of that."""
        leaves, structure = jax.tree.flatten(model)
        known_structure, marks, version, memo = self._seen
        if structure != known_structure or not all(map(_is_marked, leaves, marks)):
            marks, version, memo = [_mark(leaf) for leaf in leaves], secrets.token_bytes(16), {}
            self._seen = structure, marks, version, memo
        frozen = [mark if isinstance(leaf, np.ndarray) else leaf for leaf, mark in zip(leaves, marks, strict=True)]
        return jax.tree.unflatten(structure, frozen), version, memo


def _mark(leaf: Any) -> Any:
    """JAX's arrays never change. The NumPy arrays that an edit binds may, so they are copied."""
    return weakref.ref(leaf) if isinstance(leaf, jax.Array) else np.array(leaf)


def _is_marked(leaf: Any, mark: Any) -> bool:
    return mark() is leaf if isinstance(mark, weakref.ref) else np.array_equal(leaf, mark)
