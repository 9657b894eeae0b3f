"""What the rest of the package does with a recurrent state. The reference is one pass with no cache."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qwen3_jax as qj
from pallas_kernels.delta_step.chunked import chunked
from qwen3_jax.backends.choose import Backend
from qwen3_jax.generation import loop
from qwen3_jax.generation.prefill import prefill_prompt
from tests.model.family import shapes

TOKENS = np.random.default_rng(0).integers(320, size=(2, 16), dtype=np.int32)


@pytest.fixture(scope="module")
def model():
    return qj.random_model(dataclasses.replace(shapes.HYBRID, experts=None), dtype="float32")


@pytest.fixture(scope="module")
def logits(model):
    return np.asarray(model(TOKENS))


@pytest.fixture(scope="module")
def begun(model):
    """A cache that has read 9 and 4 tokens."""
    return qj.prefill(model, TOKENS, model.init_cache(2, 64), [9, 4])[1]


def close(found, expected, tolerance=2e-4):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=tolerance), found, expected)


def next_logits(model, cache):
    return qj.prefill(model, TOKENS[[0, 1], np.asarray(cache.lengths)][:, None], cache)[0]


def test_the_chunked_rule_is_the_recurrence():
    """Also with keys that repeat and are written in full, for which a power series of the inverse would blow up."""
    rng, time = np.random.default_rng(0), 150
    q, k = rng.standard_normal((2, 1, 2, time, 8))
    k[:, 0] = k[:, 0, :1]
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    v, first = rng.standard_normal((1, 2, 3, time, 4)), rng.standard_normal((1, 2, 3, 8, 4))
    strength = rng.uniform(0.9, 1, (1, 2, 3, time))
    log_decay = -rng.uniform(size=strength.shape) * np.array([0, 0.1, 200])[:, None]
    state, outputs = first, []
    for t in range(time):
        state = state * np.exp(log_decay[..., t, None, None])
        key, query = k[:, :, None, None, t], q[:, :, None, None, t]
        state = state + key.swapaxes(-1, -2) * strength[..., t, None, None] * (v[..., t, None, :] - key @ state)
        outputs.append(query @ state)
    found = jax.jit(chunked)(q, k, v, strength, log_decay, first)
    close(found, (np.concatenate(outputs, axis=-2), state), 5e-5)


def test_padding_leaves_the_state_bit_for_bit(model, begun):
    _, after = prefill_prompt(model, Backend("xla"), TOKENS, np.array([16, 0], np.int32), begun.copy())
    for new, old in zip(jax.tree.leaves(after.recurrent), jax.tree.leaves(begun.recurrent), strict=True):
        np.testing.assert_array_equal(new[:, 1], old[:, 1])
        assert not np.allclose(new[:, 0], old[:, 0])


@pytest.mark.slow
def test_the_state_has_one_size_at_any_capacity(model, begun, logits):
    grown = begun.grow(128)
    assert jax.tree.map(jnp.shape, grown.recurrent) == jax.tree.map(jnp.shape, begun.recurrent)
    assert len(grown.kv.keys) == 2
    close(next_logits(model, grown), logits[[0, 1], [9, 4]])


@pytest.mark.sample
def test_going_back(model, begun, logits):
    cache = begun.copy()
    snapshot = cache.snapshot()
    for _ in range(2):
        _, cache = qj.prefill(model, TOKENS[::-1], cache, donate=True)
        cache = cache.restore(snapshot)
        close(next_logits(model, cache), logits[[0, 1], [9, 4]])
    close(next_logits(model, cache.truncate([9, 0])), logits[[0, 1], [9, 0]])
    for refused in (lambda: cache.truncate([8, 4]), lambda: jax.jit(lambda cache: cache.truncate([9, 4]))(cache)):
        with pytest.raises(qj.Qwen3Error, match="recurrent state"):
            refused()
    with pytest.raises(qj.Qwen3Error, match="between 0 and"):
        cache.truncate(0).restore(snapshot)
    with pytest.raises(qj.Qwen3Error, match="under a trace"):
        jax.jit(qj.Cache.restore)(cache, snapshot)
    with pytest.raises(qj.Qwen3Error, match="this model and batch"):
        cache.repeat(2).restore(snapshot)


def test_another_models_cache(model, begun):
    with pytest.raises(qj.Qwen3Error, match="another model's"):
        qj.decode_step(model, [1, 2], dataclasses.replace(begun, recurrent=None))


@pytest.mark.parametrize("sampled", [pytest.param(False, marks=pytest.mark.slow), True])
def test_bursts_and_ended_rows_leave_the_state_of_the_tokens_read(model, monkeypatch, sampled):
    """With a tie across the vocabulary, a sampled step of a burst cannot settle, and must not be run again."""
    monkeypatch.setattr(loop, "burst_length", lambda *_: 4)

    def logits_fn(logits, tokens, step):
        ends = (step == jnp.array([1, 5, 2, 6]))[:, None] & (jnp.arange(320) == 3)
        return jnp.where(ends, 99, jnp.where(jnp.arange(320) == 3, -99, jnp.where(step == 0, 0, logits)))

    options = {"sampling": qj.Sampling(temperature=1, top_k=5), "key": jax.random.key(0)} if sampled else {}
    result = qj.generate(
        model, TOKENS, [9, 4], n=2, max_new_tokens=12, eos_token_ids=3, logits_fn=logits_fn, capacity=64, **options
    )
    assert result.lengths.tolist() == [2, 6, 3, 7]
    rows = np.zeros((4, 16), np.int32)
    for row, length in enumerate([9, 9, 4, 4]):
        rows[row, : length + 7] = np.concatenate([TOKENS[row // 2, :length], np.asarray(result.tokens)[row, :7]])
    _, expected = qj.prefill(model, rows, model.init_cache(4, 64), result.cache.lengths)
    close(result.cache.recurrent, expected.recurrent)


@pytest.mark.slow
@pytest.mark.parametrize(("options", "tolerance"), [({"kv_dtype": "int8"}, 0.05), ({"window": 16}, 2e-4)])
def test_scores_through_other_caches(model, logits, options, tolerance):
    expected = np.take_along_axis(np.asarray(jax.nn.log_softmax(logits[:, :-1])), TOKENS[:, 1:, None], axis=2)[..., 0]
    close(qj.score(model, TOKENS, **options).logprobs, expected, tolerance)


def test_segments_start_afresh(model, logits):
    packed = np.concatenate([TOKENS[:, :6], TOKENS[::-1, :10]], axis=1)
    found = model(packed, segment_ids=[0] * 6 + [1] * 10)
    close(found, np.concatenate([logits[:, :6], logits[::-1, :10]], axis=1))
    with pytest.raises(qj.Qwen3Error, match="comes back to an earlier id"):
        model(TOKENS, segment_ids=[0, 1] * 8)


@pytest.mark.slow
def test_activations_and_edits_number_every_layer(model):
    edited = model.edit(attention=lambda value, layer, positions: jnp.where(layer == 2, 0, value))
    sites = ["attention", "attention_weights"]
    result = qj.generate(edited, TOKENS[:, :1], max_new_tokens=16, record=sites, capacity=32)
    whole = edited.activations(np.concatenate([TOKENS[:, :1], result.tokens[:, :-1]], axis=1), sites)
    assert np.asarray(whole["attention"]).any(axis=(1, 2, 3)).tolist() == [True, True, False, True]
    assert whole["attention_weights"].shape == (2, 2, 4, 16, 16)
    close(result.activations["attention"], whole["attention"])
    close(result.activations["attention_weights"][..., :16].swapaxes(2, 3), whole["attention_weights"])
