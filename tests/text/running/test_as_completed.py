"""Results as they finish, from an iterable that is read a window at a time."""

import asyncio
import itertools

import pytest

import qwen3_jax as qj
from qwen3_jax.text.running import as_completed
from tests.engine.support import wait_until_idle

OPTIONS = {"max_new_tokens": 6, "temperature": 1.0, "seed": 3, "stop": "a"}


@pytest.fixture(autouse=True)
def small_window(monkeypatch):
    monkeypatch.setattr(as_completed, "_READ_AHEAD", 3)


def test_each_prompt_gets_the_answer_of_its_place_in_a_list_or_its_own_error(llm):
    prompts = [f"Text {index}" for index in range(11)]
    want = dict(enumerate(llm.generate(prompts, **OPTIONS)))
    bad = {3: "", 4: "x" * 5000, 5: qj.Request("a", adapter_name="none"), 10: None}
    pairs = list(llm.as_completed((bad.get(index, each) for index, each in enumerate(prompts)), **OPTIONS))
    assert sorted(index for index, _ in pairs) == list(range(11))
    for index, result in pairs:
        assert isinstance(result, qj.Qwen3Error) if index in bad else result == want[index]
    assert want[0].prompt_ids == llm.tokenizer.encode(prompts[0])


def test_a_prompt_that_could_never_fit_the_cache_is_refused_alone(llm, monkeypatch):
    monkeypatch.setattr(type(llm._runtime.served()), "pages_for", lambda self, tokens: 2**40 if tokens > 99 else 1)
    results = dict(llm.as_completed(["a", "b" * 100, "c"], **OPTIONS))
    assert [isinstance(results[index], qj.Completion) for index in range(3)] == [True, False, True]
    assert "could never fit" in str(results[1])


def test_an_endless_iterable_is_read_as_needed_and_leaving_frees_its_rows(llm):
    numbers = itertools.count()
    endless = (qj.Request(f"{n}", max_new_tokens=2 if n else 4000, ignore_eos=True) for n in numbers)
    for count, _ in enumerate(llm.as_completed(endless), 1):
        if count == 8:
            break
    assert next(numbers) <= 8 + 2 * 3
    wait_until_idle(llm)


def test_a_fault_of_the_iterable_comes_after_the_results_before_it(llm):
    answered = []
    with pytest.raises(ValueError, match="invalid literal"):
        answered += (index for index, _ in llm.as_completed(([int(each)] for each in "1234x5"), **OPTIONS))
    assert sorted(answered) == [0, 1, 2, 3]


def test_what_concerns_every_prompt_is_raised_at_once(llm):
    with pytest.raises(qj.Qwen3Error, match="iterable of prompts"):
        llm.as_completed("One text")
    with pytest.raises(qj.Qwen3Error, match="temprature"):
        llm.as_completed(["a"], temprature=1)


def test_a_task_gets_the_same_reply(llm):
    messages = [{"role": "user", "content": "Hi"}]
    reply = asyncio.run(llm.areply(messages, **OPTIONS))
    assert isinstance(reply, qj.Reply) and reply == llm.reply(messages, **OPTIONS)
    assert reply.prompt_ids == llm.tokenizer.encode_chat(messages)
