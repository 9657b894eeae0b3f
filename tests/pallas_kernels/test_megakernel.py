"""The whole decode step, as the megakernel and as separate kernels, against plain float32."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qwen3_jax as qj
from pallas_kernels import KeyValues
from pallas_kernels.common.position import Position
from pallas_kernels.gpu import card
from pallas_kernels.megakernel import Weights, decode_token
from qwen3_jax.config import ModelConfig, config_names, named_config
from qwen3_jax.model.context import Context
from qwen3_jax.model.parameters.paths import nested
from tests.pallas_kernels import support

SMALL = ModelConfig(
    vocab_size=1000, hidden_size=192, mlp_size=320, num_layers=3, num_heads=6, num_kv_heads=2, head_dim=64
)


def random_weights(config, dtype):
    keys = iter(jax.random.split(jax.random.key(0, impl="rbg"), 16))
    layers, hidden, mlp, head_dim = config.num_layers, config.hidden_size, config.mlp_size, config.head_dim
    q_rows, qkv_rows = config.num_heads * head_dim, (config.num_heads + 2 * config.num_kv_heads) * head_dim

    def matrices(count, rows, columns):
        def one(key):
            return (jax.random.uniform(key, (rows, columns), minval=-1) * (3 / columns) ** 0.5).astype(dtype)

        return jax.lax.map(one, jax.random.split(next(keys), count))

    def gains(*shape):
        return jax.random.uniform(next(keys), shape, minval=0.5, maxval=1.5).astype(dtype)

    embedding = matrices(1, config.vocab_size, hidden)[0]
    return Weights(
        embedding=embedding,
        attention_gain=gains(layers, hidden),
        qkv=matrices(layers, qkv_rows, hidden),
        qkv_bias=gains(layers, qkv_rows) - 1 if config.qkv_bias else None,
        q_gain=gains(layers, head_dim) if config.qk_norm else None,
        k_gain=gains(layers, head_dim) if config.qk_norm else None,
        out=matrices(layers, hidden, q_rows),
        mlp_gain=gains(layers, hidden),
        gate=matrices(layers, mlp, hidden),
        up=matrices(layers, mlp, hidden),
        down=matrices(layers, hidden, mlp),
        final_gain=gains(hidden),
        dtype=dtype,
        head=embedding if config.tied_head else matrices(1, config.vocab_size, hidden)[0],
    )


def position_of(slots, lengths, head_dim):
    angles = np.array(slots)[:, None, None] * 1e6 ** (-np.arange(0, head_dim, 2) / head_dim)
    return Position(np.int32(slots), np.int32(lengths), np.float32(np.cos(angles)), np.float32(np.sin(angles)))


def decode(config, implementation, w, token, kv, position):
    """By the megakernel, or by the model that has these weights."""
    if implementation == "megakernel":
        return decode_token(w, token, kv, position)[:2]
    attention = {"qkv/weight": w.qkv, "qkv/bias": w.qkv_bias, "out/weight": w.out}
    attention |= {"q_norm/gain": w.q_gain, "k_norm/gain": w.k_gain}
    params = {f"layers/attention/{path}": array for path, array in attention.items() if array is not None}
    params |= {f"layers/mlp/{name}/weight": getattr(w, name) for name in ("gate", "up", "down")}
    params |= {"layers/attention_norm/gain": w.attention_gain, "layers/mlp_norm/gain": w.mlp_gain}
    params |= {"embedding": w.embedding, "final_norm/gain": w.final_gain, "head": w.head}
    model = qj.Decoder(dataclasses.replace(config, tied_head=False), nested(params))
    context = Context(position.slots[:, None], jnp.ones_like(token), position, model.compute(implementation))
    x, cache, _ = model.run_layers(model.embed(token[:, None]), context, qj.Cache(kv, position.slots))
    return model.unembed(x[:, 0], implementation=implementation), cache.kv


def plain_step(w, token, kv, position):
    """One row's logits and new `[2, layers, kv_heads, head_dim]` slot. Nothing is rounded, and no code is shared."""
    keys, values = (x[:, 0] for x in support.as_floats(kv))
    layers, kv_heads, capacity, head_dim = keys.shape
    slots = jnp.arange(capacity)[:, None]

    def norm(x, gain):
        return x / jnp.sqrt((x * x).mean(-1, keepdims=True) + w.eps) * gain

    def times(matrix, x):
        return (matrix.astype(jnp.float32) * x).sum(-1)

    def rope(x):
        turned = jax.lax.complex(*jnp.split(x, 2, -1)) * jax.lax.complex(position.cos[0, 0], position.sin[0, 0])
        return jnp.concatenate([turned.real, turned.imag], -1)

    def layer(x, i):
        qkv = times(w.qkv[i], norm(x, w.attention_gain[i])) + (0 if w.qkv_bias is None else w.qkv_bias[i])
        qkv = qkv.reshape(kv_heads, -1, head_dim)
        q, k, v = qkv[:, :-2], qkv[:, -2:-1], qkv[:, -1:]
        q, k = (rope(q), rope(k)) if w.q_gain is None else (rope(norm(q, w.q_gain[i])), rope(norm(k, w.k_gain[i])))
        all_keys, all_values = (
            jnp.where(slots == position.slots[0], new, jnp.where(slots < position.lengths[0], old[i], 0))
            for new, old in ((k, keys), (v, values))
        )
        scores = times(all_keys[:, None], q[:, :, None]) / head_dim**0.5
        weights = jax.nn.softmax(scores, where=slots[:, 0] < position.lengths[0])
        x = x + times(w.out[i], (weights[..., None] * all_values[:, None]).sum(2).ravel())
        h = norm(x, w.mlp_gain[i])
        return x + times(w.down[i], jax.nn.silu(times(w.gate[i], h)) * times(w.up[i], h)), jnp.stack([k, v])[:, :, 0]

    x, new = jax.lax.scan(layer, w.embedding[token[0]].astype(jnp.float32), jnp.arange(layers))
    return times(w.head, norm(x, w.final_gain)), new.swapaxes(0, 1)


def errors(run, implementations, config, dtype, cache_dtype, capacity, places):
    """For each implementation, the errors of the logits and of the written slot at each `(slot, length)`."""
    weights = jax.jit(functools.partial(random_weights, config, dtype))()
    shape = (config.num_layers, 1, config.num_kv_heads, capacity, config.head_dim)
    full = jax.device_put(
        support.random_cache(np.random.default_rng(0), shape, cache_dtype, np.ones((1, 1, capacity), bool))
    )
    steps = {name: run(functools.partial(decode, config, name)) for name in implementations}
    reference, found = jax.jit(plain_step), {name: [] for name in implementations}
    for index, (slot, length) in enumerate(places):
        position, token = position_of([slot], [length], config.head_dim), np.int32([config.vocab_size - 1 - index])
        before = support.poisoned(full, slot, length)
        want_logits, want_slot = reference(weights, token, before, position)
        for name, step in steps.items():
            logits, after = step(weights, token, before, position)
            others_kept, written = support.inspect_cache(before, after, slot)
            assert others_kept, f"{name} changed a slot other than {slot}"
            slot_error = support.relative_error(written[:, :, 0], want_slot) if slot < capacity else 0
            found[name].append((support.relative_error(logits[0], want_logits), slot_error))
    return {name: np.array(values) for name, values in found.items()}


def check_on_gpu(config, dtype, cache_dtype, capacity=1096):
    edges = [edge + side for edge in range(32, min(capacity, 1100), 32) for side in (-1, 0)]
    places = [(slot, slot + 1) for slot in (0, 1, *edges, capacity - 1)]
    places += [(5, capacity), (capacity, capacity)]  # A ring that has wrapped, and a row that writes nothing.
    found = errors(
        support.with_poisoned_outputs, ("pallas", "megakernel"), config, dtype, cache_dtype, capacity, places
    )
    print({name: (values.max(0), values.mean(0)) for name, values in found.items()})
    assert found["pallas"].max() < support.STEP_BOUNDS[cache_dtype]
    assert found["megakernel"].max() < support.STEP_BOUNDS[cache_dtype]
    assert (found["megakernel"].mean(0) < 1.1 * found["pallas"].mean(0) + 1e-6).all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("size", "layers", "dtype", "cache_dtype"),
    [
        ("8b", None, "bfloat16", "bfloat16"),
        ("4b", None, "bfloat16", "bfloat16"),
        ("1.7b", None, "bfloat16", "bfloat16"),
        ("0.6b", None, "bfloat16", "bfloat16"),
        ("0.6b", None, "float16", "float16"),
        ("0.6b", None, "bfloat16", "int8"),
        ("0.6b", 3, "float32", "float32"),
        ("14b", 3, "bfloat16", "int8"),
        ("32b", 2, "bfloat16", "bfloat16"),
    ],
)
def test_qwen3_shapes_match_float32(size, layers, dtype, cache_dtype):
    config = named_config(f"qwen3-{size}")
    config = dataclasses.replace(config, num_layers=layers or config.num_layers)
    if size in ("14b", "32b") and support.on_a_small_card():  # Their MLPs' rows are too long.
        with pytest.raises(ValueError, match="too little shared memory, for down"):
            jax.eval_shape(decode_token, *abstract_arguments(config, dtype, cache_dtype))
        return
    check_on_gpu(config, dtype, cache_dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("changes", "dtype", "cache_dtype", "capacity"),
    [
        ({"qk_norm": False, "qkv_bias": True}, "float32", "float32", 200),
        ({"num_heads": 2, "tied_head": False}, "float16", "int8", 301),
        ({"hidden_size": 576, "mlp_size": 1536, "num_heads": 9, "num_kv_heads": 3}, "bfloat16", "bfloat16", 7),
        ({"hidden_size": 896, "mlp_size": 4864, "num_heads": 14, "num_layers": 1}, "float32", "float32", 4000),
        ({"hidden_size": 32, "num_heads": 8, "num_kv_heads": 4}, "float32", "float32", 100),  # A single split.
        ({"head_dim": 128}, "float32", "float32", 8200),
        ({"head_dim": 256, "hidden_size": 1024}, "float32", "float32", 700),
    ],
    ids=str,
)
def test_other_shapes_match_float32(changes, dtype, cache_dtype, capacity):
    check_on_gpu(dataclasses.replace(SMALL, **changes), dtype, cache_dtype, capacity)


@pytest.mark.parametrize(
    "implementation", ["xla", *(pytest.param(n, marks=pytest.mark.gpu) for n in ("pallas", "megakernel"))]
)
def test_an_id_outside_the_vocabulary_gives_nan(implementation):
    weights, _, kv, position = jax.tree.map(lambda s: np.ones(s.shape, s.dtype), abstract_arguments(SMALL, "float32"))
    step = jax.jit(functools.partial(decode, SMALL, implementation))
    assert np.isfinite(step(weights, np.int32([3]), kv, position)[0]).all()
    for token in (-1, SMALL.vocab_size):
        assert np.isnan(step(weights, np.int32([token]), kv, position)[0]).all()


@pytest.mark.gpu
def test_separate_kernels_take_heads_that_are_no_power_of_two():
    config, places = dataclasses.replace(SMALL, head_dim=192), [(0, 1), (64, 65), (99, 100)]
    found = errors(support.with_poisoned_outputs, ["pallas"], config, "float32", "float32", 100, places)
    assert found["pallas"].max() < support.STEP_BOUNDS["float32"]


def test_the_reference_matches_float32():
    found = errors(jax.jit, ["xla"], SMALL, "float32", "float32", 40, [(0, 1), (33, 34), (5, 40), (40, 40)])
    assert found["xla"].max() < support.STEP_BOUNDS["float32"]


def abstract_arguments(config, dtype, cache_dtype=None, batch=1):
    weights = jax.eval_shape(functools.partial(random_weights, config, dtype))
    shape = (config.num_layers, batch, config.num_kv_heads, 1024, config.head_dim)
    scales = [jax.ShapeDtypeStruct(shape[:-1], jnp.float16)] * 2 if cache_dtype == "int8" else []
    kv = KeyValues(*[jax.ShapeDtypeStruct(shape, cache_dtype or dtype)] * 2, *scales)
    return weights, np.zeros(batch, np.int32), kv, position_of([0] * batch, [1] * batch, config.head_dim)


@support.needs_mosaic
@pytest.mark.parametrize("name", [name for name in config_names() if re.fullmatch(r"qwen3-[\d.]+b", name)])
def test_lowers_to_one_launch(name):
    arguments = abstract_arguments(named_config(name), "bfloat16", "int8" if name == "qwen3-32b" else None)
    text = support.lower_for_cuda(decode_token, *arguments)
    assert text.count("stablehlo.custom_call @mosaic_gpu") == 1


@support.needs_mosaic
def test_separate_kernels_lower():
    arguments = abstract_arguments(named_config("qwen3-0.6b"), "bfloat16", "int8")
    support.lower_for_cuda(functools.partial(decode, named_config("qwen3-0.6b"), "pallas"), *arguments)


@support.needs_mosaic
@pytest.mark.parametrize(
    ("changes", "batch", "multiprocessors", "reason"),
    [
        ({}, 2, 132, "a batch of 2"),
        ({}, 1, 1, "a block for each of 2 KV heads"),
        ({"head_dim": 192}, 1, 132, "head_dim of 64, 128 or 256"),
        ({"vocab_size": 1001}, 1, 132, "got 1001 by 192"),
        ({"num_heads": 32}, 1, 132, "at most 8 query heads"),
        ({"mlp_size": 48128}, 1, 132, "no shared memory left"),
    ],
)
def test_refuses_before_launch(changes, batch, multiprocessors, reason, monkeypatch):
    monkeypatch.setattr(card, "multiprocessors", lambda: multiprocessors)
    arguments = abstract_arguments(dataclasses.replace(SMALL, **changes), "bfloat16", batch=batch)
    with pytest.raises(ValueError, match=reason):
        jax.eval_shape(decode_token, *arguments)


@support.needs_mosaic
def test_angles_must_fit_a_head():
    weights, token, kv, _ = abstract_arguments(SMALL, "float32")
    with pytest.raises(ValueError, match=r"cos must have shape \(1, 1, 32\)"):
        jax.eval_shape(decode_token, weights, token, kv, position_of([0], [1], 128))
