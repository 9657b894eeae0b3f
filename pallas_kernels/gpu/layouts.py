"""Register layouts: which of a warpgroup's 4 warps and 32 lanes holds which element of an array."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, memref, vector

from pallas_kernels.gpu import card
from pallas_kernels.gpu.tiles import round_up
from pallas_kernels.gpu.widen import widen

WARPS, LANES = 4, 32

_ALIGNMENT = 1024
_MOSAIC_BYTES = 3 * 1024
"""Barriers, and scratch for reductions."""

# Pallas exports no types for these.
Layout = Any
Ref = Any

SCALAR = plgpu.Layout.WG_SPLAT(())

# What `inline_mgpu` is told of a kernel's input. From jax 0.12, it would otherwise count as written, which is refused.
INPUT = plgpu.RefType(**{"write": False} if hasattr(plgpu.RefType, "write") else {})  # type: ignore[arg-type]

# Lane semantics take our layouts as they are given. Approximate `exp2` and `rsqrt` are good to two float32 ulps.
COMPILER_PARAMS = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane, approx_math=True)


def tiled(warps: Sequence[int], lanes: Sequence[int], vector: int = 1) -> Layout:
    """Deals axis `i` out to `warps[i]` warps and `lanes[i]` lanes; a lane gets runs of `vector` along the last axis.

    Warps and lanes that are left over hold copies. A sum over an axis is free of communication if neither warps nor
    lanes share that axis, takes shuffles if lanes do, and goes through shared memory if warps do.
    """
    rank = len(warps)
    per_lane = (*[1] * (rank - 1), vector)
    per_warp = tuple(count * size for count, size in zip(lanes, per_lane, strict=True))
    per_group = tuple(count * size for count, size in zip(warps, per_warp, strict=True))

    def dims(counts: Sequence[int], total: int, first: int) -> tuple:
        copies = [plgpu.Replicated(total // math.prod(counts))] if math.prod(counts) < total else []
        return (*copies, *(first + axis for axis, count in enumerate(counts) if count > 1))

    return of_tiles((per_group, per_warp, per_lane), dims(warps, WARPS, -3 * rank), dims(lanes, LANES, -2 * rank))


def of_tiles(tiles: tuple, warp_dims: tuple, lane_dims: tuple) -> Layout:
    """Mosaic takes a layout only in its shortest spelling."""
    layout = mgpu.TiledLayout(plgpu.Tiling(tiles), warp_dims, lane_dims, -1, _check_canonical=False).canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


def flat(size: int) -> Layout:
    """A vector dealt out to as many threads as divide it."""
    lanes = math.gcd(size, LANES)
    warps = math.gcd(size // lanes, WARPS)
    return tiled([warps], [lanes], math.gcd(size // (lanes * warps), 4))


def by_row(rows: int, columns: int) -> Layout:
    """A matrix with each row in one warp."""
    lanes = math.gcd(columns, LANES)
    return tiled([math.gcd(rows, WARPS), 1], [1, lanes], math.gcd(columns // lanes, 4))


def load(ref: Ref, layout: Layout) -> jax.Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def load_float32(ref: Ref, layout: Layout) -> jax.Array:
    return widen(load(ref, layout), layout)


def gather(vector_smem: Ref, places: jax.Array, layout: Layout) -> jax.Array:
    """`vector_smem[places]`, in a layout in which a lane's elements stand alone."""
    result = plgpu.ShapeDtypeStruct(places.shape, vector_smem.dtype, layout)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout), return_type=result)
    def take(_: Any, ref: ir.Value, places: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        one = ir.VectorType.get((1,), ir.MemRefType(ref.type).element_type)
        taken = mgpu.FragmentedArray.splat(mgpu.c(0, one.element_type), places.shape, places.layout)
        for index, place in np.ndenumerate(places.registers):
            at = arith.index_cast(ir.IndexType.get(), vector.extract(place, [], [0]))
            taken.registers[index] = vector.from_elements(one, [memref.load(ref, [at])])
        return taken

    return take(vector_smem, places)


def store(ref: Ref, x: jax.Array) -> None:
    if x.shape == (1,):  # Pallas stores a single element only if it is a scalar.
        ref[0] = x.sum()
    elif hasattr(plgpu, "store"):  # From jax 0.12, an assignment must be to shared memory, and meet no bank twice.
        plgpu.store(ref, x, optimized=False)
    else:
        ref[...] = x


def clear(vector: Ref) -> None:
    store(vector, full(vector.shape, 0, flat(vector.shape[0])))


def bytes_of(ref: Ref) -> int:
    return math.prod(ref.shape) * jnp.dtype(ref.dtype).itemsize


def fit(scratch_types: Any) -> bool:
    """Whether a block's shared memory holds this tree of buffers and barriers."""
    sizes = [round_up(bytes_of(each), _ALIGNMENT) for each in jax.tree.leaves(scratch_types) if hasattr(each, "dtype")]
    return sum(sizes) + _MOSAIC_BYTES <= card.current().shared_memory


def full(shape: Sequence[int], value: float, layout: Layout) -> jax.Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def unravel(index: jax.Array, shape: Sequence[int]) -> list[jax.Array]:
    """`jnp.unravel_index` of a scalar that is in range."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return [lax.rem(lax.div(index, stride), size) for stride, size in zip(strides, shape, strict=True)]


def reciprocal(x: jax.Array) -> jax.Array:
    """Of positive numbers. A division is a dozen dependent instructions and a branch."""
    return jnp.square(lax.rsqrt(x))


def sigmoid(x: jax.Array) -> jax.Array:
    return reciprocal(1 + jnp.exp(-x))


def spread(x: jax.Array, axes: Sequence[int], shape: Sequence[int], layout: Layout) -> jax.Array:
    """Broadcasts `x` to `shape`, of which it has `axes`. Mosaic cannot guess the layout of a broadcast."""
    return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, axes), layout)
