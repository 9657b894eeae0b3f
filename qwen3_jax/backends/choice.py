"""The one place that picks a back end, and says why."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels import Weights, expert_matmul, matmul
from pallas_kernels.common import tiles
from pallas_kernels.common.operands import Implementation
from pallas_kernels.decode.megakernel.plan import Tuning, make_plan
from pallas_kernels.delta_step import why_unsupported as why_no_delta_kernel
from pallas_kernels.prefill_attention import why_unsupported as why_no_prefill_kernel
from qwen3_jax.backends.fused_weights import kernel_weights
from qwen3_jax.config import ModelConfig
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.model import Decoder
from qwen3_jax.model.params import abstract_params

Result = TypeVar("Result")

_KERNEL_JAX = "0.11."


@dataclasses.dataclass(frozen=True)
class Choice:
    """A back end that can run. Hashable, so that it can be a static argument."""

    name: str
    reason: str = dataclasses.field(default="", compare=False)
    by_name: bool = False
    """Whether the caller asked for it, in which case nothing else may run."""
    fused: bool = False
    """Whether `kernel_steps` runs a decode step, in place of the module."""

    @property
    def attention(self) -> Implementation:
        """For `decode_attention` and `write_kv`."""
        return "xla" if self.name == "xla" else "pallas"

    def prefill_attention(self, model: Decoder, cache_dtype: DTypeLike) -> Implementation:
        """The tensor cores take 16-bit types and some head sizes; any other prompt is read by the reference."""
        return "xla" if why_no_prefill_kernel(model.config.head_dim, model.dtype, cache_dtype) else self.attention

    def experts(self, model: Decoder) -> Implementation:
        """For `run_experts`, in the module's own layers."""
        return "xla" if _why_no_experts_kernel(model) else self.attention


def choose_backend(requested: str, model: Decoder, batch: int, *, needs_module: str | None = None) -> Choice:
    """`needs_module` names a feature of the call, if any, that only the module's own layers provide."""
    if requested not in ("auto", "xla", "pallas", "megakernel"):
        raise Qwen3Error(f"backend must be 'auto', 'xla', 'pallas' or 'megakernel', got {requested!r}")
    if requested == "xla":
        return Choice("xla", "it was asked for")

    no_kernels = _why_no_kernels(model) or tiles.unsupported_head(model.config.head_dim, multiple=32)
    not_fused = no_kernels or _why_not_fused(model, batch, needs_module)
    obstacles = {"pallas": no_kernels, "megakernel": not_fused or _why_no_megakernel(model, batch)}
    if requested != "auto":
        if obstacle := obstacles[requested]:
            raise Qwen3Error(f"backend {requested!r} cannot run: {obstacle}. Use backend='auto'")
        return Choice(requested, "it was asked for", by_name=True, fused=not not_fused)
    if no_kernels:
        return Choice("xla", no_kernels)
    if obstacle := obstacles["megakernel"]:
        return Choice("pallas", obstacle, fused=not not_fused)
    return Choice("megakernel", "it is the fastest at batch 1 on a Hopper GPU", fused=True)


def run_on(choice: Choice, step: Callable[..., Result], *args: Any) -> Result:
    """`step(choice, *args)`. Under `vmap` or `grad`, which the kernels do not support, `auto` becomes `xla`.

    This cannot be settled when the back end is chosen: a jitted function is traced first and transformed afterwards.
    """
    if choice.name == "xla":
        return step(choice, *args)

    def without_kernels(transformation: str) -> Callable[..., Result]:
        if choice.by_name:
            raise Qwen3Error(f"backend {choice.name!r} cannot run under {transformation}. Use backend='auto' or 'xla'")
        return functools.partial(step, Choice("xla"))

    def batched(size: int, is_batched: list, *args: Any) -> tuple[Result, Any]:
        axes = jax.tree.map(lambda has_axis: 0 if has_axis else None, tuple(is_batched))
        result = jax.vmap(without_kernels("vmap"), axes, axis_size=size)(*args)
        return result, jax.tree.map(lambda _: True, result)

    with_kernels = jax.custom_batching.custom_vmap(lambda *args: step(choice, *args))
    with_kernels.def_vmap(batched)
    guarded = jax.custom_jvp(lambda *args: with_kernels(*args))
    guarded.defjvp(lambda primals, tangents: jax.jvp(without_kernels("grad or jvp"), primals, tangents))
    return guarded(*args)


def _device_of(model: Decoder) -> Any:
    """Where the model is; for a traced or abstract one, where it would go."""
    if model.mesh is not None:
        return model.mesh.devices.flat[0]
    embedding = model.embedding.get_value()
    if isinstance(embedding, jax.Array) and not isinstance(embedding, jax.core.Tracer):
        return next(iter(embedding.devices()))
    default = jax.config.values["jax_default_device"]
    return jax.local_devices(backend=default)[0] if default is None or isinstance(default, str) else default


def _why_no_kernels(model: Decoder) -> str | None:
    device = _device_of(model)
    if device.platform != "gpu" or getattr(device, "compute_capability", None) != "9.0":
        return f"the kernels need a Hopper GPU, such as an H100, and the device is {device.device_kind}"
    if not jax.__version__.startswith(_KERNEL_JAX):
        return f"the kernels need jax {_KERNEL_JAX}x, and this is jax {jax.__version__}"
    if jax.enable_x64.value:
        return "the kernels count in 32 bits, and jax_enable_x64 is on"
    return None


def _why_not_fused(model: Decoder, batch: int, needs_module: str | None) -> str | None:
    config = model.config
    if needs_module:
        return f"fused kernels do not provide {needs_module}"
    if model.mesh is not None:
        return "fused kernels run on one device, and the model is sharded"
    if config.out_bias or config.mlp_bias:
        return "fused kernels add a bias only to q, k and v"
    if config.norm == "layer" or config.activation != "swiglu" or config.head_bias:
        return "fused kernels have no LayerNorm, GELU or bias on the head"
    if batch > 1 and config.experts and (reason := _why_no_experts_kernel(model)):
        return reason
    delta = config.delta_net
    if delta and (reason := why_no_delta_kernel(delta.key_dim, delta.value_dim, delta.conv_width)):
        return reason
    for path, matrix in _weight_shapes(config, model.dtype).matrices.items():
        if reason := matmul.why_unsupported(batch, matrix.shape[-2], matrix.shape[-1], model.dtype):
            return f"{reason} for {path}"
    unsupported_heads = tiles.unsupported_new_token(config.group_size, config.head_dim)
    return unsupported_heads or tiles.unsupported_rotation(config.rotated_dim)


def _why_no_experts_kernel(model: Decoder) -> str | None:
    return expert_matmul.why_unsupported(model.config.hidden_size, model.config.mlp_size, model.dtype)


@functools.lru_cache(maxsize=16)
def _weight_shapes(config: ModelConfig, dtype: np.dtype) -> Weights:
    """Kept, since each call of `decode_step` chooses a back end, and this takes longer than a step."""
    return jax.eval_shape(kernel_weights, Decoder(config, abstract_params(config, dtype)))


def _why_no_megakernel(model: Decoder, batch: int) -> str | None:
    try:
        # An int8 cache needs the most shared memory, so a plan for it shows that any cache has one.
        make_plan(_weight_shapes(model.config, model.dtype), batch, model.config.head_dim, "int8", Tuning())
    except ValueError as obstacle:
        return str(obstacle)
    return None
