"""Noticing that a model was changed in place, as an optimizer does."""

import secrets
import weakref
from typing import Any

import jax
import numpy as np

from qwen3_jax.model import Decoder


class WeightsWatch:
    """It keeps no weights alive."""

    def __init__(self) -> None:
        self._seen: tuple[Any, list[Any], bytes] = (jax.tree.structure(None), [], b"")

    def current(self, model: Decoder) -> tuple[Decoder, bytes]:
        """The model in a form that later changes do not reach, and its version."""
        leaves, structure = jax.tree.flatten(model)
        known_structure, marks, version = self._seen
        if structure != known_structure or not all(map(_is_marked, leaves, marks)):
            marks, version = [_mark(leaf) for leaf in leaves], secrets.token_bytes(16)
            self._seen = structure, marks, version
        frozen = [mark if isinstance(leaf, np.ndarray) else leaf for leaf, mark in zip(leaves, marks, strict=True)]
        return jax.tree.unflatten(structure, frozen), version


def _mark(leaf: Any) -> Any:
    """JAX's arrays never change. The NumPy arrays that an edit binds may, so they are copied."""
    return weakref.ref(leaf) if isinstance(leaf, jax.Array) else np.array(leaf)


def _is_marked(leaf: Any, mark: Any) -> bool:
    return mark() is leaf if isinstance(mark, weakref.ref) else np.array_equal(leaf, mark)
