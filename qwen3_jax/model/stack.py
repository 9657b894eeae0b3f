"""The scan over the layers. A hybrid model stacks each kind of attention apart, and repeats a group of layers."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float32, Int32

from pallas_kernels.common.operands import Implementation
from pallas_kernels.expert_matmul import run_experts
from qwen3_jax.config import ModelConfig
from qwen3_jax.model import cpu_matvec
from qwen3_jax.model.activations import Activations
from qwen3_jax.model.attention import Attention
from qwen3_jax.model.delta_net import GatedDeltaNet
from qwen3_jax.model.experts import ExpertLinear, Experts, project_by_one_of
from qwen3_jax.model.layer import Layer
from qwen3_jax.model.linear import Linear

Carry = TypeVar("Carry")


class Place(NamedTuple):
    layer: Int32[Array, ""]
    among_its_kind: Int32[Array, ""]
    """Counts only the layers with the same kind of attention, as their weights and their cache do."""


def scan_layers(
    config: ModelConfig,
    layers: Layer,
    step: Callable[[Carry, Layer, Place], tuple[Carry, Activations]],
    carry: Carry,
) -> tuple[Carry, Activations]:
    """`lax.scan` of `step(carry, layer, place)`. Each layer has only its own kind of attention; the other is None."""
    if config.delta_net is None:
        scanned = (layers, jnp.arange(config.num_layers))
        return lax.scan(lambda carry, at: step(carry, at[0], Place(at[1], at[1])), carry, scanned)

    kinds = [GatedDeltaNet if linear else Attention for linear in config.layer_group]
    groups = config.num_layers // len(kinds)

    def run_group(carry: Carry, scanned: tuple[Layer, Array]) -> tuple[Carry, Activations]:
        group, number = scanned
        recorded: dict[str, list[Array]] = {}
        for position, kind in enumerate(kinds):
            earlier = kinds[:position].count(kind)
            place = Place(number * len(kinds) + position, number * kinds.count(kind) + earlier)
            carry, sites = step(carry, _member(group, kind, position, earlier), place)
            for site, value in sites.items():
                recorded.setdefault(site, []).append(value)
        return carry, {site: jnp.stack(values) for site, values in recorded.items()}

    grouped = jax.tree.map(lambda leaf: leaf.reshape(groups, -1, *leaf.shape[1:]), layers)
    carry, recorded = lax.scan(run_group, carry, (grouped, jnp.arange(groups)))
    return carry, jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), recorded)


def _member(group: Layer, kind: type, position: int, among_its_kind: int) -> Layer:
    def take(part: Any) -> Any:
        if isinstance(part, Attention | GatedDeltaNet):
            return jax.tree.map(lambda leaf: leaf[among_its_kind], part) if isinstance(part, kind) else None
        return jax.tree.map(lambda leaf: leaf[position], part)

    return jax.tree.map(take, group, is_leaf=_is_part)


def reading_from_stack(
    layer: Layer, layers: Layer, place: Place, x: Array, mesh: Mesh | None, experts: Implementation
) -> Layer:
    """`layer`, with the projections that XLA would first copy out of `layers` reading their weights in place.

    Those are the experts', and on a CPU all of them when there are few tokens. Gradients are better off without this.
    """

    def is_swapped(node: object) -> bool:
        return _is_linear(node) or (experts == "pallas" and isinstance(node, Experts))

    def swap_part(own: Any, stacked: Any) -> Any:
        index = place.among_its_kind if isinstance(own, Attention | GatedDeltaNet) else place.layer

        def swap(own: Any, stacked: Any) -> Any:
            if isinstance(own, Experts):
                stacks = {name: getattr(stacked, name).weight[...] for name in ("gate", "up", "down")}
                return functools.partial(run_experts, **stacks, layer=index, implementation=experts)
            if isinstance(own, ExpertLinear):
                return _StackedExpertLinear(stacked, index, mesh)
            return cpu_matvec.StackedLinear(stacked, index) if _is_linear(own) and cpu_matvec.suits(x, mesh) else own

        return None if own is None else jax.tree.map(swap, own, stacked, is_leaf=is_swapped)

    return jax.tree.map(swap_part, layer, layers, is_leaf=_is_part)


class _StackedExpertLinear:
    def __init__(self, stacked: ExpertLinear, layer: Array, mesh: Mesh | None):
        _, experts, *matrix = stacked.weight.shape
        self.matrices, self.first, self.mesh = stacked.weight[...].reshape(-1, *matrix), layer * experts, mesh

    def __call__(self, x: Float32[Array, "rows in"], expert: Int32[Array, ""]) -> Float32[Array, "rows out"]:
        project = cpu_matvec.project if cpu_matvec.suits(x, self.mesh) else project_by_one_of
        return project(x, self.matrices, self.first + expert)


def _is_part(node: object) -> bool:
    return node is None or (isinstance(node, nnx.Module) and not isinstance(node, Layer))


def _is_linear(node: object) -> bool:
    return isinstance(node, Linear | ExpertLinear)
