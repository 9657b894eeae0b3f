"""Drafts with random weights, for benchmarks and tests, and a way to say how often they are right."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.common.matrix import Matrix
from qwen3_jax.checkpoint.draft import NETWORKS, ROUNDING
from qwen3_jax.config import ModelConfig
from qwen3_jax.config.drafts import DFlashConfig
from qwen3_jax.generation.speculation.draft import Draft, Text
from qwen3_jax.generation.speculation.kinds.dflash import DFlash
from qwen3_jax.generation.speculation.kinds.mtp import MtpHead
from qwen3_jax.model import Decoder
from qwen3_jax.model.parameters.mtp import mtp_config, mtp_shapes
from qwen3_jax.quantization.blocks import quantized_stack, rows_of
from qwen3_jax.weights.random import random_param


def random_dflash(config: DFlashConfig, target: Decoder) -> DFlash:
    """Or one of its kin. Like the next, it is stored as loading would store it for this target."""
    network = NETWORKS[type(config)]
    return network(_random_params(config.layers, network.shapes(config), target), config)


def random_mtp_head(target: Decoder) -> MtpHead:
    config = mtp_config(target.config)
    return MtpHead(_random_params(config, mtp_shapes(config), target), target.config)


def _random_params(config: ModelConfig, shapes: dict[str, tuple[int, ...]], target: Decoder) -> dict[str, Any]:
    dtype, plain = target.dtype, {path: jax.ShapeDtypeStruct(shape, np.float32) for path, shape in shapes.items()}
    forms = ROUNDING.changes(plain) if target.quantized else {}

    def param(path: str, salt: jax.Array) -> jax.Array | Matrix:
        values = random_param(config, path, salt, shapes[path]).astype(dtype)
        return quantized_stack(rows_of(values), forms[path], sharded=False) if path in forms else values

    make = jax.jit(lambda salts: {path: param(path, salt) for path, salt in zip(shapes, salts, strict=True)})
    return make(np.random.default_rng(0).integers(2**32, size=len(shapes), dtype="uint32"))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scripted(Draft):
    """A draft that does all its work, but then proposes what a script has for a position, unless that is -1."""

    draft: Draft
    script: Any
    """`[batch, positions]`, or one row for all."""

    searches_text = property(lambda self: self.draft.searches_text)  # type: ignore[assignment]
    usual_width = property(lambda self: self.draft.usual_width)
    most_width = property(lambda self: self.draft.most_width)
    layers = property(lambda self: self.draft.layers)
    cost = property(lambda self: self.draft.cost)  # type: ignore[assignment]
    empty = property(lambda self: self.draft.empty)  # type: ignore[assignment]
    extend = property(lambda self: self.draft.extend)  # type: ignore[assignment]

    def has_offer(self, text: Text) -> jax.Array:
        return self.draft.has_offer(text) | (self.script >= 0).any(1)

    def propose(self, model: Decoder, backend: Any, cache: Any, text: Text, counts: Any, pick: Any, width: int) -> Any:
        own, cache = self.draft.propose(model, backend, cache, text, counts, pick, width)
        told = text._replace(tokens=self.script).at(text.lengths[:, None] + jnp.arange(width))
        return jnp.where(told >= 0, told, own), cache
