"""What a line asks for: in OpenAI's batch format, or in short, as the bare body of such a line."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, Self, cast

import pydantic

from qwen3_jax.batch.input import Line
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.serve.errors import ApiError, as_api_error, invalid_body
from qwen3_jax.serve.openai.fields import ChatBody, CompletionBody, EmbeddingBody
from qwen3_jax.text.options.keywords import FOR_REPLIES, Options

_BODIES: dict[str, Any] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/embeddings": EmbeddingBody,
}
_ID_KEYS = ("custom_id", "id")


@dataclasses.dataclass(eq=False)
class LineRequest:
    line: Line
    custom_id: str | int | None = None
    is_short: bool = False
    body: Any = None
    """One of `_BODIES`, unless it has an `error`."""
    error: Qwen3Error | None = None

    @classmethod
    def of(cls, line: Line) -> Self:
        request = cls(line)
        with request.failing():
            request._parse(line.fields())
        return request

    @contextlib.contextmanager
    def failing(self) -> Iterator[None]:
        """A fault in the block is this line's alone."""
        try:
            yield
        except (Qwen3Error, RecursionError) as error:
            self.error = as_api_error(error)

    def options(self, flags: Options) -> dict[str, Any]:
        """Its own, or else the job's. Only a line in OpenAI's format then gets OpenAI's limit of 16 tokens."""
        own = {name: value for name, value in self.body.options().items() if value is not None}
        if isinstance(self.body, CompletionBody):
            if self.body.echo or not self.body.max_tokens:
                raise Qwen3Error("A job only generates, so it takes no echo, nor 0 as max_tokens. Use score_pairs.")
            if "max_tokens" not in self.body.model_fields_set and (self.is_short or "max_new_tokens" in flags):
                del own["max_new_tokens"]
            flags = cast(Options, {name: value for name, value in flags.items() if name not in FOR_REPLIES})
        if (seed := flags.get("seed")) is not None:  # Equal lines get other samples.
            own.setdefault("seed", (seed + (self.line.number << 32)) % 2**64)
        return {**flags, **own}

    def _parse(self, fields: dict[str, Any]) -> None:
        fields = {key: value for key, value in fields.items() if value is not None}  # As a table's empty cells are.
        if id_key := next((key for key in _ID_KEYS if key in fields), None):
            if not isinstance(fields[id_key], str | int):
                raise Qwen3Error(f"{id_key} must be a string or a whole number, got {fields[id_key]!r:.80}.")
            if self.line.repeats:
                raise Qwen3Error(f"Its custom_id is that of line {self.line.repeats} too. Give each line its own.")
            self.custom_id = fields[id_key]

        self.is_short = "messages" in fields or "prompt" in fields
        if self.is_short:
            kind = ChatBody if "messages" in fields else CompletionBody
            body = {key: value for key, value in fields.items() if key not in _ID_KEYS}
        else:
            kind, body = _kind_of(fields), fields["body"]
        try:
            parsed = kind.model_validate(body)
        except pydantic.ValidationError as error:
            raise invalid_body(error.errors(), body) from None
        if getattr(parsed, "stream", False):
            raise ApiError(400, "A job writes whole answers. Leave stream out.", param="stream")
        self.body = parsed


def _kind_of(fields: dict[str, Any]) -> Any:
    if not isinstance(fields.get("body"), dict):
        raise Qwen3Error(f"It needs a prompt, messages, or a url with an object as body, but has {[*fields]!r:.200}.")
    if not isinstance(url := fields.get("url"), str) or url not in _BODIES:
        raise ApiError(400, f"url must be one of {', '.join(_BODIES)}, got {url!r:.80}.", param="url")
    if fields.get("method", "POST") != "POST":
        raise ApiError(400, f"method must be POST, got {fields['method']!r:.80}.", param="method")
    return _BODIES[url]
