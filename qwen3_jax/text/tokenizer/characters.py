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
        special = special_tokens(tokenizer) if skip_special_tokens else {}
        self._bytes = _token_bytes(tokenizer, frozenset(token for text, token in special.items() if text not in kept))
        self._opens_text = previous_token in special.values()
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, *tokens: int) -> str:
        first = b""
        while self._opens_text and tokens:
            if tokens[0] not in self._bytes.skipped:
                first, self._opens_text = self._bytes.of(tokens[0], opens_text=True), False
            tokens = tokens[1:]
        return self._utf8.decode(first + b"".join(map(self._bytes.__getitem__, tokens)))


class _TokenBytes(dict[int, bytes]):
    """What each token adds to a text, worked out when it is first met."""

    def __init__(self, tokenizer: Tokenizer, skipped: frozenset[int]):
        super().__init__(dict.fromkeys(skipped, b""))
        self._tokenizer, self.skipped = tokenizer._tokenizer, skipped

    def __missing__(self, token: int) -> bytes:
        return self.setdefault(token, self.of(token, opens_text=False))

    def of(self, token: int, *, opens_text: bool) -> bytes:
        alone = self._tokenizer.decode([token], skip_special_tokens=False)
        if _BROKEN in alone and _BROKEN not in (spelling := self._tokenizer.id_to_token(token) or ""):
            return _spelled_bytes(spelling)
        if opens_text:
            return alone.encode()
        # Some decoders drop the space before a text's first word, but a second copy is not first.
        return self._tokenizer.decode([token, token], skip_special_tokens=False)[len(alone) :].encode()


_token_bytes = functools.lru_cache(maxsize=4)(_TokenBytes)


def token_bytes(tokenizer: Tokenizer, token: int) -> bytes:
    """What a token spells, a special one too. The unused rows of an embedding spell nothing."""
    return _token_bytes(tokenizer, frozenset())[token] if token < tokenizer.vocab_size else b""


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
