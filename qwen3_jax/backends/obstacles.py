"""What keeps a model or a step from each kind of kernel. Each function gives the reason, or None."""

import functools
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels import KeyValues, Weights, expert_matmul, matmul
from pallas_kernels.common import limits
from pallas_kernels.decode.megakernel.plan import Tuning, make_plan
from pallas_kernels.prefill_attention import why_unsupported as why_no_prefill_kernel
from qwen3_jax.backends.fused_weights import fused_weights
from qwen3_jax.config import ModelConfig
from qwen3_jax.model import Decoder
from qwen3_jax.model.mixture import Mixture
from qwen3_jax.model.params import is_quantized
from qwen3_jax.sharding import default_device

_ShapeAndType = tuple[tuple[int, ...], np.dtype]


def to_any_kernel(model: Decoder) -> str | None:
    device = _device_of(model)
    if device.platform != "gpu" or getattr(device, "compute_capability", None) != "9.0":
        return f"the kernels need a Hopper GPU, such as an H100, and the device is {device.device_kind}"
    if not (0, 11, 2) <= jax.__version_info__ < (0, 12):
        return f"the kernels need jax >=0.11.2,<0.12, and this is jax {jax.__version__}"
    if jax.enable_x64.value:
        return "the kernels count in 32 bits, and jax_enable_x64 is on"
    return limits.unsupported_head(model.config.head_dim, multiple=32)


def to_prefill_kernel(model: Decoder, cache_dtype: DTypeLike) -> str | None:
    return why_no_prefill_kernel(model.config.group_size, model.config.head_dim, model.dtype, cache_dtype)


def to_experts_kernel(model: Decoder) -> str | None:
    if not isinstance(mixture := model.layers.mlp, Mixture):
        return "the model has no experts"
    if model.mesh is not None:
        return "the experts' kernel runs on one device, and the model is sharded"
    gate, up, down = (mixture.experts[name].matrix for name in ("gate", "up", "down"))
    return expert_matmul.why_unsupported(gate, up, down, model.dtype)


def to_fused_steps(model: Decoder, tokens: int, records: bool = False) -> tuple[str | None, str | None]:
    """To the fused step of so many tokens in all rows, and to the megakernel, which has all of those and more."""
    if reason := _in_features(model, records):
        return reason, reason
    leaves, tree = jax.tree.flatten(model)
    return _in_sizes(tree, tuple((leaf.shape, leaf.dtype) for leaf in leaves), tokens)


def _in_features(model: Decoder, records: bool) -> str | None:
    config = model.config
    if model.edits or records:
        return "fused kernels do not provide reading or editing activations"
    if not config.has_head:
        return "fused kernels need a head, and the model has none"
    if model.updates:
        return "fused kernels do not apply an adapter that is not merged"
    if reason := _to_precision(model):
        return reason
    if is_quantized(getattr(model.layers.mlp, "shared_gate", None)):
        return "fused kernels do not read a quantized gate of a shared expert"
    if config.sliding_window is not None:
        return "fused kernels do not provide the config's sliding_window"
    if model.mesh is not None:
        return "fused kernels run on one device, and the model is sharded"
    if config.out_bias or config.mlp_bias:
        return "fused kernels add a bias only to q, k and v"
    if config.norm == "layer" or config.activation != "swiglu" or config.head_bias:
        return "fused kernels have no LayerNorm, GELU or bias on the head"
    return None


def _to_precision(model: Decoder) -> str | None:
    if model.quantized and model.dtype == np.float32:
        return "fused kernels multiply levels by 16 bits of each activation, and these are float32"
    return None


# Cached, since each call of `decode_step` chooses a back end, and this takes as long as a step.
@functools.lru_cache(maxsize=64)
def _in_sizes(tree: Any, leaves: tuple[_ShapeAndType, ...], tokens: int) -> tuple[str | None, str | None]:
    model = tree.unflatten(jax.ShapeDtypeStruct(*leaf) for leaf in leaves)
    weights = jax.eval_shape(fused_weights, model)
    reason = _to_operations(model, weights, tokens)
    return reason, reason or _to_plan(model.config, weights, tokens)


def _to_operations(model: Decoder, weights: Weights, tokens: int) -> str | None:
    config, delta = model.config, model.config.delta_net
    if tokens > 1 and config.experts and (reason := to_experts_kernel(model)):
        return reason
    if delta and (reason := limits.unsupported_delta_net(delta.key_dim, delta.value_dim, delta.conv_width)):
        return reason
    for path, (matrix, gate) in weights.projections.items():
        if reason := matmul.why_unsupported(tokens, matrix, gate, weights.dtype):
            return f"{reason} for {path}"
    unsupported_heads = limits.unsupported_new_token(config.group_size, config.head_dim)
    return unsupported_heads or limits.unsupported_rotation(config.rotated_dim)


def _to_plan(config: ModelConfig, weights: Weights, batch: int) -> str | None:
    """An int8 cache needs the most shared memory, so if it has a plan, any cache has."""
    shape = (1, batch, config.num_kv_heads, 1, config.head_dim)
    levels: Any = jax.ShapeDtypeStruct(shape, np.int8)
    scales: Any = jax.ShapeDtypeStruct(shape[:-1], np.float16)
    try:
        make_plan(weights, batch, KeyValues(levels, levels, scales, scales), Tuning())
    except ValueError as obstacle:
        return str(obstacle)
    return None


def _device_of(model: Decoder) -> Any:
    """Where the model is; for a traced or abstract one, where it would go."""
    if model.mesh is not None:
        return model.mesh.devices.flat[0]
    gain = model.final_norm.gain.get_value()
    if isinstance(gain, jax.Array) and not isinstance(gain, jax.core.Tracer):
        return next(iter(gain.devices()))
    return default_device()
