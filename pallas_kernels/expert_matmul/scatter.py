"""Each token, normalised and rounded, copied to its rows in the experts' blocks."""

import functools

import jax
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import layouts
from pallas_kernels.gpu.layouts import Ref


def scatter(x: Array, places: Array, layer: Array, gain: Array | None, eps: float, out: jax.ShapeDtypeStruct) -> Array:
    """The other rows of `out` are left undefined: a row of a product depends on no other row."""
    return plgpu.kernel(
        functools.partial(_scatter, eps),
        out_type=out,
        grid=(len(x),),
        grid_names=("token",),
        compiler_params=layouts.COMPILER_PARAMS,
        kernel_name="expert_scatter",
    )(x, places, layer[None], gain)


def _scatter(eps: float, x_gmem: Ref, places_gmem: Ref, layer_gmem: Ref, gain_gmem: Ref | None, out_gmem: Ref) -> None:
    token, layout = lax.axis_index("token"), layouts.flat(x_gmem.shape[1])
    places = [places_gmem[token, choice] for choice in range(places_gmem.shape[1])]
    x = layouts.load_float32(x_gmem.at[token], layout)
    if gain_gmem is not None:
        gain = layouts.load_float32(gain_gmem.at[layer_gmem[0]], layout)
        x = x * lax.rsqrt((x * x).sum() * (1 / x.size) + eps) * gain
    for place in places:
        layouts.store(out_gmem.at[place], x.astype(out_gmem.dtype))
