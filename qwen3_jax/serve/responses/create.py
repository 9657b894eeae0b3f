"""`/v1/responses`"""

import json
from collections.abc import AsyncIterator, Iterator
from typing import Any

import pydantic
from fastapi import Response

from qwen3_jax.serve.errors import ApiError
from qwen3_jax.serve.http import sending
from qwen3_jax.serve.http.bodies import check_size
from qwen3_jax.serve.http.json_limits import check_arguments, check_body
from qwen3_jax.serve.responses.fields import ResponseBody
from qwen3_jax.serve.responses.items import ItemReference, MessageItem, WholeItem
from qwen3_jax.serve.responses.output import ResponseWriter, response_id_of
from qwen3_jax.serve.responses.store import Store, Stored, not_stored
from qwen3_jax.serve.service.conversation import Conversation
from qwen3_jax.serve.service.replies import Finished
from qwen3_jax.serve.service.service import Exchange, Service
from qwen3_jax.serve.service.time_slices import Json

_ITEMS = pydantic.TypeAdapter(list[WholeItem])


async def answer(service: Service, store: Store, body: ResponseBody, exchange: Exchange) -> Response:
    history = _History(store, body)
    exchange.cleanup.enter_context(store.copying(history.stored_bytes))
    exchange = exchange._replace(body_bytes=exchange.body_bytes + history.stored_bytes)
    (reply,), events = await service.reply(exchange, body, history.messages)
    writer = ResponseWriter(body, body.model or service.name, reply)

    async def written() -> AsyncIterator[Json]:
        for opening in writer.opening():
            yield opening
        async for _, event in events:
            if isinstance(event, Finished) and body.store:  # Before the client can hear of the end, and go on.
                response = json.dumps(writer.whole(with_logprobs=False))
                store.add(writer.id, Stored(body.cache_salt, history.as_json, response))
            for each in writer.events(event) if body.stream else ():
                yield each

    if body.stream:
        return sending.streamed(service.pacer, written(), writer.failure)
    async for _ in written():
        pass
    return await sending.whole(service.pacer, writer.whole())


def retrieve(store: Store, id: str) -> Response:
    if not (stored := store.get(id)):
        raise not_stored(id, 404)
    return Response(stored.response, media_type="application/json")


def delete(store: Store, id: str) -> Response:
    retrieve(store, id)
    store.remove(id)
    return sending.json_response({"id": id, "object": "response", "deleted": True})


class _History:
    """A request's input, with all that it refers to. It takes that from the store at once, and parses it later."""

    def __init__(self, store: Store, body: ResponseBody):
        self._body, self.as_json = body, ""
        self._input = [MessageItem(role="user", content=body.input)] if isinstance(body.input, str) else body.input

        def find(id: str, named: str, param: str, code: str) -> Stored:
            if not (stored := store.get(id)) or stored.salt != body.cache_salt:
                raise not_stored(named, 400, param=param, code=code)
            return stored

        id = body.previous_response_id
        self._previous = find(id, id, "previous_response_id", "previous_response_not_found") if id else None
        references = {response_id_of(item.id): item.id for item in self._input if isinstance(item, ItemReference)}
        self._referred = [find(id, item, "input", "item_not_found").response for id, item in references.items()]
        self.stored_bytes = sum(map(len, self._referred)) + (self._previous.size if self._previous else 0)

    def messages(self) -> list[dict[str, Any]]:
        """They keep to the limits of one body, however many requests they have grown over."""
        conversation = Conversation(json.loads(self._previous.messages) if self._previous else None)
        for item in self._items():
            item.add_to(conversation)
        if not conversation.messages:
            raise ApiError(400, "input is empty. Give some text, or a list of items.", param="input")
        calls = (call for message in conversation.messages for call in message.get("tool_calls", ()))
        check_arguments(call["function"]["arguments"] for call in calls)
        self.as_json = json.dumps(conversation.messages)
        if self.stored_bytes:
            check_size(len(self.as_json))
            check_body(self.as_json.encode())
        instructions = self._body.instructions
        return [{"role": "system", "content": instructions}] * bool(instructions) + conversation.messages

    def _items(self) -> Iterator[WholeItem]:
        if self._previous:
            yield from _ITEMS.validate_python(json.loads(self._previous.response)["output"])
        known = {item["id"]: item for response in self._referred for item in json.loads(response)["output"]}
        for item in self._input:
            if not isinstance(item, ItemReference):
                yield item
            elif item.id in known:  # Once only, or a small body could stand for any amount of text.
                yield from _ITEMS.validate_python([known.pop(item.id)])
            else:
                raise ApiError(400, f"The item {item.id!r:.80} is not stored, or is named twice.", param="input")
