"""Decoding and prefill through the public API, on random bfloat16 weights."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

import qwen3_jax as qj
from benchmarks.gpu.conditioning import conditioned
from benchmarks.gpu.harness import Figures, Measure, median_seconds
from benchmarks.gpu.shapes import config_json
from qwen3_jax.config import parse_config

TOKENS = 128
LEAD_IN = 8
QWEN3_SAMPLING = qj.Sampling(temperature=0.6, top_k=20, top_p=0.95)

LOGIT_TOLERANCE = 0.15
"""How far a chosen token may lie below the reference's choice. Rounding moves a logit by about 0.02; a token chosen
at random lies about 4 below."""


def random_prompt(model: qj.Decoder, batch: int, length: int) -> np.ndarray:
    return np.random.default_rng(0).integers(model.config.vocab_size, size=(batch, length), dtype=np.int32)


def check_tokens(model: qj.Decoder, prompt: np.ndarray, tokens: np.ndarray, among: int = 1) -> None:
    """Each token of the last row must be `among` the likeliest when the plain JAX model reads the row in one pass."""
    scores = qj.score(model, np.concatenate([prompt[-1:], tokens[-1:]], axis=1), logprobs=20, backend="xla")
    shortfall = np.asarray(scores.top_logprobs[0, :, among - 1] - scores.logprobs[0])[prompt.shape[1] - 1 :]
    if not shortfall.max() < LOGIT_TOLERANCE:
        raise AssertionError(f"token {shortfall.argmax()} lies {shortfall.max():.2f} below the reference's choice")


def step_timer(
    model: qj.Decoder, context: int, batch: int = 1, capacity: int = 0, generate: Callable = qj.generate, **options: Any
) -> Callable[[], float]:
    """Gives the milliseconds of a step from `context` on: what `TOKENS` more tokens add to a call of `generate`."""
    prompt = random_prompt(model, batch, context - LEAD_IN + 1)
    cache = model.init_cache(batch, capacity or context + TOKENS + 64)
    backend = "xla" if options["backend"] == "xla" else "pallas"
    if context > LEAD_IN:
        _, cache = qj.prefill(model, prompt[:, :-1], cache, backend=backend, donate=True)
    snapshot = cache.snapshot()

    def run(count: int) -> np.ndarray:
        nonlocal cache
        rewound = cache.restore(snapshot)
        result = generate(model, prompt[:, -1:], max_new_tokens=count, cache=rewound, donate=True, **options)
        cache = result.cache
        return np.asarray(result.tokens)

    run(LEAD_IN)
    checked = run(LEAD_IN + TOKENS)
    check_tokens(model, prompt, checked, among=options["sampling"].top_k if "sampling" in options else 1)

    def timed(count: int) -> float:
        return median_seconds(lambda: np.testing.assert_array_equal(run(count), checked[:, :count]), repeats=3)

    return lambda: (timed(LEAD_IN + TOKENS) - timed(LEAD_IN)) / TOKENS * 1e3


def model_of(size: str, levels: str | None = None) -> qj.Decoder:
    return conditioned(qj.random_model(parse_config(config_json(size)), dtype="bfloat16", quantize=levels))


def _measure(timers: dict[str, Callable[[], float]]) -> Measure:
    return lambda: {name: timer() for name, timer in timers.items()}


def prepared(cases: dict[str, Callable[[], Callable[[], float]]]) -> Measure:
    """Makes each case's timer in a thread of its own, so that they compile side by side and share one model."""
    with ThreadPoolExecutor() as pool:
        return _measure(dict(zip(cases, pool.map(lambda make: make(), cases.values()), strict=True)))


def backends(size: str, names: tuple[str, ...] = ("megakernel", "pallas", "xla"), context: int = 128) -> Measure:
    model = model_of(size)
    return prepared(
        {f"{size} 1x{context} {name}": functools.partial(step_timer, model, context, backend=name) for name in names}
    )


def variations(backend: str) -> Measure:
    """The 0.6B with a larger cache and with sampling, beside its own baseline."""
    timer = functools.partial(step_timer, model_of("0.6b"), 128, backend=backend)
    return _measure(
        {
            f"{backend} capacity 1024": timer(capacity=1024),
            f"{backend} capacity 32768": timer(capacity=32768),
            f"{backend} sampled": timer(capacity=1024, sampling=QWEN3_SAMPLING, key=jax.random.key(0)),
        }
    )


def batched(size: str, batch: int) -> Measure:
    return _measure({f"{size} {batch}x1024 pallas": step_timer(model_of(size), 1024, batch, backend="pallas")})


def prefill_timer(model: qj.Decoder, length: int, backend: str = "auto") -> Callable[[], float]:
    prompt, cache = random_prompt(model, 1, length), model.init_cache(1, length)
    empty = cache.snapshot()

    def run() -> np.ndarray:
        nonlocal cache
        logits, cache = qj.prefill(model, prompt, cache.restore(empty), backend=backend, donate=True)
        return np.asarray(logits).argmax(-1, keepdims=True)

    check_tokens(model, prompt, checked := run())
    return lambda: 1e3 * median_seconds(lambda: np.testing.assert_equal(run(), checked))


def longest_prompt() -> Measure:
    """The 0.6B with YaRN on 131,072 tokens: its time, and its peak memory beyond the weights and the cache."""
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    model = qj.random_model(qj.named_config("qwen3-0.6b").with_rope_scaling(yarn), dtype="bfloat16")
    prompt, cache = random_prompt(model, 1, 131072), model.init_cache(1, 131072)
    held = sum(leaf.nbytes for leaf in jax.tree.leaves((model, cache)))
    _, cache = qj.prefill(model, prompt[:, :4096], cache, donate=True)

    def run() -> None:
        logits, filled = qj.prefill(model, prompt, cache.truncate([0]), donate=True)
        assert np.isfinite(logits).all()
        assert filled.lengths[0] == 131072

    def measure() -> Figures:
        milliseconds = 1e3 * median_seconds(run, repeats=1)
        peak = jax.devices()[0].memory_stats()["peak_bytes_in_use"]
        return {"0.6b prefill 131072": milliseconds, "0.6b prefill 131072 extra GB": (peak - held) / 1e9}

    return measure
