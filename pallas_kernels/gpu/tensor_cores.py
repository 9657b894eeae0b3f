"""Products on the tensor cores, in the card's own way: by Hopper's `wgmma`, or by the `mma.sync` that all have."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import vector

from pallas_kernels.gpu import addresses, card, layouts, widen
from pallas_kernels.gpu.addresses import SharedTile
from pallas_kernels.gpu.layouts import LANES, Ref

Result = TypeVar("Result")

PRODUCT = plgpu.Layout.WGMMA
"""The layout of a product, and of a left operand in registers. Each warp has 16 of every 64 rows."""

SWIZZLE = 128
"""Of an operand in shared memory, in bytes."""

BY_ROW = layouts.tiled(warps=[4, 1], lanes=[2, 16], vector=4)
"""For an operand on its way to shared memory. A warp has whole rows, so a row's sum stays in it."""


def operand_buffer(shape: tuple[int, ...], dtype: DTypeLike, swizzle: int = SWIZZLE) -> Ref:
    return plgpu.SMEM(shape, dtype, transforms=addresses.swizzled(dtype, swizzle))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class WgmmaSum:
    """Its products run in the background, and read their operands until they are awaited."""

    accumulator: Ref

    def plus(self, left: jax.Array | Ref, right_smem: Ref, *, transposed: bool = False) -> "WgmmaSum":
        """With `left @ right` added, or `left @ right.T`."""
        plgpu.wgmma(self.accumulator, left, right_smem.transpose((1, 0)) if transposed else right_smem)
        return self

    def total(self, pending: int = 0) -> jax.Array:
        """The last `pending` products, which are other sums', may run on."""
        return plgpu.wgmma_accumulator_load(self.accumulator, wait_n=pending) if pending else self.accumulator[...]


class MmaSum(NamedTuple):
    """The same in ordinary registers, where each product is complete at once."""

    value: jax.Array

    def plus(self, left: jax.Array | Ref, right_smem: Ref, *, transposed: bool = False) -> "MmaSum":
        return MmaSum(_add_product(self.value, left, right_smem, transposed))

    def total(self, pending: int = 0) -> jax.Array:
        return self.value


Sum = WgmmaSum | MmaSum


def accumulate(body: Callable[..., Result], *starts: jax.Array | tuple[int, int]) -> Result:
    """Calls `body` with a `Sum` for each of `starts`, which is its first value, or the shape of its zeros."""
    if not card.current().has_wgmma:
        return body(*(MmaSum(layouts.full(s, 0, PRODUCT) if isinstance(s, tuple) else s) for s in starts))

    def scoped(*accumulators: Ref) -> Result:
        for accumulator, start in zip(accumulators, starts, strict=True):
            if not isinstance(start, tuple):
                accumulator[...] = start
        return body(*map(WgmmaSum, accumulators))

    shapes: list[Any] = [start if isinstance(start, tuple) else start.shape for start in starts]
    return pl.run_scoped(scoped, *map(plgpu.ACC, shapes))


def product(
    left: jax.Array | Ref, right_smem: Ref, *, transposed: bool = False, plus: jax.Array | None = None
) -> jax.Array:
    """A single one, which is awaited at once."""
    start = (left.shape[0], right_smem.shape[0 if transposed else 1]) if plus is None else plus
    return accumulate(lambda total: total.plus(left, right_smem, transposed=transposed).total(), start)


def wait(pending: int = 0) -> None:
    """Until all products but the last `pending` have read their operands."""
    if card.current().has_wgmma:
        plgpu.wgmma_wait(pending)


def iota(shape: tuple[int, ...], axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=PRODUCT)


def load_along(vector: Ref, axis: int, shape: tuple[int, int]) -> jax.Array:
    """A product's worth of copies of a vector that lies along this axis."""
    return layouts.spread(layouts.load(vector, PRODUCT.reduce(1 - axis)), [axis], shape, PRODUCT)


def load_transposed(ref: Ref) -> jax.Array:
    return plgpu.layout_cast(layouts.load(ref.transpose((1, 0)), plgpu.Layout.WGMMA_TRANSPOSED), PRODUCT)


def store_transposed(ref: Ref, product: jax.Array) -> None:
    layouts.store(ref.transpose((1, 0)), plgpu.layout_cast(product, plgpu.Layout.WGMMA_TRANSPOSED).astype(ref.dtype))


def mma(left: Sequence[ir.Value], right: Sequence[ir.Value], sums: Sequence[ir.Value], dtype: DTypeLike) -> Any:
    """A warp's 16 by 16 times 16 by 8. A lane gives four words and two, and adds to four floats."""
    kind = "bf16" if dtype == jnp.bfloat16 else "f16"
    instruction = (
        f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )
    return mgpu_utils.inline_ptx(
        instruction, *left, *right, *sums, result_types=[ir.F32Type.get()] * 4, convergent=True
    )


def _add_product(total: jax.Array, left: jax.Array | Ref, right_smem: Ref, transposed: bool) -> jax.Array:
    """Each warp reads all of the right operand, in squares of 16."""
    blocks, groups, steps = len(total) // 64, total.shape[1] // 8, left.shape[1] // 16
    in_smem = addresses.ref_type(left.dtype, SWIZZLE)
    types = (PRODUCT, PRODUCT if isinstance(left, jax.Array) else in_smem, in_smem)

    @plgpu.inline_mgpu(arg_types=types, return_type=plgpu.ShapeDtypeStruct(total.shape, jnp.float32, PRODUCT))
    def add(_: Any, total: mgpu.FragmentedArray, left: Any, right: ir.Value) -> mgpu.FragmentedArray:
        floats = [vector.extract(pair, [], [i]) for pair in total.registers.flat for i in range(2)]
        sums, tile = np.array(floats, object).reshape(blocks, groups, 4), SharedTile.of(right, SWIZZLE)
        lane = addresses.thread() & LANES - 1
        for step in range(steps):
            lefts = [_left_words(left, block, step) for block in range(blocks)]
            for first in range(0, groups, 2):
                count = 2 * min(2, groups - first)
                if transposed:
                    place = (lane & 7) + (lane >> 4) * 8, (lane >> 3) & 1, 8 * first, 2 * step
                else:
                    place = lane & 15, lane >> 4, 16 * step, first
                rights = tile.load_matrices(*place, count=count, transposed=not transposed)
                for i, block in np.ndindex(count // 2, blocks):
                    at = block, first + i
                    sums[at] = mma(lefts[block], rights[2 * i : 2 * i + 2], sums[at], right_smem.dtype)
        total, pair = total.copy(), ir.VectorType.get((2,), ir.F32Type.get())
        total.registers.flat = [vector.from_elements(pair, list(two)) for two in sums.reshape(-1, 2)]
        return total

    return add(total, left, right_smem)


def _left_words(left: mgpu.FragmentedArray | ir.Value, block: int, step: int) -> Sequence[ir.Value]:
    """A lane's part of the warp's rows of these 64, in these 16 channels."""
    if isinstance(left, mgpu.FragmentedArray):
        return [widen.words(pair)[0] for pair in left.registers.reshape(left.shape[0] // 64, -1, 4)[block, step]]
    thread = addresses.thread()
    return SharedTile.of(left, SWIZZLE).load_matrices(
        (thread >> 5) * 16 + (thread & 15), (thread >> 4) & 1, 64 * block, 2 * step
    )
