"""A stack of matrices that are not all stored alike."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Float32, Int, Int32

from pallas_kernels.common.matrix import Matrix

Pattern = tuple[tuple[int, int], ...]
"""Runs of rows, each as the number of its part and its length. They repeat to the end of a layer's matrix."""
Result = TypeVar("Result")


class PartAt(NamedTuple):
    """Where a part has one layer's rows."""

    number: int
    place: Int32[Array, ""]
    layers: Int[np.ndarray, " own_layers"]
    """All the layers that it has rows of."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mixed:
    """Layers differ in format, or the projections that a layer's matrix fuses do. Each format has a stack of its own.

    A fused matrix has its rows head by head, and so has each part. So the patterns also hold for a shard of the heads.
    """

    parts: tuple[Any, ...]
    """Each an array or a `Matrix`: its rows of each layer whose pattern names it, in their order."""
    patterns: tuple[Pattern, ...] = dataclasses.field(metadata={"static": True})
    """For each layer."""

    @property
    def shape(self) -> tuple[int, ...]:
        _, *experts, _, columns = self.parts[0].shape
        rows = sum(self.parts[number].shape[-2] for number in dict(self.patterns[0]))
        return len(self.patterns), *experts, rows, columns

    def map(self, function: Callable[[Any], Any]) -> "Mixed":
        """With `function` of each part."""
        return Mixed(tuple(map(function, self.parts)), self.patterns)

    def layers_of(self, number: int) -> Int[np.ndarray, " own_layers"]:
        return np.flatnonzero([number in dict(pattern) for pattern in self.patterns])

    def parts_of_rows(self, pattern: Pattern) -> Int[np.ndarray, " out"]:
        return np.resize(np.repeat(*np.transpose(pattern)), self.shape[-2])

    def at_layer(self, layer: ArrayLike, run: Callable[[Pattern, list[PartAt]], Result]) -> Result:
        """`run` of that layer's pattern and parts. Where the layers are unrolled, XLA keeps only each one's branch."""
        patterns = list(dict.fromkeys(self.patterns))

        def branch(pattern: Pattern, layer: Array) -> Result:
            own = {number: self.layers_of(number) for number in dict(pattern)}
            places = {number: np.searchsorted(layers, range(len(self.patterns))) for number, layers in own.items()}
            return run(pattern, [PartAt(number, _entry(places[number], layer), own[number]) for number in own])

        # A gradient would otherwise keep the stacks that a branch has read, once for each layer.
        @jax.checkpoint
        def choose(layer: Array) -> Result:
            branches = [functools.partial(branch, pattern) for pattern in patterns]
            return lax.switch(_entry([patterns.index(each) for each in self.patterns], layer), branches, layer)

        return choose(jnp.asarray(layer, jnp.int32))


Stack = Matrix | Mixed


def as_patterns(formats: Sequence[Sequence[tuple[Hashable, int]]]) -> tuple[Pattern, ...]:
    """From each layer's runs of rows, each as its format and its length. Parts are numbered as they first appear."""
    numbers: dict[tuple[Hashable, int], int] = {}

    def pattern(runs: Sequence[tuple[Hashable, int]]) -> Pattern:
        totals = {kind: sum(rows for each, rows in runs if each == kind) for kind in dict(runs)}
        own = [numbers.setdefault((kind, totals[kind]), len(numbers)) for kind, _ in runs]
        by_row = np.repeat(own, [rows for _, rows in runs])
        periods = (size for size in range(1, len(by_row) + 1) if len(by_row) % size == 0)
        period = next(size for size in periods if (by_row.reshape(-1, size) == by_row[:size]).all())
        return tuple((number, len(list(rows))) for number, rows in itertools.groupby(by_row[:period].tolist()))

    return tuple(map(pattern, formats))


def interleaved(pattern: Pattern, by_part: Sequence[Float[Array, "*leading own_rows"]]) -> Float[Array, "*leading out"]:
    """One value for each row of a layer's matrix, from those for the rows of each of its parts."""
    if len(by_part) == 1:
        return by_part[0]
    leading, runs = by_part[0].shape[:-1], {}
    for number, values in zip(dict(pattern), by_part, strict=True):
        *ends, period = itertools.accumulate(rows for each, rows in pattern if each == number)
        runs[number] = iter(jnp.split(values.reshape(*leading, -1, period), ends, axis=-1))
    return jnp.concatenate([next(runs[number]) for number, _ in pattern], axis=-1).reshape(*leading, -1)


def stack_of(weight: Stack | Array) -> Stack:
    return weight if isinstance(weight, Mixed) else Matrix.of(weight)


def matrices_of(weight: Stack | Array) -> list[Matrix]:
    return [*map(Matrix.of, weight.parts if isinstance(weight, Mixed) else [weight])]


def layer_weights(weight: Stack | Array, layer: ArrayLike) -> Float32[Array, "*experts out in"]:
    """One layer of any stack, as plain numbers."""
    if not isinstance(weight, Mixed):
        # Without the barrier, jax 0.10 on a CPU widens a whole bfloat16 stack ahead of a loop over its layers.
        stack, layer = lax.optimization_barrier((Matrix.of(weight), layer))
        return stack.map(lambda array: _entry(array, layer)).weights().astype(jnp.float32)

    def joined(pattern: Pattern, parts: list[PartAt]) -> Array:
        return interleaved(pattern, [layer_weights(weight.parts[part.number], part.place).mT for part in parts]).mT

    return weight.at_layer(layer, joined)


def _entry(table: Any, layer: ArrayLike) -> Array:
    return lax.dynamic_index_in_dim(jnp.asarray(table), layer, keepdims=False, allow_negative_indices=False)
