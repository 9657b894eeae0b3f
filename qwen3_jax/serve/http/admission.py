"""What each request passes before it reaches a route, and what ends it when its client hangs up."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from qwen3_jax.serve.errors import ApiError
from qwen3_jax.serve.http.access import Access
from qwen3_jax.serve.http.bodies import SMALL_BODY_BYTES, Bodies, check_size
from qwen3_jax.serve.http.json_limits import check_body
from qwen3_jax.serve.service.service import Exchange, Service

_HUNG_UP = 499
"""As nginx counts it."""


@dataclasses.dataclass(frozen=True)
class Gate:
    """A route finds its `Exchange` in `request.state`."""

    app: ASGIApp
    service: Service
    access: Access
    refusal: Callable[[Scope, Exception], Response]
    bodies: Bodies = dataclasses.field(default_factory=Bodies)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        status = _HUNG_UP

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            headers = Headers(scope=scope)
            self.access.check(scope["path"], headers)
            check_size(int(headers.get("content-length", 0)))
            with contextlib.ExitStack() as cleanup:
                if (body := await self.bodies.receive(receive, cleanup)) is not None:
                    scope.setdefault("state", {})["exchange"] = Exchange(len(body), cleanup)
                    await self._run(scope, body, receive, noting)
        except ApiError as error:
            await self.refusal(scope, error)(scope, receive, noting)
        except Exception:
            status = 500
            raise
        finally:
            self.service.metrics.count_response(status)

    async def _run(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        if len(body) > SMALL_BODY_BYTES:
            await self.service.check_body(check_body, body)
            await self.service.pacer.turn()  # For the route, which parses it.
        replayed: asyncio.Queue[Message] = asyncio.Queue()
        replayed.put_nowait({"type": "http.request", "body": body})
        is_answered = False

        async def sending(message: Message) -> None:
            nonlocal is_answered
            is_answered = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        route = asyncio.ensure_future(self.app(scope, replayed.get, sending))
        # After the body, all that can be received is that the connection has closed, or the answer has ended.
        closed = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([route, closed], return_when=asyncio.FIRST_COMPLETED)
            if route.done() or is_answered:
                await route
        finally:
            route.cancel()
            closed.cancel()
