"""Rounding rows of weights to levels, with each group's range searched for the least error.

Zero is always one of the levels. A free offset leaves less squared error in the weights, but more in a trained model's
predictions; and other makers' formats, which store a zero point, could not hold it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Float32

from pallas_kernels.common.matrix import Matrix, pack
from qwen3_jax.quantization.scheme import LEVELS, SCALES

Groups = Float32[Array, "size groups"]
"""A group is a column, so that its sums are elementwise additions, which a CPU vectorizes."""
PerGroup = Float32[Array, " groups"]

_TOP = {"int4": 15, "int8": 127, "fp8": 448}
"""The highest level. The lowest is its negative, or for 4 bits 0."""
_STRETCHES = {
    "int4": np.linspace(0.9, 1.08, 16, dtype=np.float32),
    "int8": np.linspace(0.992, 1.016, 4, dtype=np.float32),
    # FP8's levels repeat in each octave, so a wider range loses nothing and rounds differently.
    "fp8": np.exp2(np.arange(8, dtype=np.float32) / 8),
}
"""The ranges that are tried, as multiples of that of the group's weights."""
_SHRINKAGE = 4
"""The extra cost of error along the weights themselves. Clipping shrinks every group, and that does not cancel."""
_OUTLIER = 10
"""Error costs double in a weight whose square is this many times its group's mean: such weights meet large inputs."""


class _Fit(NamedTuple):
    scale: PerGroup
    zero: PerGroup
    """The level that stands for a weight of 0."""
    error: PerGroup


@jax.jit(static_argnames=("name", "group_size"))
def quantize_rows(rows: Float[Array, "rows in"], name: str, group_size: int) -> Matrix:
    """In "int4", with a scale and an offset for each group, or in "int8" or "fp8" with only a scale."""
    groups = lax.optimization_barrier(rows.astype(jnp.float32).reshape(-1, group_size).T)
    fit = _search(groups, name)
    values = _nearest(groups, name, fit.scale, fit.zero).T.reshape(rows.shape).astype(LEVELS[name])
    scale = jnp.where(jnp.isnan(fit.error), jnp.nan, fit.scale)  # Or a weight of NaN would pass for a level.
    scales, offsets = (part.astype(SCALES[name]).reshape(len(rows), -1) for part in (scale, -fit.zero * scale))
    return Matrix(pack(values), scales, offsets) if name == "int4" else Matrix(values, scales)


def _search(groups: Groups, name: str) -> _Fit:
    low, high = jnp.minimum(groups.min(0), 0), jnp.maximum(groups.max(0), 0)
    squares, tiny = groups * groups, jnp.finfo(jnp.float32).tiny
    costs = 1 + jnp.square(squares / jnp.maximum(_OUTLIER * squares.mean(0), tiny))
    energy = jnp.maximum((costs * squares).sum(0), tiny)

    def fit(stretch: Array) -> _Fit:
        if name == "int4":
            # Seven bits of a scale times four of a zero point are the eleven of an offset in float16, exactly.
            scale = _rounded(stretch * (high - low) / _TOP[name], bits=7).clip(2**-18)
            zero = jnp.round((_TOP[name] - (high + low) / scale) / 2).clip(0, _TOP[name])
        else:
            scale, zero = _rounded(stretch * jnp.maximum(high, -low) / _TOP[name], bits=8), jnp.zeros_like(low)
        errors = (_nearest(groups, name, scale, zero) - zero) * scale - groups
        along = (costs * errors * groups).sum(0)
        return _Fit(scale, zero, (costs * errors * errors).sum(0) + _SHRINKAGE * along / energy * along)

    def keep_better(best: _Fit, stretch: Array) -> tuple[_Fit, None]:
        tried = fit(stretch)
        return jax.tree.map(lambda old, new: jnp.where(best.error < tried.error, old, new), best, tried), None

    return lax.scan(keep_better, _Fit(low, low, jnp.full_like(low, jnp.inf)), jnp.asarray(_STRETCHES[name]))[0]


def _nearest(groups: Groups, name: str, scale: PerGroup, zero: PerGroup) -> Groups:
    top, exact = _TOP[name], groups / jnp.where(scale == 0, 1, scale)
    if name == "fp8":  # Below 2**-6 its levels are evenly spaced.
        return jnp.where(abs(exact) < 2**-6, jnp.round(exact * 2**9) / 2**9, _rounded(exact, bits=4)).clip(-top, top)
    return (jnp.round(exact) + zero).clip(0 if name == "int4" else -top, top)


def _rounded(x: Array, bits: int) -> Array:
    """To so many significant bits. XLA may drop a cast to a narrow type and back."""
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=bits - 1)
