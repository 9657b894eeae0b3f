"""Threads, tasks and chats on one `LLM`; and what cancelling, faults and interrupts leave behind."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest

import qwen3_jax as qj
from qwen3_jax.engine import program_cache
from qwen3_jax.engine.core import EngineCore
from qwen3_jax.engine.grammars import programs as grammar_programs
from qwen3_jax.engine.runner import Runner
from tests.engine.support import mixed_requests, noting_launches, wait_until_idle, with_steps
from tests.support import tune
from tests.text import toy

REQUESTS = mixed_requests(12)
ENDLESS = {"max_new_tokens": 4000, "ignore_eos": True}


@pytest.fixture
def launches(monkeypatch):
    """The sequences of each launch that decodes, which is one step long."""
    decode, found = Runner.decode, []
    with_steps(monkeypatch, lambda: 1)
    monkeypatch.setattr(
        Runner, "decode", lambda self, batch, *rest: found.append(batch.members) or decode(self, batch, *rest)
    )
    return found


def test_threads_tasks_and_chats_share_batches(llm, launches):
    def talk():
        chat = llm.chat(max_new_tokens=30)
        return [chat.send(text) for text in ("Hi", "More")]

    async def tasks():
        async def streamed(request):
            async with llm.stream(request) as stream:
                assert "".join([piece async for piece in stream]) == stream.result.text
            return stream.result

        return await asyncio.gather(*map(llm.agenerate, REQUESTS[4:8]), *map(streamed, REQUESTS[8:]))

    expected, replies = llm.generate(REQUESTS), talk()
    with llm.stream("Meanwhile", **ENDLESS) as background, ThreadPoolExecutor(6) as pool:
        next(background)
        launches.clear()
        chats, threads = [pool.submit(talk) for _ in range(2)], pool.map(llm.generate, REQUESTS[:4])
        in_tasks = asyncio.run(tasks())
        assert [*threads, *in_tasks] == expected
        assert [chat.result() for chat in chats] == [replies] * 2
    assert max(map(len, launches)) > 2
    assert any(each.in_chat and len(batch) > 1 for batch in launches for each in batch)
    wait_until_idle(llm)


def test_a_long_prompt_holds_up_neither_a_stream_nor_a_short_prompt(llm, monkeypatch):
    llm.generate(["x" * 1900, "y" * 1900], max_new_tokens=1)  # The pool then has its size, and the programs exist.
    llm.generate(["warm " * 9, "b"], max_new_tokens=2)
    launches, prefill, arrivals = noting_launches(monkeypatch), Runner.prefill, []
    (short,) = llm._parser.parse(["A short one"], {"max_new_tokens": 1})

    def arriving(runner, shape, program, chunks):
        if chunks[0].start > 500 and not arrivals:
            arrivals.append(len(launches))
            short.call = "another"
            llm._runtime.engine.submit(llm._runtime.served(), [short])
        return prefill(runner, shape, program, chunks)

    with llm.stream("a", max_new_tokens=1000, ignore_eos=True) as stream:
        next(stream)
        monkeypatch.setattr(Runner, "prefill", arriving)
        llm.generate("z" * 1800, max_new_tokens=1)
    wait_until_idle(llm)
    first_token = next(index for index, launch in enumerate(launches) if launch.steps and short in launch.sequences)
    assert sum(not launch.steps for launch in launches[arrivals[0] : first_token]) <= 2
    kinds = "".join("d" if launch.steps else "p" for launch in launches).strip("d")
    assert kinds.count("p") > 7 and "pp" not in kinds


def test_rows_go_on_while_a_newcomers_program_compiles(llm, monkeypatch):
    compiled, may_compile = program_cache.compiled, threading.Event()
    llm.generate(["a", "b"], max_new_tokens=2)
    monkeypatch.setattr(program_cache, "compiled", lambda *args, **kw: may_compile.wait(60) and compiled(*args, **kw))
    with llm.stream("a", **ENDLESS) as stream, ThreadPoolExecutor(1) as pool:
        next(stream)
        newcomer = pool.submit(llm.generate, "b", logits_fn=lambda logits, *_: logits, max_new_tokens=2)
        while llm._runtime.engine.usage.rows < 2:
            time.sleep(0.001)
        before = stream._call.sequences[0].generated
        assert (
            len(llm.generate("c", max_new_tokens=20, ignore_eos=True, logprobs=2, top_p=0.5, temperature=1).tokens)
            == 20
        )
        assert stream._call.sequences[0].generated >= before + 20
        assert not newcomer.done()
        may_compile.set()
        assert len(newcomer.result().tokens) == 2


def test_a_newcomers_program_that_fails_to_compile_ends_no_running_row(toy_folder, monkeypatch):
    def failing(*_):
        raise ZeroDivisionError

    tune(monkeypatch, batch_sizes=(1, 3))  # No other test compiles for three rows.
    monkeypatch.setattr(grammar_programs, "forward", failing)
    with (llm := qj.load(toy_folder, dtype="float32")).stream("a", **ENDLESS) as stream:
        next(stream)
        with pytest.raises(ZeroDivisionError):
            llm.generate("b", regex="c")
        assert not stream._call.sequences[0].must_leave


def test_a_call_that_has_every_row_gives_one_up_to_another(toy_folder, monkeypatch):
    tune(monkeypatch, batch_sizes=(4,))
    llm, options = qj.load(toy_folder, dtype="float32"), {"max_new_tokens": 300, "ignore_eos": True}
    expected, launches = llm.generate(list("abcd"), **options), noting_launches(monkeypatch)
    with_steps(monkeypatch, lambda: 1)
    with ThreadPoolExecutor(1) as pool:
        hog = pool.submit(llm.generate, list("abcd"), **options)
        while not launches:
            time.sleep(0.001)
        llm.generate("e", max_new_tokens=1)
        assert len(launches) < 250
        assert hog.result() == expected


def test_the_next_launch_is_queued_before_the_last_is_read_and_rows_stay_on_the_device(llm, monkeypatch):
    read, new_batch, in_flight, batches = EngineCore._read_oldest, Runner.new_batch, [], []
    with_steps(monkeypatch, lambda: 2)
    monkeypatch.setattr(EngineCore, "_read_oldest", lambda core: in_flight.append(len(core._in_flight)) or read(core))
    monkeypatch.setattr(Runner, "new_batch", lambda *args: batches.append(1) or new_batch(*args))
    llm.generate("a", max_new_tokens=20, ignore_eos=True)
    assert (in_flight, len(batches)) == ([2] * 9 + [1], 1)


@pytest.mark.parametrize(("penalty", "is_handed_over"), [(1, True), (1.5, False)])
def test_rows_go_on_decoding_while_others_join_and_leave(toy_folder, monkeypatch, penalty, is_handed_over):
    new_batch, sizes = Runner.new_batch, set()

    def noting(runner, group, shape, programs, sequences, giver):
        sizes.update([(giver.shape.rows, shape.rows)] if giver else [])
        return new_batch(runner, group, shape, programs, sequences, giver)

    tune(monkeypatch, batch_sizes=(1, 4))
    with_steps(monkeypatch, lambda: 3)
    llm = qj.load(toy_folder, dtype="float32")
    options = {"temperature": 1, "ignore_eos": True, "repetition_penalty": penalty}
    requests = [qj.Request(f"p{n}", max_new_tokens=n, seed=n, **options) for n in (60, 5, 8, 11, 14, 17, 20)]
    alone = [llm.generate([request])[0].tokens for request in requests]
    monkeypatch.setattr(Runner, "new_batch", noting)
    assert [result.tokens for result in llm.generate(requests)] == alone
    assert sizes == ({(4, 4), (4, 1)} if is_handed_over else set())


@pytest.mark.parametrize("in_lockstep", [False, True])
def test_closing_from_another_thread_frees_the_row_and_leaves_what_was_read(llm, launches, in_lockstep):
    options = ENDLESS | {"logprobs": 1, "logits_fn": toy.saying_anything() if in_lockstep else None}
    stream, pieces = llm.stream("a", **options), []
    for piece in stream:
        pieces.append(piece)
        if len(pieces) == 3:
            threading.Thread(target=stream.close).start()
    result = stream.result
    assert (result.finish_reason, result.text) == ("cancelled", "".join(pieces))
    whole = llm.generate("a", **options | {"max_new_tokens": len(result.tokens)})
    assert (result.text, result.tokens, len(result.logprobs)) == (whole.text, whole.tokens, len(whole.tokens))
    wait_until_idle(llm)
    assert len(launches) < 2000


def test_streams_that_are_dropped_and_tasks_that_are_cancelled_stop(llm, launches):
    async def cancelled():
        task = asyncio.create_task(llm.agenerate(["a"] * 40, **ENDLESS))
        while not launches:
            await asyncio.sleep(0.001)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(cancelled())
    next(llm.stream("a", **ENDLESS))
    next(llm.chat().stream("a", max_new_tokens=3000, ignore_eos=True))
    with llm.stream("never started") as unread:
        pass
    assert (unread.result.finish_reason, unread.result.tokens, list(unread)) == ("cancelled", [], [])
    wait_until_idle(llm)
    assert len(launches) < 2000


def test_ctrl_c_ends_only_the_callers_requests(llm, launches):
    def interrupt():
        while not any(len(batch) > 1 for batch in launches[-1:]):
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    expected = llm.generate("other", max_new_tokens=100, ignore_eos=True)
    other = llm.stream("other", max_new_tokens=100, ignore_eos=True)
    first = next(other)
    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt).start()
        llm.generate(["a"] * 40, **ENDLESS)
    assert first + "".join(other) == expected.text
    wait_until_idle(llm)


def test_nan_is_raised_after_the_other_requests_have_ended(llm):
    params = llm.model.params
    broken = llm.with_model(
        qj.Decoder(llm.model.config, params | {"embedding": params["embedding"].at[300].set(jnp.nan)})
    )
    with pytest.raises(qj.Qwen3Error, match="NaN after 0 new tokens in result 1") as caught:
        broken.generate([REQUESTS[0], [1, 300, 2], *REQUESTS[1:]], max_new_tokens=5)
    expected = llm.generate(REQUESTS)
    assert caught.value.results == [expected[0], None, *expected[1:]]


def test_a_fault_or_a_release_touches_no_other_caller(llm, launches):
    def faulty(value, layer, positions):
        raise ZeroDivisionError

    expected = llm.generate("other", max_new_tokens=100, ignore_eos=True)
    other = llm.stream("other", max_new_tokens=100, ignore_eos=True)
    first = next(other)
    llm.release()
    with pytest.raises(ZeroDivisionError):
        llm.with_model(llm.model.edit(mlp=faulty)).generate(["ab", "c"])
    assert first + "".join(other) == expected.text
    wait_until_idle(llm)


def test_a_prefill_that_fails_later_is_blamed_on_its_own_request_alone(llm, launches, monkeypatch):
    def failing(runner, shape, program, chunks):
        def lose_the_pool(*arguments):
            program(*arguments)
            raise ZeroDivisionError

        return prefill(runner, shape, lose_the_pool if chunks[0].sequence.prompt[0] == 7 else program, chunks)

    prefill, expected = Runner.prefill, llm.generate("other", max_new_tokens=200, ignore_eos=True)
    other = llm.stream("other", max_new_tokens=200, ignore_eos=True)
    first = next(other)
    monkeypatch.setattr(Runner, "prefill", failing)
    with pytest.raises(ZeroDivisionError):
        llm.generate([7, 9, 11])
    assert first + "".join(other) == expected.text
    wait_until_idle(llm)


def test_a_fault_in_the_engines_own_loop_ends_its_calls_and_leaves_it_usable(llm, monkeypatch):
    expected = llm.generate("ab", max_new_tokens=3)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(EngineCore, "_groups", lambda _: 1 / 0)
        llm.generate("ab")
    assert llm.generate("ab", max_new_tokens=3) == expected


def test_release_frees_the_pool_even_as_the_engines_thread_ends(llm):
    for _ in range(20):
        llm.generate("a", max_new_tokens=1)
        llm.release()
        assert llm._runtime.engine._core is None


def test_a_hundred_rounds_of_new_weights_hold_one_copy_with_no_search_for_cycles(llm):
    copies, params = [], jax.device_get(llm.model.params)
    gc.disable()
    try:
        for _ in range(100):
            tuned = llm.with_model(qj.Decoder(llm.model.config, jax.device_put(params)))
            copies.append(weakref.ref(tuned.model.embedding.get_value()))
            tuned.generate(["ab", "c"], max_new_tokens=2, temperature=1)
            wait_until_idle(llm)
            assert [copy() is not None for copy in copies] == [False] * (len(copies) - 1) + [True]
    finally:
        gc.enable()


def test_two_threads_in_one_chat_are_told(llm):
    chat = llm.chat(max_new_tokens=20)
    stream = chat.stream("Hi")
    next(stream)
    with ThreadPoolExecutor(1) as pool:
        for use in (lambda: chat.send("Ho"), chat.fork):
            with pytest.raises(qj.Qwen3Error, match="another thread"):
                pool.submit(use).result()
        list(stream)
        pool.submit(chat.send, "Ho").result()
    assert [message["content"] for message in chat.messages[::2]] == ["Hi", "Ho"]


def test_a_process_ends_with_a_stream_still_running(toy_folder):
    code = f"""
import qwen3_jax as qj
from qwen3_jax.engine import pacing
pacing.Pacing.steps = lambda *_: 1
stream = qj.load({str(toy_folder)!r}).stream("a", max_new_tokens=4000, ignore_eos=True)
next(stream)
"""
    quickly = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    ended = subprocess.run([sys.executable, "-c", code], env=quickly, capture_output=True, timeout=120, check=False)
    assert (ended.returncode, ended.stderr) == (0, b"")
