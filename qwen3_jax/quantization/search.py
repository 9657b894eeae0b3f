"""Rounding rows of weights to levels, with each group's range searched for the least squared error."""

import itertools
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

_TOP = {LEVELS["int4"]: 15, LEVELS["int8"]: 127, LEVELS["fp8"]: 448}
"""The highest level. The lowest is its negative, or for 4 bits 0."""

# The first of each list of candidates is the group's whole range, so the search never does worse than plain rounding.
_TRIMS = np.array(list(itertools.product([0, 0.03, 0.06, 0.1], repeat=2)), np.float32)
"""For 4 bits: the share of the range that is cut off its lower end, and off its upper end."""
_STRETCHES = {
    LEVELS["int8"]: np.array([1, 0.992, 1.008, 1.016], np.float32),
    # FP8's levels repeat in each octave, so a wider range loses nothing and rounds differently.
    LEVELS["fp8"]: np.exp2(np.arange(8, dtype=np.float32) / 8),
}
_REFITS = 4


class _Fit(NamedTuple):
    scale: PerGroup
    offset: PerGroup
    error: PerGroup


@jax.jit(static_argnames=("levels", "group_size"))
def quantize_rows(rows: Float[Array, "rows in"], levels: np.dtype, group_size: int) -> Matrix:
    """Four bits get a scale and an offset for each group, and eight bits only a scale."""
    groups = lax.optimization_barrier(rows.astype(jnp.float32).reshape(-1, group_size).T)
    is_int4 = levels == LEVELS["int4"]
    fit = _search_int4(groups) if is_int4 else _search_symmetric(groups, levels)
    values = _nearest(groups, levels, fit.scale, fit.offset).T.reshape(rows.shape).astype(levels)
    scale = jnp.where(jnp.isnan(fit.error), jnp.nan, fit.scale)  # Or a weight of NaN would pass for a level.
    scales, offsets = (part.astype(SCALES).reshape(len(rows), -1) for part in (scale, fit.offset))
    return Matrix(pack(values), scales, offsets) if is_int4 else Matrix(values, scales)


def _search_symmetric(groups: Groups, levels: np.dtype) -> _Fit:
    scales = _STRETCHES[levels][:, None] * abs(groups).max(0) / _TOP[levels]
    return _best_of(groups, levels, scales, jnp.zeros_like(scales))


def _search_int4(groups: Groups) -> _Fit:
    levels, low, high = LEVELS["int4"], groups.min(0), groups.max(0)
    below, above = _TRIMS.T[..., None] * (high - low)
    best = _best_of(groups, levels, (high - above - low - below) / _TOP[levels], low + below)

    def refit(_: Array, best: _Fit) -> _Fit:
        """The line of least squares from the levels that the weights now have."""
        found = _nearest(groups, levels, best.scale, best.offset)
        centred = found - found.mean(0)
        scale = (centred * groups).sum(0) / (centred * centred).sum(0)
        return _better(best, _fit(groups, levels, scale, groups.mean(0) - scale * found.mean(0)))

    return lax.fori_loop(0, _REFITS, refit, best)


def _best_of(
    groups: Groups, levels: np.dtype, scales: Float32[Array, "tries groups"], offsets: Float32[Array, "tries groups"]
) -> _Fit:
    def attempt(i: Array, best: _Fit) -> _Fit:
        return _better(best, _fit(groups, levels, scales[i], offsets[i]))

    return lax.fori_loop(1, len(scales), attempt, _fit(groups, levels, scales[0], offsets[0]))


def _better(best: _Fit, other: _Fit) -> _Fit:
    """An error of NaN, as from the line through a single level, is never the better one."""
    return jax.tree.map(lambda new, old: jnp.where(other.error < best.error, new, old), other, best)


def _fit(groups: Groups, levels: np.dtype, scale: PerGroup, offset: PerGroup) -> _Fit:
    scale, offset = _rounded(scale, SCALES), _rounded(offset, SCALES)
    errors = _nearest(groups, levels, scale, offset) * scale + offset - groups
    return _Fit(scale, offset, (errors * errors).sum(0))


def _nearest(groups: Groups, levels: np.dtype, scale: PerGroup, offset: PerGroup) -> Groups:
    top = _TOP[levels]
    exact = ((groups - offset) / jnp.where(scale == 0, 1, scale)).clip(0 if levels == LEVELS["int4"] else -top, top)
    if levels != LEVELS["fp8"]:
        return jnp.round(exact)
    return jnp.where(abs(exact) < 2**-6, jnp.round(exact * 2**9) / 2**9, _rounded(exact, levels))  # Or subnormal.


def _rounded(x: Array, dtype: np.dtype) -> Array:
    """To the type's precision. XLA may drop a cast there and back."""
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=jnp.finfo(dtype).nmant)
