"""From the token floor's arrays of log-probabilities to tokens with their text."""

import functools
from collections.abc import Sequence

import numpy as np

from qwen3_jax.text.results import TokenLogprob
from qwen3_jax.text.tokenizer.characters import CharacterStream
from qwen3_jax.text.tokenizer.tokenizer import Tokenizer


def token_logprobs(
    tokenizer: Tokenizer,
    previous_token: int,
    tokens: Sequence[int],
    row: int,
    logprobs: np.ndarray,
    top_tokens: np.ndarray,
    top_logprobs: np.ndarray,
) -> list[TokenLogprob]:
    """A character that spans tokens is the text of its last one, so that the texts join to the whole."""

    @functools.cache
    def spelling(token: int) -> str:
        return tokenizer.decode([token]) if token < tokenizer.vocab_size else ""

    def alternatives(index: int) -> tuple[TokenLogprob, ...]:
        pairs = zip(top_tokens[row, index].tolist(), top_logprobs[row, index].tolist(), strict=True)
        return tuple(TokenLogprob(token=token, text=spelling(token), logprob=logprob) for token, logprob in pairs)

    characters = CharacterStream(tokenizer, previous_token, skip_special_tokens=False)
    return [
        TokenLogprob(
            token=token,
            text=characters.push(token),
            logprob=float(logprobs[row, index]),
            alternatives=alternatives(index),
        )
        for index, token in enumerate(tokens)
    ]
