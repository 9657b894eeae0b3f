"""A decode step as one operation after another. With their references, it is the megakernel's reference."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.attention_step import attention_step
from pallas_kernels.common.key_values import KeyValues
from pallas_kernels.common.operands import Implementation
from pallas_kernels.common.position import Position
from pallas_kernels.common.routing import route
from pallas_kernels.decode.weights import ExpertWeights, Weights
from pallas_kernels.delta_step import DeltaState, delta_step
from pallas_kernels.expert_matmul import run_experts
from pallas_kernels.expert_matvec import project_experts
from pallas_kernels.matmul import project
from pallas_kernels.matmul.reference import normalize


class Carry(NamedTuple):
    x: Array
    stack: KeyValues
    state: DeltaState | None


def decode_token(
    w: Weights,
    token: Array,
    stack: KeyValues,
    state: DeltaState | None,
    position: Position,
    implementation: Implementation,
) -> Carry:
    """The result's `x` is the logits."""
    blocks = _Blocks(w, position, implementation)
    has_attention = [layer in w.kv_layers for layer in range(w.layers)]
    size = next(n for n in range(1, w.layers + 1) if has_attention[:n] * (w.layers // n) == has_attention)

    def run_group(carry: Carry, places: list) -> tuple[Carry, None]:
        for attends, layer, among_its_kind in zip(has_attention, *places, strict=False):
            carry = (blocks.attention if attends else blocks.delta_net)(carry, among_its_kind)
            carry = carry._replace(x=blocks.mlp(carry.x, layer))
        return carry, None

    x = w.embedding.at[token].get(mode="fill", fill_value=jnp.nan, wrap_negative_indices=False).astype(jnp.float32)
    among_their_kind = [has_attention[:layer].count(attends) for layer, attends in enumerate(has_attention)]
    places = [np.array(index, np.int32).reshape(-1, size) for index in (range(w.layers), among_their_kind)]
    # Unrolled, a token is one CUDA graph with constant layer indices. Each kernel is still compiled only once.
    # But XLA would compile the sorting of a batch by expert anew for each layer.
    unroll = implementation == "pallas" and not (w.experts and len(x) > 1)
    carry, _ = lax.scan(run_group, Carry(x, stack, state), places, unroll=unroll)
    return carry._replace(x=blocks.project(carry.x, w.head, gain=w.final_gain))


class _Blocks:
    """The halves of a layer, each from the residual stream to the residual stream."""

    def __init__(self, weights: Weights, position: Position, implementation: Implementation):
        self.weights, self.position = weights, position
        self.options: dict = {"eps": weights.eps, "implementation": implementation}
        self.project: Callable[..., Array] = functools.partial(project, **self.options)
        # A single row is multiplied in float32; the tensor cores, which take a batch, want the weights' type.
        self.operand_dtype = jnp.float32 if len(position.slots) == 1 else weights.qkv.dtype
        self.attention_gain = self.delta_gain = gain = weights.attention_gain
        if weights.delta_net:
            self.attention_gain = jnp.take(gain, np.array(weights.kv_layers), axis=0)
            self.delta_gain = jnp.take(gain, np.array(weights.delta_net.layers), axis=0)

    def attention(self, carry: Carry, index: Array) -> Carry:
        w, (_, batch, kv_heads, _, head_dim) = self.weights, carry.stack.keys.shape
        group = w.out.shape[-1] // (kv_heads * head_dim)
        rows = self.project(carry.x, w.qkv, layer=index, gain=self.attention_gain, bias=w.qkv_bias)
        qkv, gate = jnp.split(rows.reshape(batch, kv_heads, -1, head_dim), [group + 2], axis=2)
        heads, stack = attention_step(
            qkv, carry.stack, index, self.position, w.q_gain, w.k_gain, out_dtype=self.operand_dtype, **self.options
        )
        if w.attention_gate:
            heads = (heads * jax.nn.sigmoid(gate)).astype(heads.dtype)
        x = self.project(heads.reshape(batch, -1), w.out, layer=index, residual=carry.x)
        return carry._replace(x=x, stack=stack)

    def delta_net(self, carry: Carry, index: Array) -> Carry:
        w, slots = self.weights.delta_net, self.position.slots
        assert w is not None
        assert carry.state is not None
        inputs = self.project(carry.x, w.inputs, layer=index, gain=self.delta_gain)
        active = (slots >= 0) & (slots < carry.stack.capacity)
        heads, *state = delta_step(
            inputs.reshape(len(inputs) * w.mixing.key_heads, -1), *carry.state, index, active, w.mixing, **self.options
        )
        x = self.project(heads.reshape(len(inputs), -1), w.out, layer=index, residual=carry.x)
        return carry._replace(x=x, state=DeltaState(*state))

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
            outputs = run_experts(normed, chosen, w.gate, w.up, w.down, layer=layer, implementation=implementation)
        y = (shares[..., None] * outputs).sum(1)
        if w.shared_gate is None:
            return y
        # A matrix of one row is less than a kernel's tile.
        return y + jax.nn.sigmoid((normed * w.shared_gate[layer]).sum(1, keepdims=True)) * self._swiglu(x, layer)
