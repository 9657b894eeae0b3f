"""What the drafts share that were trained for one target: a few layers between its embedding and its head."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float32

from pallas_kernels import KeyValues
from qwen3_jax.cache import Cache
from qwen3_jax.config import ModelConfig
from qwen3_jax.dtypes import resolve_kv_dtype
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.generation.speculation.costs import pass_cost
from qwen3_jax.generation.speculation.draft import Draft, DraftCache
from qwen3_jax.inputs import traced
from qwen3_jax.model import Decoder
from qwen3_jax.model.blocks.block import Residual
from qwen3_jax.model.context import Compute, Context, LayerIndex
from qwen3_jax.model.hooks import Hooks
from qwen3_jax.model.layer import Layer
from qwen3_jax.model.linear import Linear
from qwen3_jax.model.norm import Norm
from qwen3_jax.model.parameters.paths import Params, nested
from qwen3_jax.model.sharded import run_head
from qwen3_jax.model.stack import scan_layers


@dataclasses.dataclass(frozen=True, repr=False)
class DraftNetwork(Draft):
    params: Params
    """By path. The layers are stacked as a `Decoder`'s are."""

    @property
    @abc.abstractmethod
    def shape(self) -> ModelConfig:
        """Of its own layers."""

    @property
    def dtype(self) -> Any:
        return self.params["final_norm/gain"].dtype

    def check_target(self, model: Decoder) -> None:
        gain = self.params["final_norm/gain"]
        devices = gain.devices() if not traced(gain) and getattr(gain, "committed", False) else None
        if devices and (devices != {*model.mesh.devices.flat} if model.mesh else len(devices) > 1):
            raise Qwen3Error("the draft must be on the model's mesh. Load both with the same mesh=")

    def empty(self, batch: int, capacity: int) -> DraftCache:
        shape, dtype = self.shape, resolve_kv_dtype(None, self.dtype)
        vectors = jnp.zeros((shape.num_layers, batch, shape.num_kv_heads, capacity, shape.head_dim), dtype)
        return DraftCache(KeyValues(vectors, vectors))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(dtype={self.dtype})"

    def _layers(self) -> Layer:
        return Layer(self.shape, nested(self.params)["layers"])

    def _run_layers(self, x: Residual, cache: Cache, context: Context) -> tuple[Residual, KeyValues]:
        def step(carry: tuple, layer: Layer, index: LayerIndex) -> tuple[tuple, dict]:
            return layer(carry[0], carry[1], context, index, Hooks(index.number, context.token_positions, {}, ())), {}

        (x, cache), _ = scan_layers(self.shape, self._layers(), step, (x, cache), context, in_place=True)
        return x, cache.kv

    def _logits(self, model: Decoder, x: Array, compute: Compute) -> Float32[Array, "*tokens vocab"]:
        return run_head(model.lm_head, self._norm("final_norm"), x, compute)

    def _norm(self, path: str) -> Norm:
        return Norm(self.shape.norm, self.shape.norm_eps, self.params[f"{path}/gain"])

    def _linear(self, path: str, compute: Compute) -> Callable[..., Array]:
        """One outside the layers, of which each device has the whole."""
        linear = Linear(self.params[f"{path}/weight"])
        return lambda x, **terms: linear(x, None, compute.outside_shard_map(), **terms)

    def _pass_cost(self, model: Decoder, tokens: int, *parts: str) -> float:
        """Of the layers, the target's head, and these other parts."""
        own = nested(self.params)
        read = {part: own[part] for part in ("layers", *parts)} | {"head": model.lm_head.matrix}
        return pass_cost(self.shape, read, tokens)
