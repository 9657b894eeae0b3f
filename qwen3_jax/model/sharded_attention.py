"""Attention on a mesh: each device caches and attends for its own rows and heads, with no communication."""

import functools
from collections.abc import Callable

import jax
from jax.sharding import PartitionSpec as P

from pallas_kernels import KeyValues
from qwen3_jax import sharding
from qwen3_jax.model.context import Context
from qwen3_jax.model.hooks import Hooks


def on_each_device(
    attend: Callable[..., tuple], context: Context, hooks: Hooks, kv: KeyValues | None
) -> Callable[..., tuple]:
    """`attend(context, q, k, v, kv, layer, reach, hooks)` as a function of the arguments in between.

    On a mesh it runs under `shard_map`, since the compiler cannot split a kernel. But a user's edit of the attention
    weights is given every row and head; that path is plain JAX, which the compiler can split.
    """
    attend = functools.partial(attend, hooks=hooks)
    if context.sharded and not hooks.wants("attention_weights"):
        mesh, is_pool = jax.sharding.get_abstract_mesh(), kv is not None and kv.page_table is not None
        rows, heads = sharding.batch_and_head_axes(mesh, 1 if is_pool else len(context.real))
        by_head, cache = P(rows, None, heads), kv and sharding.key_values_specs(mesh, kv)
        attend = jax.shard_map(
            attend,
            in_specs=(P(rows), by_head, by_head, by_head, cache, P(), P()),
            out_specs=(by_head, cache),
            check_vma=False,  # Kernels do not say how their results vary over the mesh.
        )
    return functools.partial(attend, context)
