"""Reading what a model wrote between `<tool_call>` tags: Qwen3's JSON, or Qwen3.5's markup."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from qwen3_jax.text.tokenizer.template import Tool

_FUNCTION = re.compile(r"<function=([^>\n]+)>\s*(?:<parameter=(.*)</parameter>\s*)?</function>", re.DOTALL)
_BETWEEN_PARAMETERS = re.compile(r"</parameter>\s*<parameter=")
# Qwen3.5's template spells these as Python does.
_CONSTANTS = {"True": True, "False": False, "None": None}
_SCHEMA_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def parse_call(body: str, tools: Sequence[Tool]) -> dict[str, Any] | None:
    """`{"name": ..., "arguments": {...}}`, or None if the call is malformed."""
    if markup := _FUNCTION.fullmatch(body.strip()):
        return _from_markup(markup[1], markup[2], tools)
    call = _json(body, otherwise=None)
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return None
    arguments = call.get("arguments") or {}
    if isinstance(arguments, str):  # OpenAI's form, which a model may have been tuned on.
        arguments = _json(arguments, otherwise=None)
    return {"name": call["name"], "arguments": arguments} if isinstance(arguments, dict) else None


def _from_markup(name: str, parameters: str | None, tools: Sequence[Tool]) -> dict[str, Any] | None:
    functions = (tool.get("function", tool) for tool in tools)
    function = next((function for function in functions if _at(function, "name") == name), None)
    arguments = {}
    for parameter in [] if parameters is None else _BETWEEN_PARAMETERS.split(parameters):
        key, closed, text = parameter.partition(">")
        if not closed or "<parameter=" in text:
            return None
        schema = _at(function, "parameters", "properties", key)
        arguments[key] = _value(text.removeprefix("\n").removesuffix("\n"), schema)
    return {"name": name, "arguments": arguments}


def _value(text: str, schema: object) -> object:
    """The markup does not quote strings, so only the schema can tell the number 12 from the text "12"."""
    value = _CONSTANTS.get(text.strip(), _json(text, otherwise=text))
    types = _declared_types(schema)
    if isinstance(value, str) or ("string" in types and _SCHEMA_TYPES[type(value)].isdisjoint(types)):
        return text
    return value


def _declared_types(schema: object) -> set[str]:
    types = {name for name in _listed(_at(schema, "type")) if isinstance(name, str)}
    if any(isinstance(choice, str) for choice in _listed(_at(schema, "enum"))):
        types.add("string")
    return types.union(*(_declared_types(part) for key in ("anyOf", "oneOf") for part in _listed(_at(schema, key))))


def _at(tree: object, *keys: str) -> object:
    for key in keys:
        tree = tree.get(key) if isinstance(tree, Mapping) else None
    return tree


def _listed(value: object) -> Sequence[object]:
    return value if isinstance(value, list | tuple) else [] if value is None else [value]


def _json(text: str, *, otherwise: object) -> Any:
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False).encode()  # Half of a surrogate pair could not go into the next prompt.
    except (ValueError, RecursionError):
        return otherwise
    return value
