"""Prompts, batches and a draft's few tokens. With experts, every expert is chosen about as often."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from jax import lax

import qwen3_jax as qj
from benchmarks.gpu.decoding import (
    LEAD_IN,
    QWEN3_SAMPLING,
    check_tokens,
    model_of,
    prefill_timer,
    prepared,
    random_prompt,
    step_timer,
)
from benchmarks.gpu.harness import Measure, median_seconds

_CONTEXT, _CALLS = 1024, 16


def steps(size: str, weights: str | None, names: tuple[str, ...]) -> Measure:
    """Each of `names` is one of the cases below, with a number for N."""
    model, sampled = model_of(size, weights), {"sampling": QWEN3_SAMPLING, "key": jax.random.key(0)}
    cases = {
        "prefill N": functools.partial(prefill_timer, model, backend="pallas"),
        "N rows": functools.partial(step_timer, model, LEAD_IN, backend="pallas", **sampled),
        "N tokens": functools.partial(few_tokens_timer, model),
        "N token": functools.partial(step_timer, model, 128, backend="megakernel"),
    }

    def timer(name: str) -> Callable[[], float]:
        [number] = filter(str.isdigit, name.split())
        return cases[name.replace(number, "N")](int(number))

    return prepared({" ".join(filter(None, [size, weights, name])): functools.partial(timer, name) for name in names})


def few_tokens_timer(model: qj.Decoder, count: int) -> Callable[[], float]:
    """A call of `prefill` at a context of 1,024, among several in a scan. The same calls fill the cache."""
    prompt = random_prompt(model, 1, _CONTEXT + _CALLS * count)
    cache, (*earlier, timed) = model.init_cache(1, prompt.shape[1]), prompt.reshape(-1, _CALLS, 1, count)

    @jax.jit
    def calls(model: qj.Decoder, cache: qj.Cache, chunks: jax.Array) -> tuple[qj.Cache, jax.Array]:
        def call(cache: qj.Cache, tokens: jax.Array) -> tuple[qj.Cache, jax.Array]:
            logits, cache = qj.prefill(model, tokens, cache, backend="pallas")
            return cache, logits.argmax(-1)

        return lax.scan(call, cache, chunks)

    def run() -> np.ndarray:
        return np.asarray(calls(model, cache, timed)[1])

    for chunks in earlier:
        cache, _ = calls(model, cache, chunks)
    check_tokens(model, prompt, (checked := run())[-1:])
    return lambda: 1e3 / _CALLS * median_seconds(lambda: np.testing.assert_equal(run(), checked))
