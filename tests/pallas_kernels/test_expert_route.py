import functools

import jax
import numpy as np
import pytest

from pallas_kernels.common import routing
from pallas_kernels.expert_route import route
from tests.pallas_kernels import support
from tests.support import tune


def on_gpu(*case):
    return pytest.param(support.with_poisoned_outputs, "pallas", *case, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("wrap", "implementation", "tokens", "experts", "chosen", "normalized"),
    [
        (jax.jit, "xla", 3, 12, 2, False),
        pytest.param(support.interpreted, "pallas", 2, 12, 3, True, marks=support.needs_mosaic),
        on_gpu(1, 128, 8, True),
        on_gpu(1000, 256, 8, True),
        on_gpu(5, 512, 10, True),
        on_gpu(33, 60, 4, False),
        on_gpu(2, 4, 4, False),
        on_gpu(3, 8, 1, False),
    ],
)
def test_the_best_experts_are_chosen_and_ties_go_to_the_first(
    wrap, implementation, tokens, experts, chosen, normalized
):
    scores = np.random.default_rng(0).integers(-experts, experts // 4, (tokens, experts)).astype(np.float32) / 8
    run = functools.partial(route, chosen=chosen, normalized=normalized, implementation=implementation)
    got, shares = wrap(run)(scores)
    np.testing.assert_array_equal(got, np.argsort(-scores, stable=True)[:, :chosen])
    weights = np.exp(scores.astype(np.float64))
    best = np.take_along_axis(weights, np.asarray(got), axis=1)
    np.testing.assert_allclose(shares, best / (best if normalized else weights).sum(1, keepdims=True), rtol=1e-5)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_each_choice_gets_a_row_of_its_own_in_a_block_of_its_expert(platform, monkeypatch):
    tune(monkeypatch, platform=platform)
    chosen = np.argsort(np.random.default_rng(0).random((40, 9)) * np.arange(1, 10) ** 2)[:, :3].astype(np.int32)
    owners, places = map(np.asarray, jax.jit(lambda chosen: routing.in_blocks(chosen, 10, rows=8))(chosen))
    assert len(np.unique(places)) == chosen.size
    np.testing.assert_array_equal(owners[places // 8], chosen)
    assert (owners < 10).sum() == (-(-np.bincount(chosen.ravel()) // 8)).sum()
