"""`qwen3-jax bench` without a draft: prefill and decoding from a random prompt."""

import statistics
import time
from typing import Any, NamedTuple

import jax
import numpy as np

from qwen3_jax.cli import terminal
from qwen3_jax.cli.flags import ModelFlags
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.generation import loop
from qwen3_jax.interrupts import interruptible
from qwen3_jax.memory import require_memory
from qwen3_jax.model import Decoder
from qwen3_jax.model.footprint import step_weight_bytes, storage
from qwen3_jax.model.parameters.paths import by_path, narrow_matrices, tree_bytes
from qwen3_jax.text.runtime import Runtime
from qwen3_jax.weights import random_model


class _Timing(NamedTuple):
    first_token_seconds: float
    decode_seconds: float
    tokens: np.ndarray
    backend: str
    slot_bytes: int


def bench_steps(
    source: ModelFlags, prompt_tokens: int, new_tokens: int, batch: int, *, repeats: int, as_json: bool
) -> None:
    shape = source.named_shape()
    unloaded = None if shape else source.open()
    runtime = unloaded.runtime if unloaded else shape
    assert runtime
    config = runtime.model.config
    if runtime.options.window is None and prompt_tokens + new_tokens > config.max_context:
        raise Qwen3Error(
            f"--prompt-tokens plus --new-tokens is {prompt_tokens + new_tokens}, but the model's context is "
            f"{config.max_context} tokens. Use fewer."
        )
    require_memory("a prompt of --batch times --prompt-tokens", 4 * batch * prompt_tokens)
    if unloaded:
        runtime = unloaded.load_runtime()
    else:
        runtime = runtime.with_model(_random_like(runtime.model, source.options.quantize))
    jax.block_until_ready(runtime.model)

    tokens = np.random.default_rng(0).integers(config.vocab_size, size=(batch, prompt_tokens), dtype=np.int32)
    cold, *runs = (_time(runtime, tokens, new_tokens) for _ in range(1 + repeats))
    if not all(np.array_equal(run.tokens, cold.tokens) for run in runs):
        raise Qwen3Error("The runs gave different tokens for one prompt, so their times mean nothing.")

    first_token = statistics.median(run.first_token_seconds for run in runs)
    step = statistics.median(run.decode_seconds for run in runs) / (new_tokens - 1)
    figures = {
        "model": source.model + (" (random weights)" if shape else ""),
        "device": jax.devices()[0].device_kind,
        "dtype": str(runtime.model.dtype),
        "weights": storage(by_path(runtime.model.params)),
        "backend": cold.backend,
        "batch": batch,
        "prompt_tokens": prompt_tokens,
        "new_tokens": new_tokens,
        "compile_seconds": max(0.0, cold.first_token_seconds - first_token),
        "first_token_ms": first_token * 1e3,
        "prefill_tokens_per_second": batch * prompt_tokens / first_token,
        "decode_ms_per_step": step * 1e3,
        "decode_tokens_per_second": batch / step,
        "decode_gigabytes_per_second": _step_bytes(runtime, cold, prompt_tokens + new_tokens // 2) / step / 1e9,
    }
    if as_json:
        terminal.show_json(figures)
    else:
        terminal.show_table({name: line.format(**figures) for name, line in _REPORT.items()})


_REPORT = {
    "model": "{model}, {weights}",
    "device": "{device}, back end {backend}",
    "work": "batch {batch}, {prompt_tokens} prompt tokens, {new_tokens} new",
    "compile": "{compile_seconds:.1f} s",
    "prefill": "{first_token_ms:,.1f} ms to the first token, {prefill_tokens_per_second:,.0f} tokens/s",
    "decode": "{decode_ms_per_step:,.3f} ms per step, {decode_tokens_per_second:,.1f} tokens/s, "
    "{decode_gigabytes_per_second:,.1f} GB/s of weights and cache",
}


@interruptible()
def _random_like(shape: Decoder, quantize: str | None) -> Decoder:
    """Made in its narrowest type, since a CPU's default keeps the matrices in 16 bits."""
    dtype = next((matrix.dtype for matrix in narrow_matrices(shape.params).values()), shape.dtype)
    model = random_model(shape.config, dtype=dtype, quantize=quantize, mesh=shape.mesh)
    return jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), model, shape)


def _time(runtime: Runtime, prompt: np.ndarray, new_tokens: int) -> _Timing:
    model, (batch, prompt_tokens) = runtime.model, prompt.shape
    options: Any = runtime.cache_options(prompt_tokens + new_tokens, batch)
    started = time.perf_counter()
    run = loop.start(model, prompt, None, max_new_tokens=new_tokens, backend=runtime.options.backend, **options)
    run = loop.advance(model, run, 1)
    jax.block_until_ready(run.output)
    first_token = time.perf_counter()
    run = loop.advance(model, run, new_tokens - 1)
    tokens, lengths = jax.device_get((run.output.tokens, run.output.lengths))
    ended = time.perf_counter()
    if (lengths != new_tokens).any():
        raise Qwen3Error(f"The logits were NaN after {lengths.min()} tokens. With float16, try bfloat16.")
    slot_bytes = tree_bytes(run.cache.kv) // run.cache.capacity
    return _Timing(first_token - started, ended - first_token, tokens, run.backend.name, slot_bytes)


def _step_bytes(runtime: Runtime, timing: _Timing, context: int) -> int:
    """What one step must read of weights, keys and values."""
    slots = context if runtime.options.window is None else min(context, runtime.options.window + runtime.keep_first)
    return step_weight_bytes(runtime.model, len(timing.tokens)) + slots * timing.slot_bytes
