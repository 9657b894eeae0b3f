"""A conversation that keeps its cache between turns."""

import contextlib
import copy
import dataclasses
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Unpack

from qwen3_jax.engine import CachedPrefix
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.files import user_path
from qwen3_jax.inputs import optional_function
from qwen3_jax.text.chat import saved_chat
from qwen3_jax.text.chat.replies import ReplyReader
from qwen3_jax.text.options.keywords import Options, checked_options, overridden
from qwen3_jax.text.request import RequestParser
from qwen3_jax.text.results import display
from qwen3_jax.text.results.types import Completion, Reply
from qwen3_jax.text.running.call import Call
from qwen3_jax.text.running.stream import Stream, is_being_read, is_open
from qwen3_jax.text.runtime import Runtime
from qwen3_jax.text.tokenizer.messages import Message
from qwen3_jax.text.tokenizer.tags import THINK

Turn = str | Message | Sequence[Message]


class _LastTurn(NamedTuple):
    call: Call
    stream: weakref.ref[Stream[Reply]]
    thread: threading.Thread


class Chat:
    """Made by `LLM.chat` or `LLM.open_chat`.

    `messages` and `options` may be changed between turns: each turn renders the whole conversation, and reuses the
    cache as far as the tokens agree. A turn that fails or is interrupted leaves `messages` as they were.
    """

    def __init__(
        self,
        runtime: Runtime,
        parser: RequestParser,
        messages: list[dict[str, Any]],
        options: Mapping[str, Any],
        prefix: CachedPrefix | None = None,
    ):
        self.messages = messages
        self.options: dict[str, Any] = checked_options(options)
        self._runtime, self._parser, self._prefix = runtime, parser, prefix
        self._last_turn: _LastTurn | None = None
        self._lock = threading.Lock()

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
        merged: Any = overridden(self.options, checked_options(options))

        def conclude(completion: Completion) -> tuple[str, Reply]:
            rest, reply = parser.conclude(completion)
            if reply.finish_reason != "cancelled":
                self.messages.extend(added)
                if merged.get("continue_final_message"):
                    self.messages[-1] = _continued(self.messages[-1], parser, reply)
                else:
                    self.messages.append(_as_message(reply))
            return rest, reply

        with self._alone():
            (request,) = self._parser.parse([[*self.messages, *added]], merged)
            parser = ReplyReader(request, on_thinking)
            request.in_chat, request.prefix = True, self._prefix
            call = Call(self._runtime, [request], streamed=True)
            stream = Stream(call, parser.push, conclude)
            self._prefix, self._last_turn = None, _LastTurn(call, weakref.ref(stream), threading.current_thread())
        return stream

    def fork(self) -> "Chat":
        """A chat that goes its own way from here. The two share the pages of what they have in common."""
        with self._alone():
            return Chat(self._runtime, self._parser, copy.deepcopy(self.messages), self.options, self._prefix)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Stores the messages, the options and the cache in one file, for `LLM.open_chat`."""
        with self._alone():
            saved = saved_chat.SavedChat(self.messages, checked_options(self.options), self._prefix)
            saved_chat.write(user_path(path), saved, self._runtime)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """Takes the cached prefix back from the last turn.

        A turn that this caller has left unfinished is closed.
        """
        if not self._lock.acquire(blocking=False):
            raise _in_use()
        try:
            if turn := self._last_turn:
                if (stream := turn.stream()) and is_open(stream):
                    if is_being_read(stream) or (turn.thread.is_alive() and turn.thread != threading.current_thread()):
                        raise _in_use()
                    stream.close()
                turn.call.join()
                self._prefix, self._last_turn = turn.call.sequences[0].prefix, None
            yield
        finally:
            self._lock.release()

    def __repr__(self) -> str:
        return f"Chat({len(self.messages)} messages)"

    def _repr_html_(self) -> str:
        return display.conversation(self.messages)


def _in_use() -> Qwen3Error:
    return Qwen3Error(
        "This chat is in the middle of a turn in another thread or task. Wait for that one or close its stream, "
        "or give each its own chat, from llm.chat() or chat.fork()."
    )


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


def _continued(message: dict[str, Any], parser: ReplyReader, reply: Reply) -> dict[str, Any]:
    if parser.begun_thinking:
        begun = parser.begun.lstrip().removeprefix(THINK).lstrip("\n")
        whole = dataclasses.replace(reply, thinking=begun + reply.thinking)
    else:
        whole = dataclasses.replace(reply, text=parser.begun + reply.text)
    return message | _as_message(whole) | {"role": message["role"]}
