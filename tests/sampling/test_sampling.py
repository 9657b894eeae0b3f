import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from qwen3_jax import Qwen3Error, Sampling
from qwen3_jax.sampling import may_need_no_branch, penalize, sample
from qwen3_jax.sampling.filters import kept, kept_in_order
from qwen3_jax.sampling.noise import gumbel, row_keys, token_keys
from qwen3_jax.sampling.options import by_row
from qwen3_jax.sampling.top_k import by_blocks

DRAWS, VOCAB = 4000, 150
draw = jax.jit(sample)


def keys():
    return row_keys(jax.random.key(0), DRAWS)


def logits_for(seed, spread=2.0):
    return np.random.default_rng(seed).normal(scale=spread, size=VOCAB).astype(np.float32)


def probabilities(logits, sampling):
    weights = np.exp((logits.astype(float) - logits.max()) / sampling.temperature)
    if 0 < sampling.top_k < len(logits):
        weights[logits < np.sort(logits)[-sampling.top_k]] = 0
    order = np.argsort(-weights, kind="stable")
    weights[order[np.cumsum(weights[order]) - weights[order] >= sampling.top_p * weights.sum()]] = 0
    weights[weights < sampling.min_p] = 0
    return weights / weights.sum()


WIDE_TIE = np.where(np.arange(VOCAB) < 100, 0, -1).astype(np.float32) + (np.arange(VOCAB) == 50)


@pytest.mark.parametrize(
    ("logits", "options"),
    [
        (logits_for(0), {}),
        (logits_for(0), {"min_p": 0.1}),
        (logits_for(1), {"top_k": 20, "top_p": 0.95}),
        (logits_for(1, 0.2), {"top_k": 63}),
        (logits_for(1, 0.2), {"top_k": 64}),
        (logits_for(1, 0.2), {"top_k": 100, "top_p": 0.9, "min_p": 0.5}),
        (logits_for(1, 0.2), {"top_k": 10**12}),
        (logits_for(2, 0.2), {"top_p": 0.8}),
        (logits_for(2), {"top_p": 0.8}),
        (logits_for(3).round(), {"top_k": 4}),
        (WIDE_TIE, {"top_k": 2}),
        (WIDE_TIE, {"top_p": 0.5}),
        (np.where(np.arange(VOCAB) % 2, 0.0, -0.0), {"top_k": 70, "top_p": 0.31}),
        (np.where(np.arange(VOCAB) % 50, -np.inf, logits_for(4, 0.2)), {"top_k": 20}),
    ],
)
def test_draws_follow_the_filtered_distribution(logits, options):
    sampling = Sampling(temperature=0.7, **options)
    tokens, sound, _ = draw(np.tile(logits, (DRAWS, 1)), sampling, keys())
    counts, expected = np.bincount(tokens, minlength=VOCAB), DRAWS * probabilities(logits, sampling)
    assert sound.all()
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) < 4.5 * np.sqrt(expected) + 2).all()
    assert counts[expected > 15].all()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": -0.0},
        {"temperature": 1e-45},
        {"temperature": 1e-37},
        {"temperature": 5, "top_p": 0},
        {"temperature": 5, "min_p": 1},
    ],
)
def test_extremes_give_the_likeliest_token(options):
    logits = np.tile(logits_for(0) * 100, (DRAWS, 1))
    assert (draw(logits, Sampling(**options), keys())[0] == logits[0].argmax()).all()


def test_a_row_draws_the_same_token_whatever_the_other_rows_need():
    kinds = [Sampling(), *(Sampling(temperature=2, **each) for each in ({}, {"top_k": 9}, {"top_p": 0.9}))]
    logits = np.tile(logits_for(0), (DRAWS, 1))
    mixed = draw(logits, by_row(kinds * (DRAWS // 4)), keys()).token
    for index, sampling in enumerate(kinds):
        assert_array_equal(mixed[index::4], draw(logits, sampling, keys()).token[index::4])


@pytest.mark.parametrize(("rows", "top_k", "settles"), [(64, 9, True), (65, 9, False), (65, 0, True), (64, 99, False)])
def test_without_a_branch_the_tokens_are_the_same_or_not_settled(rows, top_k, settles):
    arguments = np.tile(logits_for(0), (rows, 1)), by_row([Sampling(temperature=2, top_k=top_k)] * rows), keys()[:rows]
    found = jax.jit(functools.partial(sample, branch=False))(*arguments)
    assert found.settled == may_need_no_branch(arguments[1], VOCAB).all() == settles
    assert not settles or (found.token == draw(*arguments).token).all()


def test_the_noise_of_a_row_is_independent_from_id_to_id_and_from_token_to_token():
    of_one_row = token_keys(np.zeros((DRAWS, 2), np.uint32), np.arange(DRAWS))
    uniform = np.exp(-np.exp(-np.asarray(gumbel(of_one_row, np.arange(VOCAB)[None]), float)))
    assert np.abs(np.sort(uniform, axis=None) - np.linspace(0, 1, uniform.size)).max() < 2 / np.sqrt(uniform.size)
    neighbours = np.concatenate([uniform[1:], uniform[:-1]], axis=1)
    assert np.abs(np.corrcoef(neighbours.T) - np.eye(2 * VOCAB)).max() < 5 / np.sqrt(DRAWS)


@pytest.mark.parametrize("has_keys", [False, True])
def test_nan_anywhere_is_noticed_and_ties_go_to_the_first(has_keys):
    logits = np.zeros((5, 5000), np.float32)
    logits[0, 0] = logits[1, -1] = logits[2, 2500] = np.nan
    logits[3] = -np.inf
    logits[4, [70, 4000]] = 1
    tokens, sound, _ = draw(logits, Sampling(), keys()[:5] if has_keys else None)
    assert (sound.tolist(), tokens[4]) == ([False] * 4 + [True], 70)


def test_the_largest_temperature_draws_no_forbidden_token():
    logits = np.tile(np.where(np.arange(VOCAB) % 2, logits_for(0), -np.inf), (DRAWS, 1))
    tokens, sound, _ = draw(logits, Sampling(temperature=3e38), keys())
    assert (sound.all(), set(tokens.tolist())) == (True, set(range(1, VOCAB, 2)))


@pytest.mark.sample
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it is about the CPU's compiler")
def test_a_cpu_finds_the_candidates_without_sorting_the_vocabulary():
    arguments = np.zeros((1, 5000), np.float32), Sampling(temperature=1, top_k=20), keys()[:1]
    assert 'custom_call_target="TopK"' in jax.jit(sample).lower(*arguments).compile().as_text()


def test_narrowing_by_blocks_is_exact():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4, 5003)).astype(np.float32)
    x[1] = x[1].round()
    x[2] = np.sort(x[2])
    x[3, 10:] = -np.inf
    values, ids = jax.jit(by_blocks, static_argnums=1)(x, 20)
    assert_array_equal(values, np.sort(x)[:, :-21:-1])
    assert_array_equal(np.take_along_axis(x, np.asarray(ids), 1), values)
    assert all(len(set(row)) == 20 for row in ids.tolist())


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("temperature", [-1, np.inf, "hot", None, True, [1.0], 10**400]),
        ("top_k", [-1, 1.5, np.inf]),
        ("top_p", [-0.1, 1.1]),
        ("min_p", [-0.1, 1.1]),
        ("repetition_penalty", [0, -1, 1e-60, 1e60]),
        ("presence_penalty", [np.inf, -np.inf]),
        ("frequency_penalty", [np.inf, -np.inf]),
    ],
)
def test_values_out_of_range_are_named(name, values):
    for value in [*values, np.nan]:
        with pytest.raises(Qwen3Error, match=f"{name} must be"):
            Sampling(**{name: value})


@pytest.mark.live
def test_filters_keep_the_same_tokens_as_transformers():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    rng, keep, keep_in_order = np.random.default_rng(0), jax.jit(kept), jax.jit(kept_in_order)
    for case in range(300):
        logits = rng.normal(scale=3, size=(1, 500)).astype(np.float32)
        top_k, top_p = int(rng.choice([1, 5, 20, 63, 200, 500])), float(rng.choice([0.3, 0.8, 0.95, 1]))
        temperature, min_p = rng.uniform(0.3, 2), float(rng.choice([0, 0.02, 0.3]))
        if case % 3 == 0:
            # Which tokens of a tie top_p drops depends on torch's unstable sort; top_k keeps them all.
            logits, top_p = logits.round(), 1.0
        warpers = transformers.LogitsProcessorList(
            [
                transformers.TemperatureLogitsWarper(temperature),
                transformers.TopKLogitsWarper(top_k),
                *([transformers.TopPLogitsWarper(top_p)] if top_p < 1 else []),
                transformers.MinPLogitsWarper(min_p),
            ]
        )
        expected = np.flatnonzero(warpers(None, torch.tensor(logits))[0].isfinite())
        order = np.argsort(-logits[0])
        sampling = Sampling(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
        assert np.flatnonzero(keep(logits, sampling)).tolist() == expected.tolist()
        assert sorted(order[np.asarray(keep_in_order(logits[:, order], sampling))[0]]) == expected.tolist()

    ids = rng.integers(500, size=(1, 200))
    seen = np.isin(np.arange(500), ids)[None]
    expected = transformers.RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor(ids), torch.tensor(logits))
    assert_allclose(penalize(logits, Sampling(repetition_penalty=1.3), seen.astype(np.int32)), expected, rtol=1e-6)
