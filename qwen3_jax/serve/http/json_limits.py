"""Limits on how long a request's JSON may take to parse."""

from collections.abc import Iterable

import numpy as np

from qwen3_jax.serve.errors import NOT_AN_OBJECT, ApiError
from qwen3_jax.text.tokenizer.messages import unquoted

_MOST_ITEMS = 200_000
"""Strings, lists and objects. A conversation of 5,000 tool calls and their results has about 130,000."""
_MOST_VALUES = 1_500_000
"""With numbers. The largest body holds about 1,200,000 token ids."""


def check_json(name: str, documents: Iterable[bytes]) -> None:
    """Refuses JSON that would take long to parse, without parsing it. Text within strings is cheap, and not counted."""
    items = values = 0
    for document in documents:
        codes = np.frombuffer(document.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
        is_quote = codes == ord('"')
        outside = codes[~np.logical_xor.accumulate(is_quote)].tobytes()  # With each string's closing quote.
        items += sum(map(outside.count, b'"[{'))
        values += outside.count(b",")
    for count, most, what in (items, _MOST_ITEMS, "strings, lists and objects"), (values, _MOST_VALUES, "values"):
        if count > most:
            raise ApiError(400, f"There are {count:,} {what} in {name}, and {most:,} is the most. Send less at a time.")


def check_arguments(arguments: Iterable[object]) -> None:
    """Those of a conversation's earlier tool calls, which may be JSON within strings."""
    texts = (unquoted(each).encode(errors="replace") for each in arguments if isinstance(each, str))
    check_json("the arguments of tool calls", texts)


def check_body(body: bytes) -> None:
    if b"\0" in body:  # As in UTF-16, which Python would parse but `check_json` would miscount.
        raise ApiError(400, NOT_AN_OBJECT)
    check_json("the body", [body])
