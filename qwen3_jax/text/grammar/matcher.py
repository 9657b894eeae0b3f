"""A compiled grammar, and one row's way through it."""

import functools
import re
import time
from collections.abc import Collection

import jax
import llguidance
import numpy as np
from jaxtyping import UInt32

from qwen3_jax.errors import Qwen3Error
from qwen3_jax.text.grammar import lark, worker
from qwen3_jax.text.grammar.reply import ReplyShape

_PLACE_IN_GRAMMAR = re.compile(r"^at \d+\(\d+\): |\n +\d+ \| .*|\s*<non-verbose/>", re.DOTALL)
_SECONDS_PER_MASK, _SPARE_SECONDS = 0.025, 1.0
_SLOW_SECONDS, _AVERAGED_MASKS = 0.004, 16


@functools.lru_cache(maxsize=8)  # The largest take about 70 MB.
def compiled(vocabulary: llguidance.LLTokenizer, shape: ReplyShape) -> llguidance.LLMatcher:
    """At its start, where it stays: rows take copies."""
    grammar = shape.write(definitions := lark.Definitions())
    try:
        worker.run(worker.compile_grammar, grammar)  # What has ended in time there will do so here.
    except worker.OverLimitError as error:
        raise Qwen3Error(f"{error} to compile. Simplify it.") from None
    start = llguidance.LLMatcher(vocabulary, grammar, log_level=0, limits=worker.PARSER_LIMITS)
    start.compute_bitmask()
    if fault := _fault(start):
        line = re.match(r"at (\d+)", start.get_error())
        place = line and definitions.places.get(int(line[1]))
        raise Qwen3Error(f"{f'at {place}, ' if place else ''}{fault}. Correct or simplify it.")
    return start


def _fault(matcher: llguidance.LLMatcher) -> str:
    fault = _PLACE_IN_GRAMMAR.sub("", matcher.get_error())[:400]
    return "no text that the tokenizer can spell matches it" if fault.startswith("NoExtension") else fault


class MaskBudget:
    """The CPU time that the samples of a request may spend on masks, for which their whole batch waits."""

    def __init__(self) -> None:
        self._seconds = _SPARE_SECONDS

    @property
    def is_spent(self) -> bool:
        return self._seconds < 0 and jax.process_count() == 1  # Hosts must agree, so there no clock may decide.

    def charge(self, seconds: float) -> None:
        self._seconds = min(self._seconds + _SECONDS_PER_MASK - seconds, _SPARE_SECONDS)


class RowMatcher:
    """The `GrammarMatcher` of one row. Its end tokens are allowed wherever the text is whole, and nowhere else."""

    def __init__(self, start: llguidance.LLMatcher, vocab_size: int, end_tokens: Collection[int], budget: MaskBudget):
        self._start, self._words, self._end_tokens, self._budget = start, -(-vocab_size // 32), end_tokens, budget
        self._state: llguidance.LLMatcher | None = None
        self._taken: list[int] = []
        self.fault = ""
        """Why it allows nothing any more, if that is so."""
        self._mean_seconds = 0.0

    @property
    def is_slow(self) -> bool:
        return self._mean_seconds > _SLOW_SECONDS and jax.process_count() == 1

    def allowed(self) -> UInt32[np.ndarray, " words"]:
        if self._budget.is_spent:
            self.fault = self.fault or f"it takes over {_SECONDS_PER_MASK * 1000:.0f} ms per token"
        if not self.fault:
            began = time.thread_time()
            bits = self._mask()
            self._budget.charge(seconds := time.thread_time() - began)
            self._mean_seconds += (seconds - self._mean_seconds) / _AVERAGED_MASKS
            if not self.fault:
                return bits
        self._state = None  # It may have grown large.
        return np.zeros(self._words, np.uint32)

    def allowed_along(self, tokens: list[int]) -> list[UInt32[np.ndarray, " words"]]:
        masks = [self.allowed()]
        if (state := self._state) is None:
            return masks
        for token in tokens:
            if token in self._end_tokens or not masks[-1][token // 32] >> token % 32 & 1:
                break
            state.consume_token(token)
            masks.append(self.allowed())
        # A fault on the way counts only if the row gets there. It leaves a state that cannot go back.
        if len(masks) > 1 and (self.fault or not state.rollback(len(masks) - 1)):
            masks = masks[:-1] if self.fault else masks
            self.fault, self._state = "", self._start.deep_copy()
            self._state.consume_tokens(self._taken)
        return masks

    def take(self, token: int) -> None:
        if self._state:
            self._taken.append(token)
            self._state.consume_token(token)

    def _mask(self) -> UInt32[np.ndarray, " words"]:
        state = self._state = self._state or self._start.deep_copy()
        bits = np.frombuffer(state.compute_bitmask(), "<u4", self._words).copy()
        self.fault, is_whole = _fault(state), state.is_accepting()
        for token in self._end_tokens:
            bit = np.uint32(1 << token % 32)
            bits[token // 32] = bits[token // 32] | bit if is_whole else bits[token // 32] & ~bit
        return bits
