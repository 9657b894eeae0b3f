"""Words of levels as operands of the tensor cores' smallest instruction, `mma.sync`, with no conversion.

The low byte of a bfloat16 counts in steps of 2**-133. So a masked word is a pair of tiny numbers, and the tokens are
made larger to meet them. The order of the columns within a word does not matter, as long as the tokens have the same.
Scales and offsets are left for the sums.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jaxlib.mlir import ir

from pallas_kernels.gpu import tensor_cores
from pallas_kernels.gpu.matmul.tiling import Cut

PRODUCT_UNIT = 2.0**-48
"""What 1 times 1 comes to. That leaves tokens a range of 1e-12 to 1e12."""


class PackedWord(NamedTuple):
    """How a word of levels is read as pairs of bfloat16. Pair `i` of `n` is columns `i` and `i + n`."""

    unpack: Sequence[str]
    """For each pair, PTX from the word, `$1`, to the pair, `$0`."""
    units: Sequence[float]
    """What a step from one level to the next is worth in each pair."""
    ones: int
    """A word that unpacks to those units."""
    zero: int = 0
    """How many of them a level of 0 unpacks to."""

    @staticmethod
    def of(cut: Cut) -> "PackedWord":
        return _WORDS["fp4" if cut.fp4 else cut.dtype.name]

    @property
    def factors(self) -> list[float]:
        """For each pair of a token."""
        return [PRODUCT_UNIT / unit for unit in self.units]

    def dot(self, chunks: Sequence[tuple[Sequence[ir.Value], Sequence[ir.Value]]]) -> Sequence[ir.Value]:
        """A lane's four sums. For each chunk, it gives its words of rows `i` and `i + 8`, and its pairs of a token."""
        f32, i32 = ir.F32Type.get(), ir.IntegerType.get_signless(32)
        sums: Sequence[ir.Value] = [mgpu.c(0, f32)] * 4
        for two_words, x in chunks:
            pairs = [mgpu_utils.inline_ptx(ptx, each, result_types=i32) for ptx in self.unpack for each in two_words]
            for i in range(0, len(x), 2):
                sums = tensor_cores.mma(pairs[2 * i : 2 * i + 4], x[i : i + 2], sums, jnp.bfloat16)
        return sums

    def scaled(self, products: jax.Array, x_sums: Any, scaling: Sequence[jax.Array], onto: Any = 0) -> jax.Array:
        """From a group's sums of levels times tokens, and of ones times tokens, to those of its weights, added on."""
        scales, *offsets = scaling
        if self.zero:
            offsets = [sum(offsets, -self.zero * scales)]
        return sum((x_sums * offset for offset in offsets), onto + products * scales)


def needs_sums(cut: Cut) -> bool:
    """Whether `scaled` uses its `x_sums`."""
    return len(cut.scaling) == 2 or PackedWord.of(cut).zero != 0


def constant(bits: int) -> ir.Value:
    return mgpu.c(bits, ir.IntegerType.get_signless(32))


def _masked(shift: int, mask: int, flip: int = 0) -> str:
    return f"shr.b32 $0, $1, {shift}; xor.b32 $0, $0, {flip}; and.b32 $0, $0, {mask};"


def _fp8(shift: int) -> str:
    """The sign stays on top, and the other seven bits go where a bfloat16's exponent and fraction meet."""
    return f"""{{ .reg .b32 signs, sizes; shl.b32 signs, $1, {shift}; shr.b32 sizes, signs, 4;
    and.b32 signs, signs, 0x80008000; and.b32 sizes, sizes, 0x07f007f0; or.b32 $0, signs, sizes; }}"""


def _fp4(shift: int, place: int) -> str:
    """A product copies each level to two places: one puts its sign on top, and one its other bits as `_fp8` does."""
    copies = (1 << 12 | 1 << 6) >> place
    return f"{_masked(shift, 0x000F000F << place)} mul.lo.u32 $0, $0, {copies}; and.b32 $0, $0, 0x81c081c0;"


_WORDS = {
    "fp4": PackedWord([_fp4(shift, place) for shift in (0, 8) for place in (0, 4)], [2.0**-126] * 4, ones=0x22222222),
    "uint8": PackedWord(
        [_masked(shift, mask) for shift in (0, 8) for mask in (0x000F000F, 0x00F000F0)],
        units=[2.0**-133, 2.0**-129] * 2,
        ones=0x11111111,
    ),
    "int8": PackedWord(
        [_masked(shift, 0x00FF00FF, flip=0x00800080) for shift in (0, 8)],
        units=[2.0**-133] * 2,
        ones=0x81818181,
        zero=128,
    ),
    "float8_e4m3fn": PackedWord([_fp8(8), _fp8(0)], units=[2.0**-120] * 2, ones=0x38383838),
}
