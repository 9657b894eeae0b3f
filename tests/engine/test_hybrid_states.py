"""How a hybrid's recurrent states pass through launches. `test_traffic.py` has them under every option."""

import dataclasses

import numpy as np
import pytest

import qwen3_jax as qj
from qwen3_jax.engine import runner
from qwen3_jax.engine.sizes import MOST_HYBRID_PROMPTS
from tests.engine.support import noting_launches, with_steps
from tests.model.family import shapes
from tests.support import tune
from tests.text import toy


@pytest.mark.slow
def test_prompts_share_launches_and_a_state_moves_only_into_its_row(tmp_path, monkeypatch):
    tune(monkeypatch, batch_sizes=(12,), chunk_sizes=((16, 8),))
    with_steps(monkeypatch, lambda: 2)
    linear = dataclasses.replace(shapes.HYBRID.delta_net, layers=(0,))
    config = dataclasses.replace(shapes.HYBRID, num_layers=2, delta_net=linear, vocab_size=toy.VOCAB_SIZE)
    llm = qj.load(toy.write_tokenizer(qj.save(qj.random_model(config), tmp_path / "model")), dtype="float32")
    moved, numbers, launches = [], runner._row_numbers, noting_launches(monkeypatch)
    monkeypatch.setattr(runner, "_row_numbers", lambda served, rows: moved.extend(rows) or numbers(served, rows))

    rng = np.random.default_rng(0)
    prompts = [rng.integers(200, size=length).tolist() for length in [3, 9, 17, 9, 12] * 4]
    requests = [qj.Request(prompt, max_new_tokens=3 + index) for index, prompt in enumerate(prompts)]
    results = llm.generate(requests, ignore_eos=True, logprobs=0)

    texts = [prompt + result.tokens for prompt, result in zip(prompts, results, strict=True)]
    expected = np.asarray(llm.model.logprobs(np.array([np.pad(text, (0, 40 - len(text))) for text in texts])))
    for row, prompt, result in zip(expected, prompts, results, strict=True):
        found = [token.logprob for token in result.logprobs]
        np.testing.assert_allclose(found, row[len(prompt) - 1 :][: len(found)], atol=2e-4)
    prefills = [launch.sequences for launch in launches if not launch.steps]
    assert max(len({*rows}) for rows in prefills) == MOST_HYBRID_PROMPTS < max(map(len, prefills))
    assert len(moved) == len(prompts)
