"""`/v1/chat/completions`"""

import functools
from collections.abc import AsyncIterator

from fastapi import Response

from qwen3_jax.serve.http import sending
from qwen3_jax.serve.openai import envelopes
from qwen3_jax.serve.openai.fields import ChatBody
from qwen3_jax.serve.openai.shapes import THINKING_KEYS, chat_completion, reply_logprobs, reply_usage, tool_call
from qwen3_jax.serve.openai.streams import streamed
from qwen3_jax.serve.service.replies import Began, Event, Finished, Grew, LiveReply, Part
from qwen3_jax.serve.service.service import Exchange, Service
from qwen3_jax.serve.service.time_slices import Json


async def answer(service: Service, body: ChatBody, exchange: Exchange) -> Response:
    replies, events = await service.reply(exchange, body, body.conversation, body.n)
    model = body.model or service.name
    if body.stream:
        head, usage = (
            envelopes.envelope("chatcmpl", "chat.completion.chunk", model),
            functools.partial(reply_usage, replies),
        )
        return streamed(service.pacer, head, _deltas(replies, events), usage, body)
    async for _ in events:
        pass
    return await sending.whole(service.pacer, chat_completion(replies, model))


async def _deltas(replies: list[LiveReply], events: AsyncIterator[tuple[LiveReply, Event]]) -> AsyncIterator[Json]:
    def choice(reply: LiveReply, delta: Json, **others: object) -> Json:
        return {"index": reply.choice, "delta": delta, "logprobs": None, "finish_reason": None} | others

    for reply in replies:
        yield choice(reply, {"role": "assistant", "content": ""})
    calls, is_first = [-1] * len(replies), False
    async for reply, event in events:
        match event:
            case Began(Part(kind="call")):
                calls[reply.choice] += 1
            case Grew(Part(kind="call") as part, text):
                call = tool_call(part, text) if is_first else {"function": {"arguments": text}}
                yield choice(reply, {"tool_calls": [{"index": calls[reply.choice]} | call]})
            case Grew(Part(kind="thinking"), text):
                yield choice(reply, dict.fromkeys(THINKING_KEYS, text))
            case Grew(_, text, tokens):
                yield choice(reply, {"content": text}, logprobs=reply_logprobs(reply, tokens))
            case Finished(reason):
                yield choice(reply, {}, finish_reason=reason)
        is_first = isinstance(event, Began)
