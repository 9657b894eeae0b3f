"""Blocks on a mesh: each device runs the same operations on its own shard, and their results are summed.

That takes `shard_map`, since the compiler cannot split a kernel. Hooks stay outside it, so they see whole arrays.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float32

from pallas_kernels import KeyValues, Matrix
from pallas_kernels.common.matrix import LowRank
from pallas_kernels.common.mixed import matrices_of
from qwen3_jax import sharding
from qwen3_jax.model.blocks.block import BlockCache, BlockInputs, Residual
from qwen3_jax.model.context import Compute, Context
from qwen3_jax.model.linear import Linear
from qwen3_jax.model.norm import Norm
from qwen3_jax.sharding import DATA, MODEL

# Kernels do not say how their results vary over the mesh.
_on_each_device = functools.partial(jax.shard_map, check_vma=False)


def run_block(part: str, block: Any, inputs: BlockInputs, cache: BlockCache) -> tuple[Residual, BlockCache]:
    """`block(inputs, cache)`, on a mesh too. `part` is the block's name in `params["layers"]`."""
    x, norm, residual, context, index, hooks = inputs
    if not context.compute.sharded:
        return block(inputs, cache)
    if part == "attention" and hooks.wants("attention_weights"):  # That hook is given every row and head.
        context = dataclasses.replace(context, compute=context.compute.outside_shard_map())
        return block(inputs._replace(context=context), cache)

    mesh = jax.sharding.get_abstract_mesh()
    is_pool = cache is not None and (cache.page_table if isinstance(cache, KeyValues) else cache.places) is not None
    rows, heads = sharding.batch_and_head_axes(mesh, 1 if is_pool else len(x))
    ways, cache_specs = mesh.shape.get(MODEL, 1), sharding.cache_specs(mesh, cache)
    found, tree = jax.tree.flatten_with_path(block, is_leaf=lambda node: isinstance(node, nnx.Param | LowRank))
    paths = [f"layers/{part}/{jax.tree_util.keystr(keys, simple=True, separator='/')}" for keys, _ in found]
    params, specs = zip(
        *(_split(path, param, heads, ways) for path, (_, param) in zip(paths, found, strict=True)), strict=True
    )

    def once(term: Any) -> Any:
        """What is added to the sum as a whole comes from the first device alone."""
        return term if ways == 1 else jax.tree.map(lambda leaf: jnp.where(lax.axis_index(MODEL) == 0, leaf, 0), term)

    def run(params: tuple, norm: Norm, x: Array, residual: Any, context: Context, cache: BlockCache) -> tuple:
        own = jax.tree.unflatten(
            tree, [once(p) if sharding.follows_sum(path) else p for path, p in zip(paths, params, strict=True)]
        )
        own_hooks = dataclasses.replace(hooks, recorded={})
        y, cache = own(BlockInputs(x, norm, once(residual), context, index, own_hooks), cache)
        return y[None], cache, own_hooks.recorded

    shares, cache, recorded = _on_each_device(
        run,
        in_specs=(specs, P(), P(rows), P(rows), P(rows), cache_specs),
        out_specs=(P(heads, rows), cache_specs, P(rows, None, heads)),
    )(params, norm, x, residual, context, cache)
    hooks.recorded.update(recorded)
    return shares.sum(0), cache


def run_head(
    head: Linear, norm: Norm, x: Float32[Array, "*tokens hidden"], compute: Compute
) -> Float32[Array, "*tokens vocab"]:
    """`head(norm(x))`. On a mesh, each device makes its own share of the logits."""

    def run(head: Linear, norm: Norm, x: Array) -> Array:
        return head(x, None, compute, norm=norm)

    if not compute.sharded:
        return run(head, norm, x)
    mesh = jax.sharding.get_abstract_mesh()
    tokens = [sharding.dividing(mesh, DATA, size) if axis == 0 else None for axis, size in enumerate(x.shape[:-1])]
    vocab = sharding.dividing(mesh, MODEL, head.matrix.shape[0])
    by_rows = jax.tree.map(
        lambda part: LowRank(P(), P(vocab)) if isinstance(part, LowRank) else P(vocab),  # type: ignore[arg-type]
        head,
        is_leaf=lambda node: isinstance(node, nnx.Param | LowRank),
    )
    return _on_each_device(run, in_specs=(by_rows, P(), P(*tokens)), out_specs=P(*tokens, vocab))(head, norm, x)


def _split(path: str, param: Any, axis_name: str | None, ways: int) -> tuple[Any, Any]:
    """A parameter in a form that can be split, and its spec. Axes count from the end, as a layer axis may be gone."""

    def spec(rank: int, axis: int | None) -> P:
        return P(*(axis_name if index == axis else None for index in range(-rank, 0)))

    def in_whole_groups(part: Any) -> Any:
        return part.split(math.lcm(part.groups, ways)) if isinstance(part, Matrix) else part

    if isinstance(param, LowRank):  # `a` has its matrix's columns, and `b` its rows.
        axis, rank = sharding.split_axis(path.removesuffix("update") + "weight"), param.a.ndim
        return param, LowRank(spec(rank, -1 if axis == -1 else None), spec(rank, -2 if axis == -2 else None))  # type: ignore[arg-type]
    axis, value = sharding.split_axis(path), param.get_value()
    if axis == -1 and any(matrix.quantized and matrix.groups % ways for matrix in matrices_of(value)):
        param = nnx.Param(jax.tree.map(in_whole_groups, value, is_leaf=lambda node: isinstance(node, Matrix)))
    return param, spec(len(value.shape), axis)
