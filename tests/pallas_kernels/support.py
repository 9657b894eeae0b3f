"""Inputs, float64 references and ways to run a kernel, shared by the kernels' tests."""

import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import KeyValues
from pallas_kernels.common.matrix import unpack
from pallas_kernels.gpu import card

needs_mosaic = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernels need jax 0.11.2 or later")

ROUNDING = {"float32": 2e-6, "float16": 4e-4, "bfloat16": 3e-3}
"""The relative error of a float32 result rounded once to each type."""

STEP_BOUNDS = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1.5e-2, "int8": 2e-2}
"""Of a whole decode step, by the cache's type. Only the new key and value are rounded; later layers add to that,
up to 1.7e-2 with int8 over the 0.6B's 28 layers."""


def on_a_small_card():
    """One with 99 KB of shared memory."""
    return card.current().shared_memory < 128 * 1024


def relative_error(got, want):
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def same_bits(a, b):
    return all(
        np.asarray(x).tobytes() == np.asarray(y).tobytes()
        for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    )


def normal(rng, shape, dtype):
    return rng.standard_normal(shape, np.float32).astype(jnp.dtype(dtype))


def random_cache(rng, shape, dtype, used):
    """A stack whose slots are NaN wherever `used`, `[layers, batch, capacity]`, is false."""
    used = np.broadcast_to(used[:, :, None], shape[:-1])
    if dtype == "int8":
        levels = [rng.integers(-127, 128, shape, np.int8) for _ in range(2)]
        scales = [np.where(used, rng.uniform(0.005, 0.02, used.shape), np.nan).astype(np.float16) for _ in range(2)]
        return KeyValues(*levels, *scales)
    parts = (np.where(used[..., None], rng.standard_normal(shape, np.float32), np.nan) for _ in range(2))
    return KeyValues(*(part.astype(jnp.dtype(dtype)) for part in parts))


def paged(kv, page_size=64):
    """A stack's slots on shuffled pages, among as many free ones, which are full of NaN."""
    rng, (layers, batch, kv_heads, capacity, _) = np.random.default_rng(0), kv.keys.shape
    table = rng.permutation(2 * batch * capacity // page_size)[::2].reshape(batch, -1).astype(np.int32)

    def scatter(part):
        pages = np.asarray(part).reshape(layers, batch, kv_heads, -1, page_size, *part.shape[4:]).swapaxes(2, 3)
        pool = np.full((layers, 2 * table.size, *pages.shape[3:]), 127 if part.dtype == "int8" else np.nan, part.dtype)
        pool[:, table] = pages
        return pool

    return dataclasses.replace(kv.map(scatter), page_table=table)


def unpaged(kv):
    """The way back from `paged`, which also checks that nothing was written to a free page."""
    table = np.asarray(kv.page_table)

    def gather(part):
        part = np.asarray(part)
        free = np.delete(part, table.ravel(), axis=1)
        assert (free == 127 if part.dtype == "int8" else np.isnan(free.astype(np.float32))).all()
        return part[:, table].swapaxes(2, 3).reshape(len(part), len(table), part.shape[2], -1, *part.shape[4:])

    return KeyValues(*map(gather, kv.stored))


def dequantized(kv):
    keys, values = np.asarray(kv.keys, np.float64), np.asarray(kv.values, np.float64)
    if kv.quantized:
        return keys * np.asarray(kv.key_scales)[..., None], values * np.asarray(kv.value_scales)[..., None]
    return keys, values


def as_floats(kv):
    if kv.quantized:
        return [
            x * s[..., None].astype(jnp.float32) for x, s in ((kv.keys, kv.key_scales), (kv.values, kv.value_scales))
        ]
    return [kv.keys.astype(jnp.float32), kv.values.astype(jnp.float32)]


@jax.jit
def poisoned(kv, slot, length):
    """NaN in the slots past the length, and in the one about to be written."""
    slots = jnp.arange(kv.capacity)
    unused = (slots >= length) | (slots == slot)
    if kv.quantized:
        return KeyValues(kv.keys, kv.values, *(jnp.where(unused, jnp.nan, s) for s in (kv.key_scales, kv.value_scales)))
    return KeyValues(*(jnp.where(unused[:, None], jnp.nan, x) for x in (kv.keys, kv.values)))


@jax.jit
def inspect_cache(before, after, slot):
    """Whether every other slot kept its bits, and what `slot` holds."""

    def changed_slots(a, b):
        a, b = (jax.lax.bitcast_convert_type(x, jnp.uint8) for x in (a, b))
        return (a != b).any([axis for axis in range(a.ndim) if axis != 3])

    changed = jnp.stack(jax.tree.leaves(jax.tree.map(changed_slots, before, after))).any(0)
    return ~(changed & (jnp.arange(before.capacity) != slot)).any(), jnp.stack(as_floats(after))[:, :, :, :, slot]


def lower_for_cuda(function, *args):
    text = jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    assert "mosaic_gpu" in text
    return text


def interpreted(function):
    """`function` with its kernels run by Pallas' interpreter, which cannot run inline PTX."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from pallas_kernels.gpu import copies, layouts, tensor_cores
    from pallas_kernels.gpu.attention import int8_dot
    from pallas_kernels.gpu.matmul import quantized_products
    from pallas_kernels.gpu.matmul import unpack as unpacking

    def load(ref, layout):
        """The interpreter cannot read a reshaped ref, so this reshapes the value."""
        transforms = getattr(ref, "transforms", ())
        if transforms and type(transforms[-1]).__name__ == "ReshapeTransform":
            return dataclasses.replace(ref, transforms=transforms[:-1])[...].reshape(ref.shape)
        return ref[...]

    def gather(ref, places, layout):
        return load(ref, layout)[places]

    def dots(way, levels, x, start, size, cut):
        wide = jnp.stack(unpack(levels, cut.fp4), -1).reshape(len(levels), -1) + unpacking.PackedWord.of(cut).zero
        wide, x = (each.reshape(len(each), way._parts, -1)[..., start : start + size] for each in (wide, x))
        products = (jnp.einsum("fpc,tpc->pft", each, x.astype(jnp.float32)) for each in (wide, jnp.ones_like(wide)))
        return [each.reshape(-1, len(x)) * unpacking.PRODUCT_UNIT for each in products]

    def add_product(total, left, right, transposed):
        left, right = (part[...].astype(jnp.float32) for part in (left, right))
        return total + left @ (right.T if transposed else right)

    def run(*args):
        with (
            mock.patch.object(tensor_cores, "_add_product", add_product),
            mock.patch.multiple(layouts, load=load, gather=gather, widen=lambda x, layout: x.astype(jnp.float32)),
            mock.patch.object(quantized_products.Unwidened, "_dots", dots),
            mock.patch.multiple(copies, fetch_once=copies.fetch, prefetch=lambda ref: None),
            mock.patch.object(int8_dot, "dot", lambda keys, queries, *_: keys.astype(jnp.float32) @ queries.T),
            plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams()),
        ):
            return jax.block_until_ready(jax.jit(lambda *args: function(*args))(*args))

    return run


def with_poisoned_outputs(function):
    """`function`, compiled to write its floating-point results over donated buffers of NaN."""
    function = jax.jit(function)
    over_poison = jax.jit(lambda _, *args: function(*args), donate_argnums=0, keep_unused=True)

    def run(*args):
        results = [s for s in jax.tree.leaves(function.eval_shape(*args)) if jnp.issubdtype(s.dtype, jnp.floating)]
        return over_poison([jnp.full(s.shape, jnp.nan, s.dtype) for s in results], *args)

    return run
