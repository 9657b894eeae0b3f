"""Everything beside one long stream on the kernels: `xla`, a few more tokens, a first token, and a loop in Python."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

import qwen3_jax as qj
from benchmarks.gpu.decoding import LEAD_IN, TOKENS, check_tokens, model_of, prepared, random_prompt, step_timer
from benchmarks.gpu.harness import Measure, median_seconds
from benchmarks.gpu.text import llm_around

Timer = Callable[[], float]


def xla(size: str) -> Measure:
    model = model_of(size)
    in_a_jit = jax.jit(qj.generate, static_argnames=("max_new_tokens", "backend", "donate"), donate_argnames="cache")
    return prepared(
        {
            f"{size} 1x128 xla in a jit": lambda: step_timer(model, 128, generate=in_a_jit, backend="xla"),
            f"{size} 8x128 xla": lambda: step_timer(model, 128, 8, backend="xla"),
            f"{size} 8x128 xla LLM": lambda: _llm_step_timer(model, 8, backend="xla"),
        }
    )


def few_tokens(size: str) -> Measure:
    model = model_of(size)
    cases = {
        f"{size} {count} more at {context}": functools.partial(_more_tokens_timer, model, context, count)
        for context in (128, 8192)
        for count in (8, 16)
    }
    return prepared(cases | {f"{size} first token of 128": lambda: _first_token_timer(model, 128)})


def python_loop(size: str) -> Measure:
    model = model_of(size)
    prompt = random_prompt(model, 1, 128)
    first, filled = qj.prefill(model, prompt, model.init_cache(1, 128 + TOKENS), donate=True)

    def run() -> np.ndarray:
        logits, cache, tokens = first, filled.copy(), []
        for _ in range(TOKENS):
            tokens.append(logits.argmax(-1))
            logits, cache = qj.decode_step(model, tokens[-1], cache, donate=True)
        logits.block_until_ready()
        return np.stack(tokens, axis=1)

    check_tokens(model, prompt, checked := run())
    return lambda: {f"{size} decode_step": _milliseconds(run, checked) / TOKENS}


def _milliseconds(run: Callable[[], np.ndarray], checked: np.ndarray, repeats: int = 5) -> float:
    results: list[np.ndarray] = []
    seconds = median_seconds(lambda: results.append(run()), repeats)
    assert all(np.array_equal(result, checked) for result in results)
    return 1e3 * seconds


def _more_tokens_timer(model: qj.Decoder, context: int, count: int) -> Timer:
    """One call of `prefill`, until its logits are ready."""
    prompt = random_prompt(model, 1, context + count)
    _, cache = qj.prefill(model, prompt[:, :context], model.init_cache(1, context + 64), donate=True)

    def once() -> tuple[float, np.ndarray]:
        nonlocal cache
        before, results = jax.block_until_ready(cache.truncate(context)), []
        seconds = median_seconds(
            lambda: results.extend(jax.block_until_ready(qj.prefill(model, prompt[:, context:], before, donate=True))),
            1,
        )
        logits, cache = results
        return 1e3 * seconds, np.asarray(logits).argmax(-1, keepdims=True)

    check_tokens(model, prompt, checked := once()[1])

    def timer() -> float:
        times, tokens = zip(*(once() for _ in range(15)), strict=True)
        assert (np.array(tokens) == checked).all()
        return float(np.median(times))

    return timer


def _generator(model: qj.Decoder, batch: int, length: int, most: int, **options: str) -> tuple[Callable, np.ndarray]:
    """`run(count)` gives the new tokens of `LLM.generate`; and those of `run(most)`, checked."""
    with tempfile.TemporaryDirectory() as folder:
        llm = llm_around(model, Path(folder), **options)
    prompts = ["".join(map(chr, row)) for row in np.random.default_rng(0).integers(97, 123, (batch, length))]

    def run(count: int) -> np.ndarray:
        return np.array([result.tokens for result in llm.generate(prompts, max_new_tokens=count, temperature=0)])

    ids = np.array([llm.tokenizer.encode(prompt) for prompt in prompts], np.int32)
    assert ids.shape == (batch, length)
    check_tokens(model, ids, checked := run(most))
    return run, checked


def _llm_step_timer(model: qj.Decoder, batch: int, **options: str) -> Timer:
    run, checked = _generator(model, batch, 128 - LEAD_IN + 1, LEAD_IN + TOKENS, **options)
    run(LEAD_IN)

    def timed(count: int) -> float:
        return _milliseconds(lambda: run(count), checked[:, :count], repeats=3)

    return lambda: (timed(LEAD_IN + TOKENS) - timed(LEAD_IN)) / TOKENS


def _first_token_timer(model: qj.Decoder, length: int) -> Timer:
    run, checked = _generator(model, 1, length, 1)
    return lambda: _milliseconds(lambda: run(1), checked, repeats=15)
