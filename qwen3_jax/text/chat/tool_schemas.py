"""What the tools' JSON schemas say about their parameters. A schema is the user's, and may be of any shape."""

from collections.abc import Mapping, Sequence

from qwen3_jax.text.tokenizer.messages import Tool

ParameterTypes = dict[str, set[str]]
"""For each parameter of a tool, the JSON types that it may have; none if the schema does not say."""


def declared_tools(tools: Sequence[Tool]) -> dict[str, ParameterTypes]:
    functions = (tool.get("function", tool) for tool in tools)
    return {
        name: _parameter_types(_at(function, "parameters"))
        for function in functions
        if isinstance(name := _at(function, "name"), str)
    }


def _parameter_types(root: object) -> ParameterTypes:
    properties = _at(root, "properties")
    return {key: _types(schema, root) for key, schema in properties.items()} if isinstance(properties, Mapping) else {}


def _types(schema: object, root: object) -> set[str]:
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
            unread.append(_at(root, *reference.split("/")[1:]))
    return types


def _at(tree: object, *keys: str) -> object:
    for key in keys:
        tree = tree.get(key) if isinstance(tree, Mapping) else None
    return tree


def _listed(value: object) -> Sequence[object]:
    return value if isinstance(value, list | tuple) else [] if value is None else [value]
