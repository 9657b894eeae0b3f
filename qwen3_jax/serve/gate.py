"""What each request passes before it reaches a route, and what ends it when its client hangs up."""

import asyncio
import contextlib
import dataclasses
import secrets
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from qwen3_jax.serve.errors import ApiError, error_response
from qwen3_jax.serve.metrics import Metrics

MOST_BODY_BYTES = 8 * 2**20
_HUNG_UP = 499
"""As nginx counts it."""


@dataclasses.dataclass(frozen=True)
class Gate:
    """A route leaves what it holds in `request.state.cleanup`, which is closed however the request ends."""

    app: ASGIApp
    metrics: Metrics
    api_key: str | None
    origins: Collection[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        status = _HUNG_UP

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            self._check(scope["path"], Headers(scope=scope))
            if (body := await _read_body(receive)) is not None:
                await self._run(scope, body, receive, noting)
        except ApiError as error:
            await error_response(error)(scope, receive, noting)
        except Exception:
            status = 500
            raise
        finally:
            self.metrics.statuses[status] += 1

    def _check(self, path: str, headers: Headers) -> None:
        # A browser sends some requests without asking first, so leaving out the CORS headers would not stop them.
        if "origin" in headers and headers["origin"] not in self.origins and "*" not in self.origins:
            raise ApiError(403, "Pages of this origin are not let in. Start the server with --allow-origin.")
        if self.api_key is not None and path.startswith("/v1"):
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(given.encode("latin-1"), self.api_key.encode()):
                raise ApiError(401, "Send the server's key, as Authorization: Bearer KEY.", code="invalid_api_key")
        _check_size(int(headers.get("content-length", 0)))

    async def _run(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        replayed: asyncio.Queue[Message] = asyncio.Queue()
        replayed.put_nowait({"type": "http.request", "body": body})
        is_answered = False

        async def sending(message: Message) -> None:
            nonlocal is_answered
            is_answered = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        with contextlib.ExitStack() as cleanup:
            scope.setdefault("state", {})["cleanup"] = cleanup
            # After the body, all that can be received is that the connection has closed, or the answer has ended.
            route, closed = (
                asyncio.ensure_future(self.app(scope, replayed.get, sending)),
                asyncio.ensure_future(receive()),
            )
            cleanup.callback(route.cancel)
            cleanup.callback(closed.cancel)
            await asyncio.wait([route, closed], return_when=asyncio.FIRST_COMPLETED)
            if route.done() or is_answered:
                await route


async def _read_body(receive: Receive) -> bytes | None:
    """None if the client hangs up first."""
    body = bytearray()
    while (message := await receive())["type"] == "http.request":
        body += message.get("body", b"")
        _check_size(len(body))
        if not message.get("more_body"):
            return bytes(body)
    return None


def _check_size(size: int) -> None:
    if size > MOST_BODY_BYTES:
        raise ApiError(413, f"A request's body may have {MOST_BODY_BYTES:,} bytes at most. Send less at a time.")
