"""Pieces of a grammar in llguidance's dialect of Lark. A user's text only ever gets into one quoted."""

import json
from collections.abc import Iterable, Mapping

import llguidance

from qwen3_jax.errors import Qwen3Error
from qwen3_jax.text.schemas import Schema

ANY_TEXT = "/(?s:.*)/"

# Given free white space, a model can fill its limit with it. And no schema may ask to be only roughly followed.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MOST_LEVELS = 1000
"""llguidance follows references by recursion, and a few thousand levels overflow the stack, which ends the process."""


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")  # Its lexer takes no bare DEL.


def pattern(regex: str) -> str:
    if (len(regex) - len(regex.rstrip("\\"))) % 2:
        raise Qwen3Error("regex cannot be enforced: it ends in a backslash that escapes nothing. Correct it.")
    try:
        return f"/{llguidance.regex_to_lark(regex, use_ascii='d')}/"
    except UnicodeError:
        raise Qwen3Error(f"The regex {regex!r:.80} is not valid Unicode.") from None


def json_value(schema: Schema) -> str:
    try:
        text = json.dumps({**schema, "x-guidance": _JSON_LAYOUT}, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise Qwen3Error(f"A schema must hold only JSON values: {error}.") from None
    if _deepest_path(schema) > _MOST_LEVELS:
        raise Qwen3Error(
            f"A schema's references may lead through {_MOST_LEVELS:,} levels at most, all together. Use fewer of them."
        )
    return f"%json {text}"


def _deepest_path(schema: Schema) -> int:
    """A bound: a path follows each reference once, from the deepest place at which it stands."""
    depths: dict[str, int] = {}
    unread: list[tuple[object, int]] = [(schema, 1)]
    while unread:
        part, depth = unread.pop()
        if isinstance(part, Mapping):
            if isinstance(reference := part.get("$ref"), str):
                depths[reference] = max(depth, depths.get(reference, 0))
            unread += [(inner, depth + 1) for inner in part.values()]
        elif isinstance(part, list | tuple):
            unread += [(inner, depth) for inner in part]
    return sum(depths.values())


def either(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(alternatives)})"


class Definitions:
    """What has to have a name and a line of its own."""

    def __init__(self) -> None:
        self._lines: list[str] = []

    def terminal(self, expression: str) -> str:
        return self._define(f"TEXT_{len(self._lines)}", "", expression)

    def text_through(self, tag: str) -> str:
        """Any text, up to the end of the first such tag."""
        return self._define(f"text_{len(self._lines)}", "[lazy]", f"{ANY_TEXT} {literal(tag)}")

    def rule(self, expression: str) -> str:
        return self._define(f"rule_{len(self._lines)}", "", expression)

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def _define(self, name: str, options: str, expression: str) -> str:
        self._lines.append(f"{name}{options}: {expression}")
        return name
