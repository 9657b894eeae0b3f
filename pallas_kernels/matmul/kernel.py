"""Rows times a weight matrix: a few at the speed at which the GPU reads the matrix, and more at its tensor cores'.

A block streams the weights of 64 features, for up to 128 rows. Where that gives too few blocks, several each take
a part of the input channels, and the parts are added in a fixed order: every run gives the same bits.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from pallas_kernels.common.matrix import LowRank, Matrix
from pallas_kernels.common.operands import of_layer
from pallas_kernels.gpu import card, cluster, copies, layouts, tensor_cores
from pallas_kernels.gpu.copies import Copy
from pallas_kernels.gpu.layouts import Layout, Ref
from pallas_kernels.gpu.matmul.projection import swiglu
from pallas_kernels.gpu.matmul.row_bands import Bands
from pallas_kernels.gpu.matmul.tiling import Cut
from pallas_kernels.gpu.matmul.weight_stream import StreamBuffers, WeightStream, tokens_buffer, tokens_layout
from pallas_kernels.gpu.tensor_cores import PRODUCT, SWIZZLE, operand_buffer
from pallas_kernels.gpu.tiles import ROW_GROUP, round_up
from pallas_kernels.matmul import low_rank, reference
from pallas_kernels.matmul.plan import BLOCK_FEATURES, Tiling, plan_projection


class Operands(NamedTuple):
    x: Ref
    matrices: list[Bands]  # the weights, then the gate if there is one
    terms: list[low_rank.Term | None]  # an adapter's, for each of those
    layer: Ref | None
    gain: Ref | None
    bias: Ref | None
    residual: Ref | None


class ProjectionBuffers(NamedTuple):
    """A block's shared memory. What a projection does not need is None."""

    weights: StreamBuffers
    x: Ref  # a ring like the weights'; with a fused norm, all of this block's channels at once
    out: Ref = None
    raw_x: Ref = None
    raw_x_landed: Ref = None
    residual: Ref = None
    residual_landed: Ref = None
    products: Ref = None  # this block's part, for the finishers to read
    products_written: Ref = None  # a barrier across the cluster
    products_read: Ref = None  # another: a block's shared memory is gone once it exits


def project(
    x: Float[Array, "batch in"],
    weights: Matrix,
    layer: Int32[Array, ""] | None,
    *,
    gain: Float[Array, "layers in"] | None,
    eps: float,
    bias: Float[Array, "layers out"] | None,
    gate: Matrix | None,
    updates: tuple[LowRank | None, LowRank | None],
    residual: Float[Array, "batch out"] | None,
    operand_dtype: jnp.dtype,
    out_dtype: jnp.dtype,
) -> Float[Array, "batch out"]:
    batch, features = len(x), weights.shape[1]
    matrices = [Bands.of(matrix) for matrix in (weights, gate) if matrix is not None]
    plan = plan_projection(batch, features, Cut.of(weights), matrices=len(matrices), normed=gain is not None)
    index = jnp.int32(0) if layer is None else layer
    terms = low_rank.terms(x, list(updates[: len(matrices)]), index, gain, eps, plan.all_rows, operand_dtype)
    if not plan.fused_norm:
        if gain is not None:
            x, gain = reference.normalize(x, gain[index], eps), None
        x = x.astype(operand_dtype)
    x = jnp.pad(x, ((0, copies.missing_rows(batch, plan.all_rows)), (0, 0)))
    operands = Operands(x, matrices, terms, None if layer is None else layer[None], gain, None, None)

    def launch(operands: Operands, out_shape: tuple[int, ...], out_dtype: DTypeLike) -> Array:
        return plgpu.kernel(
            functools.partial(_kernel, plan, eps),
            out_type=jax.ShapeDtypeStruct(out_shape, out_dtype),
            scratch_types=[_allocate(plan, operands, operand_dtype, out_dtype)],
            **_grid(plan, pl.cdiv(features, BLOCK_FEATURES)),
            compiler_params=layouts.COMPILER_PARAMS,
            kernel_name="project",
        )(operands)

    padded = plan.all_rows, round_up(features, BLOCK_FEATURES)
    if plan.parts > 1 and not plan.fused_finish:
        parts = launch(operands, (len(matrices), plan.parts, *padded), jnp.float32)
        products = [functools.reduce(jnp.add, each) for each in parts[..., :batch, :features]]
        return reference.finish(*products, bias=of_layer(bias, index), residual=residual).astype(out_dtype)
    if bias is not None:  # Past the last feature, copies fill in zeros and drop results, but a bias is loaded.
        operands = operands._replace(bias=jnp.pad(bias, ((0, 0), (0, padded[1] - features))))
    if plan.fused_finish:
        return launch(operands._replace(residual=residual), (batch, features), out_dtype)
    out = launch(operands, padded, out_dtype if residual is None else jnp.float32)[:batch, :features]
    return reference.finish(out, bias=None, residual=residual).astype(out_dtype)


def _grid(plan: Tiling, blocks: int) -> dict[str, Any]:
    """Neighbours have the same weights, and all but one find them in L2."""
    jobs = blocks * plan.row_blocks
    if plan.fused_finish and card.current().has_tma:
        return {"grid": (jobs,), "grid_names": ("job",), "cluster": (plan.parts,), "cluster_names": ("part",)}
    return {"grid": (jobs, plan.parts), "grid_names": ("job", "part")}


def _allocate(plan: Tiling, operands: Operands, dtype: jnp.dtype, out_dtype: DTypeLike) -> ProjectionBuffers:
    matrices, cut = len(operands.matrices), operands.matrices[0].cut
    x_shape = (plan.rows, plan.part_channels) if plan.fused_norm else (plan.stages, plan.rows, plan.tile_channels)
    out_shape = (plan.finisher_rows, BLOCK_FEATURES)
    shared = ProjectionBuffers(
        weights=StreamBuffers.types(
            cut, (plan.stages, matrices, BLOCK_FEATURES, plan.tile_channels), not plan.fused_norm
        ),
        x=tokens_buffer(x_shape, dtype, cut),
        out=plgpu.SMEM(out_shape, out_dtype) if plan.fused_finish else None,
    )
    if plan.fused_norm:
        raw_x = operand_buffer((plan.rows, plan.channels), operands.x.dtype)
        shared = shared._replace(raw_x=raw_x, raw_x_landed=plgpu.Barrier())
    if operands.residual is not None:
        shared = shared._replace(residual=plgpu.SMEM(out_shape, jnp.float32), residual_landed=plgpu.Barrier())
    if plan.parts > 1 and plan.fused_finish:
        products = operand_buffer((matrices, BLOCK_FEATURES, plan.rows), jnp.float32, swizzle=4 * ROW_GROUP)
        barrier = plgpu.ClusterBarrier(collective_axes=("part",))
        shared = shared._replace(products=products, products_written=barrier, products_read=barrier)
    return shared


def _kernel(plan: Tiling, eps: float, gmem: Operands, out_gmem: Ref, shared: ProjectionBuffers) -> None:
    part = lax.axis_index("part")
    finishes = part < plan.finishers
    layer = 0 if gmem.layer is None else gmem.layer[0]
    block, row_block = lax.div(lax.axis_index("job"), plan.row_blocks), lax.rem(lax.axis_index("job"), plan.row_blocks)
    features, rows = pl.ds(block * BLOCK_FEATURES, BLOCK_FEATURES), pl.ds(row_block * plan.rows, plan.rows)
    own_rows = pl.ds(part * plan.finisher_rows, plan.finisher_rows)
    rows_to_finish = pl.ds(rows.start + own_rows.start, plan.finisher_rows)
    # A slice that passes the batch is allowed only if its start is traced. Copies fill in zeros, and drop the excess.
    x_gmem = gmem.x.at[rows]
    weights = WeightStream(
        matrices=[stack.at(layer) for stack in gmem.matrices],
        block=block,
        first_tile=part * plan.steps,
        tiles=plan.steps,
        smem=shared.weights,
        x_gmem=None if plan.fused_norm else x_gmem,
        x_smem=shared.x,
        fetch=copies.fetch_once if plan.row_blocks == 1 else copies.fetch,
    )

    # Every read starts before anything is waited for. The norm's go first, lest they queue behind a ring of weights.
    if gmem.gain is not None:
        own_channels = pl.ds(part * plan.part_channels, plan.part_channels)
        by_row = tokens_layout(shared.x, gmem.matrices[0].cut)
        copies.fetch(Copy(x_gmem, shared.raw_x, SWIZZLE), shared.raw_x_landed)
        gain = layouts.load(gmem.gain.at[layer, own_channels], by_row.reduce(0))
    weights.start()
    for term in filter(None, gmem.terms):
        term.prefetch(layer, features)
    if gmem.residual is not None:
        residual_gmem = gmem.residual.at[rows_to_finish, features]
        pl.when(finishes)(lambda: copies.fetch(Copy(residual_gmem, shared.residual), shared.residual_landed))
    bias = None if gmem.bias is None else layouts.load_float32(gmem.bias.at[layer, features], PRODUCT.reduce(1))

    if gmem.gain is not None:
        _normalize(shared, gain, own_channels, eps, by_row)
    products = weights.products()

    def adapted(rows: pl.Slice, products: Sequence[Array]) -> list[Array]:
        pairs = zip(gmem.terms, products, strict=True)
        return [term.add_to(out, layer, features, rows) if term else out for term, out in pairs]

    def finished(products: Sequence[Array]) -> Array:
        return _biased_and_gated(bias, *adapted(rows_to_finish, products))

    def store(*products: Array) -> None:
        _store(shared, out_gmem.at[rows_to_finish, features], finished(products))

    if plan.parts == 1:
        if plan.fused_finish:
            store(*products)
        else:
            tensor_cores.store_transposed(out_gmem.at[rows, features], finished(products))
        return
    if not plan.fused_finish:
        if any(gmem.terms):
            products = lax.cond(part == 0, functools.partial(adapted, rows), list, products)
        for i, product in enumerate(products):
            tensor_cores.store_transposed(out_gmem.at[i, part, rows, features], product)
        return

    for i, product in enumerate(products):
        shared.products[i] = product
    cluster.share_stores(shared.products_written)
    pl.when(finishes)(lambda: store(*_add_parts(shared.products, plan.parts, own_rows)))
    cluster.meet(shared.products_read)


def _normalize(shared: ProjectionBuffers, gain: Array, channels: pl.Slice, eps: float, by_row: Layout) -> None:
    """Fills `shared.x` with these channels of the normalised `shared.raw_x`."""
    plgpu.barrier_wait(shared.raw_x_landed)
    gain = gain.astype(jnp.float32)
    whole = layouts.load_float32(shared.raw_x, by_row)
    scale = lax.rsqrt((whole * whole).sum(axis=1) * (1 / whole.shape[1]) + eps)
    x = layouts.load_float32(shared.raw_x.at[:, channels], by_row)
    x = x * layouts.spread(scale, [0], x.shape, by_row) * layouts.spread(gain, [1], x.shape, by_row)
    shared.x[...] = x.astype(shared.x.dtype)
    copies.commit()


def _add_parts(products_smem: Ref, parts: int, rows: pl.Slice) -> list[Array]:
    peers = [plgpu.cluster_ref(products_smem, {"part": jnp.int32(part)}) for part in range(parts)]
    return [
        functools.reduce(jnp.add, [layouts.load(peer.at[matrix, :, rows], PRODUCT) for peer in peers])
        for matrix in range(products_smem.shape[0])
    ]


def _biased_and_gated(bias: Array | None, out: Array, gate: Array | None = None) -> Array:
    if bias is not None:
        out += layouts.spread(bias, [0], out.shape, PRODUCT)
    return out if gate is None else swiglu(gate, out)


def _store(shared: ProjectionBuffers, out_gmem: Ref, out: Array) -> None:
    """Stores `[features, rows]` as `[rows, features]`, with any residual."""
    out = plgpu.layout_cast(out, plgpu.Layout.WGMMA_TRANSPOSED)
    if shared.residual is not None:
        plgpu.barrier_wait(shared.residual_landed)
        out += layouts.load(shared.residual.transpose((1, 0)), plgpu.Layout.WGMMA_TRANSPOSED)
    layouts.store(shared.out.transpose((1, 0)), out.astype(out_gmem.dtype))
    copies.store(shared.out, out_gmem)
