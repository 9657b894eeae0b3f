"""The bodies of requests."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Field, StrictInt, field_validator

from qwen3_jax.serve.errors import ApiError
from qwen3_jax.serve.http.fields import Fields, Listed, Several, Unserved
from qwen3_jax.serve.http.json_limits import check_arguments
from qwen3_jax.serve.http.options import (
    MOST_MESSAGES,
    Alternatives,
    Body,
    GenerationBody,
    ReplyBody,
    Stop,
    Stops,
    TokenLimit,
    Tools,
)

MOST_SAMPLES = 128

Texts = str | Several[str] | Several[StrictInt] | Several[Several[StrictInt]]


class StreamOptions(Fields):
    include_usage: bool = False


class NamedSchema(Fields):
    name: str = ""
    description: str = ""
    json_schema: dict[str, Any] = Field({}, alias="schema")
    strict: bool = True


class ResponseFormat(Fields):
    unserved: ClassVar[Unserved] = {"schema": ()}

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def enforced(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ApiError(400, "response_format has a json_schema if, and only if, that is its type.")
        if self.json_schema:
            return self.json_schema.json_schema
        return {"type": "object"} if self.type == "json_object" else None


class ChoicesBody(GenerationBody):
    """Both kinds of completion."""

    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MOST_SAMPLES)
    stop: Stop | Stops | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")

    def options(self) -> dict[str, Any]:
        return super().options() | {"stop": self.stop or None, "json_schema": self.response_format.enforced()}

    def spellings(self) -> dict[str, str]:
        return super().spellings() | {"json_schema": "response_format"}


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class CalledFunction(BaseModel):
    name: str
    arguments: Any = None


class EarlierCall(BaseModel):
    id: str | None = None
    type: Literal["function"] | None = "function"
    function: CalledFunction


class ChatMessage(BaseModel):
    """Clients send a reply back with fields of their own, so others than these are dropped."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Listed[TextPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Listed[EarlierCall] | None = None
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None


class ChatBody(ChoicesBody, ReplyBody):
    messages: Annotated[Several[ChatMessage], Field(max_length=MOST_MESSAGES)]
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Tools = []
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    continue_final_message: bool = False

    @field_validator("tools")
    @classmethod
    def _only_functions(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        for tool in tools:
            function = tool.get("function")
            if tool.get("type") != "function" or not isinstance(function, dict) or not function.get("name"):
                raise ValueError('each must be {"type": "function", "function": {"name": ..., "parameters": ...}}')
        return tools

    def conversation(self) -> list[dict[str, Any]]:
        check_arguments(call.function.arguments for message in self.messages for call in message.tool_calls or ())
        return [message.model_dump(exclude_none=True) for message in self.messages]

    def options(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        return super().options() | {
            "max_new_tokens": getattr(self, self._limit_name),
            "logprobs": self.top_logprobs if self.logprobs else None,
            "tools": self.tools or None,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "continue_final_message": self.continue_final_message,
        }

    def spellings(self) -> dict[str, str]:
        return super().spellings() | {"max_new_tokens": self._limit_name}

    @property
    def _limit_name(self) -> str:
        return "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"


class CompletionBody(ChoicesBody):
    prompt: Texts
    max_tokens: TokenLimit = 16
    logprobs: Alternatives | None = None
    echo: bool = False

    def options(self) -> dict[str, Any]:
        return super().options() | {"max_new_tokens": self.max_tokens, "logprobs": self.logprobs}


class EmbeddingBody(Body):
    unserved: ClassVar[Unserved] = {
        **dict.fromkeys(("truncate_prompt_tokens", "instruction", "prompt", "prompt_name", "messages"), ()),
        **dict.fromkeys(("normalize", "add_special_tokens"), (True,)),
    }

    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    own_token_ids: bool = False

    def texts(self) -> list[str | list[int]]:
        texts = listed(self.input)
        if not isinstance(texts[0], str) and not self.own_token_ids:
            raise ApiError(
                400,
                "input holds token ids, which clients often make with OpenAI's tokenizer, and those would give "
                "meaningless vectors. Send text: in LangChain, OpenAIEmbeddings(check_embedding_ctx_length=False). "
                'If the ids are from this model\'s tokenizer, add "own_token_ids": true.',
                param="input",
            )
        return texts

    def check_dimensions(self, width: int) -> None:
        if self.dimensions and self.dimensions > width:
            raise ApiError(400, f"dimensions is {self.dimensions}, but the model has only {width}.", param="dimensions")


def listed(texts: Any) -> list[str | list[int]]:
    return [texts] if isinstance(texts, str) or isinstance(texts[0], int) else texts
