"""A request gives what it gives alone, whatever shares its batches and its pages."""

import dataclasses
import gc
import random
import threading
import weakref

import jax
import numpy as np
import pytest

import qwen3_jax as qj
from qwen3_jax.cache import pool
from qwen3_jax.engine import compiling, program_cache, scheduler, sizes
from qwen3_jax.engine.scheduler import Scheduler
from qwen3_jax.engine.threads import Workers
from qwen3_jax.generation import loop
from qwen3_jax.generation.sampling_params import TableWidths, sampling_batch
from qwen3_jax.text.batching import padded
from qwen3_jax.text.running.call import Call
from tests.engine.support import (
    mixed_requests,
    noting_launches,
    wait_for_the_compiler,
    wait_until_idle,
    with_few_pages,
    with_steps,
)
from tests.support import tune
from tests.text import toy

REQUESTS = mixed_requests(40)


def alone(llm, requests):
    """Through the loop on a plain cache, in which the engine has no part."""
    sequences = llm._parser.parse(requests, {})
    rows, (tokens, lengths) = [each.params for each in sequences], padded([each.prompt for each in sequences])
    params = sampling_batch(rows, TableWidths(), llm._runtime.served(toy.VOCAB_SIZE).allowed)
    run = loop.start(llm.model, tokens, lengths, max_new_tokens=max(row.max_new_tokens for row in rows))
    output = jax.device_get(loop.advance(llm.model, dataclasses.replace(run, params=params)).output)
    return [row[:length].tolist() for row, length in zip(output.tokens, output.lengths, strict=True)]


def tokens_of(results):
    return [result.tokens for result in results]


@pytest.fixture(scope="module")
def expected(llm):
    return alone(llm, REQUESTS)


@pytest.fixture
def preempted(monkeypatch):
    preempt, sequences = Scheduler.preempt, []
    monkeypatch.setattr(
        Scheduler, "preempt", lambda self, sequence: sequences.append(sequence) or preempt(self, sequence)
    )
    return sequences


@pytest.mark.sample
def test_a_list_gives_each_requests_own_tokens_in_any_order(llm, expected):
    assert tokens_of(llm.generate(REQUESTS)) == expected
    order = random.Random(0).sample(range(40), 25)
    again = llm.generate([REQUESTS[index] for index in order])
    assert tokens_of(again) == [expected[index] for index in order]
    assert sum(result.cached_tokens for result in again) > sum(result.prompt_tokens for result in again) / 2
    wait_until_idle(llm)


@pytest.mark.parametrize("prefix_cache", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_requests_that_are_preempted_lose_nothing(toy_folder, expected, monkeypatch, preempted, prefix_cache):
    with_few_pages(monkeypatch, 12)
    tune(monkeypatch, batch_sizes=(16,), chunk_sizes=((4, 64),))
    llm = qj.load(toy_folder, dtype="float32", prefix_cache=prefix_cache)
    results = llm.generate(REQUESTS)
    assert tokens_of(results) == expected
    assert preempted
    assert any(result.cached_tokens for result in results) == prefix_cache
    with pytest.raises(qj.Qwen3Error, match=r"700 tokens plus max_new_tokens=69 could never fit.*768"):
        llm.generate(["a", "x" * 700], max_new_tokens=69)
    assert len(llm.generate("x" * 700, max_new_tokens=68, ignore_eos=True).tokens) == 68


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_sequence_that_preempts_itself_lets_the_older_one_go_on(toy_folder, monkeypatch, preempted, prefix_cache):
    """The second has room to start, again and again, but not for a whole launch."""
    with_few_pages(monkeypatch, 7)
    tune(monkeypatch, batch_sizes=(4,), chunk_sizes=((4, 64),))
    with_steps(monkeypatch, lambda: 200 if len(preempted) < 20 else pytest.fail("nothing goes on"))
    llm = qj.load(toy_folder, dtype="float32", prefix_cache=prefix_cache)
    requests = [qj.Request([number] * 30, max_new_tokens=250, ignore_eos=True) for number in (1, 2)]
    assert tokens_of(llm.generate(requests)) == alone(llm, requests)
    assert preempted


def test_room_to_grow_is_not_taken_from_idle_chats_nor_held_for_full_windows(toy_folder, monkeypatch):
    with_few_pages(monkeypatch, 32)
    tune(monkeypatch, batch_sizes=(16,), chunk_sizes=((4, 64),))
    llm = qj.load(toy_folder, dtype="float32", prefix_cache=False)
    chats = [llm.chat(max_new_tokens=4) for _ in range(4)]
    for number, chat in enumerate(chats):
        chat.send(str(number) * 300)
    llm.generate(list("abc"), max_new_tokens=500, logit_bias={toy.END: 100})
    assert all(chat.send("x").cached_tokens > 300 for chat in chats)

    launches, llm = noting_launches(monkeypatch), qj.load(toy_folder, dtype="float32", window=100)
    llm.generate([[number] * 120 for number in range(11)], max_new_tokens=500, logit_bias={toy.END: 100})
    assert next(sum(map(bool, launch.sequences)) for launch in launches if launch.steps) == 11


def test_equal_prompts_differ_under_a_calls_seed_and_agree_under_their_own(llm):
    options = {"max_new_tokens": 20, "temperature": 5.0}
    results = llm.generate(["a", "a"], n=2, seed=1, **options)
    assert len({tuple(result.tokens) for result in results}) == 4
    assert llm.generate(["a", "a"], n=2, seed=1, **options) == results
    assert llm.generate(["b", qj.Request("a", seed=1)], seed=2, **options)[1] == results[0]


def test_a_common_beginning_is_read_once_and_held_once(toy_folder, monkeypatch):
    tune(monkeypatch, batch_sizes=(32,), chunk_sizes=((4, 64),))
    llm = qj.load(toy_folder, dtype="float32")
    beginning = random.Random(1).choices(range(200), k=2000)
    results = llm.generate([[*beginning, 200 + index, 0] for index in range(64)], max_new_tokens=2)
    assert [result.cached_tokens for result in results] == [0] + [2000] * 63
    assert llm._runtime.engine.usage.pages <= 16 * 32  # Unshared, the 32 rows would take 32 pages each.


def test_a_salt_keeps_caches_apart_and_a_server_shares_whole_pages(llm):
    def cached(runtime, salt):
        requests = llm._parser.parse(["x" * 100], {"max_new_tokens": 1, "cache_salt": salt})
        return Call(runtime, requests).finish()[0].cached_tokens

    assert [cached(llm._runtime, salt) for salt in "abab"] == [0, 0, 99, 99]
    assert [cached(dataclasses.replace(llm._runtime, whole_pages=True), salt) for salt in "cc"] == [0, 64]
    with pytest.raises(qj.Qwen3Error, match="cache_salt must be a str"):
        llm.generate("a", cache_salt=7)


def test_other_weights_share_the_pool_but_not_its_contents(toy_folder):
    llm, prompt = qj.load(toy_folder, dtype="float32"), "The same words for all of them. " * 3

    def cached(llm):
        result = llm.generate(prompt, max_new_tokens=8)
        assert [result.tokens] == alone(llm, [qj.Request(prompt, max_new_tokens=8)])
        return result.cached_tokens > 0

    tuned = llm.with_model(jax.tree.map(lambda leaf: leaf[::-1], llm.model))
    assert tuned._runtime.engine is llm._runtime.engine
    assert [cached(each) for each in (llm, tuned, llm, tuned)] == [False, False, True, True]
    llm.model.embedding[...] = -llm.model.embedding[...]
    assert [cached(llm), cached(llm)] == [False, True]


def test_the_pool_stays_within_its_share_and_can_be_given_back(toy_folder, monkeypatch):
    monkeypatch.setattr(sizes, "free_memory", lambda _: 10**6)
    tune(monkeypatch, batch_sizes=(4,), chunk_sizes=((1, 64),))
    llm = qj.load(toy_folder, dtype="float32", cache_memory=0.25)
    llm.generate(REQUESTS[:4])
    keys = weakref.ref(llm._runtime.engine._core.runner._pool.kv.keys)
    assert 150_000 < 2 * keys().nbytes <= 250_000
    llm.release()
    gc.collect()
    assert keys() is None
    assert llm.generate(REQUESTS[0]).cached_tokens == 0


@pytest.mark.slow
def test_a_pool_that_the_device_cannot_grow_serves_on(toy_folder, expected, monkeypatch):
    def at_most_32(old, pages):
        if pages > 32:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return grown(old, pages)

    grown, llm = pool.grown, qj.load(toy_folder, dtype="float32")
    monkeypatch.setattr(pool, "grown", at_most_32)
    assert tokens_of(llm.generate(REQUESTS)) == expected
    with pytest.raises(qj.Qwen3Error, match="cannot grow to hold 3,000 tokens"):
        llm.generate("x" * 3000)
    wait_until_idle(llm)


def test_a_pool_that_need_not_grow_has_the_whole_share(llm, monkeypatch):
    monkeypatch.setattr(sizes, "free_memory", lambda _: 10**7)
    served = llm._runtime.served()
    tune(monkeypatch, platform="gpu")
    fixed = sizes.Sizes.of(served, 0.5, serving=True)
    assert 0.5 * 7 / 8 < fixed.pools[0] * fixed.page_bytes / 10**7 <= 0.5


def test_a_running_request_keeps_the_arrays_that_its_edit_began_with(llm):
    steering = np.zeros(llm.model.config.hidden_size, np.float32)
    edit = jax.tree_util.Partial(lambda vector, x, layer, positions: x + vector, steering)
    runtime = llm.with_model(llm.model.edit(residual=edit))._runtime
    before = runtime.served(toy.VOCAB_SIZE)
    steering += 1
    after = runtime.served(toy.VOCAB_SIZE)
    assert [jax.tree.leaves(each.model.edits)[0][0] for each in (before, after)] == [0, 1]
    assert before.version != after.version


def test_very_many_alternatives_stay_out_of_other_callers_batches(llm, monkeypatch):
    launches = noting_launches(monkeypatch)
    few, many = llm.generate([qj.Request("a", logprobs=count) for count in (20, toy.VOCAB_SIZE)], max_new_tokens=3)
    assert [len(each.logprobs[2].alternatives) for each in (few, many)] == [20, toy.VOCAB_SIZE]
    assert few.logprobs[2].alternatives == many.logprobs[2].alternatives[:20]
    assert {len(launch.sequences) for launch in launches} == {1}


def test_all_sizes_of_a_pool_fit_its_share_together_or_on_a_cpu_the_two_that_exist_at_once():
    for largest in range(1, 20_000):
        on_gpu, on_cpu = (sizes._pool_sizes(largest, on_cpu) for on_cpu in (False, True))
        assert on_cpu == tuple(sorted(set(on_cpu)))
        assert max(sum(on_gpu), sum(on_cpu[-2:])) <= sizes._ALL_POOLS * largest


def test_a_second_pass_over_lists_of_many_sizes_compiles_nothing(llm, compilations):
    for _ in range(2):
        wait_for_the_compiler()
        compilations.clear()
        for size in (70, 1, 2, 5, 17, 33):  # The first brings the pool to its size, which has programs of its own.
            llm.generate([f"{index} of {size}" * (1 + index % 9) for index in range(size)], max_new_tokens=3)
    assert compilations == []


def test_a_list_that_has_begun_to_decode_does_not_wait_for_a_smaller_chunks_program(toy_folder, monkeypatch):
    with_few_pages(monkeypatch, 32)
    tune(monkeypatch, batch_sizes=(4,), chunk_sizes=((1, 24), (4, 24)))
    prepare, has_ended, waited = program_cache._prepare_prefill, threading.Event(), []

    def slow_if_small(served, shape, sequences):
        compile_it = prepare(served, shape, sequences)
        return compile_it if shape.rows > 1 else lambda: (waited.append(not has_ended.wait(20)), compile_it())[1]

    monkeypatch.setattr(program_cache, "_prepare_prefill", slow_if_small)
    monkeypatch.setattr(compiling, "_workers", Workers("compiler", 3))
    llm = qj.load(toy_folder, dtype="float32")
    requests = [qj.Request([number] * 20, max_new_tokens=3 + 4 * number, ignore_eos=True) for number in range(5)]
    results = llm.generate(requests)
    has_ended.set()
    wait_for_the_compiler()
    assert waited == [False]
    assert tokens_of(results) == tokens_of(llm.generate(requests))


def test_the_rows_of_a_logits_fn_share_the_pool_for_their_default_limits(toy_folder, monkeypatch):
    with_few_pages(monkeypatch, 4)
    results = qj.load(toy_folder, dtype="float32").generate(
        ["ab"] * 3, logits_fn=toy.saying_anything(), ignore_eos=True
    )
    assert [len(result.tokens) for result in results] == [62] * 3


@pytest.mark.slow
def test_more_functions_than_programs_are_kept(llm, monkeypatch):
    monkeypatch.setattr(compiling, "MOST_PROGRAMS", 3)
    monkeypatch.setattr(scheduler, "_MOST_LOCKSTEPS", 2)
    functions = [lambda logits, *_, token=token: logits.at[:, token].add(99) for token in range(5)]
    results = llm.generate([qj.Request("a", logits_fn=function) for function in functions], max_new_tokens=2)
    assert tokens_of(results) == [[token] * 2 for token in range(5)]
    assert len(compiling._programs) <= 3
