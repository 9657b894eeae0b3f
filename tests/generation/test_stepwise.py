"""Every way of reading tokens through a cache gives the logits of one forward pass."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import qwen3_jax as qj
from qwen3_jax import inputs

TOKENS = np.random.default_rng(0).integers(320, size=(2, 600))
ROWS = np.arange(2)


@pytest.fixture(scope="module")
def logits(tiny_model):
    return np.asarray(tiny_model(TOKENS))


def check_ragged_reading(model, cache, expected, parts, steps):
    """Prefills each of `parts`, which are the rows' token counts, and then decodes."""
    done = np.zeros(2, int)
    for counts in parts:
        found, cache = qj.prefill(model, TOKENS[ROWS[:, None], done[:, None] + np.arange(max(counts))], cache, counts)
        done += counts
        assert_allclose(found, expected[ROWS, done - 1], atol=2e-5)
    for _ in range(steps):
        found, cache = qj.decode_step(model, TOKENS[ROWS, done], cache)
        assert_allclose(found, expected[ROWS, done], atol=2e-5)
        done += 1
    assert_array_equal(cache.lengths, done)


@pytest.mark.sample
def test_prefill_then_decode_equals_the_forward_pass(tiny_model, logits):
    check_ragged_reading(tiny_model, tiny_model.init_cache(2, 600), logits, [(1, 12), (270, 110)], steps=10)


@pytest.mark.parametrize("chunk_size", [1, 16, 600])
def test_chunked_whole_and_token_by_token_prefill_agree(tiny_model, logits, chunk_size):
    found, _ = qj.prefill(tiny_model, TOKENS, tiny_model.init_cache(2, 600), [600, 33], chunk_size=chunk_size)
    assert_allclose(found, logits[ROWS, [599, 32]], atol=2e-5)


def test_long_prefill_inside_jit(tiny_model, logits):
    found, cache = jax.jit(qj.prefill)(tiny_model, TOKENS, tiny_model.init_cache(2, 600), np.array([600, 33]))
    assert_allclose(found, logits[ROWS, [599, 32]], atol=2e-5)
    assert_array_equal(cache.lengths, [600, 33])


def test_progress_counts_up_to_the_longest_row(tiny_model):
    calls = []
    qj.prefill(
        tiny_model, TOKENS, tiny_model.init_cache(2, 600), [520, 3], chunk_size=256, progress=lambda *c: calls.append(c)
    )
    assert calls == [(256, 520), (512, 520), (520, 520)]
    for read in (qj.prefill, qj.score):
        with pytest.raises(qj.Qwen3Error, match="progress must be a function"):
            read(tiny_model, TOKENS, cache=tiny_model.init_cache(2, 600), progress=True)


def test_biases_a_tied_head_and_a_sliding_layer(make_model):
    options = {"qkv_bias": True, "out_bias": True, "mlp_bias": True, "qk_norm": False, "tied_head": True}
    model = make_model(sliding_window=5, sliding_layers=(1,), vocab_size=333, **options)
    check_ragged_reading(model, model.init_cache(2, 64), np.asarray(model(TOKENS[:, :64])), [(12, 2), (9, 1)], steps=6)


@pytest.mark.parametrize("keep_first", [0, 3])
def test_the_ring_matches_a_masked_forward_pass_over_several_wraps(tiny_model, keep_first):
    def mask(weights, layer, positions):
        distance = positions[0, :, None] - positions[0]
        weights *= (distance < 8) | (positions[0] < keep_first)
        return weights / weights.sum(-1, keepdims=True)

    expected = np.asarray(tiny_model.edit(attention_weights=mask)(TOKENS[:, :100]))
    cache = tiny_model.init_cache(2, window=8, keep_first=keep_first)
    check_ragged_reading(tiny_model, cache, expected, [(2, 1), (16, 1), (13, 2), (15, 14), (1, 9)], steps=30)


def test_a_ring_honours_a_shorter_sliding_window(make_model):
    model = make_model(sliding_window=5)
    expected = np.asarray(model(TOKENS[:, :64]))
    check_ragged_reading(model, model.init_cache(2, window=8), expected, [(16, 2), (9, 1)], steps=12)


def test_a_cache_stays_valid_unless_donated(tiny_model):
    cache = tiny_model.init_cache(2, 600)
    snapshot = cache.snapshot()
    first, _ = qj.decode_step(tiny_model, TOKENS[:, 0], cache)
    again, _ = qj.decode_step(tiny_model, TOKENS[:, 0], cache, donate=True)
    assert_array_equal(first, again)
    for use in (
        lambda: qj.decode_step(tiny_model, TOKENS[:, 0], cache),
        lambda: cache.grow(700),
        lambda: cache.repeat(2),
        lambda: cache.truncate(0),
        lambda: cache.restore(snapshot),
        cache.snapshot,
        cache.copy,
    ):
        with pytest.raises(qj.Qwen3Error, match="donated"):
            use()


def test_a_bad_token_on_the_device_is_refused_and_loses_no_donated_cache(tiny_model, logits):
    _, cache = qj.prefill(tiny_model, TOKENS, tiny_model.init_cache(2, 600), [33, 33])
    with pytest.raises(qj.Qwen3Error, match=r"token\[1\] is 320"):
        qj.decode_step(tiny_model, jnp.int32([1, 320]), cache, donate=True)
    assert not np.asarray(cache.kv.keys[:, :, :, 33]).any()
    found, cache = qj.decode_step(tiny_model, jnp.int32(TOKENS[:, 33]), cache, donate=True)
    assert_allclose(found, logits[:, 33], atol=2e-5)
    assert_array_equal(cache.lengths, [34, 34])


def test_a_loop_of_ones_own_learns_that_the_cache_is_full(tiny_model):
    found, cache = qj.prefill(tiny_model, TOKENS, tiny_model.init_cache(2, 600), [598, 33])
    for _ in range(2):
        found, cache = qj.decode_step(tiny_model, found.argmax(-1), cache, donate=True)
    with pytest.raises(qj.Qwen3Error, match=r"600 cached \+ 1 given"):
        qj.decode_step(tiny_model, found.argmax(-1), cache, donate=True)
    assert_array_equal(cache.lengths, [600, 35])


def test_traced_overflow_gives_nan_and_overwrites_nothing(tiny_model, logits):
    _, cache = qj.prefill(tiny_model, TOKENS, tiny_model.init_cache(2, 600), [600, 33])
    for step, tokens in [(qj.decode_step, TOKENS[:, 33]), (qj.prefill, TOKENS[:, 33:34])]:
        found, after = jax.jit(step)(tiny_model, tokens, cache)
        assert np.isnan(found[0]).all()
        assert_allclose(found[1], logits[1, 33], atol=2e-5)
        assert_array_equal(after.lengths, [600, 34])
        assert_array_equal(after.kv.keys[:, 0], cache.kv.keys[:, 0])


def test_scores_are_the_log_softmax_of_the_forward_pass(tiny_model, logits):
    logprobs = np.asarray(jax.nn.log_softmax(logits[:, :-1]))
    real = np.arange(599) < np.array([[519], [32]])
    scores = qj.score(tiny_model, TOKENS, [520, 33], logprobs=3)
    assert_allclose(scores.logprobs, np.take_along_axis(logprobs, TOKENS[:, 1:, None], -1)[..., 0] * real, atol=2e-5)
    assert_allclose(scores.top_logprobs, np.sort(logprobs)[..., :-4:-1] * real[..., None], atol=2e-5)
    assert_array_equal(scores.top_tokens[..., 0], logprobs.argmax(-1) * real)
    assert_array_equal(scores.cache.lengths, [519, 32])


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator's chunks are larger than these prompts")
@pytest.mark.parametrize("function", [qj.prefill, lambda model, tokens, cache: qj.score(model, tokens, cache=cache)])
def test_working_memory_does_not_grow_with_the_prompt(make_model, function):
    model = jax.eval_shape(lambda: make_model(max_context=8192, vocab_size=4096))

    def working_memory(time):
        cache = jax.eval_shape(lambda model: model.init_cache(1, time), model)
        compiled = jax.jit(function, donate_argnums=2).lower(model, jnp.zeros((1, time), int), cache).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert working_memory(5000) < 1.5 * working_memory(500)


@pytest.mark.parametrize("through_a_cache", [False, True])
def test_a_gradient_holds_no_second_copy_of_the_weights(make_model, through_a_cache):
    model = jax.eval_shape(lambda: make_model(hidden_size=512, mlp_size=2048, num_layers=16))
    weight_bytes = sum(4 * leaf.size for leaf in jax.tree.leaves(model))

    def loss(model):
        tokens = TOKENS[:1, :40]
        return (qj.prefill(model, tokens, model.init_cache(1, 64))[0] if through_a_cache else model(tokens)).sum()

    assert jax.jit(jax.grad(loss)).lower(model).compile().memory_analysis().temp_size_in_bytes < weight_bytes * 0.75


def test_ids_from_the_host_and_from_the_device_share_a_program(tiny_model, compilations):
    model = jax.device_put(tiny_model, jax.devices()[0])
    logits, cache = qj.decode_step(model, [1, 2], model.init_cache(2, 600))
    token = logits.argmax(-1)
    compilations.clear()
    qj.decode_step(model, token, cache)
    assert compilations == []


@pytest.mark.filterwarnings("ignore:Some donated buffers")
def test_the_host_knows_the_lengths_of_a_cache_that_overflowed_under_vmap(tiny_model):
    cache = tiny_model.init_cache(1, 8)
    lengths = jax.vmap(lambda row: qj.prefill(tiny_model, row[None], cache)[1].lengths, out_axes=None)(TOKENS[:, :10])
    assert inputs.on_host(lengths) == np.asarray(lengths) == 8
