"""A block for each token, which takes its best experts one after another, where XLA would sort them all."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import layouts, routing
from pallas_kernels.gpu.layouts import Ref


def route(scores: Array, chosen: int, normalized: bool) -> tuple[Array, Array]:
    tokens, count = scores.shape
    experts, shares = plgpu.kernel(
        functools.partial(_route, chosen, normalized),
        out_type=[
            jax.ShapeDtypeStruct((tokens, max(pl.next_power_of_2(chosen), 2)), dtype)
            for dtype in (jnp.int32, jnp.float32)
        ],
        scratch_types=[plgpu.SMEM((count,), jnp.float32)],
        grid=(tokens,),
        grid_names=("token",),
        compiler_params=layouts.COMPILER_PARAMS,
        kernel_name="expert_route",
    )(scores.astype(jnp.float32))
    return experts[:, :chosen], shares[:, :chosen]


def _route(
    wanted: int, normalized: bool, scores_gmem: Ref, chosen_gmem: Ref, shares_gmem: Ref, shares_smem: Ref
) -> None:
    token = lax.axis_index("token")
    scores = layouts.load(scores_gmem.at[token], routing.in_each_warp(scores_gmem.shape[1]))
    chosen, is_chosen = routing.choose(scores, wanted, lanes=chosen_gmem.shape[1])
    layouts.store(shares_smem, routing.shares(scores, is_chosen, normalized))
    layouts.store(shares_gmem.at[token], layouts.gather(shares_smem, chosen, routing.in_each_warp(len(chosen))))
    layouts.store(chosen_gmem.at[token], chosen)
