"""A checkpoint's chat templates, which turn messages into the text that the model sees."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import jinja2.meta

from qwen3_jax.checkpoint import layout
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.text.files import read_text
from qwen3_jax.text.tokenizer.config import TokenizerConfig
from qwen3_jax.text.tokenizer.efforts import checked_effort, nearest_level
from qwen3_jax.text.tokenizer.messages import Message, Tool, checked_messages, checked_tools, checked_variables
from qwen3_jax.text.tokenizer.sandbox import template_sandbox
from qwen3_jax.text.tokenizer.special_token_marks import Marks, Pieces, without_marks

_ROLES = ("system", "user", "assistant", "tool")
# Stands in for a message's text. Digits come through `tojson` and any other filter as they are.
_MARK = "7301958264"


class ChatTemplate:
    """Compiled at first use, so that a checkpoint with a broken template can still continue plain text."""

    def __init__(self, source: str, origin: Path, named_tokens: Mapping[str, str], marks: Marks):
        self.source, self._origin, self._marks = source, origin, marks
        self._named_tokens = {name: marks.as_tokens(token) for name, token in named_tokens.items()}

    def render(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Tool] | None = None,
        enable_thinking: bool | None = None,
        reasoning_effort: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        template_variables: Mapping[str, Any] | None = None,
    ) -> Pieces:
        checked = self._with_its_roles(checked_messages(messages))
        variables = checked_variables(template_variables)
        variables |= {
            "tools": checked_tools(tools),
            "add_generation_prompt": add_generation_prompt and not continue_final_message,
        }
        if reasoning_effort is not None:
            variables.setdefault("enable_thinking", checked_effort(reasoning_effort) != "none")
            if self.knows_efforts and reasoning_effort != "none":
                variables["reasoning_effort"] = nearest_level(reasoning_effort, self._strings)
        if enable_thinking is not None:
            if not isinstance(enable_thinking, bool):
                raise Qwen3Error(f"enable_thinking must be True, False or None, got {enable_thinking!r}.")
            variables["enable_thinking"] = enable_thinking

        run = self._run_unfinished if continue_final_message else self._run
        text = run(checked, variables)
        if tools and "tools" not in self._variables:
            raise Qwen3Error(f"The chat template in {self._origin} has no place for tools. Leave out tools=.")
        self._refuse_dropped(checked, variables)
        joined = self._joined_tokens(checked, variables) if self._marks.unmarked_tokens(text) else set()
        if joined:
            text = run(*_map_strings(lambda text: self._marks.as_text(text, joined), [checked, variables]))
        return self._marks.split(text, joined)

    @property
    def knows_efforts(self) -> bool:
        return "reasoning_effort" in self._variables

    def names_role(self, role: object) -> bool:
        """Many templates write out any role, a misspelt one too. One that handles a further role names it."""
        return role in _ROLES or (isinstance(role, str) and role in self._strings)

    def after_reply(self, tools: Sequence[Tool] | None) -> str:
        """What the template writes after a reply: where that is nothing, what it writes before the next question."""
        question, reply = {"role": "user", "content": f"{_MARK}0"}, {"role": "assistant", "content": f"{_MARK}1"}
        variables = {"tools": self._outline(checked_tools(tools)), "add_generation_prompt": False}
        for messages in ([question, reply], [question, reply, question]):
            with contextlib.suppress(Qwen3Error):  # Some templates, such as a reranker's, take no conversation.
                after = without_marks(self._run(messages, variables)).partition(reply["content"])[2].partition(_MARK)[0]
                if after.strip():
                    return after
        return ""

    def _joined_tokens(self, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> set[str]:
        """The special tokens that the template makes of its own words, as in `'<|' + message.role + '|>'`."""
        try:
            return self._marks.unmarked_tokens(self._run(*self._outline([messages, variables])))
        except Qwen3Error:
            return set()

    def _outline(self, value: Any) -> Any:
        """The same structure, in which no string is left but the template's own words."""
        return _map_strings(lambda text: text if not text or text in self._words else "0", value)

    def _with_its_roles(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        for index, message in enumerate(messages):
            if self.names_role(role := message.get("role")):
                continue
            if role != "developer":
                raise Qwen3Error(
                    f"messages[{index}] has the role {role!r:.80}, which the chat template in {self._origin} does "
                    f"not name. Use one of {', '.join(_ROLES)}."
                )
            message["role"] = "system"
        has_later_system = any(message["role"] == "system" for message in messages[1:])
        return _with_one_system(messages) if has_later_system and not self._takes_later_systems else messages

    @functools.cached_property
    def _takes_later_systems(self) -> bool:
        messages = [{"role": role, "content": "?"} for role in ("system", "user", "assistant", "system", "user")]
        try:
            self._refuse_dropped(messages, {"tools": None, "add_generation_prompt": True})
        except Qwen3Error:
            return False
        return True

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
        return template_sandbox().from_string(self._marks.mark_source(template_sandbox().parse(self.source)))

    @functools.cached_property
    def _variables(self) -> set[str]:
        return jinja2.meta.find_undeclared_variables(self._parse())

    @functools.cached_property
    def _strings(self) -> set[str]:
        constants = self._parse().find_all(jinja2.nodes.Const)
        return {node.value for node in constants if isinstance(node.value, str) and node.value}

    @functools.cached_property
    def _words(self) -> set[str]:
        attributes = {node.attr for node in self._parse().find_all(jinja2.nodes.Getattr)}
        return set(filter(str.isidentifier, {*_ROLES, *self._strings, *self._variables, *attributes}))

    def _parse(self) -> jinja2.nodes.Template:
        with self._explained():
            return template_sandbox().parse(self.source)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A template is a program, and can fail in any way.
            fault = without_marks(str(error))
            raise Qwen3Error(f"The chat template in {self._origin} failed on these messages: {fault}") from None


def _with_one_system(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Those at the start are joined. A later one keeps its place as a user's, so the text before it stays cached."""
    first = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
    joined = [first[0] | {"content": "\n\n".join(message["content"] for message in first)}] if first else []
    return joined + [each | {"role": "user"} if each["role"] == "system" else each for each in messages[len(first) :]]


def _map_strings(function: Callable[[str], str], value: Any) -> Any:
    """Over the keys and values of JSON."""
    if isinstance(value, Mapping):
        return {function(key): _map_strings(function, inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_map_strings(function, inner) for inner in value]
    return function(value) if isinstance(value, str) else value


def read_templates(folder: Path, config: TokenizerConfig, marks: Marks) -> dict[str, ChatTemplate]:
    """By name, those of "default" and "tool_use" that the folder has. Files of their own win over the config."""
    files = {"default": folder / "chat_template.jinja", "tool_use": folder / layout.TEMPLATES / "tool_use.jinja"}
    in_config = {} if files["default"].exists() else config.templates
    found = {
        name: (read_text(path), path) if path.exists() else (in_config.get(name), folder / "tokenizer_config.json")
        for name, path in files.items()
    }
    return {
        name: ChatTemplate(text, origin, config.named_tokens, marks) for name, (text, origin) in found.items() if text
    }
