"""Receiving the bodies of requests, within limits on the time and the memory that they take."""

import asyncio
import contextlib

from starlette.types import Message, Receive

from qwen3_jax.serve.errors import ApiError

MOST_BODY_BYTES = 8 * 2**20
SMALL_BODY_BYTES = 64 * 2**10
"""A body up to this size costs too little to be kept waiting, or to be refused for want of memory."""
MOST_HELD_BYTES = 128 * 2**20
"""Of all bodies together, each from its first byte to the end of its response."""
PAUSE_SECONDS, UPLOAD_SECONDS = 15, 120


class Bodies:
    def __init__(self) -> None:
        self._uploads: dict[object, bytearray] = {}
        self._finished_bytes = 0

    async def receive(self, receive: Receive, cleanup: contextlib.ExitStack) -> bytes | None:
        """None if the client hangs up first."""
        upload = object()
        self._uploads[upload] = bytearray()
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                while (message := await _next_part(receive))["type"] == "http.request":
                    body = self._extend(upload, message.get("body", b""))
                    if not message.get("more_body"):
                        self._finished_bytes += len(body)
                        cleanup.callback(self._release, len(body))
                        return bytes(body)
        except TimeoutError:
            reason = f"A body must arrive within {UPLOAD_SECONDS} seconds, and pause for {PAUSE_SECONDS} at most."
            raise ApiError(408, reason) from None
        finally:
            self._uploads.pop(upload, None)
        return None

    def _extend(self, upload: object, part: bytes) -> bytearray:
        if upload in self._uploads:
            self._uploads[upload] += part
            check_size(len(self._uploads[upload]))
            self._make_room()
        if upload not in self._uploads:
            message = f"The server holds {MOST_HELD_BYTES:,} bytes of requests, which is the most. Try again soon."
            raise ApiError(429, message, code="queue_full")
        return self._uploads[upload]

    def _make_room(self) -> None:
        """Drops the largest uploads, not the newest, so that some that never end cannot shut all others out."""
        while self._finished_bytes + sum(map(len, self._uploads.values())) > MOST_HELD_BYTES:
            large = [upload for upload, body in self._uploads.items() if len(body) > SMALL_BODY_BYTES]
            if not large:
                return
            self._uploads.pop(max(large, key=lambda upload: len(self._uploads[upload]))).clear()

    def _release(self, size: int) -> None:
        self._finished_bytes -= size


def check_size(size: int) -> None:
    if size > MOST_BODY_BYTES:
        raise ApiError(413, f"A request's body may have {MOST_BODY_BYTES:,} bytes at most. Send less at a time.")


async def _next_part(receive: Receive) -> Message:
    async with asyncio.timeout(PAUSE_SECONDS):
        return await receive()
