"""One row's decode step for layers that the dense kernels do not compute: experts, DeltaNet and gated attention.

Each projection is a kernel with its norm, SwiGLU and residual fused in. Between them, what has no kernel of its
own is left to the modules.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32

from pallas_kernels import KeyValues, Position, project, project_experts
from pallas_kernels.attention_step import attention_step
from pallas_kernels.delta_step import DeltaWeights, delta_step, why_unsupported
from pallas_kernels.tiles import unsupported_new_token
from qwen3_jax.kernel_steps import balanced_gains
from qwen3_jax.model import Decoder
from qwen3_jax.model.activations import Tap
from qwen3_jax.model.delta_net import GatedDeltaNet
from qwen3_jax.model.layer import Held, Layer
from qwen3_jax.model.mixture import Mixture
from qwen3_jax.model.mlp import MLP
from qwen3_jax.model.rope import rotation_at
from qwen3_jax.model.spans import Step
from qwen3_jax.model.stack import Place, scan_layers
from qwen3_jax.recurrent import Recurrent

Row = Float32[Array, "1 hidden"]


def decode(model: Decoder, token: Int32[Array, "1"], span: Step, held: Held) -> tuple[Float32[Array, "1 vocab"], Held]:
    step = _Kernels(model, span)

    def run_layer(carry: tuple[Row, Held], layer: Layer, place: Place) -> tuple[tuple[Row, Held], dict]:
        x, held = (step.attention if layer.delta_net is None else step.delta_net)(*carry, layer, place)
        return (step.mlp(x, place.layer), held), {}

    # Unrolled, a token is one CUDA graph with constant layer indices.
    carry = (model.embed(token), held)
    (x, held), _ = scan_layers(model.config, model.layers, run_layer, carry, unroll=span.implementation == "pallas")
    head = model.embedding if model.head is None else model.head
    return step.project(x, head[...], gain=model.final_norm.scale), held


class _Kernels:
    """The blocks of a layer, with their residuals. Matrices are read from the stacks in place, not from `layer`."""

    def __init__(self, model: Decoder, span: Step):
        self.config, self.stacks, self.span = model.config, model.layers, span
        self.options: dict = {"eps": model.config.norm_eps, "implementation": span.implementation}
        self.project: Callable[..., Array] = functools.partial(project, **self.options)
        self.rotate = rotation_at(span.positions, model.config)
        self.mlp_gain, gain = model.layers.mlp_norm.scale, model.layers.attention_norm.scale
        self.gains = {part: gain[np.array(self.config.layers_with(part), int)] for part in ("attention", "delta_net")}
        self.delta_weights = _delta_weights(model.layers.delta_net)

    def attention(self, x: Row, held: Held, layer: Layer, place: Place) -> tuple[Row, Held]:
        config, stack, index = self.config, self.stacks.attention, place.among_its_kind
        bias = None if stack.qkv.bias is None else stack.qkv.bias[...]
        qkv = self.project(x, stack.qkv.weight[...], layer=index, gain=self.gains["attention"], bias=bias)
        if config.attention_gate or config.rope_dim or unsupported_new_token(config.group_size, config.head_dim):
            tap = Tap(*place, self.span.positions, {}, ())
            mixed, kv = layer.attention.mix(qkv[None], self.rotate, self.span, held.kv, tap)
        else:
            assert held.kv is not None
            mixed, kv = self._attention_step(qkv, held.kv, index)
        return self.project(mixed.reshape(1, -1), stack.out.weight[...], layer=index, residual=x), held._replace(kv=kv)

    def _attention_step(self, qkv: Array, kv: KeyValues, index: Array) -> tuple[Array, KeyValues]:
        stack, span = self.stacks.attention, self.span
        q_gain, k_gain = (None if norm is None else norm.scale for norm in (stack.q_norm, stack.k_norm))
        q_gain, k_gain = balanced_gains(q_gain, k_gain, span.key_balance)
        position = Position(span.slots, span.lengths, self.rotate.cos[:, 0], self.rotate.sin[:, 0])
        heads = qkv.reshape(1, self.config.num_kv_heads, -1, self.config.head_dim)
        return attention_step(heads, kv, index, position, q_gain, k_gain, out_dtype=jnp.float32, **self.options)

    def delta_net(self, x: Row, held: Held, layer: Layer, place: Place) -> tuple[Row, Held]:
        stack, index = self.stacks.delta_net, place.among_its_kind
        assert stack is not None
        assert layer.delta_net is not None
        inputs = self.project(x, stack.inputs.weight[...], layer=index, gain=self.gains["delta_net"])
        if self.delta_weights is None:
            mixed, recurrent = layer.delta_net.mix(inputs[None], self.span, held.recurrent, index)
        else:
            assert held.recurrent is not None
            heads, stacks = inputs.reshape(stack.shape.key_heads, -1), (held.recurrent.conv, held.recurrent.state)
            mixed, conv, state = delta_step(
                heads, *stacks, index, self.span.real[0], self.delta_weights, **self.options
            )
            recurrent = Recurrent(conv, state)
        x = self.project(mixed.reshape(1, -1), stack.out.weight[...], layer=index, residual=x)
        return x, held._replace(recurrent=recurrent)

    def mlp(self, x: Row, layer: Array) -> Row:
        if isinstance(stack := self.stacks.mlp, Mixture):
            return x + self._mixture(x, stack, layer)
        return self._swiglu(x, stack, layer, residual=x)

    def _swiglu(self, x: Row, stack: MLP, layer: Array, residual: Row | None = None) -> Row:
        assert stack.gate is not None
        inner = self.project(x, stack.up.weight[...], layer=layer, gain=self.mlp_gain, gate=stack.gate.weight[...])
        return self.project(inner, stack.down.weight[...], layer=layer, residual=residual)

    def _mixture(self, x: Row, stack: Mixture, layer: Array) -> Row:
        chosen, shares = stack.route(self.project(x, stack.router.weight[...], layer=layer, gain=self.mlp_gain))
        gate, up, down = (linear.weight[...] for linear in (stack.experts.gate, stack.experts.up, stack.experts.down))
        inner = project_experts(x, up, chosen[0], layer=layer, gain=self.mlp_gain, gate=gate, **self.options)
        y = (shares.T * project_experts(inner, down, chosen[0], layer=layer, **self.options)).sum(0, keepdims=True)
        if stack.shared is None or stack.shared_gate is None:
            return y
        # A matrix of one row is less than a kernel's tile.
        share = project(x, stack.shared_gate.weight[...], layer=layer, gain=self.mlp_gain, eps=self.config.norm_eps)
        return y + jax.nn.sigmoid(share) * self._swiglu(x, stack.shared, layer)


def _delta_weights(stack: GatedDeltaNet | None) -> DeltaWeights | None:
    """None if there is no such layer, or the kernel does not take its sizes."""
    if stack is None or why_unsupported(stack.shape.key_dim, stack.shape.value_dim, stack.shape.conv_width):
        return None
    params = (stack.conv, stack.log_rate, stack.step_bias, stack.norm.gain)
    conv, log_rate, step_bias, gain = (param[...].astype(jnp.float32) for param in params)
    by_head = (len(conv), stack.shape.key_heads, -1)
    taps = conv.reshape(*by_head, stack.shape.conv_width).mT
    return DeltaWeights(taps, jnp.exp(log_rate).reshape(by_head), step_bias.reshape(by_head), gain)
