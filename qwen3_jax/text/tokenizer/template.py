"""A checkpoint's chat template, run in Jinja's sandbox."""

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.parser
import jinja2.sandbox

from qwen3_jax.errors import Qwen3Error
from qwen3_jax.text.files import read_text
from qwen3_jax.text.tokenizer.config import TokenizerConfig

Message = Mapping[str, Any]
Tool = Mapping[str, Any]

_ROLES = ("system", "user", "assistant", "tool")
_MARK = "7301958264"


class ChatTemplate:
    """Compiled at first use, so that a checkpoint with a broken template can still continue plain text."""

    def __init__(self, source: str, origin: Path, named_tokens: Mapping[str, str]):
        self._source, self._origin, self._named_tokens = source, origin, named_tokens
        self._compiled: jinja2.Template | None = None
        self._variables: set[str] = set()

    @classmethod
    def read(cls, folder: Path, config: TokenizerConfig) -> "ChatTemplate | None":
        origin, source = folder / "tokenizer_config.json", config.chat_template
        if (path := folder / "chat_template.jinja").exists():
            origin, source = path, read_text(path)
        if isinstance(source, list):
            source = next((named.template for named in source if named.name == "default"), None)
        return cls(source, origin, config.named_tokens) if source else None

    def render(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Tool] | None,
        enable_thinking: bool | None,
        add_generation_prompt: bool,
    ) -> str:
        checked = _checked_messages(messages)
        variables = {"tools": _checked_tools(tools), "add_generation_prompt": add_generation_prompt}
        if enable_thinking is not None:
            if not isinstance(enable_thinking, bool):
                raise Qwen3Error(f"enable_thinking must be True, False or None, got {enable_thinking!r}.")
            variables["enable_thinking"] = enable_thinking

        text = self._run(checked, variables)
        if tools and "tools" not in self._variables:
            raise Qwen3Error(f"The chat template in {self._origin} has no place for tools. Leave out tools=.")
        self._refuse_dropped(checked, variables)
        return text

    def _refuse_dropped(self, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> None:
        """Templates skip what they do not know without a word, so look for a mark put in each message's place.

        The marks are digits, which come through `tojson` and any other filter as they are.
        """
        marked = [{**message, "content": f"{_MARK}{index:09}"} for index, message in enumerate(messages)]
        kept = set(map(int, re.findall(rf"{_MARK}(\d{{9}})", self._run(marked, variables))))
        for index, message in enumerate(messages):
            if message["content"] and index not in kept:
                raise Qwen3Error(
                    f"messages[{index}] (role {message['role']!r}) would be dropped by the chat template in "
                    f"{self._origin}. Put its text in a message of another role."
                )

    def _run(self, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
        try:
            if self._compiled is None:
                sandbox = _sandbox()
                parsed = sandbox.parse(self._source)
                self._variables = jinja2.meta.find_undeclared_variables(parsed)
                self._compiled = sandbox.from_string(parsed)
            return self._compiled.render(messages=messages, **variables, **self._named_tokens)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise Qwen3Error(f"The chat template in {self._origin} failed on these messages: {error}") from None


def _checked_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise Qwen3Error(f"messages must be a non-empty list of {{'role': ..., 'content': ...}}, got {messages!r:.80}.")
    checked = []
    for index, message in enumerate(messages):
        name = f"messages[{index}]"
        if not isinstance(message, Mapping):
            raise Qwen3Error(f"{name} must be a dict with a role and content, got {message!r:.80}.")
        fields = {key: value for key, value in message.items() if value is not None}
        if fields.get("role") not in _ROLES:
            raise Qwen3Error(f"{name} has the role {fields.get('role')!r}. Use one of {', '.join(_ROLES)}.")
        if fields.get("tool_calls"):
            fields.setdefault("content", "")
        if not isinstance(fields.get("content"), str):
            raise Qwen3Error(f"{name} has the content {fields.get('content')!r:.80}, which is not text. Pass a str.")
        checked.append(_plain(fields, name))
    return checked


def _checked_tools(tools: Sequence[Tool] | None) -> list[dict[str, Any]] | None:
    if tools is None:
        return None
    if not isinstance(tools, Sequence) or not all(isinstance(tool, Mapping) for tool in tools):
        raise Qwen3Error(f"tools must be a list of dicts, each the JSON schema of a function, got {tools!r:.80}.")
    return [_plain(dict(tool), f"tools[{index}]") for index, tool in enumerate(tools)]


def _plain(fields: dict[str, Any], name: str) -> dict[str, Any]:
    """A copy made of JSON's types, since the sandbox would let a template call the methods of any other object."""
    try:
        return json.loads(json.dumps(fields))
    except (TypeError, ValueError) as error:
        raise Qwen3Error(f"{name} must hold only JSON values: {error}.") from None


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for trainers, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _sandbox() -> jinja2.Environment:
    """The settings and helpers that templates are written for."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        # Jinja's own filter sorts keys and escapes HTML.
        layout = {name: options[name] for name in ("indent", "separators", "sort_keys") if name in options}
        return json.dumps(value, ensure_ascii=ensure_ascii, **layout)

    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    sandbox.filters["tojson"] = tojson
    sandbox.globals["raise_exception"] = raise_exception
    sandbox.globals["strftime_now"] = lambda layout: datetime.datetime.now().strftime(layout)
    return sandbox
