"""Programs compile on threads of their own, side by side, while the engine goes on with those that it has."""

import collections
import functools
import os
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any

import jax

from qwen3_jax.engine.threads import Workers, short_turns

MOST_PROGRAMS = 64
"""In a process; the least recently used then go. Each takes memory, and on a CPU hundreds of memory mappings."""

_programs: collections.OrderedDict[Hashable, Future] = collections.OrderedDict()
_lock, _tracing = threading.Lock(), threading.Lock()
_workers = Workers("compiler", min(os.cpu_count() or 1, 8))


def request(key: Hashable, prepare: Callable[[], Callable[[], Any]]) -> Future:
    """The program of this key. If it is new, `prepare()` gives what compiles it."""
    with _lock:
        if (future := _programs.pop(key, None)) is None:
            future = _workers.submit(prepare())
        _programs[key] = future
        if (excess := len(_programs) - MOST_PROGRAMS) > 0:
            for old in [old for old, program in _programs.items() if program.done()][:excess]:
                del _programs[old]
    return future


def result(program: Future) -> Any:
    """A failure is raised once, since its cause may pass."""
    if program.exception():
        with _lock:
            for key in [key for key, future in _programs.items() if future is program]:
                del _programs[key]
    return program.result()


def ready_keys() -> list[Any]:
    with _lock:
        return [key for key, future in _programs.items() if future.done() and not future.exception()]


def compiled(function: Callable[..., Any], *arguments: Any, **options: Any) -> jax.stages.Compiled:
    """JAX's caches hold a program for as long as its function lives, so each gets a function of its own."""
    # Tracing holds Python's lock anyway, and one at a time the first that was asked for is ready first.
    with _tracing, short_turns():
        lowered = jax.jit(functools.partial(function), **options).lower(*arguments)
    return lowered.compile()


def abstract(tree: Any) -> Any:
    """Shapes and places, which keep no memory alive."""

    def of_leaf(leaf: Any) -> jax.ShapeDtypeStruct:
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        kind, sharding = jax.typeof(leaf), leaf.sharding if getattr(leaf, "committed", False) else None
        return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding, weak_type=kind.weak_type)

    return jax.tree.map(of_leaf, tree)


def signature(tree: Any) -> Hashable:
    """What a program that takes this tree depends on."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=lambda node: isinstance(node, jax.tree_util.PyTreeDef))
    return structure, tuple(leaf if isinstance(leaf, jax.tree_util.PyTreeDef) else abstract(leaf) for leaf in leaves)
