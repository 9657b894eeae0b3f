"""Conversion to float32 with the fewest instructions. Kernels that only stream bytes spend most of theirs on it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, vector


def _unpack_int8(count: int) -> str:
    """A byte plus 128, as the low bits of the float 2**23, is worth 2**23 + 128 more than the byte.

    The conversion instruction runs at an eighth of the rate of these.
    """
    each = (f"prmt.b32 ${i}, bytes, 0x4b000000, 0x765{i}; sub.f32 ${i}, ${i}, {2**23 + 128}.0;" for i in range(count))
    return f"{{ .reg .b32 bytes; xor.b32 bytes, ${count}, 0x80808080;{''.join(each)}}}"


# From one 32-bit word, the last operand, to the floats that it packs.
_UNPACK = {
    # A bfloat16 is the upper half of a float32. The compiler's own conversion takes three instructions for a pair.
    "bfloat16": "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;",
    "int8": _unpack_int8(4),
}
# From two levels in the low bits of a word, the last operand, to their floats.
_UNPACK_PAIR = {
    "int8": _unpack_int8(2),
    # The sign stays on top, and the other seven bits go where a float32's exponent and fraction meet.
    "float8_e4m3fn": "{ .reg .b32 low, high; shl.b32 low, $2, 24; shl.b32 high, $2, 16;"
    + "".join(
        f"shr.s32 {byte}, {byte}, 4; and.b32 {byte}, {byte}, 0x87f00000; mul.f32 ${i}, {byte}, {2**120}.0;"
        for i, byte in enumerate(["low", "high"])
    )
    + "}",
}


def widen(x: jax.Array, layout: Any) -> jax.Array:
    per_word = 4 // x.dtype.itemsize
    width = layout.to_mgpu().vector_length
    if x.dtype.name not in _UNPACK or width % per_word:
        return x.astype(jnp.float32)

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct(x.shape, jnp.float32, layout))
    def unpack(_: Any, packed: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        f32 = ir.F32Type.get()
        wide = mgpu.FragmentedArray.splat(mgpu.c(0, f32), packed.shape, packed.layout)
        for index, register in np.ndenumerate(packed.registers):
            floats: list[ir.Value] = []
            for word in words(register):
                floats += mgpu_utils.inline_ptx(_UNPACK[x.dtype.name], word, result_types=[f32] * per_word)
            wide.registers[index] = vector.from_elements(ir.VectorType.get((width,), f32), floats)
        return wide

    return unpack(x)


def widen_pairs(pairs: jax.Array, layout: Any) -> jax.Array:
    """`widen` of levels of 8 bits, in a layout in which a lane holds two at a time."""

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct(pairs.shape, jnp.float32, layout))
    def unpack(_: Any, packed: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        f32 = ir.F32Type.get()
        wide = mgpu.FragmentedArray.splat(mgpu.c(0, f32), packed.shape, packed.layout)
        for index, register in np.ndenumerate(packed.registers):
            bits = vector.bitcast(ir.VectorType.get((1,), ir.IntegerType.get_signless(16)), register)
            word = arith.extui(ir.IntegerType.get_signless(32), vector.extract(bits, [], [0]))
            floats = mgpu_utils.inline_ptx(_UNPACK_PAIR[pairs.dtype.name], word, result_types=[f32] * 2)
            wide.registers[index] = vector.from_elements(ir.VectorType.get((2,), f32), floats)
        return wide

    return unpack(pairs)


def words(register: ir.Value) -> list[ir.Value]:
    """The 32-bit words in which a thread holds a vector of narrower numbers."""
    count = mgpu.bitwidth(register.type) // 32
    packed = vector.bitcast(ir.VectorType.get((count,), ir.IntegerType.get_signless(32)), register)
    return [vector.extract(packed, [], [i]) for i in range(count)]
