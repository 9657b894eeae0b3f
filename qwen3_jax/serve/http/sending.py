"""Sending a response: whole, or as server-sent events."""

import asyncio
import itertools
import json
import time
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

from fastapi import Response
from fastapi.responses import StreamingResponse
from starlette.types import Message, Send

from qwen3_jax.serve.errors import LOG, ApiError, as_api_error
from qwen3_jax.serve.service import time_slices
from qwen3_jax.serve.service.time_slices import Json, Pacer, json_pieces


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, since a message may quote a request's half of a surrogate pair, which UTF-8 cannot hold."""
    return Response(json.dumps(body), status, headers, media_type="application/json")


async def whole(pacer: Pacer, fields: Json) -> Response:
    """One that takes long to write is sent as it is written, so it is never in memory at once."""
    chunks = pacer.chunks(json_pieces(fields))
    first, second = await anext(chunks), await anext(chunks, None)
    if second is None:
        return Response(first, media_type="application/json")

    async def all_chunks() -> AsyncIterator[str]:
        yield first + second
        async for chunk in chunks:
            yield chunk

    return StreamingResponse(all_chunks(), media_type="application/json")


def streamed(pacer: Pacer, events: AsyncIterator[Json], failure: Callable[[ApiError], Json], end: str = "") -> Response:
    """An event that has a `type` is named by it. A fault becomes the last event, as the status has been sent."""

    async def until_a_fault() -> AsyncIterator[Json]:
        try:
            async for event in events:
                yield event
        except Exception as error:
            if (known := as_api_error(error)).status >= 500:
                LOG.exception("A stream failed")
            yield failure(known)

    async def chunks() -> AsyncIterator[str]:
        async for event in until_a_fault():
            head = f"event: {event['type']}\ndata: " if "type" in event else "data: "
            async for chunk in pacer.chunks(itertools.chain([head], json_pieces(event), ["\n\n"])):
                yield chunk
        if end:
            yield f"data: {end}\n\n"

    return _EventStream(chunks(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})


class _EventStream(StreamingResponse):
    """Fills a long silence with comments, which clients skip, so that they and their proxies do not give up."""

    async def stream_response(self, send: Send) -> None:
        silent_since: float | None = None
        """None within an event, and outside the body."""

        async def noting(message: Message) -> None:
            nonlocal silent_since
            silent_since = None
            await send(message)
            if message.get("body", b"\n\n").endswith(b"\n\n"):
                silent_since = time.monotonic()

        async def keep_alive() -> None:
            while True:
                await asyncio.sleep(half := time_slices.SILENT_SECONDS / 2)
                if silent_since is not None and time.monotonic() - silent_since >= half:
                    await send({"type": "http.response.body", "body": b": keep-alive\n\n", "more_body": True})

        comments = asyncio.create_task(keep_alive())
        try:
            await super().stream_response(noting)
        finally:
            comments.cancel()
