"""How a hybrid's recurrent states pass through launches. `test_traffic.py` has them under every option."""

import dataclasses
import string

import numpy as np
import pytest

import qwen3_jax as qj
from qwen3_jax.engine import runner
from qwen3_jax.engine.sizes import MOST_HYBRID_PROMPTS, Sizes
from tests.engine.support import noting_launches, with_steps
from tests.model.family import shapes
from tests.support import tune
from tests.text import toy


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    linear = dataclasses.replace(shapes.HYBRID.delta_net, layers=(0,))
    config = dataclasses.replace(shapes.HYBRID, num_layers=2, delta_net=linear, vocab_size=toy.VOCAB_SIZE)
    return toy.write_tokenizer(qj.save(qj.random_model(config), tmp_path_factory.mktemp("hybrid") / "model"))


@pytest.fixture
def llm(folder, monkeypatch):
    tune(monkeypatch, batch_sizes=(12,), chunk_sizes=((16, 8),))
    with_steps(monkeypatch, lambda: 2)
    return qj.load(folder, dtype="float32")


def test_prompts_share_launches_and_a_state_moves_only_into_its_row(llm, monkeypatch):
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


def test_a_row_that_stays_keeps_to_its_grammar_while_others_join(llm):
    others = [qj.Request(f"p{index}", max_new_tokens=1 + index % 7, ignore_eos=True) for index in range(40)]
    results = llm.generate([qj.Request("Hi", regex=string.ascii_lowercase, max_new_tokens=60), *others])
    assert results[0].text == string.ascii_lowercase


def test_the_oldest_chats_give_up_their_states_for_newer_ones(llm, monkeypatch):
    of = Sizes.of
    monkeypatch.setattr(Sizes, "of", lambda *args, **more: dataclasses.replace(of(*args, **more), chat_states=4))
    chats = [llm.chat(max_new_tokens=2, ignore_eos=True, cache_salt=f"{index}") for index in range(6)]
    for chat in chats:
        chat.send("One")
    kept = [reference().snapshots for reference, _ in llm._runtime.engine._core.scheduler._chats if reference()]
    assert 2 < sum(map(len, kept[:-1])) <= 4
    newest, oldest = (chats[index].send("Two") for index in (-1, 0))
    assert (oldest.tokens, oldest.cached_tokens < newest.cached_tokens) == (newest.tokens, True)
