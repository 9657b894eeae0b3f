"""The scan over the layers. A hybrid model stacks each kind of attention apart, and repeats a group of layers."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array

from pallas_kernels import matmul
from pallas_kernels.common.mixed import matrices_of
from pallas_kernels.gpu.tiles import MOST_BLOCK_ROWS
from qwen3_jax.config import ModelConfig
from qwen3_jax.model.context import Context, LayerIndex
from qwen3_jax.model.hooks import Activations
from qwen3_jax.model.layer import Layer

Carry = TypeVar("Carry")


def scan_layers(
    config: ModelConfig,
    layers: Layer,
    step: Callable[[Carry, Layer, LayerIndex], tuple[Carry, Activations]],
    carry: Carry,
    context: Context,
    *,
    in_place: bool,
) -> tuple[Carry, Activations]:
    """`lax.scan` of `step(carry, layer, index)`. Each layer has only its own kind of attention; the other is None.

    With `in_place`, weights are read where they lie in their stacks. Gradients are better off with the scan's slices.
    """
    kinds = ["delta_net" if linear else "attention" for linear in config.layer_group]
    groups = config.num_layers // len(kinds)
    stacks = {kind: _of_kind(layers, kind, np.array(config.layers_with(kind))) for kind in kinds if in_place}
    if len(kinds) > 1 and context.compute.implementation != "xla":
        step = jax.jit(step)  # So that the kernels of a group's like layers are traced and lowered once.

    # XLA can read a matrix in place for a matrix product only if its index is a count of the loop's turns.
    def run_group(counted: tuple[Carry, Array], group: Any) -> tuple[tuple[Carry, Array], Activations]:
        carry, turn = counted
        recorded: dict[str, list[Array]] = {}
        for position, kind in enumerate(kinds):
            number, earlier = turn * len(kinds) + position, kinds[:position].count(kind)
            of_its_kind = turn * kinds.count(kind) + earlier
            if in_place:
                layer, index = stacks[kind], LayerIndex(number, of_its_kind, of_its_kind, number)
            else:
                layer, index = _in_group(group, kind, position, earlier), LayerIndex(number, of_its_kind, None, None)
            carry, sites = step(carry, layer, index)
            for site, value in sites.items():
                recorded.setdefault(site, []).append(value)
        return (carry, turn + 1), {site: jnp.stack(values) for site, values in recorded.items()}

    scanned = None if in_place else layers
    if config.delta_net:
        scanned = jax.tree.map(lambda leaf: leaf.reshape(groups, -1, *leaf.shape[1:]), scanned)
    unroll = _suits_unrolling(layers, context)
    (carry, _), recorded = lax.scan(run_group, (carry, jnp.int32(0)), scanned, length=groups, unroll=unroll)
    return carry, jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), recorded)


def _suits_unrolling(layers: Layer, context: Context) -> bool:
    """Unrolled, a step is one CUDA graph with constant layer indices, and each kernel is still compiled only once.

    But XLA would compile its own matrix products anew for each layer, which only a batch's many steps repay.
    """
    (batch, time), compute = context.token_positions.shape, context.compute
    tokens = min(batch, MOST_BLOCK_ROWS) if time == 1 else batch * time
    if compute.implementation == "xla" or tokens > MOST_BLOCK_ROWS:
        return False
    matrices = matrices_of(layers.attention.qkv.matrix)
    return any(not matmul.why_unsupported(tokens, matrix, None, compute.dtype) for matrix in matrices)


def _of_kind(layers: Layer, kind: str, numbers: np.ndarray) -> Layer:
    """With only the norms of this kind's layers, since a fused projection has one index for its gain and weights."""
    if layers.delta_net is None:
        return layers
    return _mapped(layers, kind, lambda part, leaf: leaf[numbers] if part == "attention_norm" else leaf)


def _in_group(group: Layer, kind: str, position: int, among_its_kind: int) -> Layer:
    if group.delta_net is None:
        return group
    return _mapped(group, kind, lambda part, leaf: leaf[among_its_kind if part == kind else position])


def _mapped(layers: Layer, kind: str, function: Callable[[str, Array], Array]) -> Layer:
    """With `function(part, array)` in the place of each array, and no attention but this kind."""

    def of_part(keys: tuple, module: nnx.Module) -> nnx.Module | None:
        if (part := keys[0].name) in ("attention", "delta_net") and part != kind:
            return None
        return jax.tree.map(lambda leaf: function(part, leaf), module)

    return jax.tree.map_with_path(
        of_part, layers, is_leaf=lambda node: isinstance(node, nnx.Module) and node is not layers
    )
