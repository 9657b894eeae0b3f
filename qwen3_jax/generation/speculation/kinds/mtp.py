"""A checkpoint's own multi-token prediction (MTP) head: one more layer, which guesses the token after the next.

At each position it reads the target's last stream and the token that follows. To draft further, its own output takes
the place of that stream.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from pallas_kernels import KeyValues
from qwen3_jax.backends import Backend
from qwen3_jax.cache import Cache
from qwen3_jax.config import ModelConfig
from qwen3_jax.config.drafts import check_made_for
from qwen3_jax.generation.speculation.draft import DraftCache, Span, Text
from qwen3_jax.generation.speculation.kinds.network import DraftNetwork
from qwen3_jax.generation.speculation.picker import Drafted, Picker
from qwen3_jax.model import Decoder
from qwen3_jax.model.blocks.block import Residual
from qwen3_jax.model.context import Compute, Context
from qwen3_jax.model.parameters.mtp import mtp_config


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class MtpHead(DraftNetwork):
    """Its `params` are those of `mtp_shapes`. Its cache's state is the layer's output at the last token."""

    target: ModelConfig = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> ModelConfig:
        return mtp_config(self.target)

    @property
    def usual_width(self) -> int:
        return 3

    @property
    def layers(self) -> tuple[int, ...]:
        return (self.target.num_layers - 1,)

    def check_target(self, model: Decoder) -> None:
        super().check_target(model)
        check_made_for(self.target.num_layers, self.shape, model.config)

    def cost(self, model: Decoder, batch: int, width: int) -> tuple[float, float]:
        return width * self._pass_cost(model, batch, "join"), 0

    def empty(self, batch: int, capacity: int) -> DraftCache:
        return super().empty(batch, capacity)._replace(state=jnp.zeros((batch, self.shape.hidden_size), jnp.float32))

    def propose(
        self, model: Decoder, backend: Backend, cache: DraftCache, text: Text, counts: Array, pick: Picker, width: int
    ) -> tuple[Drafted, DraftCache]:
        compute, kv, x = model.compute(backend.implementation), cache.kv, cache.state[:, None]
        drafted = jnp.zeros((len(counts), width), jnp.int32)
        for place in range(width):
            token = pick.next(self._logits(model, x[:, 0], compute), drafted, jnp.int32(place))
            drafted = drafted.at[:, place].set(token)
            if place + 1 < width:
                extent = text.lengths - 1 + place, (place + 1 < counts).astype(jnp.int32)
                x, kv = self._append(model, compute, kv, self._norm("final_norm")(x), token[:, None], *extent)
        return drafted, cache._replace(kv=kv)

    def extend(
        self, model: Decoder, backend: Backend, cache: DraftCache, span: Span, proposed: Array | None = None
    ) -> DraftCache:
        (tokens, residuals, firsts, counts, places), compute = span, model.compute(backend.implementation)
        x, kv = self._append(model, compute, cache.kv, residuals, tokens[:, 1:], firsts, counts)
        rows = jnp.arange(len(counts))
        is_own = (rows if places is None else places) == jnp.arange(len(cache.state))[:, None]
        last_row = jnp.where(is_own & (counts > 0), rows, -1).max(1)
        return DraftCache(kv, jnp.where(last_row[:, None] < 0, cache.state, x[rows, counts - 1][last_row]))

    def _append(
        self,
        model: Decoder,
        compute: Compute,
        kv: KeyValues | None,
        streams: Residual | None,
        following: Int32[Array, "batch time"],
        firsts: Array,
        counts: Array,
    ) -> tuple[Residual, KeyValues]:
        assert kv is not None and streams is not None
        parts = self._norm("embedding_norm")(model.embed(following)), self._norm("hidden_norm")(streams)
        x, cache = self._linear("join", compute)(jnp.concatenate(parts, axis=-1)), Cache(kv, firsts)
        return self._run_layers(x, cache, Context.after(self.shape, cache, counts, following.shape[1], compute))
