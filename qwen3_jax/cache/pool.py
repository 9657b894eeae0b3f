"""A pool of pages on the device: a `KeyValues` whose rows are given by a page table, anew for each launch."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Int32

from pallas_kernels import KeyValues
from pallas_kernels.common.key_values import PAGE_STEP
from qwen3_jax import sharding

PAGE_SIZE = PAGE_STEP


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def with_table(pool: KeyValues, table: Any = None) -> KeyValues:
    """Without a `table` it gets a placeholder, which tells a mesh that these are pages and not rows."""
    table = np.zeros((1, 1), np.int32) if table is None else table
    return dataclasses.replace(pool, page_table=table)


def _pool_program(**options: Any) -> Callable[[Callable[..., KeyValues]], Callable[..., KeyValues]]:
    """`jit` on the mesh of the pool, which is the first argument."""

    def decorate(function: Callable[..., KeyValues]) -> Callable[..., KeyValues]:
        @jax.jit(**options)
        @functools.wraps(function)
        def program(pool: KeyValues, *args: Any) -> KeyValues:
            return sharding.run_sharded(jax.typeof(pool.keys).sharding.mesh, function, pool, *args)

        return lambda pool, *args: program(with_table(pool), *args)

    return decorate


@_pool_program(static_argnums=1)
def grown(pool: KeyValues, pages: int) -> KeyValues:
    return pool.map(lambda part: jnp.pad(part, [(0, 0), (0, pages - part.shape[1])] + [(0, 0)] * (part.ndim - 2)))


@_pool_program(donate_argnums=0)
def copy_page(pool: KeyValues, source: ArrayLike, target: ArrayLike) -> KeyValues:
    return pool.map(lambda part: _put(part, _page(part, source, 0), target, 0))


@_pool_program(donate_argnums=0)
def row_to_pages(
    pool: KeyValues, row: KeyValues, pages: Int32[Array, " row_pages"], first: Array, end: Array
) -> KeyValues:
    """Fills `pages[first:end]` with their slots of a cache of one row."""

    def move(index: Array, pool: KeyValues) -> KeyValues:
        return pool.map(lambda to, part: _put(to, _page(part, 0, index * PAGE_SIZE), pages[index], 0), row)

    return lax.fori_loop(first, end, move, pool)


@_pool_program(donate_argnums=1)
def pages_to_row(
    pool: KeyValues, row: KeyValues, pages: Int32[Array, " row_pages"], first: Array, end: Array
) -> KeyValues:
    """The way back from `row_to_pages`."""

    def move(index: Array, row: KeyValues) -> KeyValues:
        return row.map(lambda to, part: _put(to, _page(part, pages[index], 0), 0, index * PAGE_SIZE), pool)

    return lax.fori_loop(first, end, move, row)


def _page(part: Array, page: ArrayLike, slot: ArrayLike) -> Array:
    return lax.dynamic_slice(part, _corner(part, page, slot), (len(part), 1, part.shape[2], PAGE_SIZE, *part.shape[4:]))


def _put(part: Array, contents: Array, page: ArrayLike, slot: ArrayLike) -> Array:
    return lax.dynamic_update_slice(part, contents, _corner(part, page, slot))


def _corner(part: Array, page: ArrayLike, slot: ArrayLike) -> list[Array]:
    return [jnp.int32(index) for index in (0, page, 0, slot, 0)[: part.ndim]]
