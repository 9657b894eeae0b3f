"""Text to token ids and back."""

import collections
import functools
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, Unpack

import numpy as np
import tokenizers
from numpy.typing import ArrayLike

from qwen3_jax.errors import Qwen3Error, prefixed
from qwen3_jax.files import user_path
from qwen3_jax.inputs import whole_number
from qwen3_jax.text.tokenizer.config import TokenizerConfig
from qwen3_jax.text.tokenizer.messages import Message, Tool, checked_variables
from qwen3_jax.text.tokenizer.pieces import PieceEncoder
from qwen3_jax.text.tokenizer.special_token_marks import Marks, Pieces
from qwen3_jax.text.tokenizer.template import ChatTemplate, read_templates
from qwen3_jax.text.tokenizer.training import AssistantTurns, Example, TrainingBatch, padded_batch
from qwen3_jax.text.tokenizer.vocabulary import read_vocabulary


class ChatOptions(TypedDict, total=False):
    tools: Sequence[Tool] | None
    enable_thinking: bool | None
    reasoning_effort: str | None
    add_generation_prompt: bool
    """True by default."""
    continue_final_message: bool
    """The text ends within the last message, and no turn is opened after that."""
    template_variables: Mapping[str, Any] | None


class Tokenizer:
    """The tokenizer and the chat template in a checkpoint's folder."""

    def __init__(self, folder: str | os.PathLike[str], template_folder: Path | None = None):
        """`template_folder` is for chat templates that lie elsewhere, as an adapter's may."""
        self._folder = user_path(folder, "folder")
        config = TokenizerConfig.read(self._folder)
        self._tokenizer = read_vocabulary(self._folder, config)

        added = self._tokenizer.get_added_tokens_decoder()
        self.vocab_size: int = max(self._tokenizer.get_vocab_size(with_added_tokens=False), max(added, default=0) + 1)
        """One more than the highest id. A model's embedding may have further, unused rows."""
        self.eos_token_id: int | None = self.token_id(config.named_tokens.get("eos_token", ""))
        self._special = {token.content: id for id, token in added.items() if token.special}
        self._templates = read_templates(template_folder or self._folder, config, Marks(self._special))
        self._spells_as: Tokenizer | None = None
        """Another with the same tokens, whose index for grammars will do."""
        self._turn_ends: dict[ChatTemplate, int | None] = {}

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

    def render_chat(self, messages: Sequence[Message], **options: Unpack[ChatOptions]) -> str:
        """A conversation as text, to read. For its ids use `encode_chat`, as `encode` would trust the messages."""
        return "".join(render_pieces(self, messages, **options))

    def encode_chat(self, messages: Sequence[Message], **options: Unpack[ChatOptions]) -> list[int]:
        """The ids that the model gets for a conversation. Only the template's own special tokens become tokens."""
        return encode_pieces(self, render_pieces(self, messages, **options))

    def batch(
        self, examples: Iterable[Example], max_length: int | None = None, **options: Unpack[ChatOptions]
    ) -> TrainingBatch:
        """Padded tokens to train on, with a mask of all of a text, and of what the assistant wrote in a conversation.

        An example is a str, a list of messages, or `{"messages": ..., "tools": ...}`. One with more than `max_length`
        tokens is an error. Conversations are rendered as for `encode_chat`, with no turn opened after them.
        """
        if isinstance(examples, str | Mapping) or not isinstance(examples, Iterable) or not (examples := [*examples]):
            raise Qwen3Error(f"examples must be a non-empty list of texts or conversations, got {examples!r:.80}.")
        if taken := sorted(options.keys() & {"add_generation_prompt", "continue_final_message"}):
            raise Qwen3Error(f"batch takes no {taken[0]}, as it trains on whole turns. Leave it out.")
        turns: dict[tuple[ChatTemplate, str], AssistantTurns] = {}

        def masked(line: Mapping[str, Any]) -> tuple[list[int], np.ndarray]:
            if "messages" not in line:
                raise Qwen3Error("A dict must have the key 'messages'. For one conversation, pass [messages].")
            tools, variables = line.get("tools") or options.get("tools"), line.get("chat_template_kwargs")
            variables = checked_variables(options.get("template_variables")) | checked_variables(variables)
            own: ChatOptions = options | {"tools": tools, "template_variables": variables}
            encode = functools.partial(self.encode_chat, **own)
            tokens = encode(line["messages"], add_generation_prompt=False)
            if (key := (self._template(tools), repr(variables))) not in turns:
                turns[key] = AssistantTurns.find(encode, self.decode, turn_end(self, tools), self._special.values())
            return tokens, turns[key].mask(tokens, line["messages"])

        rows = []
        for index, example in enumerate(examples):
            with prefixed(f"examples[{index}]"):
                if not isinstance(example, str):
                    rows.append(masked(example if isinstance(example, Mapping) else {"messages": example}))
                elif tokens := self.encode(example):
                    rows.append((tokens, np.ones(len(tokens), bool)))
                else:
                    raise Qwen3Error("It is empty, and has nothing to train on. Leave it out.")
        return padded_batch(rows, None if max_length is None else whole_number("max_length", max_length))

    def _template(self, tools: Sequence[Tool] | None) -> ChatTemplate:
        name = "tool_use" if tools is not None and "tool_use" in self._templates else "default"
        if name not in self._templates:
            kind = " but the one for tools" if self._templates else ""
            raise Qwen3Error(
                f"{self._folder} has no chat template{kind}, so it cannot take these messages. Pass a plain string "
                "(--raw on the command line), or use the model's instruction-tuned version."
            )
        return self._templates[name]

    @functools.cached_property
    def _piece_encoder(self) -> PieceEncoder:
        return PieceEncoder(self._tokenizer)

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._tokenizer.get_vocab()))

    def __repr__(self) -> str:
        return f"Tokenizer(vocab_size={self.vocab_size}, chat_template={bool(self._templates)})"


def chat_template(tokenizer: Tokenizer, tools: Sequence[Tool] | None = None) -> ChatTemplate:
    return tokenizer._template(tools)


def render_pieces(tokenizer: Tokenizer, messages: Sequence[Message], **options: Unpack[ChatOptions]) -> Pieces:
    return tokenizer._template(options.get("tools")).render(messages, **options)


def encode_pieces(tokenizer: Tokenizer, pieces: Pieces) -> list[int]:
    """The whole text's usual ids, unless they have a special token that is not the template's."""
    ids, special = tokenizer.encode("".join(pieces), add_special_tokens=False), set(tokenizer._special.values())
    found = collections.Counter(filter(special.__contains__, ids))
    if found <= collections.Counter(map(tokenizer._special.get, pieces[1::2])):
        return ids
    return tokenizer._piece_encoder.encode(pieces)


def fewest_tokens(tokenizer: Tokenizer, text: str) -> int:
    """A lower bound that costs nothing, so that a huge text is refused without being tokenized."""
    return len(text) // tokenizer._longest_token


def first_difference(first: Tokenizer, second: Tokenizer) -> int | None:
    """The lowest id that both have, but as different tokens. One may have more added tokens after the other's last."""
    ids = range(min(first.vocab_size, second.vocab_size))
    return next((id for id in ids if first._tokenizer.id_to_token(id) != second._tokenizer.id_to_token(id)), None)


def tokenizer_settings(tokenizer: Tokenizer) -> list[Any]:
    """What people change of a checkpoint's, as plain values."""
    templates = {name: template.source for name, template in tokenizer._templates.items()}
    return [tokenizer.vocab_size, tokenizer._special, templates]


def special_tokens(tokenizer: Tokenizer) -> Mapping[str, int]:
    return tokenizer._special


def last_turn_start(tokenizer: Tokenizer, prompt: list[int], ignored: Collection[str]) -> int:
    """The place of a chat prompt's last special token, which opens the reply; if it has none, of its last token."""
    special = {token for text, token in special_tokens(tokenizer).items() if text not in ignored}
    return next((place for place in reversed(range(len(prompt))) if prompt[place] in special), len(prompt) - 1)


def prompt_ends_with(tokenizer: Tokenizer, prompt: Sequence[int], tag: str) -> bool:
    """But for white space after it."""
    last = [token for token in prompt[-8:] if token < tokenizer.vocab_size]
    return tokenizer.decode(last).rstrip().endswith(tag)


def turn_end(tokenizer: Tokenizer, tools: Sequence[Tool] | None) -> int | None:
    """The token with which the chat template ends a reply, if it does so with a token of its own."""
    template = tokenizer._template(tools)
    if template not in tokenizer._turn_ends:
        added = tokenizer._tokenizer.get_added_tokens_decoder()
        tokens = tokenizer.encode(template.after_reply(tools), add_special_tokens=False)
        ends = (token for token in tokens if token in added and not _is_prose(added[token]))
        tokenizer._turn_ends[template] = next(ends, None)
    return tokenizer._turn_ends[template]


def _is_prose(token: tokenizers.AddedToken) -> bool:
    """Whether an added token could be part of a reply, as white space and a plain `</answer>` can."""
    return not token.special and (token.content.isspace() or token.content.startswith("</"))
