"""Sorting a reply, as it streams, into thinking, answer and tool calls."""

from collections.abc import Callable, Sequence
from typing import Any

from qwen3_jax.text.chat.tool_calls import parse_call
from qwen3_jax.text.stop_strings import StopScanner
from qwen3_jax.text.tokenizer.template import Tool

THINK, END_THINK = "<think>", "</think>"
_CALL, _END_CALL = "<tool_call>", "</tool_call>"


class ReplyParser:
    """Newlines next to a tag are the template's layout: they are dropped here, and it puts them back.

    Those before a call are held, and kept if more of the answer follows.
    """

    def __init__(self, *, in_thinking: bool, tools: Sequence[Tool], on_thinking: Callable[[str], object] | None):
        self._tools, self._on_thinking = tools, on_thinking
        self._thinking: list[str] = []
        self._answer: list[str] = []
        self._call: list[str] = []
        self._newlines = ""
        self.tool_calls: list[dict[str, Any]] = []
        self._opening: str | None = None if in_thinking else ""
        self._enter("thinking" if in_thinking else "answer", after_tag=in_thinking)

    @property
    def thinking(self) -> str:
        return "".join(self._thinking)

    @property
    def answer(self) -> str:
        return "".join(self._answer)

    def push(self, piece: str) -> str:
        """Returns what the piece adds to the answer."""
        known = len(self._answer)
        if self._opening is not None:
            piece = self._open(piece)
        while piece:
            self._take(self._scanner.push(piece))
            if self._scanner.found is None:
                break
            piece = self._scanner.rest
            self._pass_tag()
        return "".join(self._answer[known:])

    def flush(self) -> str:
        known = len(self._answer)
        self._take((self._opening or "") + self._scanner.flush())
        if self._part == "call":
            self._answer += [self._newlines, _CALL, *self._call]
        elif self._part == "answer" and not self._after_tag:
            self._answer.append(self._newlines)
        return "".join(self._answer[known:])

    def _open(self, piece: str) -> str:
        """Only a reply that starts with the tag is thinking; elsewhere the model is talking about it."""
        self._opening = text = (self._opening or "") + piece
        if text.lstrip().startswith(THINK):
            self._opening = None
            self._enter("thinking", after_tag=True)
            return text.lstrip().removeprefix(THINK)
        if THINK.startswith(text.lstrip()):
            return ""
        self._opening = None
        return text

    def _enter(self, part: str, *, after_tag: bool) -> None:
        ends = {"thinking": [END_THINK], "answer": [_CALL] if self._tools else [], "call": [_END_CALL]}
        self._part, self._scanner = part, StopScanner(ends[part])
        self._after_tag = after_tag

    def _take(self, text: str) -> None:
        if self._part == "call":
            self._call.append(text)
            return
        text = self._newlines + (text.lstrip("\n") if self._after_tag else text)
        body = text.rstrip("\n")
        self._newlines = text[len(body) :]
        if not body:
            return
        self._after_tag = False
        (self._thinking if self._part == "thinking" else self._answer).append(body)
        if self._part == "thinking" and self._on_thinking:
            self._on_thinking(body)

    def _pass_tag(self) -> None:
        if self._part == "answer":
            self._enter("call", after_tag=True)
        elif self._part == "thinking":
            self._newlines = ""
            self._enter("answer", after_tag=True)
        else:
            body, self._call = "".join(self._call), []
            call = parse_call(body, self._tools)
            self._enter("answer", after_tag=call is not None)
            if call is None:
                self._take(_CALL + body + _END_CALL)
            else:
                self.tool_calls.append(call)
