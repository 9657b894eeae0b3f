"""The chosen experts' projections: one launch, whose blocks are shared out among the experts."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.common.matrix import Matrix
from pallas_kernels.gpu import card, layouts, tiles
from pallas_kernels.gpu.layouts import Ref
from pallas_kernels.gpu.matmul import projection
from pallas_kernels.gpu.matmul.row_bands import Bands
from pallas_kernels.matmul import matvec


def project_experts(
    x: jax.Array,
    weights: Matrix,
    chosen: jax.Array,
    layer: jax.Array,
    gain: jax.Array | None,
    eps: float,
    gate: Matrix | None,
    shared: Sequence[Matrix] = (),
) -> jax.Array:
    """`shared` are any gate and the weights of one more expert, whose row comes last."""
    rows, count = weights.shape[2], len(chosen) + bool(shared)
    blocks_each = max(1, min(rows // tiles.TILE_ROWS, card.multiprocessors() // count))
    matrices = [[Bands.of(stack).in_boxes() for stack in filter(None, kind)] for kind in ((gate, weights), shared)]
    body = functools.partial(_chosen_matvecs, blocks_each, eps)
    out = jax.ShapeDtypeStruct((count, rows), jnp.float32)
    kernel = matvec.kernel(body, "expert_matvec", out, count * blocks_each, weights)
    return kernel(x, *matrices, chosen, layer[None], gain)


def _chosen_matvecs(
    blocks_each: int,
    eps: float,
    x_gmem: Ref,
    routed: list[Bands],
    shared: list[Bands],
    chosen_gmem: Ref,
    layer_gmem: Ref,
    gain_gmem: Ref | None,
    out_gmem: Ref,
    *scratch: Ref,
) -> None:
    layer, block = layer_gmem[0], lax.axis_index("block")
    choice, experts = lax.div(block, blocks_each), routed[0].values.shape[1]

    def finish(rows: pl.Slice, *products: jax.Array) -> None:
        layouts.store(out_gmem.at[choice, rows], projection.swiglu(*products) if len(products) == 2 else products[0])

    def multiply(stacks: list[Bands], *index: jax.Array) -> None:
        matvec.multiply_share(
            x_gmem.at[0 if x_gmem.shape[0] == 1 else choice],
            [stack.at(layer, *index) for stack in stacks],
            None if gain_gmem is None else gain_gmem.at[layer],
            eps,
            lax.rem(block, blocks_each),
            blocks_each,
            finish,
            *scratch,
        )

    pl.when(choice < chosen_gmem.shape[0])(lambda: multiply(routed, jnp.clip(chosen_gmem[choice], 0, experts - 1)))
    if shared:
        pl.when(choice == chosen_gmem.shape[0])(lambda: multiply(shared))
