"""Many requests through `LLM`: a mixed workload, and streams beside a long prompt."""

import asyncio
import itertools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import qwen3_jax as qj
from benchmarks.gpu import workload
from benchmarks.gpu.decoding import LOGIT_TOLERANCE, check_tokens, model_of, random_prompt
from benchmarks.gpu.harness import Figures, Measure, median_seconds
from benchmarks.gpu.text import llm_around
from qwen3_jax.sampling.noise import gumbel, token_keys
from qwen3_jax.text.request import _key

_CHECKED_EVERY = 16
_STREAMS, _LONG_PROMPT = 32, 32768


def mixed(size: Any, quantize: str | None = None, kv_dtype: str | None = None) -> Measure:
    llm, run = _mixed_run(size, quantize, kv_dtype)
    with ThreadPoolExecutor() as pool:
        pool.submit(draw_shortfall, llm.model, [0], [0], np.zeros(2, np.uint32))
        compile_usual_programs(llm, pages=2**31)
    if size == "0.6b":  # Random tokens are each spelled for the first time, which only a model this fast would feel.
        run()

    def measure() -> Figures:
        name, tokens = (
            " ".join(filter(None, [size, quantize, kv_dtype and f"{kv_dtype} cache"])),
            sum(workload.mixed()[1]),
        )
        return {f"{name} mixed tokens/s": tokens / run(), f"{name} mixed pages": llm._runtime.engine.usage.pages}

    return measure


def first_call(size: Any) -> Measure:
    """With nothing compiled."""
    run = _mixed_run(size, None, None)[1]
    return lambda: {f"{size} mixed first call s": run()}


def _mixed_run(size: Any, quantize: str | None, kv_dtype: str | None) -> tuple[qj.LLM, Callable[[], float]]:
    model = model_of(size, quantize)
    llm = llm_around(model, kv_dtype=kv_dtype, cache_memory=0.9)
    prompts, limits = workload.mixed()
    requests = [qj.Request(prompt, max_new_tokens=limit) for prompt, limit in zip(prompts, limits, strict=True)]
    options = {"temperature": workload.TEMPERATURE, "ignore_eos": True, "seed": 0}
    keys = [np.array(_key(options["seed"], index, 0), np.uint32) for index in range(len(requests))]

    def run() -> float:
        unshared = llm.with_model(model)  # It has the same pool, and finds nothing in it.
        start = time.perf_counter()
        results = unshared.generate(requests, **options)
        seconds = time.perf_counter() - start
        assert [len(result.tokens) for result in results] == limits
        assert all(result.text for result in results)
        assert max(result.cached_tokens for result in results) < 3
        for prompt, result, key in list(zip(prompts, results, keys, strict=True))[::_CHECKED_EVERY]:
            if not (shortfall := draw_shortfall(model, prompt, result.tokens, key)) < LOGIT_TOLERANCE:
                raise AssertionError(f"a token lies {shortfall:.2f} below the reference's draw")
        return seconds

    return llm, run


def compile_usual_programs(llm: qj.LLM, pages: int) -> None:
    """Side by side, for a pool of at least this many pages, or its last size. Those for grammars are left out."""
    engine, served = llm._runtime.engine, llm._runtime.served()
    sizes = engine._sizes(served)
    engine._ask(lambda: engine._core_of(sizes).runner.grow(served, pages))
    for program in [start() for start in engine.usual_programs(served)[: len(sizes.chunks) + len(sizes.rows)]]:
        program.result()


def adapters(size: Any, count: int = 8, requests: int = 32, new_tokens: int = 256) -> Measure:
    """Requests that are spread over several named adapters of rank 16, beside the same over a model that has one."""
    model, random = model_of(size), np.random.default_rng(0)
    blank, base = qj.init_lora(model, rank=16, targets="all-linear"), llm_around(model, prefix_cache=False)
    prompts = random_prompt(model, requests, 64)
    loras = {
        f"{index}": jax.tree.map(lambda factor: factor + 0.02 * random.standard_normal(factor.shape, np.float32), blank)
        for index in range(count)
    }

    def timer(llm: qj.LLM, names: list[Any]) -> Callable[[], float]:
        asked = [qj.Request(prompt, adapter_name=name) for prompt, name in zip(prompts, itertools.cycle(names))]

        def run() -> list[list[int]]:
            return [result.tokens for result in llm.generate(asked, max_new_tokens=new_tokens, ignore_eos=True)]

        checked = run()
        for row in (0, requests - 1):
            adapted = model.with_lora(loras[asked[row].options.get("adapter_name", "0")])
            check_tokens(adapted, prompts[row : row + 1], np.array(checked[row : row + 1]))
        return lambda: median_seconds(lambda: np.testing.assert_equal(run(), checked), 3)

    setups = {
        f"{count} named adapters": (base.with_adapters(loras), list(loras)),
        "one named adapter": (base.with_adapters({"0": loras["0"]}), ["0"]),
    }
    timers = {name: timer(*setup) for name, setup in setups.items()}
    return lambda: {f"{size} {requests} requests over {name} s": seconds() for name, seconds in timers.items()}


def draw_shortfall(model: qj.Decoder, prompt: list[int], tokens: list[int], key: np.ndarray) -> float:
    """How far any token's logit lies below that of the plain forward pass's draw, with the same noise."""
    text = np.zeros(2 * workload.LONGEST + 1, np.int32)
    text[: len(prompt) + len(tokens)] = prompt + tokens
    return float(np.asarray(_shortfalls(model, text, len(prompt), key))[: len(tokens)].max())


@jax.jit
def _shortfalls(model: qj.Decoder, text: jax.Array, prompt_length: jax.Array, key: jax.Array) -> jax.Array:
    x = model.hidden(model.embed(text[None, :-1]))[0]

    def of_block(indices: jax.Array) -> jax.Array:
        logits = model.unembed(x[prompt_length - 1 + indices])
        keys = token_keys(jnp.tile(key, (len(indices), 1)), indices)
        noisy = logits + workload.TEMPERATURE * gumbel(keys, jnp.arange(logits.shape[-1])[None])
        return noisy.max(-1) - jnp.take_along_axis(noisy, text[prompt_length + indices, None], axis=1)[:, 0]

    return jax.lax.map(of_block, jnp.arange(workload.LONGEST).reshape(-1, 128)).ravel()


def stall() -> Measure:
    """The longest that any of the running streams waits for a piece while a long prompt is read."""
    model = qj.random_model("qwen3-0.6b", dtype="bfloat16")
    llm = llm_around(model, prefix_cache=False)
    prompts, long_prompt = random_prompt(model, _STREAMS, 100), random_prompt(model, 1, _LONG_PROMPT)

    async def follow(stream: qj.Stream, times: list[float]) -> None:
        async for _ in stream:
            times.append(time.perf_counter())

    async def run() -> Figures:
        streams = [llm.stream(prompt, max_new_tokens=8000) for prompt in prompts]
        times: list[list[float]] = [[] for _ in streams]
        following = asyncio.gather(*map(follow, streams, times))
        while min(map(len, times)) < 50 and not following.done():
            await asyncio.sleep(0.01)
        start = time.perf_counter()
        result = await llm.agenerate(long_prompt[0], max_new_tokens=1)
        end = time.perf_counter()
        await asyncio.sleep(0.1)
        for stream in streams:
            stream.close()
        await following
        assert all(
            each[-1] > end and stream.result.finish_reason == "cancelled"
            for each, stream in zip(times, streams, strict=True)
        )
        assert result.tokens == alone.tokens
        check_tokens(model, prompts, np.array([streams[-1].result.tokens[:200]]))
        gaps = [np.diff(each)[np.array(each[1:]) > start].max() for each in times]
        return {"longest stall": 1e3 * max(gaps), "long prompt beside streams": 1e3 * (end - start)}

    alone = llm.generate(long_prompt[0], max_new_tokens=1)
    asyncio.run(run())
    return lambda: asyncio.run(run())
