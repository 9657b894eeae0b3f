"""The one step: each row's next tokens pass through the model into a cache. All of this package is made of it."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32

from pallas_kernels.common.recurrent import Recurrent
from qwen3_jax.backends import Backend, megakernel, run_on
from qwen3_jax.cache import Cache, Snapshot
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.model import Decoder
from qwen3_jax.model.context import Context
from qwen3_jax.model.hooks import DELTA_INPUTS, STREAMS, Activations

FOR_DRAFT = "for_draft"


class Stepped(NamedTuple):
    x: Float32[Array, "batch time ..."]
    """For each token, the logits after it, or its residual stream. Those of padding mean nothing."""
    cache: Cache
    recorded: Activations


def step(
    model: Decoder,
    backend: Backend,
    tokens: Int32[Array, "batch time"],
    counts: Int32[Array, " batch"],
    cache: Cache,
    record: tuple[str, ...] = (),
    head: bool = True,
    layers: tuple[int, ...] = (),
) -> Stepped:
    """Appends each row's first `counts` tokens, which must fit. Without `head`, it stops after the last layer.

    The `residuals_of` any `layers` are recorded as `FOR_DRAFT`.
    """
    run = functools.partial(_step, record=record, head=head, layers=layers)
    return run_on(backend, run, model, tokens, counts, cache)


def step_within_limit(
    model: Decoder,
    backend: Backend,
    tokens: Array,
    counts: Array,
    cache: Cache,
    record: tuple[str, ...] = (),
    *,
    head: bool,
    layers: tuple[int, ...] = (),
) -> Stepped:
    """`step`, in which the tokens that do not fit are dropped, and give NaN."""
    free = free_slots(model, cache).clip(0)
    after = step(model, backend, tokens, jnp.minimum(counts, free), cache, record, head, layers)
    return after._replace(x=jnp.where((jnp.arange(tokens.shape[1]) < free[:, None])[..., None], after.x, jnp.nan))


def residuals_of(model: Decoder, streams: Any, layers: tuple[int, ...]) -> Float32[Array, "batch time all"]:
    """The `streams` after these layers, side by side. As in `transformers`, the last's has had the final norm."""
    last = model.config.num_layers - 1
    return jnp.concatenate([model.final_norm(streams[i]) if i == last else streams[i] for i in layers], axis=-1)


def token_limit(model: Decoder, cache: Cache) -> int:
    """How many tokens a row of this cache can read."""
    return min(cache.capacity, model.config.max_context) if cache.window is None else np.iinfo(np.int32).max


def free_slots(model: Decoder, cache: Cache) -> Int32[Array, " batch"]:
    return token_limit(model, cache) - cache.lengths


def needed_to_rewind(model: Decoder) -> tuple[str, ...]:
    """What a step must `record` for `rewind`."""
    return (DELTA_INPUTS,) if model.config.delta_net else ()


def rewind(model: Decoder, backend: Backend, before: Snapshot, after: Stepped, kept: Int32[Array, " batch"]) -> Cache:
    """The cache as if the step after `before` had been given only each row's first `kept` tokens."""
    if after.cache.window is not None:
        raise Qwen3Error(f"a cache with window={after.cache.window} may have dropped tokens, so it cannot go back")
    recurrent = before.recurrent and run_on(backend, _replay, model, before.recurrent, after.recorded, kept)
    return dataclasses.replace(after.cache, lengths=before.lengths + kept, recurrent=recurrent)


def _step(
    backend: Backend,
    model: Decoder,
    tokens: Array,
    counts: Array,
    cache: Cache,
    record: tuple[str, ...],
    head: bool,
    layers: tuple[int, ...],
) -> Stepped:
    time, counts = tokens.shape[1], counts.astype(jnp.int32)
    context = Context.after(model.config, cache, counts, time, model.compute(backend.implementation))
    recorded: Activations = {}
    streams: Any
    if backend.name == "megakernel" and tokens.size == 1 and head and not record:
        x, after, streams = megakernel.run(model, tokens[0], context.position, cache, record=bool(layers))
    else:
        inner = tuple(sorted(set(layers) - {last := model.config.num_layers - 1}))
        x, after, recorded = model.run_layers(model.embed(tokens), context, cache, record=record, streams_after=inner)
        streams = dict(zip(inner, recorded.pop(STREAMS, ()), strict=False)) | {last: x}
        x = model.unembed(x, implementation=backend.implementation) if head else x
    if layers:
        recorded[FOR_DRAFT] = residuals_of(model, streams, layers)
    return Stepped(x, dataclasses.replace(after, lengths=cache.lengths + counts), recorded)


def _replay(backend: Backend, model: Decoder, before: Recurrent, recorded: Activations, counts: Array) -> Recurrent:
    assert model.layers.delta_net is not None
    return model.layers.delta_net.replay(before, recorded[DELTA_INPUTS], counts, model.compute(backend.implementation))
