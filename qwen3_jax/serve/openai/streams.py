"""Either kind of completion, as server-sent events."""

from collections.abc import AsyncIterator, Callable

from fastapi import Response

from qwen3_jax.serve.http import sending
from qwen3_jax.serve.openai.envelopes import error_body
from qwen3_jax.serve.openai.fields import ChoicesBody
from qwen3_jax.serve.service.time_slices import Json, Pacer


def streamed(
    pacer: Pacer, head: Json, choices: AsyncIterator[Json], final_usage: Callable[[], Json], body: ChoicesBody
) -> Response:
    async def chunks() -> AsyncIterator[Json]:
        async for choice in choices:
            yield head | {"choices": [choice]}
        if body.stream_options.include_usage:
            yield head | {"choices": [], "usage": final_usage()}

    return sending.streamed(pacer, chunks(), error_body, end="[DONE]")
