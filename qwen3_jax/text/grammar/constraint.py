"""From a request's options to the grammar of its whole reply: free thinking, and then an answer or tool calls."""

import dataclasses
import json
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import llguidance

from qwen3_jax.errors import Qwen3Error
from qwen3_jax.text.chat.tags import CALL, END_THINK, THINK
from qwen3_jax.text.chat.tool_schemas import function_of
from qwen3_jax.text.grammar import lark
from qwen3_jax.text.grammar.matcher import Matcher, compiled
from qwen3_jax.text.grammar.tool_call import call_bodies
from qwen3_jax.text.grammar.vocabulary import grammar_vocabulary
from qwen3_jax.text.options import ANSWER_OPTIONS
from qwen3_jax.text.schemas import as_schema, is_pydantic_class
from qwen3_jax.text.tokenizer.messages import Tool
from qwen3_jax.text.tokenizer.tokenizer import Tokenizer, prompt_ends_with

_AT_ODDS = ("min_new_tokens", "ignore_eos", "continue_final_message")


@dataclasses.dataclass(frozen=True)
class Constraint:
    start: llguidance.LLMatcher
    vocab_size: int
    end_tokens: Collection[int]
    in_thinking: bool
    """Whether the prompt has opened it."""
    json_schema: Any

    def matcher(self) -> Matcher:
        return Matcher(self.start, self.vocab_size, self.end_tokens)

    def parse(self, text: str) -> Any:
        """What a whole reply's JSON stands for, if it is an answer to a schema."""
        if self.in_thinking or text.startswith(THINK):
            text = text.partition(END_THINK)[2].lstrip()
        if self.json_schema is None or text.startswith(CALL):
            return None
        try:
            return (
                self.json_schema.model_validate_json(text) if is_pydantic_class(self.json_schema) else json.loads(text)
            )
        except ValueError as error:  # A class's own validator has objected, or a stop string has cut the text.
            warnings.warn(f"`parsed` is None, as the answer does not pass: {error}", stacklevel=2)
            return None


def constraint_of(
    options: Mapping[str, Any],
    tokenizer: Tokenizer,
    vocab_size: int,
    prompt: Sequence[int],
    end_tokens: Collection[int],
    *,
    is_reply: bool,
) -> Constraint | None:
    """None if the options leave the reply free. One that cannot be enforced is refused here."""
    tools, choice = options.get("tools", ()), options.get("tool_choice", "auto")
    answers = [name for name in ANSWER_OPTIONS if name in options]
    if len(answers) > 1:
        raise Qwen3Error(f"{answers[0]} and {answers[1]} both say what the answer must be. Give one of them.")
    must_call = choice not in ("auto", "none")
    if not (answers or must_call or any(function_of(tool).get("strict") is True for tool in tools)):
        return None
    name = "tool_choice" if must_call else answers[0] if answers else "A strict tool"
    if at_odds := [key for key in _AT_ODDS if options.get(key)]:
        raise Qwen3Error(f"{name} decides where the text starts and ends, so it cannot be used with {at_odds[0]}.")
    if not end_tokens:
        raise Qwen3Error(
            f"{name} needs a token to end the text with, and the checkpoint has none. Pass stop_token_ids."
        )

    definitions = lark.Definitions()
    reply = _answer(options) if answers and not must_call else ""
    if tools or must_call:
        reply = _with_calls(reply, call_bodies(tokenizer, _chosen(tools, choice), definitions), options, definitions)

    in_thinking, has_thought = (prompt_ends_with(tokenizer, prompt, tag) for tag in (THINK, END_THINK))
    may_think = is_reply and tokenizer.token_id(THINK) is not None and not has_thought
    if in_thinking or may_think:
        thinking = rf"{definitions.text_through(END_THINK)} /\n{{0,2}}/"
        reply = f"{thinking} {reply}" if in_thinking else f"({lark.literal(THINK)} {thinking})? {reply}"
    start = compiled(grammar_vocabulary(tokenizer, vocab_size), definitions.grammar(reply), name)
    return Constraint(start, vocab_size, end_tokens, in_thinking, options.get("json_schema"))


def _answer(options: Mapping[str, Any]) -> str:
    if "json_schema" in options:
        return lark.json_value(as_schema(options["json_schema"]))
    return lark.pattern(options["regex"]) if "regex" in options else lark.either(map(lark.literal, options["choices"]))


def _with_calls(answer: str, body: str, options: Mapping[str, Any], definitions: lark.Definitions) -> str:
    """Calls in the place of the answer, if there is one; if they are not required either, within any text."""
    choice, call = options.get("tool_choice", "auto"), f"{lark.literal(CALL)} {body}"
    if choice == "auto" and not answer:
        return f"({definitions.text_through(CALL)} {body})* {lark.ANY_TEXT}"
    several = options.get("parallel_tool_calls", True) and choice in ("auto", "required")
    calls = rf'{call} ("\n" {call})*' if several else call
    return lark.either([answer, calls]) if answer else calls


def _chosen(tools: Sequence[Tool], choice: str | Tool) -> Sequence[Tool]:
    name = choice if isinstance(choice, str) else function_of(choice).get("name")
    chosen = [tool for tool in tools if choice in ("auto", "required") or function_of(tool).get("name") == name]
    if not chosen:
        names = ", ".join(str(function_of(tool).get("name")) for tool in tools)
        advice = f"Use 'auto', 'none', 'required' or one of {names:.200}." if tools else "Pass tools= too."
        raise Qwen3Error(f"tool_choice is {choice!r:.80}, but there is no such tool. {advice}")
    return chosen
