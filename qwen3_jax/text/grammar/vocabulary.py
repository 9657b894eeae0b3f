"""A tokenizer as llguidance sees it: the bytes that each id adds to a text."""

import functools

import llguidance

from qwen3_jax.text.tokenizer.characters import token_bytes
from qwen3_jax.text.tokenizer.tags import TAGS
from qwen3_jax.text.tokenizer.tokenizer import Tokenizer, special_tokens

_LOOKAHEAD = 1024
"""Bytes of a forced text that are tokenized. Each mask asks for all that is left of it, and uses the first token."""


def grammar_vocabulary(tokenizer: Tokenizer, model_size: int) -> llguidance.LLTokenizer:
    return _indexed(tokenizer._spells_as or tokenizer, model_size)


@functools.lru_cache(maxsize=4)
def _indexed(tokenizer: Tokenizer, model_size: int) -> llguidance.LLTokenizer:
    """It takes a second or two to make."""
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Spellings(tokenizer, model_size)))


class _Spellings:
    """An id that adds nothing has no bytes, and is never allowed. The end is an id past the model's last one.

    Which ids really end a text differs between requests, so `RowMatcher` adds them.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, model_size: int):
        unwritten = {token for text, token in special_tokens(tokenizer).items() if text not in TAGS}
        self.tokens = [b"" if token in unwritten else token_bytes(tokenizer, token) for token in range(model_size)]
        self._tokenizer, self._ids = tokenizer, {spelling: token for token, spelling in enumerate(self.tokens)}
        self._longest = max(map(len, self.tokens))
        self.tokens.append(b"\xff<end>")
        self.eos_token_id, self.special_token_ids = model_size, [model_size]

    def __call__(self, text: bytes) -> list[int]:
        """The tokens of a text that the grammar leaves no choice about.

        The tokenizer's own may spell another: it can normalize, add a space, or find a special token.
        """
        forced = text[:_LOOKAHEAD].decode(errors="ignore")
        text = forced.encode()
        tokens = self._tokenizer.encode(forced, add_special_tokens=False)
        if b"".join(self.tokens[token] for token in tokens if token < self.eos_token_id) == text:
            return tokens
        tokens, start = [], 0
        while piece := self._longest_piece(text[start : start + self._longest]):
            tokens.append(self._ids[piece])
            start += len(piece)
        return tokens

    def _longest_piece(self, text: bytes) -> bytes:
        return next((text[:end] for end in range(len(text), 0, -1) if text[:end] in self._ids), b"")
