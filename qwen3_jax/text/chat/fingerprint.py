"""Telling one model's weights from another's. Saved chats hold the result, so it must never change."""

import dataclasses
import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, UInt32

from pallas_kernels.common.matrix import LowRank, Matrix
from pallas_kernels.common.mixed import Stack, layer_weights, matrices_of
from pallas_kernels.common.operands import of_layer
from qwen3_jax.model import Decoder
from qwen3_jax.model.parameters.paths import by_path
from qwen3_jax.quantization.parts import in_parts
from qwen3_jax.quantization.scheme import levels_name
from qwen3_jax.weights.adapt import merged_matrix


class Fingerprint(NamedTuple):
    whole: str
    unquantized: str
    """Of the weights that are not levels. Another release or device may round the same matrix to other levels."""


def model_fingerprint(model: Decoder) -> Fingerprint:
    """The same on every device, and for a bfloat16 checkpoint whether or not it was widened to float32."""
    whole = by_path(model.params)
    for path, update in model.updates.items():
        whole |= {f"{path}/{name}": factor for name, factor in update._asdict().items()}
    params = in_parts(whole)
    sums = jax.device_get(_checksums(params))
    plain = (path for path in whole if not isinstance(whole[path], Stack))
    return Fingerprint(_digest(params, params, sums), _digest(plain, params, sums))


def widened_fingerprints(model: Decoder) -> Iterator[str]:
    """What `unquantized` may have been in the release that loaded these stacks as plain numbers:

    Those that no one `Matrix` holds, and those of Qwen's FP8. If none stayed quantized, it merged an adapter that it
    loaded with the model.
    """
    params = by_path(model.params)
    levels = {path: {levels_name(m) if m.quantized else None for m in matrices_of(params[path])} for path in params}
    stacks = {path for path in params if isinstance(params[path], Stack)}
    unlike = {path for path in stacks if None in levels[path] or levels[path] >= {"int8", "fp8"}}
    all_fp8 = {path for path in stacks if levels[path] == {"fp8"}} | unlike
    sets = dict.fromkeys(frozenset(widened) for widened in (unlike, all_fp8) if widened)
    ways: list[tuple[frozenset[str], dict[str, LowRank]]] = [(widened, {}) for widened in sets]
    ways += [(widened, model.updates) for widened in sets if widened == stacks and model.updates]
    for widened, merged in ways:
        kept = {path: param for path, param in params.items() if path not in stacks and path not in merged}
        for path, update in ({} if merged else model.updates).items():
            kept |= {f"{path}/{name}": factor for name, factor in update._asdict().items()}
        remade = {path: params[path] for path in (*widened, *merged)}
        sums = _checksums(kept) | {p: _widened_checksum(remade[p], merged.get(p), model.dtype) for p in remade}
        yield _digest(sums, kept | remade, jax.device_get(sums))


def _digest(paths: Iterable[str], params: Mapping[str, Any], sums: Mapping[str, Any]) -> str:
    lines = [f"{path} {params[path].shape} {sums[path].tolist()}" for path in paths]
    return hashlib.sha256("\n".join(sorted(lines)).encode()).hexdigest()


@jax.jit(static_argnums=2)
def _widened_checksum(stack: Any, update: LowRank | None, dtype: np.dtype) -> UInt32[Array, ""]:
    """A layer at a time. The barriers keep XLA from dropping the rounding."""

    def of_one(layer: Array) -> Array:
        weights = lax.optimization_barrier(layer_weights(stack, layer).astype(dtype))
        if update is not None:
            weights = lax.optimization_barrier(merged_matrix(weights, of_layer(update, layer), dtype))
        return _checksum(_bits(weights))

    if len(stack.shape) == 2:
        return _checksum(_bits(lax.optimization_barrier(stack.weights().astype(dtype))))
    return _checksum(lax.map(of_one, jnp.arange(stack.shape[0])))


@jax.jit
def _checksums(params: dict[str, Any]) -> dict[str, Any]:
    return {
        path: _quantized_checksums(param) if isinstance(param, Matrix) else _checksum(_bits(param))
        for path, param in params.items()
    }


def _quantized_checksums(matrix: Matrix) -> UInt32[Array, " arrays"]:
    """A matrix at a time, and the same whether or not a mesh has split its groups."""

    def of_one(number: Array) -> Array:
        one = dataclasses.replace(lax.optimization_barrier((matrix, number))[0], index=jnp.unravel_index(number, stack))
        levels, *by_group = (_bits(one.cut(array)) for array in one.arrays.values())
        # Only a change from one group to the next counts, by the column at which it comes.
        changes = [jnp.diff(bits, prepend=jnp.uint32(0)) for bits in by_group]
        return jnp.stack([_checksum(levels), *(_checksum(bits, matrix.group_size) for bits in changes)])

    stack = matrix.shape[:-2]
    return jax.vmap(_checksum, 1)(lax.map(of_one, jnp.arange(math.prod(stack))))


def _bits(numbers: Array) -> UInt32[Array, "*shape"]:
    """A widened bfloat16 has an empty lower half, which the shift fills."""
    bits = lax.bitcast_convert_type(numbers.astype(jnp.float32), jnp.uint32)
    return bits ^ bits >> 16


def _checksum(bits: UInt32[Array, "*shape"], columns_apart: int = 1) -> UInt32[Array, ""]:
    """Sums of integers wrap exactly, in whatever order a device adds them. The odd factors make the order count."""
    for axis in range(bits.ndim):
        step = 2 * columns_apart if axis == bits.ndim - 1 else 2
        bits *= step * lax.broadcasted_iota(jnp.uint32, bits.shape, axis) + 1
    return bits.sum(dtype=jnp.uint32)
