"""Models with random weights, for tests and benchmarks."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax import lax
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float32, UInt32

from qwen3_jax import sharding
from qwen3_jax.config import ModelConfig, named_config
from qwen3_jax.dtypes import resolve_dtype
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.inputs import whole_number
from qwen3_jax.interrupts import interruptible
from qwen3_jax.memory import require_memory
from qwen3_jax.model.decoder import Decoder
from qwen3_jax.model.params import Params, shapes_by_path


@interruptible()
def random_model(
    config: str | ModelConfig, seed: int = 0, *, dtype: DTypeLike = "auto", mesh: Mesh | None = None
) -> Decoder:
    """A model of this shape, or of a named one such as "qwen3-0.6b". Norm gains and biases are random too.

    A seed gives the same weights on every device and, but for rounding, in every type.
    """
    if isinstance(config, str):
        config = named_config(config)
    if not isinstance(config, ModelConfig):
        raise Qwen3Error(f"config must be a ModelConfig or a name such as 'qwen3-0.6b', got {config!r}")
    dtype = resolve_dtype(dtype)
    shapes = shapes_by_path(config)
    salts = np.random.default_rng(whole_number("seed", seed, least=0)).integers(2**32, size=len(shapes), dtype="uint32")
    sharding.check_mesh(mesh, config)
    out_shardings = None
    if mesh is not None:
        places = {path: sharding.param_sharding(mesh, path, shape) for path, shape in shapes.items()}
        shapes = {path: places[path].shard_shape(shape) for path, shape in shapes.items()}
        out_shardings = traverse_util.unflatten_dict(places, sep="/")
    require_memory("the model", sum(map(math.prod, shapes.values())) * dtype.itemsize)
    make = jax.jit(_random_params, static_argnums=(1, 2), out_shardings=out_shardings)
    return Decoder(config, make(salts, config, dtype), mesh)


def _random_params(salts: UInt32[Array, " params"], config: ModelConfig, dtype: np.dtype) -> Params:
    params = {}
    for salt, (path, shape) in zip(salts, shapes_by_path(config).items(), strict=True):
        noise = _uniform(salt, shape)
        if path.endswith("gain"):
            value = noise / 2 if config.norm == "rms_plus_one" and "delta_net" not in path else 1 + noise / 2
        elif path.endswith("log_rate"):
            value = 3 * noise - 2  # From heads that remember hundreds of tokens to heads that remember one.
        elif path.endswith("bias"):
            value = noise / 2
        else:
            value = noise * math.sqrt(3 / shape[-1])  # Keeps the variance of what it multiplies.
        params[path] = value.astype(dtype)
    return traverse_util.unflatten_dict(params, sep="/")


def _uniform(salt: UInt32[Array, ""], shape: tuple[int, ...]) -> Float32[Array, "*shape"]:
    """Noise in -1..1 from a hash of each element's index.

    Unlike `jax.random`, this is one small fused loop on every device, with no temporary the size of the weights.
    """
    bits = salt
    for axis in range(len(shape)):
        bits += lax.broadcasted_iota(jnp.uint32, shape, axis)
        # The finalizer of MurmurHash3.
        bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
        bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
        bits ^= bits >> 16
    return (bits >> 8).astype(jnp.float32) / 2**23 - 1
