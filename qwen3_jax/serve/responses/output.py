"""A reply as a response object, and as the events that build one up."""

import itertools
import secrets
import time
from collections.abc import Iterator, Sequence

from qwen3_jax.serve.errors import ApiError
from qwen3_jax.serve.responses.fields import ResponseBody
from qwen3_jax.serve.service import logprobs
from qwen3_jax.serve.service.logprobs import ScoredToken
from qwen3_jax.serve.service.replies import Began, Ended, Event, Finished, Grew, LiveReply, Part
from qwen3_jax.serve.service.time_slices import Json

_ID_PREFIXES = {"thinking": "rs", "text": "msg", "call": "fc"}
_EVENT_NAMES = {"thinking": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_ECHOED = {"instructions", "previous_response_id", "max_output_tokens", "metadata", "store", "reasoning", "text"}
_ECHOED |= {"temperature", "top_p", "top_logprobs", "tool_choice", "parallel_tool_calls", "user"}


def response_id_of(item_id: str) -> str:
    return "resp_" + item_id.partition("_")[2].partition("_")[0]


class ResponseWriter:
    def __init__(self, body: ResponseBody, model: str, reply: LiveReply):
        self._secret, self._reply, self._numbers = secrets.token_hex(16), reply, itertools.count()
        self.id = f"resp_{self._secret}"
        self._head = {"id": self.id, "object": "response", "created_at": int(time.time()), "model": model}
        self._head |= body.model_dump(include=_ECHOED, by_alias=True) | {"tools": body.functions()}
        self._head |= {"status": "in_progress", "error": None, "incomplete_details": None, "output": [], "usage": None}

    def whole(self, *, with_logprobs: bool = True) -> Json:
        reply, result = self._reply, self._reply.result
        usage = {
            "input_tokens": result.prompt_tokens,
            "input_tokens_details": {"cached_tokens": result.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": len(result.tokens),
            "output_tokens_details": {"reasoning_tokens": reply.thinking_tokens},
            "total_tokens": result.prompt_tokens + len(result.tokens),
        }
        output = [self._item(part, part.logprobs if with_logprobs else []) for part in reply.parts]
        response = self._head | {"status": "completed", "output": output, "usage": usage}
        if reply.reason == "length":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return response

    def opening(self) -> list[Json]:
        return [self._event(name, response=self._head) for name in ("created", "in_progress")]

    def events(self, event: Event) -> Iterator[Json]:
        match event:
            case Began(part):
                empty: Json = {"arguments": ""} if part.kind == "call" else {"content": []}
                item = self._item(part, []) | empty | {"status": "in_progress"}
                yield self._event("output_item.added", output_index=part.index, item=item)
                if part.kind != "call":
                    yield self._within(part, "content_part.added", part=self._content(part, "", []))
            case Grew(part, text, tokens):
                yield self._within(part, f"{_EVENT_NAMES[part.kind]}.delta", delta=text, **self._scores(part, tokens))
            case Ended(part):
                whole = {"name": part.tool, "arguments": part.text} if part.kind == "call" else {"text": part.text}
                yield self._within(
                    part, f"{_EVENT_NAMES[part.kind]}.done", **whole, **self._scores(part, part.logprobs)
                )
                if part.kind != "call":
                    yield self._within(part, "content_part.done", part=self._content(part, part.text, part.logprobs))
                yield self._event("output_item.done", output_index=part.index, item=self._item(part, part.logprobs))
            case Finished():
                response = self.whole()
                yield self._event(response["status"], response=response)

    def failure(self, error: ApiError) -> Json:
        fault = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        return self._event("failed", response=self._head | {"status": "failed", "error": fault})

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _within(self, part: Part, name: str, /, **fields: object) -> Json:
        place = {} if part.kind == "call" else {"content_index": 0}
        return self._event(name, item_id=self._item_id(part), output_index=part.index, **place, **fields)

    def _item_id(self, part: Part) -> str:
        """It leads to its response, for a later `item_reference`."""
        return f"{_ID_PREFIXES[part.kind]}_{self._secret}_{part.index}"

    def _item(self, part: Part, tokens: Sequence[ScoredToken]) -> Json:
        item: Json = {"id": self._item_id(part), "status": "incomplete" if part.is_cut else "completed"}
        if part.kind == "call":
            return item | {
                "type": "function_call",
                "call_id": f"call_{part.id}",
                "name": part.tool,
                "arguments": part.text,
            }
        item["content"] = [self._content(part, part.text, tokens)]
        if part.kind == "thinking":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _content(self, part: Part, text: str, tokens: Sequence[ScoredToken]) -> Json:
        content = {"type": _EVENT_NAMES[part.kind], "text": text}
        return content if part.kind == "thinking" else content | {"annotations": []} | self._scores(part, tokens)

    def _scores(self, part: Part, tokens: Sequence[ScoredToken]) -> Json:
        entries = logprobs.entries(self._reply.sequence.tokenizer, tokens) if tokens else []
        return {"logprobs": entries} if part.kind == "text" else {}
