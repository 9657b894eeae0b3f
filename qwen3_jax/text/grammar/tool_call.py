"""The grammar of a tool call, in the form that the chat template writes one."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence

from qwen3_jax.errors import Qwen3Error
from qwen3_jax.text.chat.tags import CALL, END_CALL, END_PARAMETER, PARAMETER
from qwen3_jax.text.chat.tool_schemas import alternatives, function_of, types_of
from qwen3_jax.text.grammar import lark
from qwen3_jax.text.schemas import Schema, closed
from qwen3_jax.text.tokenizer.messages import Message, Tool
from qwen3_jax.text.tokenizer.tokenizer import Tokenizer

_NAME, _KEY, _VALUE = "name7301", "key7301", "value7301"
_JSON_ARGUMENTS = json.dumps({_KEY: _VALUE})
_MARKUP_ARGUMENTS = f"{PARAMETER}{_KEY}>\n{_VALUE}\n{END_PARAMETER}\n"
_SAMPLE_CALL = re.compile(
    rf"{CALL}((?:(?!{CALL}).)*){_NAME}(.*?)({re.escape(_JSON_ARGUMENTS)}|{_MARKUP_ARGUMENTS})(.*?{END_CALL})", re.DOTALL
)
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated"}
_PARAMETER_TAG = r"/(?s:.*)<\/?parameter(?s:.*)/"


def call_bodies(tokenizer: Tokenizer, tools: Sequence[Tool], definitions: lark.Definitions) -> str:
    """A rule for what follows the opening tag in a call of any of these tools."""
    before_name, after_name, sample, end = _form(tokenizer, tools)

    def body(tool: Tool) -> str:
        name, schema = function_of(tool).get("name"), function_of(tool).get("parameters") or {"properties": {}}
        if not isinstance(name, str) or not re.fullmatch(r'[^\x00-\x1f"\\<>]+', name):
            raise Qwen3Error(f"A tool needs a name without quotes, angle brackets or line ends, got {name!r:.80}.")
        if not isinstance(schema, Mapping):
            raise Qwen3Error(f"The parameters of the tool {name} must be a JSON schema, got {schema!r:.80}.")
        if sample == _JSON_ARGUMENTS:
            arguments = lark.json_value({**closed(schema), "type": "object"})
        else:
            arguments = " ".join(_markup_parameters(name, closed(schema), definitions))
        return f"{lark.literal(before_name + name + after_name)} {arguments} {lark.literal(end)}"

    return definitions.rule(lark.either(map(body, tools)))


def _form(tokenizer: Tokenizer, tools: Sequence[Tool]) -> tuple[str, ...]:
    call = {"type": "function", "function": {"name": _NAME, "arguments": {_KEY: _VALUE}}}
    messages: list[Message] = [{"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": [call]}]
    text = tokenizer.render_chat(messages, tools=tools[:1], add_generation_prompt=False)
    if not (found := _SAMPLE_CALL.search(text)):
        raise Qwen3Error(
            f"A call cannot be enforced, as the chat template does not write one between {CALL} tags in either of "
            "Qwen's forms. Leave out tool_choice, and do not mark a tool as strict."
        )
    return found.groups()


def _markup_parameters(name: str, schema: Schema, definitions: lark.Definitions) -> Iterator[str]:
    properties, required = schema.get("properties", {}), schema.get("required", [])
    is_plain = isinstance(properties, Mapping) and isinstance(required, list)
    if (
        not is_plain
        or schema.keys() & {"$ref", "anyOf", "oneOf", "allOf"}
        or any(k not in [*properties] for k in required)
    ):
        raise _not_in_markup(name, "its parameters are not a plain list of properties")
    for key, inner in properties.items():
        values = (_markup_value(name, each, schema, definitions) for each in alternatives(inner, schema))
        parameter = lark.literal(f"{PARAMETER}{key}>\n") + " " + lark.either(values)
        yield parameter if key in required else f"({parameter})?"


def _markup_value(name: str, schema: Schema, root: Schema, definitions: lark.Definitions) -> str:
    """With its closing tag. A string is written bare, as is a value that may be anything; all else is JSON."""
    end = lark.literal(f"\n{END_PARAMETER}\n")
    if isinstance(listed := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        spellings = (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for value in listed)
        return definitions.terminal(f"{lark.either(map(lark.literal, spellings))} {end}")
    if schema.get("type") != "string" and not schema.keys() <= _ANNOTATIONS:
        if "string" in types_of(schema, root):  # As JSON it would get quotes, which would be read as part of it.
            raise _not_in_markup(name, "a string among its parameters stands within 'oneOf' or 'allOf'")
        defined = {key: root[key] for key in ("$defs", "definitions") if key in root}
        return f"{lark.json_value({**defined, **schema})} {end}"
    if unserved := sorted(schema.keys() & {"pattern", "format", "not", "allOf"}):
        raise _not_in_markup(name, f"a string among its parameters has a {unserved[0]!r}")
    lengths = lark.pattern(f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})")
    return definitions.terminal(f"({lengths} & ~{_PARAMETER_TAG}) {end}")


def _not_in_markup(name: str, reason: str) -> Qwen3Error:
    return Qwen3Error(f"A call of {name} cannot be enforced in this template's markup, as {reason}. Simplify that.")
