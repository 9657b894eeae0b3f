"""A chat's cached prefix as the tensors of its file, and back."""

from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

import numpy as np

from pallas_kernels import KeyValues
from pallas_kernels.common.recurrent import Recurrent
from qwen3_jax.cache import place_like
from qwen3_jax.engine import CachedPrefix, ServedModel, namespace_of
from qwen3_jax.engine.served_model import RowState
from qwen3_jax.text.runtime import Runtime

Tensors = dict[str, np.ndarray]


def as_tensors(prefix: CachedPrefix, options: Mapping[str, Any], runtime: Runtime) -> Tensors:
    """Empty if it has been evicted, or if the file could not vouch for what made it: an edit, or a named adapter."""
    served, length, snapshots = (
        runtime.served(),
        len(prefix.tokens),
        prefix.snapshots if runtime.model.config.delta_net else {},
    )
    if served.model.edits or prefix.namespace != _namespace(served, options):
        return {}
    if (row := runtime.engine.read_prefix(prefix)) is None:
        return {}
    arrays = {name: part[:, :, :, : _slots(served, length)] for name, part in vars(row).items() if part is not None}
    if (balance := served.empty_page.key_balance) is not None:
        arrays["key_balance"] = balance
    for number, (point, state) in enumerate(sorted(snapshots.items())):
        group = "" if point == length else f"snapshots.{number}."
        arrays |= {group + name: part for name, part in vars(state.result().recurrent).items() if part is not None}
        arrays[f"{group}length"] = np.array([point], np.int32)
    arrays |= {
        "tokens": np.array([token for token in prefix.tokens if token >= 0], np.int32),
        "length": np.array([length], np.int32),
    }
    return {name: np.ascontiguousarray(array) for name, array in arrays.items()}


def as_prefix(tensors: Tensors, options: Mapping[str, Any], runtime: Runtime) -> CachedPrefix | None:
    """Raises `KeyError` or `ValueError` if they do not fit the model."""
    served, length = runtime.served(), int(tensors["length"][0])
    page = served.empty_page

    def checked(name: str, like: Any, shape: tuple[int, ...]) -> np.ndarray:
        if (tensors[name].shape, tensors[name].dtype) != (shape, like.dtype):
            raise ValueError(name)
        return tensors[name]

    def slots(name: str, like: Any) -> Any:
        return checked(name, like, (*like.shape[:3], _slots(served, length), *like.shape[4:]))

    def state(group: str) -> Future[RowState]:
        parts = {
            name: place_like(checked(group + name, like, like.shape), like)
            for name, like in vars(page.recurrent).items()
            if like is not None
        }
        future: Future[RowState] = Future()
        future.set_result(RowState(Recurrent(**parts)))
        return future

    row = KeyValues(**{name: slots(name, like) for name, like in vars(page.kv).items() if like is not None})
    if page.key_balance is not None and not np.array_equal(tensors["key_balance"].ravel(), page.key_balance.ravel()):
        return None
    if served.empty_pool.draft:  # A file has nothing of a draft, which learns of the tokens as they are read again.
        return None
    groups = [name.removesuffix("length") for name in tensors if name.endswith("length")] if page.recurrent else []
    snapshots = {int(tensors[f"{group}length"][0]): state(group) for group in groups}
    # A file may lack the ids of its last slots, which then agree with no prompt.
    tokens = (tensors["tokens"].tolist() + [-1] * length)[:length]
    return CachedPrefix(tokens, _namespace(served, options), snapshots, stored=row, is_trusted=False)


def _namespace(served: ServedModel, options: Mapping[str, Any]) -> bytes:
    return namespace_of(served, None, options.get("cache_salt") or "")


def _slots(served: ServedModel, length: int) -> int:
    return min(length, served.window.capacity) if served.window else length
