"""DFlash 2: DFlash with short convolutions around each block, and a selector that ties each choice to the last."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float32

from pallas_kernels.common.matrix import Matrix
from pallas_kernels.common.operands import of_layer
from qwen3_jax.config.drafts import DFlash2Config
from qwen3_jax.generation.speculation.kinds.dflash import DFlash, left_to_right
from qwen3_jax.generation.speculation.picker import BlockLogits, Drafted, Picker
from qwen3_jax.model.blocks.block import BlockCache, BlockInputs, Residual
from qwen3_jax.model.context import Compute
from qwen3_jax.model.layer import Layer
from qwen3_jax.model.linear import Linear
from qwen3_jax.model.parameters.paths import Params, nested
from qwen3_jax.sampling.top_k import top_k

_CONVOLVED = ("attention", "mlp")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class DFlash2(DFlash):
    config: DFlash2Config = dataclasses.field(metadata={"static": True})

    TENSORS: ClassVar[dict[str, str]] = DFlash.TENSORS | {
        "selector/previous": "candidate_selector.predecessor_codebook",
        "selector/next": "candidate_selector.successor_codebook",
        "selector/hidden/weight": "candidate_selector.hidden_projection.weight",
        **{f"layers/{part}_conv/base": f"model.layers.{{}}.{part}_conv.base_kernel" for part in _CONVOLVED},
        **{
            f"layers/{part}_conv/weight": f"model.layers.{{}}.{part}_conv.kernel_projection.weight"
            for part in _CONVOLVED
        },
    }

    @classmethod
    def shapes(cls, config: Any) -> dict[str, tuple[int, ...]]:
        layers, hidden, rank = config.layers.num_layers, config.layers.hidden_size, config.selector_rank
        own = dict.fromkeys(("selector/previous", "selector/next"), (config.layers.vocab_size, rank))
        own["selector/hidden/weight"] = rank, hidden
        taps = 2 * config.conv_width * hidden // config.conv_group_size
        convolution = {"base": (layers, 2, config.conv_width, hidden), "weight": (layers, taps, hidden)}
        convolutions = {f"layers/{part}_conv/{name}": convolution[name] for part in _CONVOLVED for name in convolution}
        return super().shapes(config) | own | convolutions

    def _choose(self, x: Residual, logits: BlockLogits, last: Array, pick: Picker, compute: Compute) -> Drafted:
        best = top_k(logits.reshape(-1, logits.shape[2]), self.config.candidates)
        values, ids = (part.reshape(*logits.shape[:2], -1) for part in best)
        scores, previous = pick.with_noise(values, ids), Matrix.of(self.params["selector/previous"])
        hidden = self._linear("selector/hidden", compute)(x, norm=self._norm("final_norm"))
        following = Matrix.of(self.params["selector/next"]).lookup(ids) * hidden[:, :, None]

        def choose(place: int, token: Array) -> Array:
            chosen = pick.best(scores[:, place] + (previous.lookup(token)[:, None] * following[:, place]).sum(-1))
            return jnp.take_along_axis(ids[:, place], chosen[:, None], axis=1)[:, 0]

        return left_to_right(last, logits.shape[1], choose)

    def _layers(self) -> Layer:
        layers = ConvolvedLayer(self.shape, nested(self.params)["layers"])
        layers.attention = self._attention()
        return layers


class ConvolvedLayer(Layer):
    """Each block's normed input and its output are filtered along the tokens, with taps that follow from that input."""

    def __init__(self, config: Any, params: Params):
        super().__init__(config, params)
        self.bases = nnx.Dict({part: nnx.Param(params[f"{part}_conv"]["base"]) for part in _CONVOLVED})
        self.taps = nnx.Dict({part: Linear(params[f"{part}_conv"]["weight"]) for part in _CONVOLVED})

    def run_block(self, part: str, inputs: BlockInputs, cache: BlockCache) -> tuple[Residual, BlockCache]:
        layer, compute = inputs.layer.number, inputs.context.compute.outside_shard_map()
        x, base = inputs.norm(inputs.x, layer), of_layer(self.bases[part][...], layer)
        by_group = self.taps[part](x, layer, compute).reshape(*x.shape[:2], *base.shape[:2], -1)
        taps = base + jnp.repeat(by_group, x.shape[2] // by_group.shape[-1], axis=-1)
        filtered = inputs._replace(x=_convolved(x, taps[:, :, 0]), norm=None, residual=None)  # type: ignore[arg-type]
        y, cache = super().run_block(part, filtered, cache)
        return inputs.x + _convolved(y, taps[:, :, 1]), cache


def _convolved(x: Residual, taps: Float32[Array, "batch time width hidden"]) -> Residual:
    """Tap `j` reaches `j` tokens back. Before the block there are zeros."""
    time, width = taps.shape[1:3]
    earlier = [jnp.pad(x, ((0, 0), (back, 0), (0, 0)))[:, :time] for back in range(width)]
    return (taps * jnp.stack(earlier, axis=2)).sum(2)
