"""DFlash: a few layers that fill in a block of masks after the newest token, all in one pass.

Their keys and values of the text so far come from the target's residual stream, not from passes of their own.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

from pallas_kernels import KeyValues, prefill_attention, write_kv
from qwen3_jax.backends import Backend
from qwen3_jax.cache import Cache
from qwen3_jax.config import ModelConfig
from qwen3_jax.config.drafts import DFlashConfig
from qwen3_jax.generation.speculation.draft import DraftCache, Span, Text
from qwen3_jax.generation.speculation.kinds.network import DraftNetwork
from qwen3_jax.generation.speculation.picker import BlockLogits, Drafted, Picker
from qwen3_jax.model.blocks.attention.module import Attention, Heads, Projected
from qwen3_jax.model.blocks.block import BlockInputs, Residual
from qwen3_jax.model.context import Compute, Context, Index
from qwen3_jax.model.decoder import Decoder
from qwen3_jax.model.layer import Layer
from qwen3_jax.model.parameters.paths import Params, layer_shapes, nested


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class DFlash(DraftNetwork):
    config: DFlashConfig = dataclasses.field(metadata={"static": True})

    TENSORS: ClassVar[dict[str, str]] = {"context/weight": "fc.weight", "context_norm/gain": "hidden_norm.weight"}
    """By path, the names of those that a model does not have, as `draft_pieces` takes them."""
    UNREAD: ClassVar[tuple[str, ...]] = ()
    """How the names of any other tensors in its file may begin."""
    _SILENT_SLOTS: ClassVar[int] = 1
    """At the start of a block, those that propose nothing. The newest token is known already."""

    @classmethod
    def shapes(cls, config: DFlashConfig) -> dict[str, tuple[int, ...]]:
        """Of its `params`."""
        hidden = config.layers.hidden_size
        own = {"context/weight": (hidden, len(config.target_layers) * hidden), "context_norm/gain": (hidden,)}
        return layer_shapes(config.layers) | own

    @property
    def shape(self) -> ModelConfig:
        return self.config.layers

    @property
    def usual_width(self) -> int:
        return self.config.block_size - self._SILENT_SLOTS

    @property
    def most_width(self) -> int:
        """It was trained for no longer block."""
        return self.usual_width

    @property
    def layers(self) -> tuple[int, ...]:
        return self.config.target_layers

    def check_target(self, model: Decoder) -> None:
        super().check_target(model)
        self.config.check_target(model.config)

    def cost(self, model: Decoder, batch: int, width: int) -> tuple[float, float]:
        return self._pass_cost(model, batch * (width + 1), "context"), 0

    def propose(
        self, model: Decoder, backend: Backend, cache: DraftCache, text: Text, counts: Array, pick: Picker, width: int
    ) -> tuple[Drafted, DraftCache]:
        assert cache.kv is not None
        config, compute, slots = (
            self.config,
            model.compute(backend.implementation),
            jnp.arange(width + self._SILENT_SLOTS),
        )
        # The block borrows the slots from the newest token's on, as far as the row has them.
        positions = (text.lengths[:, None] - 1 + slots).astype(jnp.int32)
        held = cache.kv.has(jnp.arange(len(counts))[:, None], positions).sum(1, dtype=jnp.int32)
        x = model.embed(jnp.where(slots == 0, text.last[:, None], config.mask_token)) * config.embedding_scale
        x, kv = self._run_layers(x, Cache(cache.kv, positions[:, 0]), Context.at(self.shape, positions, held, compute))

        x = x[:, self._SILENT_SLOTS :]
        logits = self._logits(model, x, compute) * config.logit_scale
        logits = jnp.tanh(logits / config.logit_cap) * config.logit_cap if config.logit_cap else logits
        return self._choose(x, pick.adjusted(logits), text.last, pick, compute), DraftCache(kv)

    def extend(
        self, model: Decoder, backend: Backend, cache: DraftCache, span: Span, proposed: Array | None = None
    ) -> DraftCache:
        (_, residuals, firsts, counts, _), kv, attention = span, cache.kv, self._attention()
        assert residuals is not None and kv is not None
        compute = model.compute(backend.implementation).outside_shard_map()
        context = Context.at(self.shape, firsts[:, None] + jnp.arange(residuals.shape[1]), counts, compute)
        x = self._norm("context_norm")(self._linear("context", compute)(residuals))
        for layer in range(self.shape.num_layers):
            _, kv = attention.write(attention.by_head(attention.qkv(x, layer, compute))[0], kv, layer, context)
        return DraftCache(kv)

    def _choose(self, x: Residual, logits: BlockLogits, last: Array, pick: Picker, compute: Compute) -> Drafted:
        """From the layers' output and its logits, at the places after the token `last`. Here each stands alone."""
        return pick.best(pick.with_noise(logits))

    def _layers(self) -> Layer:
        layers = super()._layers()
        layers.attention = self._attention()
        return layers

    def _attention(self) -> "BlockAttention":
        return BlockAttention(self.config, nested(self.params)["layers"]["attention"])


def left_to_right(last: Int32[Array, " batch"], width: int, choose: Callable[[int, Array], Array]) -> Drafted:
    """`choose(place, token before it)` gives each token. It is unrolled, so that a GPU gets all launches at once."""
    tokens = [last]
    for place in range(width):
        tokens.append(choose(place, tokens[-1]))
    return jnp.stack(tokens[1:], axis=1)


class BlockAttention(Attention):
    """The tokens of a block see the text so far and, unless the layer is causal, all of each other."""

    def __init__(self, config: DFlashConfig, params: Params):
        super().__init__(config.layers, params)
        self.causal_layers = config.causal_layers

    def write(self, qkv: Projected, kv: KeyValues, layer: Index, context: Context) -> tuple[Heads, KeyValues]:
        """Puts these tokens' keys and values into their slots, and gives their queries."""
        q, k, v = self.rotated(qkv, layer, context)
        slots, implementation = context.position.slots, context.compute.implementation
        return q, write_kv(kv, k, v, slots, context.counts, layer=layer, implementation=implementation)

    def attend(self, qkv: Projected, inputs: BlockInputs, kv: KeyValues | None) -> tuple[Heads, KeyValues]:
        layer, context = inputs.layer.mixer, inputs.context
        assert kv is not None
        q, kv = self.write(qkv, kv, layer, context)
        options: dict = {"layer": layer, "implementation": context.compute.implementation}
        attend = functools.partial(prefill_attention, q, kv, context.position.slots, context.counts, **options)

        def unmasked() -> Array:
            return attend(causal=False)

        def masked() -> Array:
            return attend(window=self.sliding_window(layer), causal=(jnp.int32(self.causal_layers) == layer).any())

        has_mask = [bool(size) or index in self.causal_layers for index, size in enumerate(self.config.layer_windows)]
        return lax.cond(jnp.array(has_mask)[layer], masked, unmasked) if any(has_mask) else unmasked(), kv
