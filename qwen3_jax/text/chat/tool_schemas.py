"""What the tools' JSON schemas say about their parameters. A schema is the user's, and may be of any shape."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from qwen3_jax.text.tokenizer.messages import Tool

ParameterTypes = dict[str, set[str]]
"""For each parameter of a tool, the JSON types that it may have; none if the schema does not say."""


def declared_tools(tools: Sequence[Tool]) -> dict[str, ParameterTypes]:
    return {
        name: _parameter_types(function.get("parameters"))
        for function in map(function_of, tools)
        if isinstance(name := function.get("name"), str)
    }


def function_of(tool: Tool) -> Mapping[str, Any]:
    """The part with the name and the parameters, which OpenAI's form wraps."""
    inner = tool.get("function", tool)
    return inner if isinstance(inner, Mapping) else {}


def alternatives(schema: object, root: object) -> Iterator[Mapping[str, Any]]:
    """Schemas without a choice or a reference at their top, of which a value must fit one."""
    unread, followed = [schema], set()
    while unread:
        part = unread.pop(0)
        if not isinstance(part, Mapping):
            yield {}
        elif isinstance(reference := part.get("$ref"), str) and isinstance(target := _target(reference, root), dict):
            unread += [] if reference in followed else [_without(part, "$ref") | target]
            followed.add(reference)
        elif isinstance(choices := part.get("anyOf"), list):
            unread += [_without(part, "anyOf") | inner for inner in choices if isinstance(inner, dict)]
        elif isinstance(types := part.get("type"), list):
            yield from ({**part, "type": name} for name in types)
        else:
            yield part


def _without(schema: Mapping[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in schema.items() if name != key}


def _parameter_types(root: object) -> ParameterTypes:
    properties = _at(root, "properties")
    return {key: types_of(inner, root) for key, inner in properties.items()} if isinstance(properties, Mapping) else {}


def types_of(schema: object, root: object) -> set[str]:
    types: set[str] = set()
    unread, followed = [schema], set()
    while unread:
        part = unread.pop()
        types.update(name for name in _listed(_at(part, "type")) if isinstance(name, str))
        if any(isinstance(choice, str) for choice in [*_listed(_at(part, "enum")), _at(part, "const")]):
            types.add("string")
        unread += [inner for key in ("anyOf", "oneOf", "allOf") for inner in _listed(_at(part, key))]
        # Pydantic writes each nested model and enum as a reference, such as "#/$defs/Color".
        if isinstance(reference := _at(part, "$ref"), str) and reference not in followed:
            followed.add(reference)
            unread.append(_target(reference, root))
    return types


def _target(reference: str, root: object) -> object:
    return _at(root, *reference.split("/")[1:])


def _at(tree: object, *keys: str) -> object:
    for key in keys:
        tree = tree.get(key) if isinstance(tree, Mapping) else None
    return tree


def _listed(value: object) -> Sequence[object]:
    return value if isinstance(value, list | tuple) else [] if value is None else [value]
