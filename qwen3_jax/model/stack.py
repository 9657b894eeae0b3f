"""The scan over the layers. A hybrid model stacks each kind of attention apart, and repeats a group of layers."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array

from qwen3_jax.config import ModelConfig
from qwen3_jax.model.attention import Attention
from qwen3_jax.model.context import Place
from qwen3_jax.model.delta_net import GatedDeltaNet
from qwen3_jax.model.hooks import Activations
from qwen3_jax.model.layer import Layer
from qwen3_jax.model.linear import Linear

Carry = TypeVar("Carry")


def scan_layers(
    config: ModelConfig,
    layers: Layer,
    step: Callable[[Carry, Layer, Place], tuple[Carry, Activations]],
    carry: Carry,
    *,
    in_place: bool,
) -> tuple[Carry, Activations]:
    """`lax.scan` of `step(carry, layer, place)`. Each layer has only its own kind of attention; the other is None.

    With `in_place`, its matrices are read where they lie. Gradients are better off with slices that the scan cuts.
    """
    kinds = [GatedDeltaNet if linear else Attention for linear in config.layer_group]
    groups = config.num_layers // len(kinds)

    # XLA can read a matrix in place for a matrix product only if its index is a count of the loop's turns.
    def run_group(counted: tuple[Carry, Array], group: Any) -> tuple[tuple[Carry, Array], Activations]:
        carry, number = counted
        recorded: dict[str, list[Array]] = {}
        for position, kind in enumerate(kinds):
            earlier = kinds[:position].count(kind)
            place = Place(number * len(kinds) + position, number * kinds.count(kind) + earlier)
            if in_place:
                layer = _layer_at(layers, kind, place)
            else:
                layer = _layer_at(group, kind, Place(position, earlier)) if config.delta_net else group
            carry, sites = step(carry, layer, place)
            for site, value in sites.items():
                recorded.setdefault(site, []).append(value)
        return (carry, number + 1), {site: jnp.stack(values) for site, values in recorded.items()}

    scanned = None if in_place else layers
    if config.delta_net:
        scanned = jax.tree.map(lambda leaf: leaf.reshape(groups, -1, *leaf.shape[1:]), scanned)
    (carry, _), recorded = lax.scan(run_group, (carry, jnp.int32(0)), scanned, length=groups)
    return carry, jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), recorded)


def _layer_at(layers: Layer, kind: type, place: Place) -> Layer:
    def take_part(part: Any) -> Any:
        is_attention = isinstance(part, Attention | GatedDeltaNet)
        if is_attention and not isinstance(part, kind):
            return None
        index = place.among_its_kind if is_attention else place.layer
        return jax.tree.map(lambda node: node.at(index) if _is_linear(node) else node[index], part, is_leaf=_is_linear)

    return jax.tree.map(take_part, layers, is_leaf=lambda node: isinstance(node, nnx.Module) and node is not layers)


def _is_linear(node: object) -> bool:
    return isinstance(node, Linear)
