"""Gated DeltaNet's launches: the delta rule, in one of two forms, and then `finish`.

A few tokens pass through the state one after another. Many go in the chunks of `delta_step.chunked`, on the tensor
cores: one launch prepares all chunks side by side, and a second passes the states through them.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels.common.recurrent import DeltaWeights
from pallas_kernels.delta_step.kernel.chunk_prepare import prepare
from pallas_kernels.delta_step.kernel.chunk_scan import scan
from pallas_kernels.delta_step.kernel.finish import finish
from pallas_kernels.delta_step.kernel.operands import DeltaRows
from pallas_kernels.delta_step.kernel.steps import steps
from pallas_kernels.gpu.layouts import Ref
from pallas_kernels.gpu.tiles import DELTA_CHUNK as CHUNK


def delta_step(
    inputs: Array,
    past: Array,
    state: Array,
    layers: Array,
    counts: Array,
    places: Array | None,
    weights: DeltaWeights,
    eps: float,
    out_dtype: DTypeLike,
    *,
    chunks_dtype: jnp.dtype | None,
) -> tuple[Array, Array, Array]:
    """Without a `chunks_dtype` for the products' operands, it takes the tokens one after another."""
    (batch, time, heads, _), (group, _, value_dim) = inputs.shape, state.shape[3:]
    if chunks_dtype is not None:
        inputs = jnp.pad(inputs, ((0, 0), (0, -time % CHUNK), (0, 0), (0, 0)))
    tokens = inputs.reshape(-1, *inputs.shape[2:])
    rows = DeltaRows.of(layers.reshape(-1), counts, places, inputs.shape[1])

    def run(refs: tuple[Ref, ...]) -> None:
        out_ref, past_ref, state_ref = refs
        if chunks_dtype is None:
            mixed = steps(tokens, rows, weights, past_ref, state_ref)
        else:
            mixed = scan(prepare(tokens, rows, weights, past_ref, chunks_dtype), rows, state_ref)
        out_ref[...] = finish(mixed, tokens, rows, weights.gain, past_ref, eps, out_dtype)

    result = jax.ShapeDtypeStruct((len(tokens), heads, group, value_dim), out_dtype)
    # Unlike `jax.new_ref`, this leaves no effect behind, so it may run under `custom_jvp` and `custom_vmap`.
    out, past, state = pl.run_state(run)((jnp.zeros_like(result), past, state))
    return out.reshape(batch, -1, heads, group, value_dim)[:, :time], past, state
