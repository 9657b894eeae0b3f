"""The memory that a model's weights take, and would take in fewer bits."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from jax.sharding import Mesh

from pallas_kernels.common.matrix import Matrix
from qwen3_jax import sharding
from qwen3_jax.config import ModelConfig
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.memory import require_memory
from qwen3_jax.model.decoder import Decoder
from qwen3_jax.model.parameters.paths import Abstract, Params, is_quantized, tree_bytes
from qwen3_jax.quantization.parts import in_parts
from qwen3_jax.quantization.scheme import Scheme, levels_name, quantized_as


def require_memory_for(params: Mapping[str, Abstract], mesh: Mesh | None) -> None:
    """Refuses parameters, by path, that do not fit on their devices, and says what fewer bits would take."""
    try:
        require_memory(f"the model in {storage(params)}", sharding.bytes_on_a_device(mesh, params))
    except Qwen3Error as error:
        smaller = [f"{size / 1e9:,.2f} GB with quantize={name!r}" for name, size in in_fewer_bits(params, mesh).items()]
        raise Qwen3Error(f"{error}. It would take {', or '.join(smaller)}" if smaller else str(error)) from None


def in_fewer_bits(params: Mapping[str, Abstract], mesh: Mesh | None) -> dict[str, int]:
    """The bytes on a device in 8 and in 4 bits, if those are fewer bits than it has."""
    names = ["int4"] if is_quantized(dict(params)) else ["int8", "int4"]
    sizes, now = {}, sharding.bytes_on_a_device(mesh, params)
    for name in names:
        with contextlib.suppress(Qwen3Error):  # Odd sizes cannot have 4 bits.
            sizes[name] = sharding.bytes_on_a_device(mesh, quantized_as(Scheme(name), params))
    return {name: size for name, size in sizes.items() if size < now}


def storage(params: Mapping[str, Abstract]) -> str:
    """Such as "bfloat16", or "int4, int8 and bfloat16"."""
    params = in_parts(params)
    levels = sorted({levels_name(param) for param in params.values() if isinstance(param, Matrix)})
    plain = sorted({param.dtype.name for param in params.values() if not isinstance(param, Matrix)})
    *others, last = levels + plain
    return f"{', '.join(others)} and {last}" if others else last


def step_weight_bytes(model: Decoder, tokens: int = 1) -> int:
    return read_by_a_step(model.config, model.params, tokens, tree_bytes)


def read_by_a_step(config: ModelConfig, params: Params, tokens: int, size: Callable[[Any], int]) -> int:
    """The `size` of what it reads: no embedding that is not also the head, and only the experts that it can choose."""
    unread = 0 if config.tied_head else size(params.get("embedding"))
    if experts := config.experts:
        idle = max(0, experts.count - tokens * experts.chosen)
        unread += size(params["layers"]["mlp"]["experts"]) * idle // experts.count
    return size(params) - unread
