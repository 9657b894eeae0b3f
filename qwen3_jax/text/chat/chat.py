"""A conversation that keeps its cache between turns."""

import copy
import os
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, Unpack

from qwen3_jax.errors import Qwen3Error
from qwen3_jax.inputs import optional_function
from qwen3_jax.text import display
from qwen3_jax.text.chat import saved_chat
from qwen3_jax.text.chat.cached_prefix import CachedPrefix, reuse
from qwen3_jax.text.chat.reply_parser import ReplyParser
from qwen3_jax.text.chat.tags import END_THINK, THINK
from qwen3_jax.text.files import user_path
from qwen3_jax.text.job import Job
from qwen3_jax.text.request import Options, Request, RequestReader, checked_options
from qwen3_jax.text.results import Reply, Stream
from qwen3_jax.text.runtime import Runtime
from qwen3_jax.text.tokenizer.messages import Message

Turn = str | Message | Sequence[Message]


class Chat:
    """Made by `LLM.chat` or `LLM.open_chat`.

    `messages` and `options` may be changed between turns: each turn renders the whole conversation, and reuses the
    cache as far as the tokens agree. A turn that fails or is interrupted leaves `messages` as they were.
    """

    def __init__(
        self,
        runtime: Runtime,
        reader: RequestReader,
        messages: list[dict[str, Any]],
        options: Mapping[str, Any],
        prefix: CachedPrefix | None = None,
    ):
        self.messages = messages
        self.options: dict[str, Any] = checked_options(options)
        self._runtime, self._reader, self._prefix = runtime, reader, prefix
        self._open_turn: Stream[Reply] | None = None

    def send(self, message: Turn, **options: Unpack[Options]) -> Reply:
        """Adds a user's text, a message or several (such as tools' results), and then the model's reply."""
        turn = self.stream(message, **options)
        for _ in turn:
            pass
        return turn.result

    def stream(
        self, message: Turn, *, on_thinking: Callable[[str], object] | None = None, **options: Unpack[Options]
    ) -> Stream[Reply]:
        """`send`, as pieces of the answer. Pieces of the thinking go to `on_thinking`."""
        added = _as_messages(message)
        optional_function("on_thinking", on_thinking)
        merged: Any = self.options | checked_options(options)
        request = self._reader.read([[*self.messages, *added]], merged)
        # Models that always think have the opening tag at the end of their prompt.
        in_thinking = self._reader.tokenizer.decode(request.prompts[0][-8:]).rstrip().endswith(THINK)
        parser = ReplyParser(in_thinking=in_thinking, tools=merged.get("tools", ()), on_thinking=on_thinking)
        self._abandon_turn()
        self._open_turn = Stream(self._turn(added, request, parser))
        return self._open_turn

    def fork(self) -> "Chat":
        """A chat that goes its own way from here, with a copy of the cache."""
        self._abandon_turn()
        prefix = self._prefix and self._prefix.copy()
        return Chat(self._runtime, self._reader, copy.deepcopy(self.messages), self.options, prefix)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Stores the messages, the options and the cache in one file, for `LLM.open_chat`."""
        self._abandon_turn()
        saved = saved_chat.SavedChat(self.messages, checked_options(self.options), self._prefix)
        saved_chat.write(user_path(path), saved, self._runtime)

    def _turn(self, added: list[dict[str, Any]], request: Request, parser: ReplyParser) -> Generator[str, None, Reply]:
        prefix = reuse(self._prefix, self._runtime, request.prompts[0], request.max_new_tokens)
        job = Job(self._runtime, self._reader.tokenizer, request, prefix, takes_snapshot=True)
        self._prefix = None  # The job donates the cache.
        try:
            yield from filter(None, map(parser.push, job.pieces()))
            cut_off = job.rows[0].finish_reason == "length" or END_THINK in request.stops
            if rest := parser.flush(cut_off=cut_off):
                yield rest
        finally:
            self._prefix = CachedPrefix.of(job.cache, request.prompts[0] + job.rows[0].tokens, job.snapshots)

        fields: dict[str, Any] = vars(job.results()[0]) | {"text": parser.answer}
        reply = Reply(**fields, thinking=parser.thinking, tool_calls=parser.tool_calls)
        self.messages.extend([*added, _as_message(reply)])
        return reply

    def _abandon_turn(self) -> None:
        """A stream that was left unfinished holds the cache until it is closed."""
        if self._open_turn:
            self._open_turn.close()

    def __repr__(self) -> str:
        return f"Chat({len(self.messages)} messages)"

    def _repr_html_(self) -> str:
        return display.conversation(self.messages)


def _as_messages(turn: Turn) -> list[dict[str, Any]]:
    if isinstance(turn, str):
        if not turn:
            raise Qwen3Error("The message is empty. Give some text.")
        return [{"role": "user", "content": turn}]
    messages = [turn] if isinstance(turn, Mapping) else turn
    if not isinstance(messages, Sequence) or not all(isinstance(message, Mapping) for message in messages):
        raise Qwen3Error(
            f"message must be a str, a dict with a role and content, or a list of dicts, got {turn!r:.80}."
        )
    return [dict(message) for message in messages]


def _as_message(reply: Reply) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": reply.text}
    if reply.thinking:
        message["reasoning_content"] = reply.thinking
    if reply.tool_calls:
        message["tool_calls"] = [{"type": "function", "function": call} for call in copy.deepcopy(reply.tool_calls)]
    return message
