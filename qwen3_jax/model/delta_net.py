"""Gated DeltaNet: the linear attention that a hybrid model has in most of its layers."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32

from pallas_kernels.common.delta_rule import delta_rule, unit
from pallas_kernels.common.recurrent import Recurrent
from qwen3_jax.cache import Cache
from qwen3_jax.cache.recurrent import empty_recurrent
from qwen3_jax.config import ModelConfig
from qwen3_jax.model.context import Context, Place
from qwen3_jax.model.delta_rule import chunked
from qwen3_jax.model.hooks import DELTA_INPUTS, Hooks
from qwen3_jax.model.linear import Linear
from qwen3_jax.model.norm import Norm
from qwen3_jax.model.params import Params

Channels = Float32[Array, "batch key_heads time channels"]

_FORGET = -1e4
"""A log-decay that leaves nothing."""


class GatedDeltaNet(nnx.Module):
    def __init__(self, config: ModelConfig, params: Params):
        assert config.delta_net is not None
        self.shape = config.delta_net
        self.inputs = Linear(**params["inputs"])
        self.conv = nnx.Param(params["conv"])
        self.log_rate = nnx.Param(params["log_rate"])
        self.step_bias = nnx.Param(params["step_bias"])
        self.norm = Norm("rms", config.norm_eps, **params["norm"])
        self.out = Linear(**params["out"])

    def __call__(
        self, x: Float[Array, "batch time hidden"], context: Context, cache: Cache | None, place: Place, hooks: Hooks
    ) -> tuple[Float32[Array, "batch time hidden"], Cache | None]:
        shape, (batch, time, _) = self.shape, x.shape
        stack, entry = (cache.recurrent, place.among_its_kind) if cache else (empty_recurrent(shape, batch, 1), 0)
        assert stack is not None
        real = context.real[:, None, :, None]
        heads = hooks(DELTA_INPUTS, self.inputs(x).reshape(batch, time, shape.key_heads, -1))
        heads = jnp.where(real, heads.swapaxes(1, 2), 0)
        sizes = [shape.conv_channels, shape.group_size * shape.value_dim, shape.group_size]
        qkv, gate, strength, step = jnp.split(heads, np.cumsum(sizes), axis=-1)

        qkv, conv = self._convolve(qkv, stack.conv[entry], context.real, context.segment_ids)
        q, k, v = jnp.split(jax.nn.silu(qkv), [shape.key_dim, 2 * shape.key_dim], axis=-1)
        q, k = unit(q) * shape.key_dim**-0.5, unit(k)
        v, gate = (part.reshape(*part.shape[:3], shape.group_size, -1).swapaxes(2, 3) for part in (v, gate))

        # Padding neither writes to the state nor lets it decay.
        strength = jnp.where(real, jax.nn.sigmoid(strength), 0).mT
        log_decay = jnp.where(real, self._log_decay(step), 0).mT
        if (ids := context.segment_ids) is not None:
            log_decay = jnp.where((ids != jnp.roll(ids, 1, axis=1))[:, None, None], _FORGET, log_decay)
        rule = delta_rule if time == 1 else chunked
        out, state = rule(q, k, v, strength, log_decay, stack.state[entry])

        gated = jnp.moveaxis(self.norm(out) * jax.nn.silu(gate), 3, 1).reshape(batch, time, -1)
        put = lax.dynamic_update_index_in_dim
        after = Recurrent(put(stack.conv, conv, entry, 0), put(stack.state, state, entry, 0))
        return self.out(gated.astype(x.dtype)), cache and dataclasses.replace(cache, recurrent=after)

    def _log_decay(self, step: Channels) -> Channels:
        rate, bias = (
            param[...].astype(jnp.float32).reshape(self.shape.key_heads, 1, -1)
            for param in (self.log_rate, self.step_bias)
        )
        return -jnp.exp(rate) * jax.nn.softplus(step + bias)

    def _convolve(
        self, x: Channels, past: Channels, real: Bool[Array, "batch time"], ids: Int32[Array, "batch time"] | None
    ) -> tuple[Channels, Channels]:
        """Each channel with its own last few values, and the `past` for the tokens after each row's last real one."""
        time, width = x.shape[2], self.shape.conv_width
        weights = self.conv[...].reshape(self.shape.key_heads, 1, -1, width)
        line = jnp.concatenate([past, x], axis=2)

        def tap(offset: int) -> Channels:
            term = line[:, :, offset : offset + time] * weights[..., offset]
            if ids is None:
                return term
            return jnp.where((ids == jnp.roll(ids, width - 1 - offset, axis=1))[:, None, :, None], term, 0)

        if time == 1:
            past = jnp.where(real[:, None, :, None], line[:, :, 1:], past)
        else:
            newest = real.sum(1)[:, None] + jnp.arange(width - 1)
            past = jnp.take_along_axis(line, newest[:, None, :, None], axis=2)
        return sum(map(tap, range(1, width)), tap(0)), past
