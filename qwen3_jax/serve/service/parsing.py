"""From a request in any protocol to the sequences that answer it."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from qwen3_jax.errors import Qwen3Error
from qwen3_jax.serve.errors import ApiError, as_api_error
from qwen3_jax.serve.service.limits import within_response_limit
from qwen3_jax.text.request import RequestParser
from qwen3_jax.text.sequence import TextSequence


class Asked(Protocol):
    """A request for texts, in any protocol."""

    @property
    def model(self) -> str | None: ...
    @property
    def stream(self) -> bool: ...
    def options(self) -> dict[str, Any]: ...
    def spellings(self) -> dict[str, str]: ...


def adapter_named(model: str | None, name: str, parser: RequestParser) -> str | None:
    """The one that a request's `model` names, if any. `name` is the base's."""
    if model not in (None, *(names := [name, *parser.adapters])):
        message = f"The model {model!r:.80} is not served here. Ask for {' or '.join(map(repr, names))}."
        raise ApiError(404, message, param="model", code="model_not_found")
    return None if model == name else model


def with_api_temperature(parser: RequestParser, options: dict[str, Any]) -> dict[str, Any]:
    if options.get("temperature") is not None:
        return options
    return options | {"temperature": parser.for_adapter(options.get("adapter_name")).defaults.api_temperature}


def sequences_of(
    parser: RequestParser, asked: Asked, prompts: Sequence[Any], options: Any, n: int
) -> list[TextSequence]:
    with spelled_as(asked.spellings()):
        return within_response_limit(parser.parse(prompts, options, n, cut_to_fit=True))


@contextlib.contextmanager
def spelled_as(spellings: Mapping[str, str]) -> Iterator[None]:
    """The library's errors name its options, and a client knows only its own fields."""
    try:
        yield
    except Qwen3Error as error:
        known, names = as_api_error(error), re.compile(rf"(?<![\w'.])({'|'.join(spellings)})(?![\w'])")
        param = known.param or next(iter(names.findall(str(known))), None)
        message = names.sub(lambda name: spellings[name[0]], str(known))
        raise ApiError(known.status, message, param=param and spellings.get(param, param), code=known.code) from None
