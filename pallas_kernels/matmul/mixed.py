"""A projection by a `Mixed` stack: one by each part that has rows of the layer."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pallas_kernels.common.matrix import LowRank
from pallas_kernels.common.mixed import Mixed, PartAt, Pattern, interleaved, stack_of
from pallas_kernels.common.operands import check_layer, of_layer
from pallas_kernels.gpu import limits
from pallas_kernels.matmul import reference


def project(
    of_one_format: Callable[..., Array],
    x: Array,
    weights: Any,
    *,
    gate: Any,
    update: LowRank | None,
    gate_update: LowRank | None,
    bias: Array | None,
    residual: Array | None,
    out_dtype: Any,
    **shared: Any,
) -> Array:
    """The arguments are those of `matmul.project`, which is `of_one_format`."""
    layer, gain = shared["layer"], shared["gain"]
    if layer is None:
        raise ValueError("a Mixed stack needs a `layer`")
    check_layer(layer, weights.shape[0])
    shared["operand_dtype"] = dtype = shared["operand_dtype"] or jnp.bfloat16
    if gate is not None and (update or gate_update or limits.unsupported_pair(stack_of(weights), stack_of(gate))):
        gated = of_one_format(x, gate, update=gate_update, **shared)
        y = of_one_format(x, weights, update=update, bias=bias, **shared)
        return reference.finish(y, gated, bias=None, residual=residual).astype(out_dtype)
    if update is not None:  # The kernels have one index for the factors and the weights.
        h = x if gain is None else reference.normalize(x, of_layer(gain, layer), shared["eps"])
        added = reference.low_rank(h.astype(dtype), of_layer(update, layer))
        residual = added if residual is None else residual + added
    assert isinstance(weights, Mixed)

    def of_layers_parts(pattern: Pattern, parts: list[PartAt]) -> Array:
        def of_part(part: PartAt, **last_steps: Any) -> Array:
            rows = np.flatnonzero(weights.parts_of_rows(pattern) == part.number)
            own = {
                "layer": part.place,
                "gain": None if gain is None else gain[part.layers],
                "bias": None if bias is None else bias[np.ix_(part.layers, rows)],
                "gate": None if gate is None else gate.parts[part.number],
            }
            return of_one_format(x, weights.parts[part.number], **shared | own | last_steps)

        if len(parts) == 1:
            return of_part(parts[0], residual=residual, out_dtype=out_dtype)
        y = interleaved(pattern, [*map(of_part, parts)])
        return reference.finish(y, bias=None, residual=residual).astype(out_dtype)

    return weights.at_layer(layer, of_layers_parts)
