"""Making a LoRA adapter for a model, and merging one into its weights."""

import math
import numbers
import re
from collections.abc import Iterable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Float32, PRNGKeyArray

from pallas_kernels.common.matrix import LowRank, Matrix
from pallas_kernels.common.mixed import Stack, layer_weights, stack_of
from pallas_kernels.common.multiply import product
from pallas_kernels.common.operands import of_layer
from qwen3_jax import sharding
from qwen3_jax.cache import place_like
from qwen3_jax.config import ModelConfig
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.inputs import check_key, whole_number
from qwen3_jax.interrupts import interruptible
from qwen3_jax.memory import require_memory
from qwen3_jax.model.decoder import Decoder, check_model
from qwen3_jax.model.footprint import require_memory_for
from qwen3_jax.model.parameters.lora import Lora, LoraFactors, LoraModule, adaptable_modules, check_finite
from qwen3_jax.model.parameters.paths import by_path, nested
from qwen3_jax.model.parameters.rounding import round_stochastically

ALL_LINEAR = "all-linear"


@interruptible()
def init_lora(
    model: Decoder,
    rank: int = 8,
    alpha: float = 16,
    targets: str | Iterable[str] = ("q_proj", "v_proj"),
    key: PRNGKeyArray | None = None,
) -> Lora:
    """An adapter in float32 that changes nothing yet: as in PEFT, `a` is uniform noise and `b` is zero.

    A target is the end of modules' names in transformers, or a regular expression for it, or "all-linear".
    With no `key`, the noise is that of `jax.random.key(0)`.
    """
    check_model(model)
    rank = whole_number("rank", rank)
    if not isinstance(alpha, numbers.Real) or not 0 < float(alpha) < math.inf:
        raise Qwen3Error(f"alpha must be a number above 0, got {alpha!r}")
    key = jax.random.key(0) if key is None else key
    check_key(key)
    modules, targeted = adaptable_modules(model.config), _targeted(model.config, targets)
    require_memory(f"an adapter of rank {rank}", 4 * rank * sum(sum(modules[module].shape) for module in targeted))
    layers: dict[str, list[int]] = {}
    for module in targeted:
        layers.setdefault(module.name, []).append(module.layer)
    keys = jax.random.split(key, len(layers))

    def start(name: str, own_key: PRNGKeyArray) -> LoraFactors:
        count, (outputs, inputs) = len(layers[name]), modules[LoraModule(layers[name][0], name)].shape
        a = jax.random.uniform(own_key, (count, rank, inputs), jnp.float32, -(inputs**-0.5), inputs**-0.5)
        b = jnp.zeros((count, outputs, rank), jnp.float32)
        return LoraFactors(a, b, tuple(layers[name]), (rank,) * count, (float(alpha),) * count)

    return beside(model, Lora({name: start(name, own_key) for name, own_key in zip(layers, keys, strict=True)}))


@interruptible()
def merge_lora(model: Decoder, lora: Lora) -> Decoder:
    """`model.with_lora(lora)` with the adapter added to the weights, so that it runs at full speed and can be saved.

    In 16 bits the sums are rounded stochastically, with a fixed seed, which keeps even a small adapter's effect.
    A quantized matrix that it changes becomes a plain one, as rounding it again would lose much of the change.
    """
    check_model(model)
    adapted = model.with_lora(lora)
    check_finite(lora)
    params = by_path(adapted.params)
    merged = {path: jax.ShapeDtypeStruct(params[path].shape, model.dtype) for path in adapted.updates}
    require_memory_for(params | merged, model.mesh)
    merge_into(params, adapted.updates, model.mesh)
    return model.with_params(nested(params), adapted.config)


def merge_into(params: dict[str, Any], updates: dict[str, LowRank], mesh: Mesh | None) -> None:
    """Replaces parameters one by one, so that each old one is freed at once unless something else holds it."""
    dtype = params["final_norm/gain"].dtype
    for path, update in updates.items():
        params[path] = jax.block_until_ready(sharding.remade(mesh, path, _merged, params[path], update, dtype=dtype))


def beside(model: Decoder, lora: Lora) -> Lora:
    """The adapter where a training step would leave it, so that its next value compiles nothing."""
    if model.mesh is not None:
        return jax.device_put(lora, jax.NamedSharding(model.mesh, jax.P()))
    return place_like(lora, model.final_norm.gain.get_value())


def _targeted(config: ModelConfig, targets: str | Iterable[str]) -> list[LoraModule]:
    modules, found = adaptable_modules(config), set()
    listed = [targets] if isinstance(targets, str) or not isinstance(targets, Iterable) else list(targets)
    if not listed or not all(isinstance(target, str) for target in listed):
        raise Qwen3Error(f"targets must be names of modules, such as ('q_proj', 'v_proj'), got {targets!r:.80}")
    for target in listed:
        if target == ALL_LINEAR:  # A router is no linear module in transformers.
            named = {module for module in modules if not module.is_router}
        else:
            named = {module for module in modules if ends_with(target, str(module), "targets")}
        if not named:
            known = ", ".join(sorted({module.name for module in modules}))
            raise Qwen3Error(f"the target {target!r} is no module that LoRA can adapt here. Those are {known}")
        found |= named
    return sorted(found)


def ends_with(pattern: str, name: str, argument: str) -> bool:
    """Whether a regular expression matches a module's name, or its last few parts."""
    return matches(rf"(.*\.)?({pattern})", name, argument)


def matches(pattern: str, name: str, argument: str) -> bool:
    try:
        return re.fullmatch(pattern, name) is not None
    except re.error as error:
        raise Qwen3Error(f"{argument} has a faulty regular expression: {error.msg}") from None


def _merged(weight: Array | Stack, update: LowRank, dtype: np.dtype) -> Array:
    if len(weight.shape) == 2:
        return merged_matrix(cast(Matrix, stack_of(weight)).weights(), update, dtype)

    def merge(layer: Array) -> Array:
        # The barrier keeps the sum from fusing with a scale, so it is that of a dequantized model to the last bit.
        return merged_matrix(lax.optimization_barrier(layer_weights(weight, layer)), of_layer(update, layer), dtype)

    return lax.map(merge, jnp.arange(weight.shape[0]))


def merged_matrix(old: Float32[Array, "out in"], update: LowRank, dtype: np.dtype) -> Float[Array, "out in"]:
    change = product("or,ri->oi", update.b, update.a, update.a.dtype)
    # Where nothing changes, `old` keeps its bits, even a -0. The zero that is subtracted carries the gradient.
    kept = (old - (lax.stop_gradient(change) - change)).astype(dtype)
    return jnp.where(change == 0, kept, round_stochastically(old + change, dtype, seed_from=update))
