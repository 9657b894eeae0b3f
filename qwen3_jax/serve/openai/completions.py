"""`/v1/completions`"""

import asyncio
import functools
import itertools
from collections.abc import AsyncIterator, Sequence
from typing import Any

from fastapi import Response

from qwen3_jax.serve.errors import ApiError
from qwen3_jax.serve.http import sending
from qwen3_jax.serve.openai import envelopes
from qwen3_jax.serve.openai.fields import CompletionBody, listed
from qwen3_jax.serve.openai.shapes import text_choice, text_envelope
from qwen3_jax.serve.openai.streams import streamed
from qwen3_jax.serve.service.logprobs import TextTables
from qwen3_jax.serve.service.service import Exchange, Service, Update
from qwen3_jax.serve.service.time_slices import Json
from qwen3_jax.text.results.types import Completion
from qwen3_jax.text.tokenizer.tokenizer import Tokenizer

_MOST_ECHOED = 2**20
"""Tokens, with the alternatives to them."""


async def answer(service: Service, body: CompletionBody, exchange: Exchange) -> Response:
    prompts = listed(body.prompt)
    adapter = service.admit(body.model, len(prompts) * body.n, exchange)
    parser = service.parser.for_adapter(adapter)
    if body.max_tokens:
        requests = await service.parse(exchange, body, prompts, body.n)
        rows = [request.prompt for request in requests[:: body.n]]
    else:
        rows = await service.prepare(exchange, parser.encode_prompts, prompts, "prompt")
        longest = max(map(len, rows))
        parser.check_fits(longest, f"A prompt has {longest} tokens")
    if body.echo and (count := sum(map(len, rows)) * body.n * (1 + (body.logprobs or 0))) > _MOST_ECHOED:
        raise ApiError(400, f"echo would give {count:,} tokens and alternatives, and {_MOST_ECHOED:,} is the most.")
    echoes = await _echoes(service, exchange, body, rows, adapter) if body.echo else []
    updates = await service.generate(exchange, requests, body) if body.max_tokens else _nothing(rows, body.n)
    tables = [TextTables(parser.tokenizer) for _ in range(len(rows) * body.n)]
    results: list[Any] = [None] * len(tables)

    async def parts() -> AsyncIterator[Update]:
        for index in range(len(echoes) * body.n):
            yield echoes[index // body.n]._replace(choice=index)
            await asyncio.sleep(0)  # A large batch must not keep other requests waiting.
        async for update in updates:
            results[update.choice] = update.result
            yield update

    def choice(part: Update) -> Json:
        return text_choice(part.choice, part.pieces, part.logprobs, part.result, tables[part.choice])

    head = text_envelope(adapter or service.name)
    usage = functools.partial(envelopes.usage, results, body.n)
    if body.stream:
        return streamed(service.pacer, head, (choice(part) async for part in parts()), usage, body)
    gathered: list[list[Update]] = [[] for _ in tables]
    async for part in parts():
        gathered[part.choice].append(part)
    choices = [choice(_joined(own)) for own in gathered]
    return await sending.whole(service.pacer, head | {"choices": choices, "usage": usage()})


async def _echoes(
    service: Service, exchange: Exchange, body: CompletionBody, rows: list[list[int]], adapter: str | None
) -> list[Update]:
    """Each prompt, as the first part of its texts."""
    texts = await service.prepare(
        exchange, _spelled, service.parser.for_adapter(adapter).tokenizer, listed(body.prompt)
    )
    if body.logprobs is None:
        return [Update(0, [(text, 0)], None, None) for text in texts]
    scores = await service.score(rows, body.logprobs, adapter)
    scored = [[(row[0], None), *own] for row, own in zip(rows, scores, strict=True)]
    return [Update(0, [(text, 0)], own, None) for text, own in zip(texts, scored, strict=True)]


def _spelled(tokenizer: Tokenizer, prompts: Sequence[str | list[int]]) -> list[str]:
    return [
        prompt
        if isinstance(prompt, str)
        else tokenizer.decode([each for each in prompt if each < tokenizer.vocab_size])
        for prompt in prompts
    ]


def _joined(parts: Sequence[Update]) -> Update:
    scored = [part.logprobs for part in parts if part.logprobs is not None]
    logprobs = list(itertools.chain(*scored)) if scored else None
    return parts[-1]._replace(pieces=[piece for part in parts for piece in part.pieces], logprobs=logprobs)


async def _nothing(rows: list[list[int]], n: int) -> AsyncIterator[Update]:
    """What a limit of 0 gives."""
    unrun: Json = {"cached_tokens": 0, "backend": "", "first_token_seconds": 0.0, "decode_seconds": 0.0}
    for index in range(len(rows) * n):
        result = Completion(text="", tokens=[], finish_reason="length", prompt_tokens=len(rows[index // n]), **unrun)
        yield Update(index, [], None, result)
