"""What both launches are told of the rows, and what the first hands to the second."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int32

from pallas_kernels.gpu.layouts import Ref

CHUNK = 64
"""Tokens: the rows of one operand of the tensor cores."""


class Rows(NamedTuple):
    layer: Int32[Array, " 1"]
    counts: Int32[Array, " batch"]
    places: Int32[Array, " batch"]
    spans: Int32[Array, " batch"]
    """The tokens of a row and of the rows that continue it. Those have a span of 0."""

    @staticmethod
    def of(layer: Array, counts: Array, places: Array | None) -> "Rows":
        row = jnp.arange(len(counts), dtype=jnp.int32)
        if places is None:
            return Rows(layer[None], counts, row, counts)
        together = (places[:, None] == places) & (counts > 0)
        is_first = ~(together & (row < row[:, None])).any(1)
        return Rows(layer[None], counts, places, jnp.where(is_first & (counts > 0), (together * counts).sum(1), 0))


class Chunks(NamedTuple):
    """All that does not depend on the state. The first axis counts through chunks, and within those through heads."""

    keys_and_queries: Ref
    """`[key heads, 2 * CHUNK, key_dim]`, of unit length."""
    values: Ref
    """`[value heads, CHUNK, value_dim]`"""
    mixes: Ref
    """`[value heads, 2 * CHUNK, CHUNK]`: from what the state misses of the values to the tokens' changes to it, and
    below that from the changes to the outputs."""
    log_decays: Ref
    """`[value heads, CHUNK]`, from the start of the chunk to each token."""
