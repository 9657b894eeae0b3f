"""A decode step as one operation after another. With their references, it is the megakernel's reference."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float32, Int32

from pallas_kernels.attention_step import attention_step
from pallas_kernels.common.key_values import KeyValues
from pallas_kernels.common.matrix import Matrix
from pallas_kernels.common.operands import Implementation
from pallas_kernels.common.position import Position
from pallas_kernels.common.recurrent import Recurrent
from pallas_kernels.common.routing import route
from pallas_kernels.decode.weights import ExpertWeights, Weights
from pallas_kernels.delta_step import delta_step
from pallas_kernels.expert_matmul import run_experts
from pallas_kernels.expert_matvec import project_experts
from pallas_kernels.matmul import project
from pallas_kernels.matmul.reference import normalize


class Decoded(NamedTuple):
    x: Float32[Array, "batch tokens ..."]
    """The residual stream, or the logits."""
    stack: KeyValues
    recurrent: Recurrent | None
    delta_inputs: Float32[Array, "delta_layers batch tokens key_heads rows"] | None = None
    """What `replay` needs. The megakernel does not give it."""
    residuals: Float32[Array, "layers batch tokens hidden"] | None = None
    """The stream after each layer; not from the megakernel either. The compiler drops those that nothing reads."""


def run_layers(
    w: Weights,
    tokens: Int32[Array, "batch tokens"],
    stack: KeyValues,
    recurrent: Recurrent | None,
    position: Position,
    implementation: Implementation,
) -> Decoded:
    halves = _LayerHalves(w, position, implementation)
    has_attention = [layer in w.kv_layers for layer in range(w.layers)]
    size = next(n for n in range(1, w.layers + 1) if has_attention[:n] * (w.layers // n) == has_attention)

    def run_group(carry: tuple, places: list) -> tuple[tuple, tuple]:
        (x, stack, recurrent), delta_inputs, residuals = carry, [], []
        for attends, layer, among_its_kind in zip(has_attention, *places, strict=False):
            if attends:
                x, stack = halves.attention(x, stack, among_its_kind)
            else:
                x, recurrent, inputs = halves.delta_net(x, recurrent, position.counts(stack), among_its_kind)
                delta_inputs.append(inputs)
            x = halves.mlp(x, layer)
            residuals.append(x.reshape(*tokens.shape, -1))
        return (x, stack, recurrent), (jnp.stack(delta_inputs) if delta_inputs else None, jnp.stack(residuals))

    x = Matrix.of(w.embedding).lookup(tokens.ravel())
    among_their_kind = [has_attention[:layer].count(attends) for layer, attends in enumerate(has_attention)]
    places = [np.array(index, np.int32).reshape(-1, size) for index in (range(w.layers), among_their_kind)]
    # Unrolled, a step is one CUDA graph with constant layer indices. Each kernel is still compiled only once.
    # But XLA would compile the sorting of a batch by expert anew for each layer.
    unroll = implementation == "pallas" and not (w.experts and len(x) > 1)
    (x, stack, recurrent), by_group = lax.scan(run_group, (x, stack, recurrent), places, unroll=unroll)
    by_layer = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), by_group)
    return Decoded(x.reshape(*tokens.shape, -1), stack, recurrent, *by_layer)


def unembed(w: Weights, x: Float32[Array, "batch tokens hidden"], implementation: Implementation) -> Array:
    options: dict = {"eps": w.eps, "operand_dtype": w.dtype, "implementation": implementation}
    return project(x.reshape(-1, x.shape[2]), w.head, gain=w.final_gain, **options).reshape(*x.shape[:2], -1)


def replay(
    w: Weights, before: Recurrent, delta_inputs: Array, counts: Int32[Array, " batch"], implementation: Implementation
) -> Recurrent:
    """The state after only each row's first `counts` tokens of a step. This reads no matrix."""
    assert w.delta_net is not None
    step = functools.partial(delta_step, weights=w.delta_net.mixing, eps=w.eps, implementation=implementation)

    def run_layer(layer: Array, recurrent: Recurrent) -> Recurrent:
        return Recurrent(*step(delta_inputs[layer], recurrent.conv, recurrent.state, layer, counts)[1:])

    return lax.fori_loop(0, len(delta_inputs), run_layer, before)


class _LayerHalves:
    """Each goes from the residual stream, `[batch * tokens, hidden]`, to the residual stream."""

    def __init__(self, weights: Weights, position: Position, implementation: Implementation):
        self.weights, self.position, self.shape = weights, position, position.cos.shape[:2]
        self.options: dict = {"eps": weights.eps, "implementation": implementation}
        self.project: Callable[..., Array] = functools.partial(project, operand_dtype=weights.dtype, **self.options)
        # A single token is multiplied in float32; the tensor cores, which take several, want 16 bits.
        self.operand_dtype = jnp.float32 if self.shape == (1, 1) else weights.dtype
        self.attention_gain = self.delta_gain = gain = weights.attention_gain
        if weights.delta_net:
            self.attention_gain = jnp.take(gain, np.array(weights.kv_layers), axis=0)
            self.delta_gain = jnp.take(gain, np.array(weights.delta_net.layers), axis=0)

    def attention(self, x: Array, stack: KeyValues, index: Array) -> tuple[Array, KeyValues]:
        w, (_, _, kv_heads, _, head_dim) = self.weights, stack.keys.shape
        group = w.out.shape[-1] // (kv_heads * head_dim)
        rows = self.project(x, w.qkv, layer=index, gain=self.attention_gain, bias=w.qkv_bias)
        qkv, gate = jnp.split(rows.reshape(*self.shape, kv_heads, -1, head_dim), [group + 2], axis=3)
        heads, stack = attention_step(
            qkv, stack, index, self.position, w.q_gain, w.k_gain, out_dtype=self.operand_dtype, **self.options
        )
        if w.attention_gate:
            heads = (heads * jax.nn.sigmoid(gate.reshape(heads.shape))).astype(heads.dtype)
        return self.project(heads.reshape(len(x), -1), w.out, layer=index, residual=x), stack

    def delta_net(self, x: Array, before: Recurrent, counts: Array, index: Array) -> tuple[Array, Recurrent, Array]:
        w = self.weights.delta_net
        assert w is not None
        inputs = self.project(x, w.inputs, layer=index, gain=self.delta_gain)
        inputs = inputs.reshape(*self.shape, w.mixing.key_heads, -1)
        heads, *after = delta_step(inputs, before.conv, before.state, index, counts, w.mixing, **self.options)
        return self.project(heads.reshape(len(x), -1), w.out, layer=index, residual=x), Recurrent(*after), inputs

    def mlp(self, x: Array, layer: Array) -> Array:
        if (experts := self.weights.experts) is None:
            return self._swiglu(x, layer, residual=x)
        return x + self._mixture(x, experts, layer)

    def _swiglu(self, x: Array, layer: Array, residual: Array | None = None) -> Array:
        w = self.weights
        activation = self.project(x, w.up, layer=layer, gain=w.mlp_gain, gate=w.gate, out_dtype=self.operand_dtype)
        return self.project(activation, w.down, layer=layer, residual=residual)

    def _mixture(self, x: Array, w: ExpertWeights, layer: Array) -> Array:
        gain, implementation = self.weights.mlp_gain, self.options["implementation"]
        chosen, shares = route(self.project(x, w.router, layer=layer, gain=gain), w.chosen, w.normalized)
        normed = normalize(x, gain[layer], self.weights.eps)
        if len(x) == 1:
            activations = project_experts(x, w.up, chosen[0], layer=layer, gain=gain, gate=w.gate, **self.options)
            outputs = project_experts(activations, w.down, chosen[0], layer=layer, **self.options)[None]
        else:
            options = {"layer": layer, "operand_dtype": self.weights.dtype, "implementation": implementation}
            outputs = run_experts(normed, chosen, w.gate, w.up, w.down, **options)
        y = (shares[..., None] * outputs).sum(1)
        if w.shared_gate is None:
            return y
        # A matrix of one row is less than a kernel's tile.
        return y + jax.nn.sigmoid((normed * w.shared_gate[layer]).sum(1, keepdims=True)) * self._swiglu(x, layer)
