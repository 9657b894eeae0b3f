"""The levels, scales and offsets in the blocks of each quantized type. The gguf package gives only their products."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from gguf import GGMLQuantizationType as Kind
from gguf import quants

from qwen3_jax.checkpoint.tensors.stored_weight import Levels

Unpacked = tuple[np.ndarray, ...]
"""For each block: a byte for each level, and in float32 a scale and any offset for each group."""


class BlockType(NamedTuple):
    storage: Levels
    unpack: Callable[..., Unpacked]
    field_bytes: tuple[int, ...]
    """Of each of a block's fields, which are the arguments of `unpack`."""

    def unpacked(self, blocks: np.ndarray) -> Unpacked:
        return self.unpack(*np.split(blocks, np.cumsum(self.field_bytes)[:-1], axis=1))


def _bits(field: np.ndarray, bits: int, run: int) -> np.ndarray:
    """A `run` of bytes holds as many numbers in its lowest bits, as many again in its next bits, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return (field.reshape(len(field), -1, 1, run) >> shifts & (1 << bits) - 1).reshape(len(field), -1)


def _half(field: np.ndarray) -> np.ndarray:
    return field.view(np.float16).astype(np.float32)


def _less(numbers: np.ndarray, middle: int) -> np.ndarray:
    return numbers.view(np.int8) - np.int8(middle)


def _q4_0(d: np.ndarray, qs: np.ndarray) -> Unpacked:
    return _bits(qs, 4, 16), _half(d), -8 * _half(d)


def _q4_1(d: np.ndarray, m: np.ndarray, qs: np.ndarray) -> Unpacked:
    return _bits(qs, 4, 16), _half(d), _half(m)


def _q5_0(d: np.ndarray, high: np.ndarray, qs: np.ndarray) -> Unpacked:
    return _less(_bits(qs, 4, 16) | _bits(high, 1, 1) << 4, 16), _half(d)


def _q5_1(d: np.ndarray, m: np.ndarray, high: np.ndarray, qs: np.ndarray) -> Unpacked:
    return _bits(qs, 4, 16) | _bits(high, 1, 1) << 4, _half(d), _half(m)


def _q8_0(d: np.ndarray, qs: np.ndarray) -> Unpacked:
    return qs, _half(d)


def _q2_k(scales: np.ndarray, qs: np.ndarray, d: np.ndarray, dmin: np.ndarray) -> Unpacked:
    return _bits(qs, 2, 32), _half(d) * (scales & 15), -_half(dmin) * (scales >> 4)


def _q3_k(high: np.ndarray, qs: np.ndarray, scales: np.ndarray, scales_high: np.ndarray, d: np.ndarray) -> Unpacked:
    products = _half(d) * _less(_bits(scales, 4, 8) | _bits(scales_high, 2, 4) << 4, 32)
    return _bits(qs, 2, 32) | _bits(high, 1, 32) << 2, products, -4 * products


def _q4_k(d: np.ndarray, dmin: np.ndarray, scales: np.ndarray, qs: np.ndarray) -> Unpacked:
    factors, minima = quants.Q4_K.get_scale_min(scales)
    return _bits(qs, 4, 32), _half(d) * factors, -_half(dmin) * minima


def _q5_k(d: np.ndarray, dmin: np.ndarray, scales: np.ndarray, high: np.ndarray, qs: np.ndarray) -> Unpacked:
    low, *scaling = _q4_k(d, dmin, scales, qs)
    return low | _bits(high, 1, 32) << 4, *scaling


def _q6_k(qs: np.ndarray, high: np.ndarray, scales: np.ndarray, d: np.ndarray) -> Unpacked:
    return _less(_bits(qs, 4, 64) | _bits(high, 2, 32) << 4, 32), _half(d) * scales.view(np.int8)


def _iq4_nl(d: np.ndarray, qs: np.ndarray) -> Unpacked:
    return np.array(quants.IQ4_NL.kvalues, np.int8)[_bits(qs, 4, 16)], _half(d)


def _iq4_xs(d: np.ndarray, scales_high: np.ndarray, scales: np.ndarray, qs: np.ndarray) -> Unpacked:
    levels, factor = _iq4_nl(d, qs)
    return levels, factor * _less(_bits(scales, 4, 1) | _bits(scales_high, 2, 1) << 4, 32)


def _mxfp4(exponent: np.ndarray, qs: np.ndarray) -> Unpacked:
    return _bits(qs, 4, 16), np.exp2(exponent.astype(np.float32) - 127)


def _nvfp4(scales: np.ndarray, qs: np.ndarray) -> Unpacked:
    return _bits(qs, 4, 8), 2 * quants.NVFP4.ue4m3_to_fp32(scales)  # The package halves them, and doubles the levels.


_F16, _F32 = np.dtype(np.float16), np.dtype(np.float32)

BLOCK_TYPES = {
    Kind.Q4_0: BlockType(Levels("int4", 32, _F16, _F16), _q4_0, (2, 16)),
    Kind.Q4_1: BlockType(Levels("int4", 32, _F16, _F16), _q4_1, (2, 2, 16)),
    Kind.Q5_0: BlockType(Levels("int8", 32, _F16), _q5_0, (2, 4, 16)),
    Kind.Q5_1: BlockType(Levels("int8", 32, _F16, _F16), _q5_1, (2, 2, 4, 16)),
    Kind.Q8_0: BlockType(Levels("int8", 32, _F16), _q8_0, (2, 32)),
    Kind.Q2_K: BlockType(Levels("int4", 16, _F32, _F32, two_level=True), _q2_k, (16, 64, 2, 2)),
    Kind.Q3_K: BlockType(Levels("int4", 16, _F32, _F32, two_level=True), _q3_k, (32, 64, 8, 4, 2)),
    Kind.Q4_K: BlockType(Levels("int4", 32, _F32, _F32, two_level=True), _q4_k, (2, 2, 12, 128)),
    Kind.Q5_K: BlockType(Levels("int8", 32, _F32, _F32, two_level=True), _q5_k, (2, 2, 12, 32, 128)),
    Kind.Q6_K: BlockType(Levels("int8", 16, _F32, two_level=True), _q6_k, (128, 64, 16, 2)),
    Kind.IQ4_NL: BlockType(Levels("int8", 32, _F16), _iq4_nl, (2, 16)),
    Kind.IQ4_XS: BlockType(Levels("int8", 32, _F32, two_level=True), _iq4_xs, (2, 2, 4, 128)),
    Kind.MXFP4: BlockType(Levels("fp4", 32, np.dtype(jnp.bfloat16)), _mxfp4, (1, 16)),
    Kind.NVFP4: BlockType(Levels("fp4", 16, _F32, two_level=True), _nvfp4, (4, 32)),
}
PLAIN_TYPES = {Kind.F32: _F32, Kind.F16: _F16, Kind.BF16: np.dtype(jnp.bfloat16)}
"""Any other type is dequantized by the gguf package."""
