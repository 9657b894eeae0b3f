"""Sorts the tokens into blocks of rows with one expert each: a launch normalises each token, and copies it there."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Float

from pallas_kernels.common import routing
from pallas_kernels.gpu import layouts
from pallas_kernels.gpu.layouts import Ref
from pallas_kernels.gpu.routing import in_each_warp


def scatter(
    x: Array,
    chosen: Array,
    layer: Array,
    gain: Array | None,
    *,
    eps: float,
    experts: int,
    rows: int,
    shared: bool,
    dtype: DTypeLike,
) -> tuple[Float[Array, "blocks rows hidden"], routing.Assignment]:
    """For a `shared` expert, blocks with all tokens in order follow those of the assignment.

    A row that has no token is undefined: no other row of a product depends on it.
    """
    # Few choices may each take a block, and then the kernel can find their places at once.
    plan = None if chosen.size <= experts else routing.in_blocks(chosen.clip(0, experts - 1), experts, rows)
    routed = chosen.size if plan is None else len(plan.owners)
    out_types = [jax.ShapeDtypeStruct(((routed + shared * -(-len(x) // rows)) * rows, x.shape[1]), dtype)]
    if plan is None:
        out_types += [jax.ShapeDtypeStruct((routed,), jnp.int32)] * 2
    tokens, *found = plgpu.kernel(
        functools.partial(_scatter, eps, experts, rows, routed * rows if shared else None),
        out_type=out_types,
        grid=(len(x),),
        grid_names=("token",),
        compiler_params=layouts.COMPILER_PARAMS,
        kernel_name="expert_scatter",
    )(x, layer[None], gain, jnp.int32(chosen if plan is None else plan.places).ravel())
    owners, places = found if plan is None else plan
    return tokens.reshape(-1, rows, x.shape[1]), routing.Assignment(owners, places.reshape(chosen.shape))


def _scatter(
    eps: float,
    experts: int,
    rows: int,
    first_shared: int | None,
    x_gmem: Ref,
    layer_gmem: Ref,
    gain_gmem: Ref | None,
    choices_gmem: Ref,
    tokens_gmem: Ref,
    *plan_gmem: Ref,
) -> None:
    """`choices_gmem` has their places, or their experts if there is a plan to be written."""
    token, layout = lax.axis_index("token"), layouts.flat(x_gmem.shape[1])
    each = choices_gmem.shape[0] // x_gmem.shape[0]
    x, own = layouts.load_float32(x_gmem.at[token], layout), [token * each + choice for choice in range(each)]
    gain = None if gain_gmem is None else layouts.load_float32(gain_gmem.at[layer_gmem[0]], layout)
    places = _place(own, choices_gmem, experts, rows, *plan_gmem) if plan_gmem else [choices_gmem[i] for i in own]
    if gain is not None:
        x = x * lax.rsqrt((x * x).sum() * (1 / x.size) + eps) * gain
    for place in places + ([] if first_shared is None else [first_shared + token]):
        layouts.store(tokens_gmem.at[place], x.astype(tokens_gmem.dtype))


def _place(
    own: list[Array], chosen_gmem: Ref, experts: int, rows: int, owners_gmem: Ref, places_gmem: Ref
) -> list[Array]:
    """Choice `i` in sorted order has block `i`. It leaves that empty if an earlier one of its expert has a row free."""
    layout = in_each_warp(chosen_gmem.shape[0])
    chosen = jnp.clip(layouts.load(chosen_gmem, layout), 0, experts - 1)
    index = plgpu.broadcasted_iota(jnp.int32, chosen.shape, 0, layout=layout)

    def found(choice: Array) -> tuple[Array, Array, Array]:
        expert = jnp.clip(chosen_gmem[choice], 0, experts - 1)
        lower = (chosen < expert).astype(jnp.int32).sum()
        earlier = ((chosen == expert) & (index < choice)).astype(jnp.int32).sum()
        block, row = lower + earlier, lax.rem(earlier, rows)
        return block, jnp.where(row == 0, expert, experts), (block - row) * rows + row

    plans = [found(choice) for choice in own]
    for choice, (block, owner, place) in zip(own, plans, strict=True):
        owners_gmem[block], places_gmem[choice] = owner, place
    return [place for _, _, place in plans]
