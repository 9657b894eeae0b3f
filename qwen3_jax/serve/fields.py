"""The bodies of requests, and the options of `generate` that they stand for. A field that is not here is refused."""

import contextlib
import json
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field, StrictInt, field_validator, model_validator

from qwen3_jax.serve.errors import ApiError
from qwen3_jax.text.defaults import SAMPLING_NAMES

MOST_SAMPLES = 128
_MOST_ALTERNATIVES, _MOST_STOPS, _MOST_BIASES = 20, 32, 500
_MOST_NEW_TOKENS = 2**20
"""With a window, no context limits them."""

_WITHOUT_EFFECT = frozenset(
    {"user", "metadata", "store", "service_tier", "prediction", "safety_identifier"}
    | {"prompt_cache_key", "prompt_cache_retention", "include_obfuscation"}
)
_PASSED_ON = {*SAMPLING_NAMES, "logit_bias", "stop_token_ids", "ignore_eos", "regex", "choices"}

Item = TypeVar("Item")
Several = Annotated[list[Item], Field(min_length=1, fail_fast=True)]
Texts = str | Several[str] | Several[StrictInt] | Several[Several[StrictInt]]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Alternatives = Annotated[int, Field(ge=0, le=_MOST_ALTERNATIVES)]
Stop = Annotated[str, Field(max_length=1000)]


class Fields(BaseModel, extra="forbid"):
    @model_validator(mode="before")
    @classmethod
    def _drop_idle(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None and name not in _WITHOUT_EFFECT}


class StreamOptions(Fields):
    include_usage: bool = False


class NamedSchema(Fields):
    name: str = ""
    description: str = ""
    json_schema: dict[str, Any] = Field({}, alias="schema")
    strict: bool = True


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def enforced(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ApiError(400, "response_format has a json_schema if, and only if, that is its type.")
        if self.json_schema:
            return self.json_schema.json_schema
        return {"type": "object"} if self.type == "json_object" else None


class GenerationBody(Fields):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MOST_SAMPLES)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Stop | Annotated[list[Stop], Field(max_length=_MOST_STOPS)] | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] | None = Field(None, max_length=_MOST_BIASES)
    response_format: ResponseFormat = ResponseFormat(type="text")

    # Beyond OpenAI's.
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.1, le=10)
    min_tokens: int | None = Field(None, ge=0)
    stop_token_ids: list[int] | None = Field(None, max_length=_MOST_STOPS)
    ignore_eos: bool | None = None
    regex: str | None = None
    choices: Several[str] | None = None

    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _PASSED_ON} | {
            "top_k": self.top_k and max(self.top_k, 0),
            "seed": self.seed and self.seed % 2**64,
            "stop": self.stop or None,
            "min_new_tokens": self.min_tokens,
            "json_schema": self.response_format.enforced(),
        }


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class CalledFunction(BaseModel):
    name: str
    arguments: str | dict[str, Any]

    @field_validator("arguments")
    @classmethod
    def _read(cls, arguments: str | dict[str, Any]) -> str | dict[str, Any]:
        """Clients send them as text, and templates expect a dict."""
        with contextlib.suppress(ValueError):
            if isinstance(arguments, str) and isinstance(read := json.loads(arguments or "{}"), dict):
                return read
        return arguments


class EarlierCall(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(BaseModel):
    """Clients send a reply back with fields of their own, so others than these are dropped."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Annotated[list[EarlierCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None

    def for_template(self) -> dict[str, Any]:
        fields = self.model_dump(exclude_none=True)
        if self.role == "assistant":  # One that was cut off while it thought has none.
            fields.setdefault("content", "")
        return fields | {"role": "system" if self.role == "developer" else self.role}


class ChatBody(GenerationBody):
    messages: Several[ChatMessage]
    max_tokens: int | None = Field(None, ge=1, le=_MOST_NEW_TOKENS)
    max_completion_tokens: int | None = Field(None, ge=1, le=_MOST_NEW_TOKENS)
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Annotated[list[dict[str, Any]], Field(fail_fast=True)] = []
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none"] | None = None
    modalities: list[Literal["text"]] = Field([], max_length=1)
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False

    @field_validator("tools")
    @classmethod
    def _only_functions(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """They stay dicts, as the prompt shows their keys in the order in which they came."""
        for tool in tools:
            function = tool.get("function")
            if tool.get("type") != "function" or not isinstance(function, dict) or not function.get("name"):
                raise ValueError('each must be {"type": "function", "function": {"name": ..., "parameters": ...}}')
        return tools

    def options(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        return super().options() | {
            "max_new_tokens": self.max_completion_tokens or self.max_tokens,
            "logprobs": self.top_logprobs if self.logprobs else None,
            "tools": self.tools or None,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "enable_thinking": False if self.reasoning_effort else self.chat_template_kwargs.get("enable_thinking"),
            "template_variables": self.chat_template_kwargs,
            "continue_final_message": self.continue_final_message,
        }


class CompletionBody(GenerationBody):
    prompt: Texts
    max_tokens: int = Field(16, ge=0, le=_MOST_NEW_TOKENS)
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    def options(self) -> dict[str, Any]:
        return super().options() | {"max_new_tokens": self.max_tokens, "logprobs": self.logprobs}


class EmbeddingBody(Fields):
    model: str | None = None
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)


def listed(texts: Any) -> list[str | list[int]]:
    return [texts] if isinstance(texts, str) or isinstance(texts[0], int) else texts
