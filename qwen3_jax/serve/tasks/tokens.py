"""`/tokenize` and `/detokenize`"""

import functools
from typing import Annotated, ClassVar

from fastapi import Response
from pydantic import Field, StrictInt

from qwen3_jax.serve.errors import ApiError
from qwen3_jax.serve.http import sending
from qwen3_jax.serve.http.fields import Listed, Unserved
from qwen3_jax.serve.http.options import MOST_MESSAGES, Body
from qwen3_jax.serve.openai.fields import ChatBody, ChatMessage
from qwen3_jax.serve.service.service import Exchange, Service

_MOST_DETOKENIZED = 2**18


class TokenizeBody(ChatBody):
    """A chat's request as it is, or a prompt."""

    unserved: ClassVar[Unserved] = {**ChatBody.unserved, "return_token_strs": (False,)}

    messages: Annotated[Listed[ChatMessage], Field(max_length=MOST_MESSAGES)] = []
    prompt: str | None = None
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    tokens: Annotated[Listed[Annotated[StrictInt, Field(ge=0, lt=2**31)]], Field(max_length=_MOST_DETOKENIZED)]


async def tokenize(service: Service, body: TokenizeBody, exchange: Exchange) -> Response:
    if bool(body.messages) == (body.prompt is not None):
        raise ApiError(400, "Give either prompt or messages.")
    if body.messages:
        tokens = await service.tokenize(exchange, body, body.conversation)
    else:
        parser = service.parser.for_adapter(service.admit(body.model, 1, exchange))
        encode = functools.partial(parser.encode, add_special_tokens=body.add_special_tokens)
        tokens = await service.prepare(exchange, encode, body.prompt, "prompt") if body.prompt else []
    fields = {"count": len(tokens), "max_model_len": service.parser.max_context, "tokens": iter(tokens)}
    return await sending.whole(service.pacer, fields)


async def detokenize(service: Service, body: DetokenizeBody, exchange: Exchange) -> Response:
    tokenizer = service.parser.for_adapter(service.admit(body.model, 1, exchange)).tokenizer
    return sending.json_response({"prompt": await service.prepare(exchange, tokenizer.decode, body.tokens)})
