"""Gated DeltaNet for many tokens: the form of `delta_step.chunked`, on the tensor cores.

One launch prepares all chunks side by side, and a second passes the states through them. XLA computes the gates
before those, and the gated norm after them, where it fuses with the rounding for the next projection.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.common.operands import of_layer
from pallas_kernels.common.recurrent import DeltaWeights
from pallas_kernels.delta_step import reference
from pallas_kernels.delta_step.chunk_kernels.operands import CHUNK, Rows
from pallas_kernels.delta_step.chunk_kernels.prepare import prepare
from pallas_kernels.delta_step.chunk_kernels.scan import scan
from pallas_kernels.gpu.layouts import Ref

_LEAST_LOG_DECAY = -30.0
"""It leaves nothing that float32 can see, and keeps a chunk's running sums small enough to subtract."""


def delta_step(
    inputs: Array,
    past: Array,
    state: Array,
    layer: Array,
    counts: Array,
    places: Array | None,
    weights: DeltaWeights,
    eps: float,
    dtype: jnp.dtype,
) -> tuple[Array, Array, Array]:
    (batch, time, heads, _), (group, _, value_dim) = inputs.shape, state.shape[3:]
    inputs, own = jnp.pad(inputs, ((0, 0), (0, -time % CHUNK), (0, 0), (0, 0))), of_layer(weights, layer)
    real = (jnp.arange(inputs.shape[1]) < counts[:, None])[:, :, None, None]
    _, gate, strength, step = reference.parts(inputs, group, value_dim)
    strength, log_decay = (
        part.reshape(-1, CHUNK, heads * group).mT.reshape(-1, CHUNK)
        for part in reference.gates(strength, step, real, own.rate, own.step_bias)
    )
    log_decays = jnp.maximum(log_decay, _LEAST_LOG_DECAY).cumsum(-1)
    rows, tokens = Rows.of(layer, counts, places), inputs.reshape(-1, *inputs.shape[2:])
    chunks = prepare(tokens, past, weights.taps, strength, log_decays, rows, dtype)

    def run(refs: tuple[Ref, ...]) -> None:
        out_ref, *stacks = refs
        out_ref[...] = scan(chunks, tokens, rows, *stacks)

    result = jax.ShapeDtypeStruct((len(tokens), heads * group * value_dim), jnp.float32)
    out, past, state = pl.run_state(run)((jnp.zeros_like(result), past, state))
    out, gate = (part.reshape(batch, -1, heads, group, value_dim) for part in (out, gate))
    # Nothing has written to the chunks that are all padding.
    return jnp.where(real[..., None], reference.gated_norm(out, gate, own.gain, eps), 0)[:, :time], past, state
