"""Decoding in the formats that people publish, with random levels in the stacks that loading such a file gives."""

import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gguf import GGMLQuantizationType as Kind

import qwen3_jax as qj
from benchmarks.gpu.conditioning import conditioned
from benchmarks.gpu.decoding import prepared, step_timer
from benchmarks.gpu.harness import Measure
from benchmarks.gpu.shapes import config_json
from pallas_kernels import Matrix
from qwen3_jax.checkpoint.gguf.blocks import BLOCK_TYPES
from qwen3_jax.checkpoint.safetensors.quantized.estimate import ExpectedTensor
from qwen3_jax.checkpoint.tensors.stacks import Stacks
from qwen3_jax.checkpoint.tensors.stored_weight import Levels
from qwen3_jax.config import parse_config
from qwen3_jax.model.parameters.names import pieces_by_path
from qwen3_jax.model.parameters.paths import in_dtype, nested, shapes_by_path
from qwen3_jax.quantization.parts import from_parts, in_parts
from qwen3_jax.quantization.scheme import is_matrix
from qwen3_jax.weights.random import random_param

_F16 = np.dtype(np.float16)


def q4_k_m_type(tensor: str, layers: int) -> Kind:
    """llama.cpp gives more bits to the head, and to v and down in the first and last eighth and every third between."""
    found = re.search(r"(\d+)\.\w+\.(v|down)_proj", tensor)
    layer, eighth = int(found[1]) if found else 0, layers // 8
    has_more = found and (layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2)
    return Kind.Q6_K if has_more or tensor.startswith("lm_head") else Kind.Q4_K


def _int4(tensor: str, _: int) -> Levels:
    return Levels("int4", 128, _F16, _F16) if ".layers." in tensor else Levels("int8", 128, _F16)


FORMATS: dict[str, Callable[[str, int], Levels | None]] = {
    "Q4_K_M": lambda tensor, layers: BLOCK_TYPES[q4_k_m_type(tensor, layers)].storage,
    "NVFP4": lambda tensor, _: Levels("fp4", 16, _F16) if ".layers." in tensor else None,
    "int4": _int4,
    "partly int4": lambda tensor, _: None if re.search(r"layers\.0\.|in_proj_[ab]\.", tensor) else _int4(tensor, _),
}


def steps(size: str, format: str, backend: str = "auto", batches: tuple[int, ...] = (1,)) -> Measure:
    timer = functools.partial(step_timer, model_in(size, format), 128, backend=backend)
    return prepared({f"{size} {format} {batch}x128 {backend}": functools.partial(timer, batch) for batch in batches})


def model_in(size: str, format: str) -> qj.Decoder:
    config = parse_config(config_json(size))
    pieces, tensors = pieces_by_path(config), dict[str, Any]()
    for name, path in {piece.tensor: at for at in pieces for piece in pieces[at]}.items():
        storage = FORMATS[format](name, config.num_layers) if is_matrix(path) else None
        tensors[name] = ExpectedTensor(name, storage)
    like = in_dtype(Stacks(tensors, pieces, shapes_by_path(config)).params, jnp.bfloat16)

    def make() -> dict[str, Any]:
        parts = enumerate(in_parts(like).items())
        return nested(from_parts(like, {path: _random(config, path, salt, part) for salt, (path, part) in parts}))

    return conditioned(qj.Decoder(config, jax.jit(make)()))


def _random(config: qj.ModelConfig, path: str, salt: int, like: Any) -> Any:
    """Weights keep the variance of what they multiply. Scales are float16, as in any 16-bit model."""

    def uniform(shape: tuple[int, ...], seed: int) -> jax.Array:
        return random_param(config, "bias", jnp.uint32(salt << 20 | seed << 18), shape) + 0.5

    if not isinstance(like, Matrix):
        return random_param(config, path, jnp.uint32(salt << 20), like.shape).astype(like.dtype)
    values = (256 * uniform(like.values.shape, 1)).astype(jnp.uint8).view(like.values.dtype)
    spread = 74 if like.packing == 1 else 2.9 if like.fp4 else 4.6
    scales = (0.5 + uniform(like.arrays["scales"].shape, 2)) / (spread * like.shape[-1] ** 0.5)
    offsets = None if like.offsets is None else (-7.5 * scales).astype(_F16)
    return Matrix(values, scales.astype(_F16), offsets, fp4=like.fp4)
