"""What the two generating routes share: the envelope around their choices, whole or as a stream of events."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from fastapi import Response
from fastapi.responses import StreamingResponse

from qwen3_jax.serve.errors import LOG, as_api_error, json_response
from qwen3_jax.serve.fields import GenerationBody
from qwen3_jax.text.results import Completion, TokenLogprob

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0
"""JSON has no infinity."""


def envelope(prefix: str, kind: str, model: str) -> Json:
    return {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind, "created": int(time.time()), "model": model}


def usage(results: Sequence[Completion], n: int) -> Json:
    """The samples of a prompt lie side by side, and it counts once."""
    prompt, made = sum(each.prompt_tokens for each in results[::n]), sum(len(each.tokens) for each in results)
    cached = sum(min(each.cached_tokens for each in results[first : first + n]) for first in range(0, len(results), n))
    counts = {"prompt_tokens": prompt, "completion_tokens": made, "total_tokens": prompt + made}
    return counts | {"prompt_tokens_details": {"cached_tokens": cached}}


def whole(head: Json, choices: list[Json], results: Sequence[Completion], body: GenerationBody) -> Response:
    return json_response(head | {"choices": choices, "usage": usage(results, body.n)})


def streamed(head: Json, choices: AsyncIterator[Json], results: Sequence[Any], body: GenerationBody) -> Response:
    """`results` are whole once `choices` has ended."""

    async def events() -> AsyncIterator[str]:
        try:
            async for choice in choices:
                yield _event(head | {"choices": [choice]})
        except Exception as error:  # The status has been sent already.
            if (known := as_api_error(error)).status >= 500:
                LOG.exception("A stream failed")
            yield _event(known.body)
        else:
            if body.stream_options.include_usage:
                yield _event(head | {"choices": [], "usage": usage(results, body.n)})
        yield "data: [DONE]\n\n"

    return StreamingResponse(events(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})


def _event(fields: Json) -> str:
    return f"data: {json.dumps(fields)}\n\n"


def name_of(spelling: bytes) -> str:
    """Part of a character is written in escapes, so that no two tokens look alike."""
    return spelling.decode(errors="backslashreplace")


def finite(token: TokenLogprob) -> float:
    return max(token.logprob, _LEAST_LOGPROB)
