"""What the launches are told of the rows, and what `chunk_prepare` hands to `chunk_scan`."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from pallas_kernels.gpu.layouts import Ref, unravel


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DeltaRows:
    """Their tokens lie end to end, each row's with its padding."""

    layers: Int32[Array, " layers"]
    """Each has as many of the rows, in turn. The chunks take only one."""
    counts: Int32[Array, " batch"]
    places: Int32[Array, " batch"] | None
    spans: Int32[Array, " batch"]
    """The tokens of a row and of the rows that continue it. Those have a span of 0."""
    time: int = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(layers: Array, counts: Array, places: Array | None, time: int) -> "DeltaRows":
        if places is None or time == 1:
            return DeltaRows(layers, counts, places, counts, time)
        together = (places[:, None] == places) & (counts > 0)
        opens = (counts > 0) & ~jnp.tril(together, -1).any(1)
        return DeltaRows(layers, counts, places, jnp.where(opens, (together * counts).sum(1), 0), time)

    @property
    def batch(self) -> int:
        return self.counts.shape[0]

    def state_of(self, row: Array) -> tuple[Array, Array]:
        """Its index in the stacks."""
        layers = self.layers.shape[0]
        turn, row = unravel(row, (layers, self.batch // layers)) if layers > 1 else (0, row)
        return self.layers[turn], row if self.places is None else self.places[row]


class Chunks(NamedTuple):
    """All that does not depend on the state. The first axis counts through chunks, and within those through heads."""

    keys_and_queries: Ref
    """`[key heads, 2 * chunk, key_dim]`, of unit length."""
    values: Ref
    """`[value heads, chunk, value_dim]`"""
    mixes: Ref
    """`[value heads, 2 * chunk, chunk]`: from what the state misses of the values to the tokens' changes to it, and
    below that from the changes to the outputs."""
    log_decays: Ref
    """`[value heads, chunk]`, from the start of the chunk to each token."""
