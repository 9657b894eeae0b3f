"""A checkpoint's chat templates, which turn messages into the text that the model sees."""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import jinja2.meta

from qwen3_jax.checkpoint import layout
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.text.files import read_text
from qwen3_jax.text.tokenizer.config import TokenizerConfig
from qwen3_jax.text.tokenizer.messages import Message, Tool, checked_messages, checked_tools, checked_variables
from qwen3_jax.text.tokenizer.sandbox import template_sandbox

_ROLES = ("system", "user", "assistant", "tool")
# Stands in for a message's text. Digits come through `tojson` and any other filter as they are.
_MARK = "7301958264"


class ChatTemplate:
    """Compiled at first use, so that a checkpoint with a broken template can still continue plain text."""

    def __init__(self, source: str, origin: Path, named_tokens: Mapping[str, str]):
        self._source, self._origin, self._named_tokens = source, origin, named_tokens

    def render(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Tool] | None,
        enable_thinking: bool | None,
        add_generation_prompt: bool,
        continue_final_message: bool = False,
        template_variables: Mapping[str, Any] | None = None,
    ) -> str:
        checked = checked_messages(messages)
        variables = checked_variables(template_variables)
        variables |= {"tools": checked_tools(tools), "add_generation_prompt": add_generation_prompt}
        if enable_thinking is not None:
            if not isinstance(enable_thinking, bool):
                raise Qwen3Error(f"enable_thinking must be True, False or None, got {enable_thinking!r}.")
            variables["enable_thinking"] = enable_thinking

        self._check_roles(checked)
        text = (self._run_unfinished if continue_final_message else self._run)(checked, variables)
        if tools and "tools" not in self._variables:
            raise Qwen3Error(f"The chat template in {self._origin} has no place for tools. Leave out tools=.")
        self._refuse_dropped(checked, variables)
        return text

    def after_reply(self, tools: Sequence[Tool] | None) -> str:
        """What the template writes after a reply: where that is nothing, what it writes before the next question."""
        question, reply = {"role": "user", "content": f"{_MARK}0"}, {"role": "assistant", "content": f"{_MARK}1"}
        variables = {"tools": checked_tools(tools), "add_generation_prompt": False}
        for messages in ([question, reply], [question, reply, question]):
            with contextlib.suppress(Qwen3Error):  # Some templates, such as a reranker's, take no conversation.
                after = self._run(messages, variables).partition(reply["content"])[2].partition(_MARK)[0]
                if after.strip():
                    return after
        return ""

    def _check_roles(self, messages: list[dict[str, Any]]) -> None:
        """Many templates write out any role, a misspelt one too. One that handles a further role names it."""
        for index, message in enumerate(messages):
            if (role := message.get("role")) not in _ROLES and not (isinstance(role, str) and role in self._strings):
                raise Qwen3Error(
                    f"messages[{index}] has the role {role!r:.80}, which the chat template in {self._origin} does "
                    f"not name. Use one of {', '.join(_ROLES)}."
                )

    def _refuse_dropped(self, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> None:
        """Templates skip what they do not know without a word, so look for a mark put in each message's place."""
        marked = [{**message, "content": f"{_MARK}{index:09}"} for index, message in enumerate(messages)]
        kept = set(map(int, re.findall(rf"{_MARK}(\d{{9}})", self._run(marked, variables))))
        for index, message in enumerate(messages):
            if message["content"] and index not in kept:
                raise Qwen3Error(
                    f"messages[{index}] (role {message['role']!r}) would be dropped by the chat template in "
                    f"{self._origin}. Put its text in a message of another role."
                )

    def _run_unfinished(self, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
        """Up to the end of the last message's text, which loses its last spaces if the template trims messages."""
        marked = {**messages[-1], "content": f"{messages[-1]['content']}{_MARK} "}
        text, found, after = self._run([*messages[:-1], marked], variables).rpartition(_MARK)
        if not found:
            raise Qwen3Error(f"The chat template in {self._origin} drops the last message, so it cannot be continued.")
        return text if after.startswith(" ") else text.rstrip()

    def _run(self, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
        with self._explained():
            return self._compiled.render({"messages": messages, "documents": None, **self._named_tokens, **variables})

    @functools.cached_property
    def _compiled(self) -> jinja2.Template:
        return template_sandbox().from_string(self._source)

    @functools.cached_property
    def _variables(self) -> set[str]:
        return jinja2.meta.find_undeclared_variables(self._parse())

    @functools.cached_property
    def _strings(self) -> set[str]:
        constants = self._parse().find_all(jinja2.nodes.Const)
        return {node.value for node in constants if isinstance(node.value, str) and node.value}

    def _parse(self) -> jinja2.nodes.Template:
        with self._explained():
            return template_sandbox().parse(self._source)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A template is a program, and can fail in any way.
            raise Qwen3Error(f"The chat template in {self._origin} failed on these messages: {error}") from None


def read_templates(folder: Path, config: TokenizerConfig) -> dict[str, ChatTemplate]:
    """By name, those of "default" and "tool_use" that the folder has. Files of their own win over the config."""
    files = {"default": folder / "chat_template.jinja", "tool_use": folder / layout.TEMPLATES / "tool_use.jinja"}
    in_config = {} if files["default"].exists() else config.templates
    found = {
        name: (read_text(path), path) if path.exists() else (in_config.get(name), folder / "tokenizer_config.json")
        for name, path in files.items()
    }
    return {name: ChatTemplate(text, origin, config.named_tokens) for name, (text, origin) in found.items() if text}
