"""A model in fewer bits, and back."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.common.matrix import Matrix
from pallas_kernels.common.mixed import Mixed, Stack, layer_weights
from qwen3_jax import sharding
from qwen3_jax.interrupts import interruptible
from qwen3_jax.model.decoder import Decoder, check_model
from qwen3_jax.model.footprint import require_memory_for
from qwen3_jax.model.parameters.paths import by_path, nested
from qwen3_jax.quantization.blocks import in_blocks, quantized_stack, rows_of
from qwen3_jax.quantization.parts import from_parts, in_parts
from qwen3_jax.quantization.scheme import Scheme


@interruptible()
def quantize(model: Decoder, to: str, group_size: int | None = None) -> Decoder:
    """The model with its matrices in "int4", "int8" or "fp8", and its embedding and head in int8.

    `group_size` weights of a row share a scale; by default the largest of 128, 64 and 32 that divides the row. Norms,
    biases and routers are shared with `model`, which is left as it is.
    """
    params = _by_path(model)
    made = _remade(model, in_parts(params), Scheme(to, group_size).changes(params), _quantized)
    return model.with_params(nested(from_parts(params, made)))


@interruptible()
def dequantize(model: Decoder) -> Decoder:
    """The model with each quantized matrix as a plain array in the activations' type."""
    matrices = {path: param for path, param in _by_path(model).items() if isinstance(param, Stack)}
    forms = {path: jax.ShapeDtypeStruct(matrix.shape, model.dtype) for path, matrix in matrices.items()}
    require_memory_for(_by_path(model) | forms, model.mesh)
    return model.with_params(nested(_by_path(model) | _remade(model, matrices, forms, _dequantized)))


def _by_path(model: Decoder) -> dict[str, Any]:
    check_model(model)
    return by_path(model.params)


def _remade(model: Decoder, params: dict[str, Any], forms: dict[str, Any], make: Callable[..., Any]) -> dict[str, Any]:
    """For each of these forms, by path: `make(parameter, form, sharded)`."""
    remade = functools.partial(sharding.remade, model.mesh, sharded=model.mesh is not None)
    return {path: remade(path, make, params[path], form=form) for path, form in forms.items()}


def _quantized(weight: Any, form: Matrix, sharded: bool) -> Matrix:
    return quantized_stack(rows_of(weight), form, sharded=sharded)


def _dequantized(matrix: Stack, form: jax.ShapeDtypeStruct, sharded: bool) -> jax.Array:
    if isinstance(matrix, Mixed):
        return lax.map(lambda layer: layer_weights(matrix, layer).astype(form.dtype), jnp.arange(form.shape[0]))
    return in_blocks(lambda *block: rows_of(matrix)(*block).astype(form.dtype), form, sharded=sharded)
