"""Log-probabilities of given texts."""

from collections.abc import Sequence
from typing import Any, TypedDict

import jax
import numpy as np

from qwen3_jax import generation
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.text.batching import padded, prefill_progress
from qwen3_jax.text.logprobs import token_logprobs
from qwen3_jax.text.options import checked_options
from qwen3_jax.text.request import Prompt, RequestReader, as_batch
from qwen3_jax.text.results import Score
from qwen3_jax.text.runtime import Runtime
from qwen3_jax.text.tokenizer.messages import Tool

# Each row of a batch has its own copy of the prompt's cache, so a batch is limited by the slots it takes.
_BATCH_SLOTS = 8192
_BATCH_ROWS = 32


class ScoreOptions(TypedDict, total=False):
    logprobs: int | None
    enable_thinking: bool | None
    tools: Sequence[Tool] | None


def score_continuations(
    runtime: Runtime, reader: RequestReader, prompt: Prompt, continuations: Sequence[str], options: ScoreOptions
) -> list[Score]:
    given: Any = checked_options(options, ScoreOptions)
    if as_batch(prompt)[1]:
        raise Qwen3Error("score takes one prompt, got a batch. Call it once for each.")
    if not isinstance(continuations, list | tuple) or not all(isinstance(text, str) for text in continuations):
        raise Qwen3Error(f"continuations must be a list of strings, got {continuations!r:.80}.")
    context = reader.encode_prompt(prompt, "prompt", given)
    rows = [
        reader.encode(text, f"continuations[{i}]", add_special_tokens=False) for i, text in enumerate(continuations)
    ]
    if not rows:
        return []
    longest = max(map(len, rows))
    total = len(context) + longest
    reader.check_fits(total, f"The prompt's {len(context)} tokens plus a continuation's {longest} make {total}")

    cache = runtime.model.init_cache(batch=1, **runtime.cache_options(total, _BATCH_ROWS))
    if len(context) > 1:
        with prefill_progress(len(context), runtime.progress) as progress:
            tokens = np.array([context[:-1]], np.int32)
            _, cache = generation.prefill(
                runtime.model, tokens, cache, backend=runtime.backend, donate=True, progress=progress
            )

    scores = []
    size = max(1, min(_BATCH_ROWS, _BATCH_SLOTS // cache.capacity))
    for first in range(0, len(rows), size):
        group = rows[first : first + size]
        tokens, lengths = padded([context[-1:] + row for row in group])
        arrays = _score(runtime, tokens, lengths, cache=cache.repeat(len(group)), logprobs=given.get("logprobs", 0))
        for index, row in enumerate(group):
            each = token_logprobs(reader.tokenizer, context[-1], row, index, *arrays)
            logprob = sum(token.logprob for token in each)
            scores.append(Score(text=continuations[first + index], logprob=logprob, tokens=row, logprobs=each))
    return scores


def text_logprobs(runtime: Runtime, tokens: Sequence[int], segment: int) -> np.ndarray:
    """For every token but the first. The text is cut into segments that share one token, each read from scratch."""
    parts: list[np.ndarray] = []
    with prefill_progress(len(tokens), runtime.progress) as progress:

        def report(done: int, _: int) -> None:
            if progress:
                progress(len(parts) * (segment - 1) + done, len(tokens) - 1)

        for start in range(0, len(tokens) - 1, segment - 1):
            row = np.array([tokens[start : start + segment]], np.int32)
            options = runtime.cache_options(min(segment, len(tokens)), 1)
            scores = generation.score(runtime.model, row, backend=runtime.backend, progress=report, **options)
            parts.append(_refuse_nan(np.asarray(scores.logprobs))[0])
    return np.concatenate(parts)


def _score(runtime: Runtime, tokens: np.ndarray, lengths: np.ndarray, **options: Any) -> tuple[Any, Any, Any]:
    with prefill_progress(tokens.shape[1], runtime.progress) as progress:
        scores = generation.score(
            runtime.model, tokens, lengths, backend=runtime.backend, donate=True, progress=progress, **options
        )
    logprobs, top_tokens, top_logprobs = jax.device_get((scores.logprobs, scores.top_tokens, scores.top_logprobs))
    return _refuse_nan(logprobs), top_tokens, top_logprobs


def _refuse_nan(logprobs: np.ndarray) -> np.ndarray:
    if np.isnan(logprobs).any():
        raise Qwen3Error("The logits were NaN. The weights may be damaged, or float16 overflowed: try bfloat16.")
    return logprobs
