"""The plain-JAX references, against NumPy written straight from the contracts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import KeyValues, decode_attention, prefill_attention, project, write_kv
from pallas_kernels.expert_matmul import run_experts
from pallas_kernels.prefill_attention import reference as prefill_reference

LAYERS, BATCH, KV_HEADS, GROUP, HEAD_DIM = 2, 3, 2, 3, 32
CAPACITY = 300  # Two whole tiles and part of a third.


def filled_cache(dtype, lengths):
    """A cache with NaN past each row's length, and layer 1's keys and values as float64."""
    rng = np.random.default_rng(0)
    shape = (2, LAYERS, BATCH, KV_HEADS, CAPACITY, HEAD_DIM)
    unused = np.where(np.arange(CAPACITY) < np.array(lengths)[:, None, None], 1, np.nan)
    if dtype == "int8":
        levels = rng.integers(-127, 128, shape, np.int8)
        scales = (rng.uniform(0.005, 0.02, shape[:-1]) * unused).astype(np.float16)
        return KeyValues(*levels, *scales), *(levels * scales[..., None].astype(float))[:, 1]
    vectors = (rng.normal(size=shape) * unused[..., None]).astype(jnp.dtype(dtype))
    return KeyValues(*vectors), *vectors.astype(float)[:, 1]


def attend(q, keys, values, slots):
    keys, values = np.repeat(keys[:, slots], GROUP, 0), np.repeat(values[:, slots], GROUP, 0)
    weights = np.exp(np.einsum("hd,hsd->hs", q, keys) / np.sqrt(HEAD_DIM))
    return np.einsum("hs,hsd->hd", weights / weights.sum(-1, keepdims=True), values)


def queries(*time):
    return np.random.default_rng(1).normal(size=(BATCH, *time, KV_HEADS * GROUP, HEAD_DIM)).astype(np.float32)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_decode_attention(dtype):
    lengths, q = [0, 129, CAPACITY], queries()
    kv, keys, values = filled_cache(dtype, lengths)
    mask = np.random.default_rng(2).random((BATCH, CAPACITY)) < 0.7
    mask[2, :130] = False
    found = jax.jit(decode_attention)(q, kv, np.array(lengths), layer=1, mask=mask)
    for row, length in enumerate(lengths):
        expected = attend(q[row], keys[row], values[row], np.flatnonzero(mask[row, :length]))
        np.testing.assert_allclose(found[row], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "window", "keep_first"), [("float32", None, 0), ("int8", None, 0), ("float32", 20, 0), ("float32", 20, 3)]
)
@pytest.mark.parametrize("causal", [True, False])
def test_prefill_attention(dtype, window, keep_first, causal):
    offsets, counts, q = np.array([150, 131, 170]), np.array([150, 7, 0]), queries(150)
    kv, keys, values = filled_cache(dtype, offsets + counts)
    run = jax.jit(prefill_reference.prefill_attention, static_argnames="keep_first")
    found = np.asarray(run(q, kv, 1, offsets, counts, window=window, keep_first=keep_first, causal=causal))
    for row, token in np.ndindex(q.shape[:2]):
        own = offsets[row] + token
        filled = range(own + 1 if causal else offsets[row] + counts[row]) if token < counts[row] else ()
        slots = [s for s in filled if abs(own - s) < (window or 999) or s < keep_first]
        np.testing.assert_allclose(found[row, token], attend(q[row, token], keys[row], values[row], slots), atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_write_changes_only_its_own_slots(dtype):
    kv, _, _ = filled_cache(dtype, [CAPACITY] * BATCH)
    new = np.random.default_rng(3).normal(size=(BATCH, 5, KV_HEADS, HEAD_DIM)).astype(np.float32)
    new[0, 0], new[0, 1] = 0, new[0, 1] * 1e8
    starts, counts = np.array([0, CAPACITY - 2, 7]), np.array([3, 5, 0])
    found = jax.jit(write_kv)(kv, new, -new, starts, counts, layer=1)

    expected = jax.tree.map(np.copy, kv)
    for row, token in [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1)]:
        x, slot = new[row, token], (1, row, slice(None), starts[row] + token)
        if dtype == "int8":
            scale = np.where(x.any(-1), np.abs(x).max(-1) / np.float32(127), np.float32(1))
            expected.key_scales[slot] = expected.value_scales[slot] = np.minimum(scale, 65504)
            x = np.round(x / scale[:, None])
        expected.keys[slot], expected.values[slot] = x, -x
    jax.tree.map(np.testing.assert_array_equal, found, expected)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator's tiles are larger")
@pytest.mark.parametrize("time", [1, 1024])
def test_working_memory_is_far_less_than_a_layer(time):
    def layer(kv, q, starts):
        counts = jnp.array([time])
        kv = write_kv(kv, q, q, starts, counts, layer=1)
        if time == 1:
            return kv, decode_attention(q[:, 0], kv, starts + 1, layer=1)
        return kv, prefill_attention(q, kv, starts, counts, layer=1)

    stack = jax.ShapeDtypeStruct((LAYERS, 1, KV_HEADS, 2**17, HEAD_DIM), jnp.float32)
    arguments = KeyValues(stack, stack), jnp.zeros((1, time, KV_HEADS, HEAD_DIM)), jnp.array([5])
    memory = jax.jit(layer, donate_argnums=0).lower(*arguments).compile().memory_analysis()
    assert memory.temp_size_in_bytes < stack.size * 4 / LAYERS / 10


@pytest.mark.parametrize("dtype", ["int8", "uint8", "float8_e4m3fn"])
def test_levels_without_scales_are_refused(dtype):
    with pytest.raises(ValueError, match=f"weights must be floats .* or a Matrix with scales, got {dtype}"):
        project(np.full((1, 8), 0.5, np.float32), np.ones((8, 8), jnp.dtype(dtype)))


@pytest.mark.parametrize(("stack", "chosen"), [((2, 8, 8), (2, 1)), ((1, 2, 8, 8), (2,)), ((1, 2, 8, 8), (2, 0))])
def test_experts_of_the_wrong_rank_are_refused(stack, chosen):
    with pytest.raises(ValueError, match=r"up must be \[layers, experts, width, hidden\], and chosen"):
        run_experts(np.ones((2, 8)), np.zeros(chosen, int), *[np.ones(stack, np.float32)] * 3, layer=0)
