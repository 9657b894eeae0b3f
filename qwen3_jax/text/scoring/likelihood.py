"""Log-probabilities of given texts."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import jax
import numpy as np

from pallas_kernels.common.device import profile
from pallas_kernels.gpu.tiles import round_up
from qwen3_jax import generation, sharding
from qwen3_jax.errors import ContextLengthError, Qwen3Error
from qwen3_jax.generation.scoring import logprobs_of
from qwen3_jax.inputs import whole_number
from qwen3_jax.interrupts import interruptible
from qwen3_jax.model import Decoder
from qwen3_jax.text.batching import padded, prefill_progress
from qwen3_jax.text.options.keywords import ScoreOptions, checked_options
from qwen3_jax.text.request import Prompt, RequestParser, as_batch
from qwen3_jax.text.results.logprobs import predictions, token_logprobs
from qwen3_jax.text.results.types import Score, TokenLogprob
from qwen3_jax.text.runtime import Runtime
from qwen3_jax.text.scoring.packing import last_residuals

# Each row of a batch has its own copy of the prompt's cache, so a batch is limited by the slots it takes.
_BATCH_SLOTS = 8192
_BATCH_ROWS = 32

Pair = tuple[Prompt, str | Sequence[int]]
"""A context, and a text or token ids to follow it."""
Arrays = Sequence[np.ndarray]
"""For each token its log-probability, the likeliest tokens in its place (at least one), and theirs."""


def score_continuations(
    runtime: Runtime, parser: RequestParser, prompt: Prompt, continuations: Sequence[str], options: ScoreOptions
) -> list[Score]:
    given: Any = checked_options(options, ScoreOptions)
    if as_batch(prompt)[1]:
        raise Qwen3Error("score takes one prompt, got a batch. Call it once for each.")
    if not isinstance(continuations, list | tuple) or not all(isinstance(text, str) for text in continuations):
        raise Qwen3Error(f"continuations must be a list of strings, got {continuations!r:.80}.")
    context = parser.encode_prompt(prompt, "prompt", given)
    rows = [
        parser.encode(text, f"continuations[{i}]", add_special_tokens=False) for i, text in enumerate(continuations)
    ]
    if not rows:
        return []
    longest = max(map(len, rows))
    total = len(context) + longest
    parser.check_fits(total, f"The prompt's {len(context)} tokens plus a continuation's {longest} make {total}")

    cache = runtime.model.init_cache(batch=1, **runtime.cache_options(total, _BATCH_ROWS))
    if len(context) > 1:
        with prefill_progress(len(context), runtime.options.progress) as progress:
            tokens = np.array([context[:-1]], np.int32)
            _, cache = generation.prefill(
                runtime.model, tokens, cache, backend=runtime.options.backend, donate=True, progress=progress
            )

    scores, alternatives = [], _alternatives(runtime, given)
    size = max(1, min(_BATCH_ROWS, _BATCH_SLOTS // cache.capacity))
    for first in range(0, len(rows), size):
        group = rows[first : first + size]
        tokens, lengths = padded([context[-1:] + row for row in group])
        cache_rows = cache.repeat(len(group))
        with prefill_progress(tokens.shape[1], runtime.options.progress) as progress:
            found = _read(runtime, tokens, lengths, alternatives, cache=cache_rows, donate=True, progress=progress)
        for index, row in enumerate(group):
            own = [array[index, : len(row)] for array in found]
            scores.append(_score(parser, continuations[first + index], context[-1:] + row, own, alternatives))
    return scores


def score_pairs(runtime: Runtime, parser: RequestParser, pairs: Sequence[Pair], options: ScoreOptions) -> list[Score]:
    given: Any = checked_options(options, ScoreOptions)
    if isinstance(pairs, str) or not isinstance(pairs, Iterable):
        raise Qwen3Error(f"pairs must be a list of (context, continuation), got {pairs!r:.80}.")
    pairs, alternatives = list(pairs), _alternatives(runtime, given)
    encoded = [_encode_pair(runtime, parser, pair, f"pairs[{index}]", given) for index, pair in enumerate(pairs)]
    # No last token is read, so one pass serves all single tokens after a context.
    sharers: dict[tuple[int, ...], list[int]] = {}
    for index, (context, continuation) in enumerate(encoded):
        sharers.setdefault((*context, *continuation[:-1]), []).append(index)
    texts, scores = list(sharers), {}
    for row in residuals_with_progress(runtime, texts):
        tails = {i: x[-len(encoded[i][1]) :] for text, x in row.items() for i in sharers[texts[text]]}
        targets = np.concatenate([encoded[i][1] for i in tails], dtype=np.int32)
        found = _predict(runtime.model, np.concatenate([*tails.values()]), targets, alternatives)
        ends = np.cumsum([len(tail) for tail in tails.values()])
        for index, *own in zip(tails, *(np.split(array, ends) for array in found), strict=False):
            context, continuation = encoded[index]
            text = own_text if isinstance(own_text := pairs[index][1], str) else parser.tokenizer.decode(continuation)
            scores[index] = _score(parser, text, context[-1:] + continuation, own, alternatives)
    return [scores[index] for index in range(len(pairs))]


def score_tokens(
    runtime: Runtime, parser: RequestParser, rows: Sequence[list[int]], alternatives: int
) -> list[list[TokenLogprob]]:
    """Every token of each row but its first."""
    for index, tokens in enumerate(rows):
        check_readable(runtime, tokens, f"texts[{index}]")
    scored: list[list[TokenLogprob]] = [[] for _ in rows]
    for row in residuals_with_progress(runtime, rows):
        for index in (index for index in row if len(rows[index]) > 1):
            found = _predict(runtime.model, row[index][:-1], np.array(rows[index][1:], np.int32), alternatives)
            scored[index] = _score(parser, "", rows[index], found, alternatives).logprobs
    return scored


def score_text(runtime: Runtime, parser: RequestParser, text: str, context: int | None) -> Score:
    tokens = parser.tokenizer.encode(text)
    if len(tokens) < 2:
        raise Qwen3Error(f"text has {len(tokens)} tokens, and the first is not predicted. Give a longer text.")
    context = whole_number("context", (parser.context or len(tokens)) if context is None else context, least=2)
    parser.check_fits(context, f"context is {context}")
    return _score(parser, text, tokens, text_logprobs(runtime, tokens, context), 0)


def text_logprobs(runtime: Runtime, tokens: Sequence[int], segment: int) -> Arrays:
    """For every token but the first. The text is cut into segments that share one token, each read from scratch."""
    parts: list[Arrays] = []
    with prefill_progress(len(tokens), runtime.options.progress) as progress:

        def report(done: int, _: int) -> None:
            if progress:
                progress(len(parts) * (segment - 1) + done, len(tokens) - 1)

        for start in range(0, len(tokens) - 1, segment - 1):
            row = np.array([tokens[start : start + segment]], np.int32)
            options = runtime.cache_options(min(segment, len(tokens)), 1)
            parts.append(_read(runtime, row, None, 0, progress=report, **options))
    return [np.concatenate(arrays, axis=1)[0] for arrays in zip(*parts, strict=True)]


def _alternatives(runtime: Runtime, given: dict[str, Any]) -> int:
    return whole_number("logprobs", given.get("logprobs", 0), least=0, most=runtime.model.config.vocab_size)


def _encode_pair(
    runtime: Runtime, parser: RequestParser, pair: Any, name: str, given: Any
) -> tuple[list[int], list[int]]:
    is_pair = isinstance(pair, list | tuple) and len(pair) == 2 and isinstance(pair[1], str | list | tuple | np.ndarray)
    if not is_pair or not isinstance(pair[0], Sequence | np.ndarray) or as_batch(pair[0])[1]:
        raise Qwen3Error(
            f"{name} must be a context (a str, messages or a list of ids) and a str or ids to follow it, "
            f"got {pair!r:.80}."
        )
    context = parser.encode_prompt(cast(Prompt, pair[0]), f"the context of {name}", given)
    after = f"the continuation of {name}"
    is_text = isinstance(pair[1], str)
    continuation = parser.encode(pair[1], after, add_special_tokens=False) if is_text else parser.ids(pair[1], after)
    if (largest := max(continuation, default=0)) >= parser.tokenizer.vocab_size:
        raise Qwen3Error(f"{name} goes on with the id {largest}, which stands for no text. Use the tokenizer's ids.")
    check_readable(runtime, context + continuation, name)
    return context, continuation


def check_readable(runtime: Runtime, tokens: list[int], name: str) -> None:
    """With no cache there is no window, so the model's context is the limit."""
    config = runtime.model.config
    if len(tokens) > config.max_context:
        raise ContextLengthError(
            f"{name} has {len(tokens)} tokens, but the model's context is {config.max_context}. Use less."
        )
    if max(tokens) >= config.vocab_size:
        raise Qwen3Error(f"{name} has the token {max(tokens)}, but the model knows only {config.vocab_size}.")


def _read(
    runtime: Runtime, tokens: np.ndarray, lengths: np.ndarray | None, alternatives: int, **options: Any
) -> Arrays:
    """Through a cache."""
    count = max(alternatives, 1)
    scores = generation.score(
        runtime.model, tokens, lengths, logprobs=count, backend=runtime.options.backend, **options
    )
    logprobs, top_tokens, top_logprobs = jax.device_get((scores.logprobs, scores.top_tokens, scores.top_logprobs))
    return refuse_nan(logprobs), top_tokens, top_logprobs


def residuals_with_progress(runtime: Runtime, texts: Sequence[Sequence[int]]) -> Iterator[dict[int, np.ndarray]]:
    total, done = sum(map(len, texts)), 0
    with prefill_progress(total, runtime.options.progress) as progress:
        for row in last_residuals(runtime.model, texts):
            yield row
            if progress:
                progress(done := done + sum(map(len, row.values())), total)


def _predict(model: Decoder, x: np.ndarray, targets: np.ndarray, alternatives: int) -> Arrays:
    run = functools.partial(_logprobs, model, alternatives=max(alternatives, 1))
    logprobs, top_tokens, top_logprobs = in_blocks(run, x, targets)
    return refuse_nan(logprobs), top_tokens, top_logprobs


@interruptible()
def in_blocks(run: Callable[..., Any], *arrays: np.ndarray) -> Any:
    """`run` on rows of the arrays, always as many at a time, so that it compiles once."""
    rows, block = len(arrays[0]), profile().scored_tokens
    filled = np.arange(round_up(rows, block)).clip(max=rows - 1).reshape(-1, block)
    results = jax.device_get([run(*(array[indices] for array in arrays)) for indices in filled])
    return jax.tree.map(lambda *blocks: np.concatenate(blocks)[:rows], *results)


@jax.jit(static_argnames="alternatives")
@sharding.on_mesh
def _logprobs(model: Decoder, x: jax.Array, targets: jax.Array, alternatives: int) -> Any:
    return logprobs_of(targets, model.unembed(x), alternatives)


def _score(parser: RequestParser, text: str, tokens: list[int], found: Arrays, alternatives: int) -> Score:
    """The first of `tokens` is only context."""
    (previous, *scored), (logprobs, top_tokens, top_logprobs) = tokens, found
    predicted = predictions(logprobs, top_tokens, top_logprobs, alternatives)
    each = token_logprobs(parser.tokenizer, previous, scored, predicted)
    total, greedy = sum(token.logprob for token in each), top_tokens[:, 0].tolist() == scored
    return Score(text=text, logprob=total, tokens=scored, logprobs=each, greedy=greedy)


def refuse_nan(values: np.ndarray, name: str = "logits") -> np.ndarray:
    if np.isnan(values).any():
        raise Qwen3Error(f"The {name} were NaN. The weights may be damaged, or float16 overflowed: try bfloat16.")
    return values
