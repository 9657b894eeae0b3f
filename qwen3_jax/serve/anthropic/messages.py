"""`/v1/messages` and its `count_tokens`"""

import json
import secrets
from collections.abc import AsyncIterator

from fastapi import Response

from qwen3_jax.serve.anthropic.fields import MessagesBody
from qwen3_jax.serve.errors import ApiError
from qwen3_jax.serve.http import sending
from qwen3_jax.serve.service.replies import Began, Ended, Event, Finished, Grew, LiveReply, Part
from qwen3_jax.serve.service.service import Exchange, Service
from qwen3_jax.serve.service.time_slices import Json

_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}
_ERROR_TYPES |= {413: "request_too_large", 429: "rate_limit_error", 500: "api_error", 503: "overloaded_error"}


async def answer(service: Service, body: MessagesBody, exchange: Exchange) -> Response:
    (reply,), events = await service.reply(exchange, body, body.conversation)
    head = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant"}
    head["model"] = body.model or service.name
    if body.stream:
        return sending.streamed(service.pacer, _events(head, reply, events), error_body)
    async for _ in events:
        pass
    content = [_block(part, is_whole=True) for part in reply.parts]
    return await sending.whole(service.pacer, head | {"content": content, "usage": _usage(reply)} | _ending(reply))


async def count_tokens(service: Service, body: MessagesBody, exchange: Exchange) -> Response:
    return sending.json_response({"input_tokens": len(await service.tokenize(exchange, body, body.conversation))})


def error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


async def _events(head: Json, reply: LiveReply, events: AsyncIterator[tuple[LiveReply, Event]]) -> AsyncIterator[Json]:
    def of_block(step: str, part: Part, **fields: object) -> Json:
        return {"type": f"content_block_{step}", "index": part.index, **fields}

    empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(reply, has_ended=False)}
    yield {"type": "message_start", "message": head | empty}
    async for _, event in events:
        match event:
            case Began(part):
                yield of_block("start", part, content_block=_block(part, is_whole=False))
            case Grew(part, text):
                kind, key = _DELTAS[part.kind]
                yield of_block("delta", part, delta={"type": kind, key: text})
            case Ended(part):
                if part.kind == "thinking":
                    yield of_block("delta", part, delta={"type": "signature_delta", "signature": part.id})
                yield of_block("stop", part)
            case Finished():
                yield {"type": "message_delta", "delta": _ending(reply), "usage": _usage(reply)}
                yield {"type": "message_stop"}


def _block(part: Part, *, is_whole: bool) -> Json:
    text = part.text if is_whole else ""
    if part.kind == "call":  # Of one that was cut off, no arguments are given, as they would look complete.
        arguments = json.loads(text) if is_whole and not part.is_cut else {}
        return {"type": "tool_use", "id": f"toolu_{part.id}", "name": part.tool, "input": arguments}
    if part.kind == "thinking":  # Nothing checks a signature, but clients send back only thinking that has one.
        return {"type": "thinking", "thinking": text, "signature": part.id if is_whole else ""}
    return {"type": "text", "text": text}


def _ending(reply: LiveReply) -> Json:
    stop = reply.sequence.stop_string if reply.reason == "stop" else None
    return {"stop_reason": "stop_sequence" if stop else _STOP_REASONS[reply.reason], "stop_sequence": stop}


def _usage(reply: LiveReply, *, has_ended: bool = True) -> Json:
    """Here the input's count leaves out what was cached."""
    cached = reply.sequence.cached_tokens or 0
    return {
        "input_tokens": len(reply.sequence.prompt) - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": len(reply.result.tokens) if has_ended else 0,
    }
