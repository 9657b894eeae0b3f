"""Experts, hybrids and the classic block with the kernels, beside plain JAX."""

import dataclasses

import jax
import numpy as np
import pytest

import qwen3_jax as qj
from qwen3_jax.backends import choose_backend
from qwen3_jax.generation.dispatch_report import trace_choices
from qwen3_jax.generation.step import step
from tests.model.family import shapes
from tests.pallas_kernels import support

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("config", "batch", "kv_dtype", "backend", "tolerance", "levels"),
    [
        (shapes.EXPERTS, 1, None, "megakernel", 1e-4, None),
        (shapes.WIDE_HYBRID, 1, None, "megakernel", 1e-4, None),
        (shapes.WIDE_HYBRID, 1, None, "megakernel", 1e-4, "int4"),
        (shapes.QWEN3_5_27B, 1, None, "megakernel", 1e-4, "int4"),
        (shapes.EXPERTS, 1, None, "megakernel", 1e-4, "fp8"),
        (dataclasses.replace(shapes.WIDE_HYBRID, experts=None), 3, "int8", "pallas", 0.05, None),
        (shapes.CLASSIC, 1, None, "pallas", 1e-4, None),
    ],
)
def test_generation_agrees_with_one_pass(config, batch, kv_dtype, backend, tolerance, levels, monkeypatch):
    # Float32 keeps the choice of experts steady, and 16 bits of each activation are enough for these tolerances.
    monkeypatch.setattr("pallas_kernels.gpu.limits.unsupported_precision", lambda matrix, dtype: None)
    model = qj.random_model(config, dtype="float32", quantize=levels)
    prompt = np.random.default_rng(0).integers(320, size=(batch, 70))
    result = qj.generate(model, prompt, max_new_tokens=20, logprobs=0, kv_dtype=kv_dtype)
    assert result.backend == backend
    tokens = np.concatenate([prompt, result.tokens], axis=1)
    logits = np.asarray(model(tokens), np.float64)[:, 69:-1]
    chosen = np.take_along_axis(logits, tokens[:, 70:, None], axis=2)[..., 0]
    np.testing.assert_allclose(result.logprobs, chosen - np.log(np.exp(logits).sum(-1)), atol=tolerance)
    assert (logits.max(-1) - chosen).max() < 2 * tolerance


def test_the_rows_of_a_16_bit_batch_stay_apart():
    """Every expert is chosen, so that rounding cannot change the choice."""
    config = dataclasses.replace(shapes.WIDE_HYBRID, experts=qj.ExpertsConfig(count=8, chosen=8, shared_size=64))
    model = qj.random_model(config, dtype="float16")
    exact = jax.tree.map(lambda leaf: leaf.astype("float32"), model)
    tokens, lengths = np.random.default_rng(0).integers(320, size=(4, 61)), np.array([60, 9, 33, 2])
    want = np.asarray(exact(tokens))

    choice = choose_backend("pallas", model, batch=4)
    assert all(None in reasons for reasons in trace_choices(model, "pallas", 4, 1, capacity=64).values())
    logits, before = qj.prefill(model, tokens[:, :60], model.init_cache(4, 64), lengths, backend="pallas")
    assert support.relative_error(logits, want[range(4), lengths - 1]) < 1e-2

    token, active = np.int32([tokens[0, 60], 1, tokens[2, 33], 320]), np.array([True, False, True, True])
    logits, after, _ = jax.jit(step, static_argnums=1)(model, choice, token[:, None], active, before)
    assert support.relative_error(logits[::2, 0], want[[0, 2], [60, 33]]) < 1e-2
    assert np.isnan(logits[3]).all()
    assert support.same_bits(*(jax.tree.map(lambda leaf: leaf[:, 1], (c.kv, c.recurrent)) for c in (before, after)))


@pytest.mark.parametrize("batch", [1, 3])
def test_a_hybrids_burst_holds_a_step_whose_token_needs_a_branch(batch):
    """At every third step, the whole vocabulary ties."""
    model, prompt = qj.random_model(shapes.WIDE_HYBRID, dtype="float32"), np.arange(9 * batch).reshape(batch, 9)
    options = {"sampling": qj.Sampling(temperature=1, top_k=5), "key": jax.random.key(0), "max_new_tokens": 20}
    result = qj.generate(model, prompt, logits_fn=lambda logits, _, step: logits * (step % 3 != 2), **options)
    text = np.concatenate([prompt, result.tokens], axis=1)
    logits, _ = qj.decode_step(model, text[:, -1], result.cache)
    assert support.relative_error(logits, model(text)[:, -1]) < 1e-4
