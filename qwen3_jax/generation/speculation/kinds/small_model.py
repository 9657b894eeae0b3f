"""A smaller model as a draft."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from qwen3_jax.backends import Backend, choose_backend
from qwen3_jax.cache import Cache
from qwen3_jax.config.drafts import check_vocabulary
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.generation.speculation.costs import pass_cost
from qwen3_jax.generation.speculation.draft import Draft, DraftCache, Span, Text
from qwen3_jax.generation.speculation.drafting import when
from qwen3_jax.generation.speculation.picker import Drafted, Picker
from qwen3_jax.generation.step import Stepped, step
from qwen3_jax.model import Decoder


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ModelDraft(Draft):
    small: Decoder

    @property
    def usual_width(self) -> int:
        return 4

    def check_target(self, model: Decoder) -> None:
        check_vocabulary(model.config.vocab_size, self.small.config.vocab_size)
        if not self.small.config.has_head:
            raise Qwen3Error("the draft has no lm_head, so it cannot propose tokens. Use a model that generates text")
        if self.small.mesh != model.mesh:
            raise Qwen3Error("the draft must be on the model's mesh. Load both with the same mesh=")

    def cost(self, model: Decoder, batch: int, width: int) -> tuple[float, float]:
        return 0, pass_cost(self.small.config, self.small.params, batch)

    def empty(self, batch: int, capacity: int) -> DraftCache:
        cache = self.small.init_cache(batch, capacity)
        return DraftCache(cache.kv, cache.recurrent)

    def propose(
        self, model: Decoder, backend: Backend, cache: DraftCache, text: Text, counts: Array, pick: Picker, width: int
    ) -> tuple[Drafted, DraftCache]:
        vocab = model.config.vocab_size

        def next_token(place: Array, carry: tuple[Array, Drafted, Cache]) -> tuple[Array, Drafted, Cache]:
            token, drafted, own = carry
            logits, own, _ = self._step(backend, token[:, None], place < counts, own)
            padding = [(0, 0), (0, max(vocab - logits.shape[2], 0))]
            token = pick.next(jnp.pad(logits[:, 0, :vocab], padding, constant_values=-jnp.inf), drafted, place)
            return token, jnp.where(jnp.arange(width) == place, token[:, None], drafted), own

        first = text.last, jnp.zeros((len(counts), width), jnp.int32), _as_cache(cache, text.lengths - 1)
        _, drafted, after = lax.fori_loop(jnp.int32(0), counts.max().astype(jnp.int32), next_token, first)
        # A recurrent state cannot forget some of its draft, so it forgets all, and reads the kept tokens again.
        return drafted, cache._replace(kv=after.kv)

    def extend(
        self, model: Decoder, backend: Backend, cache: DraftCache, span: Span, proposed: Array | None = None
    ) -> DraftCache:
        tokens, _, firsts, counts, places = span

        def read(tokens: Array, firsts: Array, counts: Array, cache: DraftCache) -> DraftCache:
            after = self._step(backend, tokens, counts, _as_cache(cache, firsts, places)).cache
            return DraftCache(after.kv, after.recurrent and after.recurrent.at_places(None))

        if proposed is None or cache.state is not None:
            return read(tokens[:, :-1], firsts, counts, cache)
        # Proposing has read all but the last drafted token, which is kept only with all the others.
        last, is_kept = jnp.take_along_axis(tokens, proposed[:, None], axis=1), counts > proposed
        return when(is_kept.any(), lambda cache: read(last, firsts + proposed, is_kept, cache), cache)

    def _step(self, backend: Backend, tokens: Array, counts: Array, cache: Cache) -> Stepped:
        own = choose_backend("xla" if backend.name == "xla" else "auto", self.small, len(tokens))
        # The target's embedding may have more rows of padding.
        return step(self.small, own, tokens.clip(0, self.small.config.vocab_size - 1), counts, cache)


def _as_cache(cache: DraftCache, lengths: Array, places: Array | None = None) -> Cache:
    assert cache.kv is not None
    return Cache(cache.kv, lengths, recurrent=cache.state and cache.state.at_places(places))
