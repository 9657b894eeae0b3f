"""Text goes to stdout; all else goes to stderr."""

import contextlib
import io
import json
import os
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, TextIO

from qwen3_jax.errors import Qwen3Error, printable
from qwen3_jax.files import decode_text

if TYPE_CHECKING:
    from qwen3_jax.text.results.types import Completion


@contextlib.contextmanager
def standard_streams() -> Iterator[None]:
    """Around a whole command."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model writes any character, and on Windows a pipe or a file gets a code page that has few of them.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    streams = [stream for stream in (sys.stdout, sys.stderr) if stream is not None]
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stderr(sys.stderr or nowhere):
        try:
            yield
        finally:
            for stream in streams:
                _drop_unwritable(stream)


def _drop_unwritable(stream: TextIO) -> None:
    """What could not be written is still in the buffer, and Python would fail on it again as it exits."""
    try:
        stream.flush()
    except OSError:
        with contextlib.suppress(OSError):
            stream.close()


def stdin() -> TextIO:
    if sys.stdin is None:
        raise Qwen3Error("There is no standard input to read. Run this in a terminal, or pipe the text in.")
    return sys.stdin


def stdout() -> TextIO:
    if sys.stdout is None:
        raise Qwen3Error("Standard output is closed. Run this in a terminal, or redirect its output to a file.")
    return sys.stdout


def read_stdin() -> str:
    return decode_text(stdin().buffer.read(), "Standard input")


def show(piece: str) -> None:
    try:
        print(printable(piece) if stdout().isatty() else piece, end="", flush=True)
    except BrokenPipeError:
        raise  # A reader such as `head` has all that it wants, and typer ends quietly.
    except OSError as error:
        raise Qwen3Error(f"Cannot write to standard output: {error.strerror}. Redirect it elsewhere.") from None


def show_json(fields: Mapping[str, object]) -> None:
    show(json.dumps(fields) + "\n")


def show_table(facts: dict[str, str]) -> None:
    width = max(map(len, facts))
    show("".join(f"{name:{width}}  {fact}\n" for name, fact in facts.items()))


def show_message(message: str) -> None:
    _write_stderr(printable(message) + "\n")


def show_aside(piece: str) -> None:
    _write_stderr(f"\x1b[2m{printable(piece)}\x1b[0m" if sys.stderr.isatty() else piece)


def show_speed(result: "Completion") -> None:
    cached = f" ({result.cached_tokens} cached)" if result.cached_tokens else ""
    speed = f" at {result.decode_tokens_per_second:,.1f} tokens/s" if result.decode_tokens_per_second else ""
    cut = "; cut off by the token limit" if result.finish_reason == "length" else ""
    kept = f", {result.accepted_tokens} of {result.drafted_tokens} drafted ones kept" if result.drafted_tokens else ""
    show_aside(
        f"[{result.prompt_tokens} prompt tokens{cached}, first token after {result.first_token_seconds:.2f} s, "
        f"{len(result.tokens)} new{speed} on {result.backend}{kept}{cut}]\n"
    )


def _write_stderr(text: str) -> None:
    with contextlib.suppress(OSError):  # There is nowhere to say so, and the text on stdout is still wanted.
        print(text, end="", file=sys.stderr, flush=True)
