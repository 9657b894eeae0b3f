"""The toy, scripted to think, to call tools and to answer as a trained model would.

A script acts as a grammar does, so the real engine, template and parsers run, and a request's own grammar has its say.
"""

import json

import numpy as np

from qwen3_jax.serve.service.service import Service
from qwen3_jax.text.parsing.tool_schemas import function_of, parameters_of

THINKING, ANSWER = "Let me see.", "It snows in Oslo."
VALUES = {"city": "Oslo", "degrees": -3}


def filled(schema):
    return {name: VALUES[name] for name in schema.get("properties", ())}


def script_for(sequence):
    """It calls the first tool, and the next one after each result. Then it answers, to the schema if there is one."""
    prompt, options = sequence.tokenizer.decode(sequence.prompt), sequence.options
    thinking = "" if prompt.rstrip().endswith("</think>") else f"{THINKING}\n</think>\n\n"
    thinking = f"<think>\n{thinking}" if thinking and not sequence.in_thinking else thinking
    results = sum(message["role"] == "tool" for message in sequence.messages)
    if tools := options.get("tools", [])[results:]:
        name, arguments = function_of(tools[0])["name"], filled(parameters_of(tools[0]) or {})
        body = json.dumps({"name": name, "arguments": arguments})
        if "<function=" in prompt:
            parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
            body = f"<function={name}>\n{parameters}</function>"
        return f"{thinking}<tool_call>\n{body}\n</tool_call>"
    return thinking + (json.dumps(filled(options["json_schema"])) if "json_schema" in options else ANSWER)


class Script:
    """A `GrammarMatcher` that allows the script's next token, or what the grammar does if that forbids it."""

    is_slow = False

    def __init__(self, tokens, grammar, vocab_size):
        self._tokens, self._grammar, self._words = tokens, grammar, -(-vocab_size // 32)

    def allowed(self):
        mask = np.zeros(self._words, np.uint32)
        mask[self._tokens[0] // 32] = 1 << self._tokens[0] % 32
        return own if self._grammar and not (mask & (own := self._grammar.allowed())).any() else mask

    def take(self, token):
        self._tokens = self._tokens[1:] or self._tokens
        if self._grammar:
            self._grammar.take(token)


class ScriptedService(Service):
    last = None
    """The latest sequence."""

    async def parse(self, *arguments):
        sequences = await super().parse(*arguments)
        for sequence in filter(lambda each: each.messages, sequences):
            tokens = [*sequence.tokenizer.encode(script_for(sequence)), sequence.tokenizer.eos_token_id]
            sequence.matcher, self.last = Script(tokens, sequence.matcher, self.parser.vocab_size), sequence
        return sequences
