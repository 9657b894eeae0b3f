"""A step as fused kernels, which read the module's parameters in place."""

import dataclasses
from typing import Any

from jaxtyping import Array, Float32, Int32

from pallas_kernels import Position, decode
from pallas_kernels.common.recurrent import Recurrent
from pallas_kernels.decode import layerwise
from qwen3_jax.backends.choice import Choice
from qwen3_jax.backends.fused_weights import fused_weights
from qwen3_jax.backends.transforms import run_on
from qwen3_jax.cache import Cache
from qwen3_jax.model import Decoder
from qwen3_jax.model.hooks import DELTA_INPUTS, Activations


def run(
    model: Decoder,
    implementation: decode.Implementation,
    tokens: Int32[Array, "batch time"],
    position: Position,
    cache: Cache,
    *,
    record: tuple[str, ...],
    head: bool,
) -> tuple[Float32[Array, "batch time ..."], Cache, Activations]:
    """As `Decoder.run_layers` from the embedding on, and with `head` up to the logits. It can record only two sites."""
    step: Any = decode.decode_tokens if head else decode.run_layers
    out = step(fused_weights(model, cache.key_balance), tokens, cache.kv, cache.recurrent, position, implementation)
    recorded = {site: {DELTA_INPUTS: out.delta_inputs, "residual": out.residuals}[site] for site in record}
    return out.x, dataclasses.replace(cache, kv=out.stack, recurrent=out.recurrent), recorded


def replay(model: Decoder, choice: Choice, before: Recurrent, recorded: Activations, counts: Array) -> Recurrent:
    """A hybrid's state after only each row's first `counts` tokens of the step that recorded `DELTA_INPUTS`."""
    return run_on(choice, _replay, model, before, recorded[DELTA_INPUTS], counts)


def _replay(choice: Choice, model: Decoder, before: Recurrent, delta_inputs: Array, counts: Array) -> Recurrent:
    return layerwise.replay(fused_weights(model), before, delta_inputs, counts, "pallas" if choice.fused else "xla")
