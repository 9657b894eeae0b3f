"""`/v1/completions`"""

import asyncio
import codecs
import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import Any

from fastapi import Response

from qwen3_jax.serve import responses
from qwen3_jax.serve.errors import ApiError
from qwen3_jax.serve.fields import CompletionBody, listed
from qwen3_jax.serve.responses import Json
from qwen3_jax.serve.service import Service, Update
from qwen3_jax.text.results import Completion, TokenLogprob
from qwen3_jax.text.tokenizer.characters import token_bytes
from qwen3_jax.text.tokenizer.tokenizer import Tokenizer

_MOST_ECHOED = 2**20
"""Tokens, with the alternatives to them."""


async def answer(service: Service, body: CompletionBody, cleanup: contextlib.ExitStack) -> Response:
    prompts, options = listed(body.prompt), body.options()
    service.admit(body.model, len(prompts) * body.n, cleanup)
    if body.max_tokens:
        requests = await service.read(prompts, options, body.n)
        rows = [request.prompt for request in requests[:: body.n]]
    else:
        rows = await asyncio.to_thread(service.reader.encode_prompts, prompts, "prompt")
        longest = max(map(len, rows))
        service.reader.check_fits(longest, f"A prompt has {longest} tokens")
    if body.echo and (count := sum(map(len, rows)) * body.n * (1 + (body.logprobs or 0))) > _MOST_ECHOED:
        raise ApiError(400, f"echo would give {count:,} tokens and alternatives, and {_MOST_ECHOED:,} is the most.")
    scores = await _prompt_logprobs(service, rows, body)
    updates = (
        await service.generate(requests, cleanup, streamed=body.stream) if body.max_tokens else _nothing(rows, body.n)
    )
    writers = [_TextWriter(service.tokenizer) for _ in range(len(rows) * body.n)]
    results: list[Any] = [None] * len(writers)

    async def parts() -> AsyncIterator[Json]:
        for index, writer in enumerate(writers if body.echo else []):
            place = index // body.n
            yield {"index": index, "finish_reason": None} | writer.echo(prompts[place], rows[place], scores[place])
            await asyncio.sleep(0)  # A long batch must not keep other requests waiting.
        async for update in updates:
            result = results[update.choice] = update.result
            head = {"index": update.choice, "finish_reason": result.finish_reason if result else None}
            yield head | writers[update.choice].part(update.text, update.logprobs)

    head = responses.envelope("cmpl", "text_completion", service.name)
    if body.stream:
        return responses.streamed(head, parts(), results, body)
    choices: dict[int, Json] = {}
    async for part in parts():
        if (choice := choices.setdefault(part["index"], part)) is not part:
            choice |= {"text": choice["text"] + part["text"], "finish_reason": part["finish_reason"]}
            for key, values in (part["logprobs"] or {}).items():
                choice["logprobs"][key] += values
    return responses.whole(head, [choices[index] for index in range(len(writers))], results, body)


async def _prompt_logprobs(service: Service, rows: list[list[int]], body: CompletionBody) -> Sequence[Any]:
    if not body.echo or body.logprobs is None:
        return [None] * len(rows)
    return await service.score(rows, body.logprobs)


async def _nothing(rows: list[list[int]], n: int) -> AsyncIterator[Update]:
    """What a limit of 0 gives."""
    unrun: Json = {"cached_tokens": 0, "backend": "", "first_token_seconds": 0.0, "decode_seconds": 0.0}
    for index in range(len(rows) * n):
        result = Completion(text="", tokens=[], finish_reason="length", prompt_tokens=len(rows[index // n]), **unrun)
        yield Update(index, "", None, result)


class _TextWriter:
    """One choice. A token's offset is the count of characters that those before it spell."""

    def __init__(self, tokenizer: Tokenizer):
        self._tokenizer, self._offset = tokenizer, 0
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def echo(self, prompt: str | list[int], tokens: list[int], scores: list[TokenLogprob] | None) -> Json:
        known = [token for token in tokens if token < self._tokenizer.vocab_size]
        text = prompt if isinstance(prompt, str) else self._tokenizer.decode(known)
        return {"text": text, "logprobs": None if scores is None else self._table(tokens, [None, *scores])}

    def part(self, text: str, scores: list[TokenLogprob] | None) -> Json:
        return {"text": text, "logprobs": None if scores is None else self._table([s.token for s in scores], scores)}

    def _table(self, tokens: list[int], scores: Sequence[TokenLogprob | None]) -> Json:
        """A text's first token has no score."""
        spellings, offsets = [token_bytes(self._tokenizer, token) for token in tokens], []
        for spelling in spellings:
            offsets.append(self._offset)
            self._offset += len(self._utf8.decode(spelling))
        return {
            "tokens": [responses.name_of(spelling) for spelling in spellings],
            "token_logprobs": [score and responses.finite(score) for score in scores],
            "top_logprobs": [score and self._likeliest(score) for score in scores],
            "text_offset": offsets,
        }

    def _likeliest(self, score: TokenLogprob) -> dict[str, float]:
        """With the token itself. Of two that are spelled alike, the likelier stays."""
        likeliest: dict[str, float] = {}
        for each in (*score.alternatives, score):
            likeliest.setdefault(responses.name_of(token_bytes(self._tokenizer, each.token)), responses.finite(each))
        return likeliest
