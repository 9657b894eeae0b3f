"""A pool of pages on the device: a `KeyValues` whose rows are given by a page table, anew for each launch."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import ArrayLike

from pallas_kernels import KeyValues
from pallas_kernels.common.key_values import PAGE_STEP
from qwen3_jax import sharding

PAGE_SIZE = PAGE_STEP
NO_TABLE = np.zeros((1, 1), np.int32)
"""A placeholder, which tells a mesh that these are pages and not rows."""


class Pool(NamedTuple):
    kv: KeyValues
    draft: KeyValues | None
    """A draft's own keys and values, in the same pages as the model's. Its table is `NO_TABLE`."""

    def each(self, change: Callable[[KeyValues], KeyValues]) -> "Pool":
        return Pool(change(self.kv), self.draft and change(self.draft))

    def with_table(self, table: Any) -> "Pool":
        return self._replace(kv=with_table(self.kv, table))


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def with_table(pool: KeyValues, table: Any = NO_TABLE) -> KeyValues:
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
    return _with_page(pool, _page(pool, source), target)


def row_to_pages(pool: KeyValues, row: KeyValues, pages: list[int]) -> KeyValues:
    """Fills these pages with the first slots of a single row on the host."""
    for index, page in enumerate(pages):
        slots = row.map(lambda part: part[:, :, :, index * PAGE_SIZE :][:, :, :, :PAGE_SIZE])  # noqa: B023
        pool = _write_page(pool, slots.map(_whole_page), np.int32(page))
    return pool


def pages_to_row(pool: KeyValues, pages: list[int]) -> KeyValues:
    """The way back from `row_to_pages`."""
    parts = [jax.device_get(_read_page(pool, np.int32(page))).stored for page in pages]
    return KeyValues(*(np.concatenate(pieces, axis=3) for pieces in zip(*parts, strict=True)))  # type: ignore[arg-type]


def _page(pool: KeyValues, page: ArrayLike) -> KeyValues:
    return pool.map(lambda part: lax.dynamic_slice_in_dim(part, page, 1, axis=1))


def _with_page(pool: KeyValues, contents: KeyValues, page: ArrayLike) -> KeyValues:
    return pool.map(lambda part, new: lax.dynamic_update_slice_in_dim(part, new, page, axis=1), contents)


def _whole_page(part: np.ndarray) -> np.ndarray:
    return np.pad(part, [(0, PAGE_SIZE - size if axis == 3 else 0) for axis, size in enumerate(part.shape)])


_read_page, _write_page = _pool_program()(_page), _pool_program(donate_argnums=0)(_with_page)
