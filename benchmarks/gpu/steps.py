"""Everything beside one long stream on the kernels: `xla`, a few more tokens, a first token, and a loop in Python."""

import functools
from collections.abc import Callable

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
            f"{size} 8x128 xla LLM": lambda: _llm_step_timer(llm_around(model, backend="xla"), 8),
        }
    )


def few_tokens(size: str) -> Measure:
    model = model_of(size)
    cases = {
        f"{size} {count} more at {context}": functools.partial(_more_tokens_timer, model, context, count, calls=32)
        for context in (128, 8192)
        for count in (8, 16)
    }
    cases[f"{size} 8 more at 128, a lone call"] = functools.partial(_more_tokens_timer, model, 128, 8, calls=1)
    return prepared(
        cases | {f"{size} first token of 128": lambda: _llm_timer(llm_around(model), 1, 128, 1, repeats=15)}
    )


def python_loop(size: str) -> Measure:
    model = model_of(size)
    prompt = random_prompt(model, 1, 128)
    first, filled = qj.prefill(model, prompt, model.init_cache(1, 128 + TOKENS), donate=True)

    def run() -> list[jax.Array]:
        logits, cache, tokens = first, filled.copy(), []
        for _ in range(TOKENS):
            tokens.append(logits.argmax(-1))
            logits, cache = qj.decode_step(model, tokens[-1], cache, donate=True)
        logits.block_until_ready()
        return tokens

    check_tokens(model, prompt, np.stack(checked := run(), axis=1))
    return lambda: {f"{size} decode_step": _milliseconds(run, checked) / TOKENS}


def _milliseconds(run: Callable[[], object], checked: object, repeats: int = 5) -> float:
    results: list = []
    seconds = median_seconds(lambda: results.append(run()), repeats)
    assert all(np.array_equal(result, checked) for result in results)
    return 1e3 * seconds


def _more_tokens_timer(model: qj.Decoder, context: int, count: int, calls: int) -> Timer:
    """A call of `prefill`, among this many in a row. The host prepares each while the device runs the one before."""
    prompt = random_prompt(model, 1, context + count)
    _, cache = qj.prefill(model, prompt[:, :context], model.init_cache(1, context + 64), donate=True)

    def run() -> np.ndarray:
        nonlocal cache
        for _ in range(calls):
            logits, cache = qj.prefill(model, prompt[:, context:], cache.truncate(context), donate=True)
        return np.asarray(logits).argmax(-1, keepdims=True)

    check_tokens(model, prompt, checked := run())
    return lambda: _milliseconds(run, checked) / calls


def _llm_timer(llm: qj.LLM, batch: int, length: int, count: int, repeats: int) -> Timer:
    """`count` tokens after each of `batch` prompts of `length` tokens."""
    prompts = ["".join(map(chr, row)) for row in np.random.default_rng(0).integers(97, 123, (batch, length))]

    def run() -> np.ndarray:
        return np.array([result.tokens for result in llm.generate(prompts, max_new_tokens=count, temperature=0)])

    ids = np.array([llm.tokenizer.encode(prompt) for prompt in prompts], np.int32)
    assert ids.shape == (batch, length)
    check_tokens(llm.model, ids, checked := run())
    return lambda: _milliseconds(run, checked, repeats)


def _llm_step_timer(llm: qj.LLM, batch: int) -> Timer:
    short, long = (_llm_timer(llm, batch, 128 - LEAD_IN, count, repeats=3) for count in (LEAD_IN, LEAD_IN + TOKENS))
    return lambda: (long() - short()) / TOKENS
