"""From tokens to text as they come, when a character may span several tokens."""

import codecs
import functools
import re
from collections.abc import Collection

from tokenizers import pre_tokenizers

from qwen3_jax.text.tokenizer.tokenizer import Tokenizer, special_tokens

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class CharacterStream:
    """Turns tokens into text one at a time, holding back the bytes of a character until it is whole.

    It works on bytes, since in text the start of a character and a whole U+FFFD look alike.
    """

    def __init__(
        self, tokenizer: Tokenizer, previous_token: int, *, skip_special_tokens: bool = True, kept: Collection[str] = ()
    ):
        """Special tokens that are spelled as one of `kept` are not skipped."""
        self._tokenizer, self._known = tokenizer._tokenizer, tokenizer._token_bytes
        special = special_tokens(tokenizer) if skip_special_tokens else {}
        self._skipped = _skipped_ids(tokenizer, tuple(kept)) if skip_special_tokens else frozenset()
        self._opens_text = previous_token in special.values()
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, *tokens: int) -> str:
        written = [token for token in tokens if token not in self._skipped]
        first = b""
        if self._opens_text and written:
            first, self._opens_text = self._bytes(written.pop(0), opens_text=True), False
        known = self._known
        for token in written:
            if token not in known:
                known[token] = self._bytes(token, opens_text=False)
        return self._utf8.decode(first + b"".join([known[token] for token in written]))

    def _bytes(self, token: int, *, opens_text: bool) -> bytes:
        alone = self._tokenizer.decode([token], skip_special_tokens=False)
        if _BROKEN in alone and _BROKEN not in (spelling := self._tokenizer.id_to_token(token) or ""):
            return _spelled_bytes(spelling)
        if opens_text:
            return alone.encode()
        # Some decoders drop the space before a text's first word, but a second copy is not first.
        return self._tokenizer.decode([token, token], skip_special_tokens=False)[len(alone) :].encode()


@functools.lru_cache(maxsize=4)
def _skipped_ids(tokenizer: Tokenizer, kept: tuple[str, ...]) -> frozenset[int]:
    return frozenset(token for text, token in special_tokens(tokenizer).items() if text not in kept)


def _byte_alphabet() -> dict[str, int]:
    """A byte-level vocabulary spells a printable byte as itself, and the others in turn from U+0100 on."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    others = (byte for byte in range(256) if chr(byte) not in letters)
    return {letter: ord(letter) if ord(letter) < 256 else next(others) for letter in letters}


_BYTE_OF = _byte_alphabet()


def _spelled_bytes(spelling: str) -> bytes:
    """SentencePiece's vocabularies have a token for each byte; in others, any token may hold part of a character."""
    if byte := _BYTE_TOKEN.fullmatch(spelling):
        return bytes.fromhex(byte[1])
    return bytes(_BYTE_OF[letter] for letter in spelling)
