"""Text to token ids and back."""

import functools
import os
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from tokenizers.decoders import DecodeStream

from qwen3_jax.errors import Qwen3Error
from qwen3_jax.text.files import user_path
from qwen3_jax.text.tokenizer.config import TokenizerConfig
from qwen3_jax.text.tokenizer.template import ChatTemplate, Message, Tool
from qwen3_jax.text.tokenizer.vocabulary import read_vocabulary

_BROKEN = "\N{REPLACEMENT CHARACTER}"


class Tokenizer:
    """The tokenizer and the chat template in a checkpoint's folder."""

    def __init__(self, folder: str | os.PathLike[str]):
        self._folder = user_path(folder, "folder")
        config = TokenizerConfig.read(self._folder)
        self._tokenizer = read_vocabulary(self._folder, config)
        self._template = ChatTemplate.read(self._folder, config)

        added = self._tokenizer.get_added_tokens_decoder()
        self.vocab_size: int = max(self._tokenizer.get_vocab_size(with_added_tokens=False), max(added, default=0) + 1)
        """One more than the highest id. A model's embedding may have further, unused rows."""
        self.eos_token_id: int | None = self.token_id(config.named_tokens.get("eos_token", ""))

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Text that spells a special token becomes that token. `add_special_tokens` adds the model's BOS, if any."""
        if not isinstance(text, str):
            raise Qwen3Error(f"text must be a str, got {text!r:.80}.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise Qwen3Error(
                f"The text holds {text[error.start]!r} at index {error.start}, which is not a character. "
                "It was probably not read as UTF-8."
            ) from None
        # The batch call skips the character offsets, which take most of the time and memory on a long text.
        return self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, tokens: ArrayLike, *, skip_special_tokens: bool = False) -> str:
        try:
            ids = np.atleast_1d(tokens)
        except ValueError:
            raise Qwen3Error("tokens must be one row of integers, got rows of different lengths.") from None
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise Qwen3Error(f"tokens must be one row of integers, got {ids.dtype} of shape {ids.shape}.")
        if (unknown := ids[(ids < 0) | (ids >= self.vocab_size)]).size:
            raise Qwen3Error(f"Token id {unknown[0]} is outside the tokenizer's vocabulary, 0..{self.vocab_size - 1}.")
        return self._tokenizer.decode(ids.tolist(), skip_special_tokens=skip_special_tokens)

    def token_id(self, token: str) -> int | None:
        """The id of one entry of the vocabulary, such as `</think>`."""
        if not isinstance(token, str):
            raise Qwen3Error(f"token must be a str, got {token!r:.80}. decode gives the text of an id.")
        return self._tokenizer.token_to_id(token)

    def render_chat(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Tool] | None = None,
        enable_thinking: bool | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        """The text that the model sees for a conversation. Encode it with `add_special_tokens=False`."""
        if self._template is None:
            raise Qwen3Error(
                f"{self._folder} has no chat template, so it cannot take messages. Pass a plain string "
                "(--raw on the command line), or use the model's instruction-tuned version."
            )
        return self._template.render(
            messages, tools=tools, enable_thinking=enable_thinking, add_generation_prompt=add_generation_prompt
        )

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._tokenizer.get_vocab()))

    def __repr__(self) -> str:
        return f"Tokenizer(vocab_size={self.vocab_size}, chat_template={self._template is not None})"


def fewest_tokens(tokenizer: Tokenizer, text: str) -> int:
    """A lower bound that costs nothing, so that a huge text is refused without being tokenized."""
    return len(text) // tokenizer._longest_token


def special_tokens(tokenizer: Tokenizer) -> dict[str, int]:
    return {token.content: id for id, token in tokenizer._tokenizer.get_added_tokens_decoder().items() if token.special}


def last_turn_start(tokenizer: Tokenizer, prompt: list[int]) -> int:
    """The place of a chat prompt's last special token, which opens the reply; if it has none, of its last token."""
    special = set(special_tokens(tokenizer).values())
    return next((place for place in reversed(range(len(prompt))) if prompt[place] in special), len(prompt) - 1)


class CharacterStream:
    """Turns tokens into text one at a time, holding back the bytes of a character until it is whole."""

    def __init__(self, tokenizer: Tokenizer, previous_token: int, *, skip_special_tokens: bool = True):
        self._tokenizer = tokenizer._tokenizer
        # Some decoders drop the space before a text's first word, so start from the prompt's last token.
        primer = [] if _BROKEN in self._tokenizer.decode([previous_token]) else [previous_token]
        self._stream = DecodeStream(ids=primer, skip_special_tokens=skip_special_tokens)
        self._held: list[int] = []

    def push(self, token: int) -> str:
        text = self._stream.step(self._tokenizer, token)
        if text is None:
            self._held.append(token)
            return ""
        self._held.clear()
        return text

    def flush(self) -> str:
        """What was held, less a last character that the token limit cut in two."""
        return self._tokenizer.decode(self._held, skip_special_tokens=True).rstrip(_BROKEN)
