"""The body of a request."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from qwen3_jax.serve.anthropic.blocks import BlockMessage, TextBlock, ToolUseBlock, text_of
from qwen3_jax.serve.errors import ApiError
from qwen3_jax.serve.http.fields import Fields, Listed, Several
from qwen3_jax.serve.http.json_limits import check_arguments
from qwen3_jax.serve.http.options import (
    MOST_MESSAGES,
    Identifier,
    ReplyBody,
    Stops,
    TokenLimit,
    Tools,
    function_tool,
    leave_out_tools,
)
from qwen3_jax.serve.service.conversation import Conversation
from qwen3_jax.text.tokenizer.efforts import Effort


class ThinkingSettings(Fields):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: int | None = Field(None, ge=0)


class OutputFormat(Fields):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputSettings(Fields):
    effort: Effort | None = None
    format: OutputFormat | None = None


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def as_option(self) -> str | dict[str, Any]:
        return {"name": self.name} if self.type == "tool" else "required" if self.type == "any" else self.type


class Metadata(Fields):
    user_id: Identifier | None = None


class MessagesBody(ReplyBody):
    messages: Annotated[Several[BlockMessage], Field(max_length=MOST_MESSAGES)]
    system: str | Listed[TextBlock] | None = None
    max_tokens: TokenLimit | None = None
    stop_sequences: Stops | None = None
    thinking: ThinkingSettings | None = None
    output_config: OutputSettings = OutputSettings()
    output_format: OutputFormat | None = None
    tools: Tools = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    metadata: Metadata = Metadata()

    @model_validator(mode="after")
    def _keep_users_apart(self) -> Self:
        self.user = self.metadata.user_id or self.user
        return self

    def conversation(self) -> list[dict[str, Any]]:
        blocks = (block for message in self.messages for block in message.blocks)
        check_arguments(block.input for block in blocks if isinstance(block, ToolUseBlock))
        conversation = Conversation()
        for message in self.messages:
            message.add_to(conversation)
        if not conversation.messages:
            raise ApiError(400, "messages have no content. Give some text.", param="messages")
        system = text_of(self.system)
        return [{"role": "system", "content": system}] * bool(system) + conversation.messages

    def options(self) -> dict[str, Any]:
        options, choice, last = super().options(), self.tool_choice, self.messages[-1]
        if thinking := self.thinking:
            options["enable_thinking"] = thinking.type != "disabled"
            options |= {} if thinking.budget_tokens is None else {"thinking_budget": thinking.budget_tokens}
        output_format = self.output_config.format or self.output_format
        is_prefill = last.role == "assistant" and last.blocks and last.blocks[-1].type == "text"
        return options | {
            "max_new_tokens": self.max_tokens,
            "stop": self.stop_sequences or None,
            "reasoning_effort": self.output_config.effort or options["reasoning_effort"],
            "json_schema": output_format and output_format.json_schema,
            "tools": None if choice.type == "none" else (self._functions() or None),
            "tool_choice": choice.as_option(),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "continue_final_message": bool(is_prefill),
        }

    def spellings(self) -> dict[str, str]:
        return super().spellings() | {
            "stop": "stop_sequences",
            "json_schema": "output_format" if self.output_format else "output_config.format",
            "continue_final_message": "messages[-1].role=assistant",
        }

    def _functions(self) -> list[dict[str, Any]]:
        others = [tool for tool in self.tools if tool.get("type") not in (None, "custom")]
        leave_out_tools(others, has_functions=len(others) < len(self.tools), chosen=self.tool_choice.name)
        return [function_tool(tool, "input_schema") for tool in self.tools if tool.get("type") in (None, "custom")]
