"""Sampled output has the target's distribution, which is worked out here in NumPy from a plain forward pass."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qwen3_jax as qj
from qwen3_jax.generation import loop
from qwen3_jax.generation.speculation import accept
from tests.conftest import TINY
from tests.generation.speculation import support

VOCAB, NEW, SAMPLES = 5, 4, 4000
PROMPT = [1, 3]
CONFIG = dataclasses.replace(TINY, vocab_size=VOCAB, num_layers=1, hidden_size=16, mlp_size=16, num_heads=2, head_dim=4)
SAMPLINGS = [
    qj.Sampling(temperature=1.5),
    qj.Sampling(
        temperature=1.3, top_k=4, top_p=0.9, repetition_penalty=1.4, presence_penalty=0.4, frequency_penalty=0.5
    ),
]
ANSWERS = np.array(list(itertools.product(range(VOCAB), repeat=NEW)))


@pytest.fixture(scope="module")
def model():
    """With a large embedding and head, so that a token's odds depend much on the one before it."""
    model = qj.random_model(CONFIG, dtype="float32")
    return model.with_params(model.params | {name: 3 * model.params[name] for name in ("embedding", "head")})


def next_token_odds(logits, earlier, sampling):
    times = np.bincount(earlier, minlength=VOCAB)
    seen = (times > 0) | np.isin(np.arange(VOCAB), PROMPT)
    logits = np.where(seen, logits * float(sampling.repetition_penalty) ** -np.sign(logits), logits)
    logits = (
        logits - sampling.presence_penalty * (times > 0) - sampling.frequency_penalty * times
    ) / sampling.temperature
    order = np.argsort(-logits)[: sampling.top_k or VOCAB]
    odds = np.exp(logits[order]) / np.exp(logits[order]).sum()
    odds = np.where(odds.cumsum() - odds < sampling.top_p, odds, 0)
    return np.bincount(order, odds / odds.sum(), minlength=VOCAB)


def misfit(model, tokens, sampling):
    """Pearson's statistic in standard deviations above its mean: the worst of whole answers and of neighbours."""
    texts = np.concatenate([np.tile(PROMPT, (len(ANSWERS), 1)), ANSWERS], axis=1)
    logits = np.asarray(model(texts), np.float64)[:, len(PROMPT) - 1 :]
    odds = [
        np.prod([next_token_odds(rows[i], answer[:i], sampling)[answer[i]] for i in range(NEW)])
        for rows, answer in zip(logits, ANSWERS, strict=True)
    ]
    expected = SAMPLES * np.array(odds)
    found = np.bincount(np.ravel_multi_index(np.asarray(tokens).T, [VOCAB] * NEW), minlength=len(ANSWERS))
    if found[expected == 0].any():
        return np.inf
    pairs = [ANSWERS[:, i] * VOCAB + ANSWERS[:, i + 1] for i in range(NEW - 1)]
    return max(pearson(np.bincount(bins, expected), np.bincount(bins, found)) for bins in [range(len(found)), *pairs])


def pearson(expected, found):
    """The rare cases count as one with the rarest of the others."""
    bins = np.where(expected < 5, np.where(expected < 5, np.inf, expected).argmin(), np.arange(len(found)))
    expected, found = (np.bincount(bins, part)[np.unique(bins)] for part in (expected, found))
    return (((found - expected) ** 2 / expected).sum() - len(found)) / np.sqrt(2 * len(found))


def sampled(model, sampling, **options):
    options |= {"n": SAMPLES, "capacity": 8, "key": jax.random.key(0)}
    return qj.generate(model, [PROMPT], max_new_tokens=NEW, sampling=sampling, **options)


@pytest.mark.parametrize(
    "kind", ["model", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("lookup", "dflash", "dspark"))]
)
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_sampled_output_has_the_targets_distribution(model, sampling, kind):
    draft = support.with_head(model, np.flipud) if kind == "model" else support.draft_of(kind, model)
    if kind == "lookup":  # In so short a text it would find nothing.
        run = loop.start(
            model,
            [PROMPT],
            max_new_tokens=NEW,
            sampling=sampling,
            key=jax.random.key(0),
            n=SAMPLES,
            capacity=8,
            draft=draft,
            draft_tokens=2,
        )
        result = loop.advance(model, support.prompted(run, np.ones((SAMPLES, 8), np.int32))).output
    else:
        result = sampled(model, sampling, draft=draft, draft_tokens=2)
    assert 0.02 < result.accepted_tokens.sum() / result.drafted_tokens.sum() < 0.8
    assert misfit(model, result.tokens, sampling) < 3
    np.testing.assert_array_equal(result.tokens, sampled(model, sampling).tokens)


def test_a_rule_that_is_too_kind_is_found_out(model, monkeypatch):
    monkeypatch.setattr(accept, "is_right", lambda drafted, chosen: jnp.abs(drafted - chosen) <= 1)
    # Another width, so that the program is traced anew, and no other test gets it.
    result = sampled(model, SAMPLINGS[0], draft=support.with_head(model, np.flipud), draft_tokens=3)
    assert misfit(model, result.tokens, SAMPLINGS[0]) > 6


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_a_draft_draws_with_the_targets_noise(model, sampling):
    result = sampled(model, sampling, draft=model, draft_tokens=2)
    assert result.accepted_tokens.sum() == result.drafted_tokens.sum() == 2 * SAMPLES
