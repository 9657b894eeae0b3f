"""Gated DeltaNet: the linear attention that a hybrid model has in most of its layers."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float32, Int32

from pallas_kernels.common.operands import of_layer
from pallas_kernels.common.recurrent import DeltaWeights, Recurrent
from pallas_kernels.delta_step import delta_step, reference, replay
from qwen3_jax.cache.recurrent import empty_recurrent
from qwen3_jax.config import ModelConfig
from qwen3_jax.model.blocks.block import BlockInputs, Residual
from qwen3_jax.model.context import Compute
from qwen3_jax.model.hooks import DELTA_INPUTS
from qwen3_jax.model.linear import Linear
from qwen3_jax.model.norm import Norm
from qwen3_jax.model.parameters.paths import Params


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

    def __call__(self, inputs: BlockInputs, cache: Recurrent | None) -> tuple[Residual, Recurrent | None]:
        layer, context, (batch, time, _) = inputs.layer.mixer, inputs.context, inputs.x.shape
        weights, compute = self.weights, context.compute
        heads = self.inputs(inputs.x, layer, compute, norm=inputs.norm).reshape(batch, time, weights.key_heads, -1)
        heads = inputs.hooks(DELTA_INPUTS, heads)
        if cache is None:
            empty = of_layer(empty_recurrent(self.shape, batch, layers=1, key_heads=weights.key_heads), 0)
            own = of_layer(weights, layer)
            mixed, _ = reference.delta_net(heads, empty, context.counts, own, self.norm.eps, context.segment_ids)
        else:
            if layer is None:  # The operation has one index for the state and for these small weights.
                layers = len(cache.state)
                weights = jax.tree.map(lambda part: jnp.broadcast_to(part, (layers, *part.shape)), weights)
            mixed, conv, state = delta_step(
                heads,
                cache.conv,
                cache.state,
                inputs.layer.cache,
                context.counts,
                weights,
                eps=self.norm.eps,
                places=cache.places,
                operand_dtype=compute.dtype,
                out_dtype=self.out.input_dtype(context),
                implementation=compute.implementation,
            )
            cache = Recurrent(conv, state, cache.places)
        return self.out(mixed.reshape(batch, time, -1), layer, compute, residual=inputs.residual), cache

    def replay(
        self,
        before: Recurrent,
        recorded: Float32[Array, "layers batch time key_heads rows"],
        counts: Int32[Array, " batch"],
        compute: Compute,
    ) -> Recurrent:
        """The state after each row's first `counts` tokens of the step that recorded these. It reads no matrix."""
        how: dict = {"operand_dtype": compute.dtype, "implementation": compute.outside_shard_map().implementation}
        return replay(recorded, before, counts, self.weights, **how)

    @property
    def weights(self) -> DeltaWeights:
        """By key head, of which a device of a mesh has only some."""
        conv, log_rate, step_bias = (p[...].astype(jnp.float32) for p in (self.conv, self.log_rate, self.step_bias))
        by_head = (*log_rate.shape[:-1], log_rate.shape[-1] // self.shape.group_size, -1)
        taps = conv.reshape(*by_head, self.shape.conv_width).mT
        return DeltaWeights(taps, jnp.exp(log_rate).reshape(by_head), step_bias.reshape(by_head), self.norm.scale)
