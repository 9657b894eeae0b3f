"""The cached keys and values that the attention operations read and `write_kv` fills, and where each slot lies."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float16, Int32, Shaped

PAGE_STEP = 64
"""With a page table, a page has a multiple of this many slots, so that no kernel's tile crosses its edge."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KeyValues:
    """Keys and values of one layer, or of a whole stack of layers, in pages of slots.

    Operations take the stack and a layer index, because XLA would copy a sliced operand.
    An int8 cache has a scale for each token and head: a key is `keys * key_scales[..., None]`.
    """

    keys: Shaped[Array, "*layers pages kv_heads page_size head_dim"]
    values: Shaped[Array, "*layers pages kv_heads page_size head_dim"]
    key_scales: Float16[Array, "*layers pages kv_heads page_size"] | None = None
    value_scales: Float16[Array, "*layers pages kv_heads page_size"] | None = None
    page_table: Int32[Array, "batch row_pages"] | None = None
    """Each row's pages, in order, and -1 where it has none. Without a table, row `i` has page `i` and no other."""

    @property
    def batch(self) -> int:
        return self.keys.shape[-4] if self.page_table is None else self.page_table.shape[0]

    @property
    def page_size(self) -> int:
        return self.keys.shape[-2]

    @property
    def capacity(self) -> int:
        """Slots of a row."""
        return self.page_size * (1 if self.page_table is None else self.page_table.shape[1])

    @property
    def quantized(self) -> bool:
        return self.key_scales is not None

    @property
    def stored(self) -> list[Any]:
        """Keys, values and any scales. Unlike `jax.tree.leaves`, leaves out the table and does not open a ref."""
        return [part for part in (self.keys, self.values, self.key_scales, self.value_scales) if part is not None]

    def map(self, function: Callable[..., Any], *others: "KeyValues") -> "KeyValues":
        """With `function` applied to each stored array, and the same table."""
        mapped = KeyValues(*map(function, self.stored, *(other.stored for other in others)))
        return dataclasses.replace(mapped, page_table=self.page_table)

    def has(self, row: ArrayLike, slot: Array) -> Bool[Array, "..."]:
        """Whether that row has such a slot. Like `locate`, it takes arrays, or scalars in a kernel."""
        inside = (slot >= 0) & (slot < self.capacity)
        if self.page_table is None:
            return inside
        page = self._page(row, slot)
        return inside & (page >= 0) & (page < self.keys.shape[-4])

    def locate(self, row: ArrayLike, slot: Array) -> tuple[Any, Array]:
        """The page of a row's slot, and its place there. The page exists even if the row has none for that slot."""
        if self.page_table is None:
            return row, slot
        return jnp.clip(self._page(row, slot), 0, self.keys.shape[-4] - 1), lax.rem(slot, self.page_size)

    def read(self, layer: ArrayLike, slots: Int32[Array, "#batch count"]) -> "KeyValues":
        """These slots of one layer of a stack, as a layer with no table."""
        index = self._index(layer, *self.locate(self._rows(), slots))
        return KeyValues(*(part.at[index].get(mode="clip") for part in self.stored))

    def write(self, layer: ArrayLike, slots: Int32[Array, "batch count"], new: "KeyValues") -> "KeyValues":
        """The way back from `read`. What is meant for a slot that its row does not have is dropped."""
        page, place = self.locate(self._rows(), slots)
        index = self._index(layer, page, jnp.where(self.has(self._rows(), slots), place, self.page_size))
        return self.map(lambda old, new: old.at[index].set(new, mode="drop", wrap_negative_indices=False), new)

    def _page(self, row: ArrayLike, slot: Array) -> Array:
        assert self.page_table is not None
        return self.page_table[row, lax.div(jnp.clip(slot, 0, self.capacity - 1), self.page_size)]

    def _rows(self) -> Int32[Array, "batch 1"]:
        return jnp.arange(self.batch)[:, None]

    def _index(self, layer: ArrayLike, page: Array, place: Array) -> tuple:
        return layer, page[:, None], jnp.arange(self.keys.shape[-3])[:, None], place[:, None]
