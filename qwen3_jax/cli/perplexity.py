"""`qwen3-jax perplexity`"""

import codecs
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, BinaryIO

import typer

from qwen3_jax.cli import terminal
from qwen3_jax.cli.flags import JsonFlag, ModelFlags, with_flag_groups
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.files import decode_text, user_path

if TYPE_CHECKING:
    from qwen3_jax.text.tokenizer.tokenizer import Tokenizer

_DEFAULT_CONTEXT = 2048
_FIRST_READ_BYTES = 4096
_REPORT = "perplexity {perplexity:.4f} over {tokens:,} tokens, in segments of up to {context:,}\n"


@with_flag_groups
def perplexity(
    source: ModelFlags,
    file: Annotated[Path, typer.Argument(help="A UTF-8 text, or - for standard input.")],
    context: Annotated[
        int | None,
        typer.Option(min=2, help="Start afresh after this many tokens. 2048 by default; with --window, never."),
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(min=2, help="Read only this many tokens of the text.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure how well the model predicts a text. It is read through the cache, so --kv-dtype and --window count."""
    import numpy as np

    from qwen3_jax.text.scoring.likelihood import text_logprobs

    if source.options.draft is not None:
        raise Qwen3Error("--draft helps to generate, and perplexity only reads. Leave it out.")
    with _opened(file) as (stream, name):
        unloaded = source.open()
        tokens = _first_tokens(stream, name, unloaded.parser.tokenizer, max_tokens)
    if len(tokens) < 2:
        raise Qwen3Error(f"{file} has {len(tokens)} tokens, and the first is not predicted. Give a longer text.")
    limit = unloaded.parser.context
    context = context or (min(_DEFAULT_CONTEXT, limit) if limit else len(tokens))
    unloaded.parser.check_fits(context, f"--context is {context}")

    logprobs, *_ = text_logprobs(unloaded.load_runtime(), tokens, context)
    loss = -logprobs.mean(dtype=np.float64)
    figures = {"perplexity": float(np.exp(loss)), "loss": float(loss), "tokens": len(tokens) - 1, "context": context}
    if as_json:
        terminal.show_json(figures)
    else:
        terminal.show(_REPORT.format(**figures))


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[tuple[BinaryIO, object]]:
    """The stream, and its name for errors."""
    if str(file) == "-":
        yield terminal.stdin().buffer, "Standard input"
        return
    try:
        stream = user_path(file).open("rb")
    except OSError as error:
        raise Qwen3Error(f"Cannot read {file}: {error.strerror}.") from None
    with stream:
        yield stream, file


def _first_tokens(stream: BinaryIO, name: object, tokenizer: "Tokenizer", count: int | None) -> list[int]:
    """The first `count` tokens of the whole text, from only the start of it.

    A cut changes the tokens next to it, so the part that is read doubles until that no longer changes them.
    """
    if count is None:
        return tokenizer.encode(decode_text(stream.read(), name))
    data = b""
    tokens: list[int] = []
    while True:
        wanted = max(_FIRST_READ_BYTES, len(data))
        data += (more := stream.read(wanted))
        if len(more) < wanted:
            return tokenizer.encode(decode_text(data, name))[:count]
        _, whole_characters = codecs.utf_8_decode(data, "ignore", False)
        earlier, tokens = tokens, tokenizer.encode(decode_text(data[:whole_characters], name))[:count]
        if len(tokens) == count and tokens == earlier:
            return tokens
