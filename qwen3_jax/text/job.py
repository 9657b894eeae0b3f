"""One request, run on the device a few tokens at a time and read back as text."""

import dataclasses
import functools
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from qwen3_jax import inputs
from qwen3_jax.cache import Cache, was_donated
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.generation import FinishReason, loop, prefill
from qwen3_jax.generation.rules import as_bits
from qwen3_jax.interrupts import interruptible
from qwen3_jax.text.batching import padded, prefill_progress
from qwen3_jax.text.chat.cached_prefix import CachedPrefix
from qwen3_jax.text.chat.tags import TAGS
from qwen3_jax.text.logprobs import token_logprobs
from qwen3_jax.text.request import DEFAULT_NEW_TOKENS, Request
from qwen3_jax.text.results import Completion
from qwen3_jax.text.runtime import Runtime
from qwen3_jax.text.stop_strings import StopScanner
from qwen3_jax.text.tokenizer.characters import CharacterStream
from qwen3_jax.text.tokenizer.tokenizer import Tokenizer, last_turn_start, special_tokens

# A trip to the host costs as much as several tokens on a GPU, so the device runs this long between trips: briefly when
# someone is watching the text, and otherwise only briefly enough that an interrupt is felt.
_STREAMING_SECONDS = 0.1
_BATCH_SECONDS = 0.5
_SHORT_CHUNK = 8


class _Row:
    """The text of one row of the batch."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: list[int],
        end_tokens: frozenset[int],
        request: Request,
        special_tags: Mapping[int, str],
    ):
        self.prompt = prompt
        self.tokens: list[int] = []
        self.pieces: list[str] = []
        self.finish_reason: Any = None
        self.decode_seconds = 0.0
        self._end_tokens, self._special_tags = end_tokens, special_tags
        self._characters = CharacterStream(tokenizer, prompt[-1])
        self._scanner = StopScanner(request.stops)

    def extend(self, tokens: list[int], reason: int) -> None:
        for token in tokens:
            self.tokens.append(token)
            if token in self._end_tokens:  # The device runs on past one that does not end every row.
                reason = FinishReason.STOP
                break
            if self._add(self._characters.push(token) + self._special_tags.get(token, "")):
                return
        if reason != FinishReason.RUNNING:
            if reason == FinishReason.NAN:
                raise Qwen3Error(
                    f"The logits were NaN after {len(self.tokens)} new tokens. The weights may be damaged, an edit "
                    "or logits_fn may have left no token possible, or float16 overflowed: try dtype='bfloat16'."
                )
            self._keep(self._scanner.flush())
            self.finish_reason = "stop" if reason == FinishReason.STOP else "length"

    def _add(self, text: str) -> bool:
        """Whether the text completed a stop string."""
        self._keep(self._scanner.push(text))
        if self._scanner.found:
            self.finish_reason = "stop"
        return self.finish_reason is not None

    def _keep(self, piece: str) -> None:
        if piece:
            self.pieces.append(piece)


class Job:
    """`prefix`, whose cache is donated, holds the first tokens of a single prompt.

    With `takes_snapshot`, a hybrid model adds one to `snapshots` where the reply's turn opens. Templates write an
    earlier reply otherwise than it was prompted, so the next prompt may agree with this one only up to there.
    """

    def __init__(
        self,
        runtime: Runtime,
        tokenizer: Tokenizer,
        request: Request,
        prefix: CachedPrefix | None = None,
        *,
        takes_snapshot: bool = False,
    ):
        self._runtime, self._tokenizer, self._request = runtime, tokenizer, request
        self._first_cache: Cache | None = prefix.cache if prefix else None
        self._cached = len(prefix.tokens) if prefix else 0
        self.snapshots = list(prefix.snapshots if prefix else ())
        self._takes_snapshot = takes_snapshot and runtime.model.config.delta_net is not None
        self._run: loop.Run | None = None
        self._first_token_seconds = 0.0
        # Some tokenizers mark these as special, but without them a text's thinking and calls could not be told apart.
        self._special_tags = {token: text for text, token in special_tokens(tokenizer).items() if text in TAGS}
        self.rows = [
            _Row(tokenizer, prompt, ends, request, self._special_tags)
            for prompt, ends in zip(request.prompts, request.end_tokens, strict=True)
            for _ in range(request.n)
        ]

    @property
    def cache(self) -> Cache | None:
        """The newest cache, which may be ahead of the tokens that were read. None if an interrupt lost it."""
        cache = self._run.cache if self._run else self._first_cache
        return None if cache is None or was_donated(cache) else cache

    @interruptible()
    def finish(self) -> list[Completion]:
        for _ in self._chunks(_STREAMING_SECONDS if self._request.stops else _BATCH_SECONDS):
            pass
        return self.results()

    def pieces(self) -> Iterator[str]:
        """The first row's text, as it comes."""
        row, sent = self.rows[0], 0
        for _ in self._chunks(_STREAMING_SECONDS):
            yield from row.pieces[sent:]
            sent = len(row.pieces)

    def results(self) -> list[Completion]:
        assert self._run
        scores = None
        if self._request.logprobs is not None:
            output = self._run.output
            scores = jax.device_get((output.logprobs, output.top_tokens, output.top_logprobs))
        return [
            Completion(
                text="".join(row.pieces),
                tokens=row.tokens,
                finish_reason=row.finish_reason,
                prompt_tokens=len(row.prompt),
                cached_tokens=self._cached,
                backend=self._run.choice.name,
                first_token_seconds=self._first_token_seconds,
                decode_seconds=row.decode_seconds,
                logprobs=scores and token_logprobs(self._tokenizer, row.prompt[-1], row.tokens, index, *scores),
            )
            for index, row in enumerate(self.rows)
        ]

    def _chunks(self, seconds: float) -> Iterator[None]:
        """Yields whenever the rows have grown."""
        started = time.perf_counter()
        self._start()
        self._read(self._launch(1), 0.0)
        first_read = time.perf_counter()
        self._first_token_seconds = first_read - started
        yield

        # One chunk is always launched ahead, so that the device works while its last one is turned into text.
        # On a GPU a launch returns only when its loop has ended, and it is the length of the chunks that counts.
        unread = self._launch(self._steps_for(seconds)) if self._running() else None
        while self._running():
            output, unread = unread, self._launch(self._steps_for(seconds))
            self._read(output, first_read)
            elapsed = time.perf_counter() - first_read
            self._runtime.steps_per_second[len(self.rows)] = (self._steps_read() - 1) / elapsed
            yield

    def _steps_for(self, seconds: float) -> int:
        if jax.process_count() > 1:  # Every host must launch the same programs, so no clock may decide.
            return _SHORT_CHUNK
        steps = int(self._runtime.steps_per_second.get(len(self.rows), 0) * seconds)
        if self._request.stops:  # The device runs on past a stop string; keep that waste in step with the work.
            steps = min(steps, max(_SHORT_CHUNK, self._steps_read() // 2))
        assert self._run
        return steps - steps % self._run.burst or max(1, steps)  # Whole bursts are the fastest.

    def _steps_read(self) -> int:
        return max(len(row.tokens) for row in self.rows)

    def _running(self) -> bool:
        return any(row.finish_reason is None for row in self.rows)

    def _start(self) -> None:
        runtime, request = self._runtime, self._request
        cached = self._prefill_to_snapshot() if self._takes_snapshot else self._cached
        tokens, lengths = padded([prompt[cached:] for prompt in request.prompts])
        cache_options: dict[str, Any]
        if self._first_cache is not None:
            cache_options = {
                "cache": self._first_cache,
                "earlier_tokens": np.array([request.prompts[0][:cached]], np.int32),
            }
        else:
            cache_options = runtime.cache_options(tokens.shape[1] + request.max_new_tokens, len(self.rows))
        with prefill_progress(tokens.shape[1], runtime.progress) as progress:
            self._run = loop.start(
                runtime.model,
                tokens,
                lengths,
                max_new_tokens=request.max_new_tokens,
                buffer_size=max(DEFAULT_NEW_TOKENS, 1 << (request.max_new_tokens - 1).bit_length()),
                sampling=request.sampling,
                key=request.key,
                eos_token_ids=request.eos_token_ids,
                backend=runtime.backend,
                n=request.n,
                logprobs=request.logprobs,
                logits_fn=request.logits_fn,
                progress=progress,
                donate=True,
                **cache_options,
            )
        allowed = as_bits(_known_tokens(self._tokenizer.vocab_size, runtime.model.config.vocab_size))[None]
        self._run = dataclasses.replace(self._run, rules=dataclasses.replace(self._run.rules, allowed=allowed))
        self._first_cache = None
        if inputs.traced(self._run.output.tokens):
            raise Qwen3Error("Text cannot be generated inside jax.jit. There, call qj.generate(llm.model, tokens).")

    def _prefill_to_snapshot(self) -> int:
        """Gives how many tokens the cache then holds."""
        runtime, (prompt,) = self._runtime, self._request.prompts
        point = last_turn_start(self._tokenizer, prompt)
        while point > 0 and prompt[point] in self._special_tags:
            point = last_turn_start(self._tokenizer, prompt[:point])
        if point <= self._cached:
            return self._cached
        options = runtime.cache_options(len(prompt) + self._request.max_new_tokens, 1)
        cache = self._first_cache or runtime.model.init_cache(1, **options)
        tokens = np.array([prompt[self._cached : point]], np.int32)
        with prefill_progress(tokens.shape[1], runtime.progress) as progress:
            _, cache = prefill(runtime.model, tokens, cache, backend=runtime.backend, donate=True, progress=progress)
        self._first_cache = cache
        self.snapshots.append(cache.snapshot())
        return point

    def _launch(self, steps: int) -> Sequence[jax.Array]:
        assert self._run
        self._run = loop.advance(self._runtime.model, self._run, steps)
        output = self._run.output
        return output.tokens, output.lengths, output.finish_reasons

    def _read(self, output: Sequence[jax.Array] | None, first_read: float) -> None:
        tokens, lengths, reasons = jax.device_get(output)
        elapsed = time.perf_counter() - first_read if first_read else 0.0
        for index, row in enumerate(self.rows):
            if row.finish_reason is None:
                row.decode_seconds = elapsed
                row.extend(tokens[index, len(row.tokens) : lengths[index]].tolist(), int(reasons[index]))


@functools.cache
def _known_tokens(tokenizer_size: int, model_size: int) -> np.ndarray:
    """Embeddings are padded with rows that stand for no text."""
    return np.arange(model_size) < tokenizer_size
