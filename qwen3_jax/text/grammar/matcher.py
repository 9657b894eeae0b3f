"""A compiled grammar, and one row's way through it."""

import functools
import re
from collections.abc import Collection

import llguidance
import numpy as np
from jaxtyping import UInt32

from qwen3_jax.errors import Qwen3Error

MOST_CHARACTERS = 100_000
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_PLACE_IN_GRAMMAR = re.compile(r"^at \d+\(\d+\): |\n +\d+ \| .*|\s*<non-verbose/>|\. Enable 'coerce.*", re.DOTALL)


@functools.lru_cache(maxsize=16)
def compiled(vocabulary: llguidance.LLTokenizer, grammar: str, name: str) -> llguidance.LLMatcher:
    """At its start, where it stays: rows take copies. `name` is the option that it comes from."""
    if len(grammar) > MOST_CHARACTERS:
        raise Qwen3Error(f"{name} makes a grammar of {len(grammar):,} characters, and {MOST_CHARACTERS:,} is the most.")
    if stray := re.search("[\ud800-\udfff]", grammar):
        raise Qwen3Error(f"{name} holds {stray[0]!r}, which is not a character. It was probably not read as UTF-8.")
    start = llguidance.LLMatcher(vocabulary, grammar, log_level=0, limits=_LIMITS)
    start.compute_bitmask()
    if fault := _fault(start) or "; ".join(start.get_grammar_warnings()):
        raise Qwen3Error(f"{name} cannot be enforced: {fault}. Correct or simplify it.")
    return start


def _fault(matcher: llguidance.LLMatcher) -> str:
    fault = _PLACE_IN_GRAMMAR.sub("", matcher.get_error())[:400]
    return "no text that the tokenizer can spell matches it" if fault.startswith("NoExtension") else fault


class Matcher:
    """The `Guide` of one row. Its end tokens are allowed wherever the text is whole, and nowhere else."""

    def __init__(self, start: llguidance.LLMatcher, vocab_size: int, end_tokens: Collection[int]):
        self._start, self._words, self._end_tokens = start, -(-vocab_size // 32), end_tokens

    @functools.cached_property
    def _state(self) -> llguidance.LLMatcher:
        return self._start.deep_copy()

    @property
    def fault(self) -> str:
        """Why it allows nothing any more, if that is so."""
        return _fault(self._state)

    def allowed(self) -> UInt32[np.ndarray, " words"]:
        bits = np.frombuffer(self._state.compute_bitmask(), "<u4", self._words).copy()
        if self._state.is_error():
            return np.zeros_like(bits)
        is_whole = self._state.is_accepting()
        for token in self._end_tokens:
            bit = np.uint32(1 << token % 32)
            bits[token // 32] = bits[token // 32] | bit if is_whole else bits[token // 32] & ~bit
        return bits

    def take(self, token: int) -> None:
        self._state.consume_token(token)
