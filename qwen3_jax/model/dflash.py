"""DFlash: a few layers that fill in a block of masks after the newest token, all in one pass.

Their keys and values of the text so far come from the target's residual stream, not from passes of their own.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float32, Int32

import pallas_kernels
from pallas_kernels import KeyValues, matmul
from pallas_kernels.common import limits
from pallas_kernels.common.matrix import Matrix
from pallas_kernels.common.online_softmax import attend_in_tiles
from pallas_kernels.common.operands import Implementation
from pallas_kernels.common.rope import rotate
from qwen3_jax.config.drafts import DFlashConfig
from qwen3_jax.dtypes import resolve_kv_dtype
from qwen3_jax.model.decoder import Decoder
from qwen3_jax.model.norm import Norm
from qwen3_jax.model.params import Params, shapes_by_path
from qwen3_jax.model.rope import angles_at

Rows = Float[Array, "batch*time width"]

_MASKED_TILE = 1024


class DFlashContext(NamedTuple):
    """A token's slot is its position."""

    kv: KeyValues
    filled: Bool[Array, "batch capacity"]
    """There are gaps where the target gave no residual stream, as in the plain steps of a pause."""


def dflash_shapes(config: DFlashConfig) -> dict[str, tuple[int, ...]]:
    """By path. The layers are stacked as a `Decoder`'s are."""
    hidden, shapes = config.layers.hidden_size, shapes_by_path(config.layers)
    own = {path: shape for path, shape in shapes.items() if path.startswith(("layers/", "final_norm/"))}
    return own | {"context/weight": (hidden, len(config.target_layers) * hidden), "context_norm/gain": (hidden,)}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class DFlash:
    config: DFlashConfig = dataclasses.field(metadata={"static": True})
    params: Params
    """By the paths of `dflash_shapes`."""

    def read(
        self,
        context: DFlashContext,
        residuals: Float32[Array, "batch time features"],
        firsts: Int32[Array, " batch"],
        counts: Int32[Array, " batch"],
        *,
        kernels: bool = False,
    ) -> DFlashContext:
        """Takes in each row's first `counts` tokens, which stand at the positions from `firsts` on."""
        run, kv = _Pass(self, firsts, residuals.shape[1], kernels), context.kv
        x = run.norm("context_norm", run.project(residuals.reshape(-1, residuals.shape[2]), "context"))
        for layer in range(self.config.layers.num_layers):
            _, kv = run.write(x, kv, layer, counts)
        return DFlashContext(kv, context.filled | _slots(kv, firsts, firsts + counts))

    def block_logits(
        self,
        target: Decoder,
        context: DFlashContext,
        token: Int32[Array, " batch"],
        position: Int32[Array, " batch"],
        *,
        size: int,
        kernels: bool = False,
    ) -> tuple[Float32[Array, "batch size-1 vocab"], DFlashContext]:
        """Of the tokens after the newest, which is at `position`. The block borrows the slots from there on."""
        config, batch, kv = self.config, len(token), context.kv
        run, whole = _Pass(self, position, size, kernels), jnp.full_like(position, size)
        visible = context.filled | _slots(kv, position, position + size)
        block = jnp.where(jnp.arange(size) == 0, token[:, None], config.mask_token)
        x = target.embed(block).reshape(batch * size, -1) * config.embedding_scale
        for layer in range(config.layers.num_layers):
            q, kv = run.write(x, kv, layer, whole, gain=self.params["layers/attention_norm/gain"])
            x = run.project(run.attend(q, kv, layer, visible), "layers/attention/out", layer=layer, residual=x)
            gain, gate = self.params["layers/mlp_norm/gain"], self.params["layers/mlp/gate/weight"]
            activation = run.project(x, "layers/mlp/up", layer=layer, gain=gain, gate=gate, out_dtype=self.dtype)
            x = run.project(activation, "layers/mlp/down", layer=layer, residual=x)

        head = (target.embedding if target.head is None else target.head).get_value()
        logits = run.multiply(x, head, gain=self.params["final_norm/gain"]).reshape(batch, size, -1)[:, 1:]
        logits = (logits if target.head_bias is None else logits + target.head_bias[...]) * config.logit_scale
        logits = jnp.tanh(logits / config.logit_cap) * config.logit_cap if config.logit_cap else logits
        return logits, context._replace(kv=kv)

    @property
    def dtype(self) -> Any:
        return self.params["final_norm/gain"].dtype

    def empty_context(self, batch: int, capacity: int) -> DFlashContext:
        shape = self.config.layers
        vectors = jnp.zeros(
            (shape.num_layers, batch, shape.num_kv_heads, capacity, shape.head_dim), resolve_kv_dtype(None, self.dtype)
        )
        return DFlashContext(KeyValues(vectors, vectors), jnp.zeros((batch, capacity), bool))

    def __repr__(self) -> str:
        return f"DFlash(block_size={self.config.block_size}, dtype={self.dtype})"


class _Pass:
    """The operations on `time` tokens of each row. With `kernels`, each runs as one if there is one for its sizes."""

    def __init__(self, dflash: DFlash, firsts: Array, time: int, kernels: bool):
        self.dflash, self.shape, self.firsts, self.kernels = dflash, dflash.config.layers, firsts, kernels
        self.positions = firsts[:, None] + jnp.arange(time)
        self.angles = angles_at(self.positions, self.shape)
        has_kernel = kernels and not limits.unsupported_head(self.shape.head_dim, multiple=32)
        self.on_cache: Implementation = "pallas" if has_kernel else "xla"

    def multiply(self, x: Rows, weight: Any, **fused: Any) -> Rows:
        dtype = self.dflash.dtype
        has_kernel = self.kernels and not matmul.why_unsupported(len(x), Matrix.of(weight), None, dtype)
        options: dict = {"eps": self.shape.norm_eps, "implementation": "pallas" if has_kernel else "xla"}
        return pallas_kernels.project(x, weight, operand_dtype=dtype, **options, **fused)

    def project(self, x: Rows, path: str, **fused: Any) -> Rows:
        params = self.dflash.params
        return self.multiply(x, params[f"{path}/weight"], bias=params.get(f"{path}/bias"), **fused)

    def norm(self, path: str, x: Array, layer: Any = ...) -> Array:
        return Norm("rms", self.shape.norm_eps, self.dflash.params[f"{path}/gain"][layer])(x)

    def write(
        self, x: Rows, kv: KeyValues, layer: int, counts: Array, gain: Array | None = None
    ) -> tuple[Float32[Array, "batch time q_heads head_dim"], KeyValues]:
        """Puts these tokens' keys and values into their slots, and gives their queries."""
        heads = self.project(x, "layers/attention/qkv", layer=layer, gain=gain)
        heads = heads.reshape(*self.positions.shape, self.shape.num_kv_heads, -1, self.shape.head_dim)
        q = heads[:, :, :, :-2].reshape(*self.positions.shape, -1, self.shape.head_dim)
        q = rotate(self.norm("layers/attention/q_norm", q, layer), *self.angles)
        k = rotate(self.norm("layers/attention/k_norm", heads[:, :, :, -2], layer), *self.angles)
        v = heads[:, :, :, -1]
        return q, pallas_kernels.write_kv(kv, k, v, self.firsts, counts, layer=layer, implementation=self.on_cache)

    def attend(self, q: Array, kv: KeyValues, layer: int, visible: Bool[Array, "batch capacity"]) -> Rows:
        (batch, time, _, head_dim), group = q.shape, self.shape.group_size
        by_head = q.reshape(batch, time, -1, group, head_dim).swapaxes(1, 2).astype(self.dflash.dtype)
        ends = jnp.minimum(self.firsts + time, kv.capacity)
        window, causal = self.shape.layer_windows[layer], layer in self.dflash.config.causal_layers
        if window is None and not causal:  # All see the same slots, as the heads of a single token do.
            options: dict = {"layer": layer, "mask": visible, "implementation": self.on_cache}
            out = pallas_kernels.decode_attention(by_head.reshape(batch, -1, head_dim), kv, ends, **options)
        else:
            own, reach = jnp.repeat(self.positions, group, axis=1)[..., None], window or kv.capacity + time

            def seen(slots: Array) -> Array:
                return visible[:, None, slots] & (own - slots < reach) & (slots - own < (1 if causal else reach))

            queries, span = by_head.reshape(batch, -1, time * group, head_dim), (self.firsts.min() - reach, ends.max())
            out = attend_in_tiles(queries, kv, jnp.int32(layer), seen, tile=_MASKED_TILE, start=span[0], stop=span[1])
        return out.reshape(by_head.shape).swapaxes(1, 2).reshape(batch * time, -1).astype(by_head.dtype)


def _slots(kv: KeyValues, firsts: Array, ends: Array) -> Bool[Array, "batch capacity"]:
    slots = jnp.arange(kv.capacity)
    return (slots >= firsts[:, None]) & (slots < ends[:, None])
