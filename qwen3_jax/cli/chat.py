"""`qwen3-jax chat`"""

import contextlib
import importlib
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from qwen3_jax.cli import terminal
from qwen3_jax.cli.flags import ModelFlags, OptionFlags, SystemFlag, opening_messages, with_flag_groups
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.files import decode_text, user_path

if TYPE_CHECKING:
    from qwen3_jax.text.chat.chat import Chat

_HELP = "Ctrl-C stops a reply. Commands: /think, /nothink, /undo, /clear, /save FILE, /help, /exit\n"


@with_flag_groups
def chat(
    source: ModelFlags,
    options: OptionFlags,
    system: SystemFlag = None,
    resume: Annotated[Path | None, typer.Option(help="Go on with a chat that /save stored.")] = None,
) -> None:
    """Hold a conversation, a line for each message."""
    if resume and system is not None:
        raise Qwen3Error("A saved chat has its own system message. Drop --system or --resume.")
    if resume:
        from qwen3_jax.text.chat import saved_chat

        saved_chat.read_header(user_path(resume))
    interactive = terminal.stdin().isatty()
    unloaded = source.open()
    unloaded.parser.parse([opening_messages(system, "Hi")], options)
    llm = unloaded.load()
    conversation = llm.open_chat(resume, **options) if resume else llm.chat(system, **options)

    terminal.show_aside(_HELP)
    for line in filter(str.strip, _typed_lines() if interactive else _piped_lines()):
        if line.strip() in ("/exit", "/bye"):
            break
        try:
            if not _run_command(line, conversation):
                _answer(line, conversation)
        except (KeyboardInterrupt, Qwen3Error) as error:
            if not interactive:  # A script's later lines count on this one.
                raise
            if isinstance(error, Qwen3Error):
                terminal.show_message(f"error: {error}")
            else:
                terminal.show_aside("\n[interrupted; this turn is forgotten]\n")


def _piped_lines() -> Iterator[str]:
    return (decode_text(line, "Standard input").removesuffix("\n") for line in sys.stdin.buffer)


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # Gives `input` editing and history.
    while True:
        try:
            yield input(">>> ")
        except KeyboardInterrupt:
            terminal.show_aside("\n[/exit or Ctrl-D ends the chat]\n")
        except EOFError:
            terminal.show_aside("\n")
            return


def _run_command(line: str, conversation: "Chat") -> bool:
    """Whether the line was a command."""
    messages = conversation.messages
    questions = [index for index, message in enumerate(messages) if message["role"] == "user"] or [len(messages)]
    match line.strip().split(maxsplit=1):
        case ["/think" | "/nothink" as switch]:
            conversation.options["enable_thinking"] = switch == "/think"
        case ["/help" | "/?"]:
            terminal.show_aside(_HELP)
        case ["/undo"]:
            del messages[questions[-1] :]
        case ["/clear"]:
            del messages[questions[0] :]
        case ["/save", typed]:
            conversation.save(path := _unquoted(typed))
            terminal.show_aside(f"[saved; go on with --resume {shlex.quote(path)}]\n")
        case [word, *_] if word.startswith("/") and word[1:].isalpha():
            terminal.show_aside(f"[not understood, and not sent] {_HELP}")
        case _:
            return False
    return True


def _unquoted(path: str) -> str:
    """A path may come quoted as for a shell. A shell's full rules would spoil `Bob's chat` and `C:\\chats`."""
    if len(path) > 2 and path[0] == path[-1] and path[0] in "'\"":
        return path[1:-1]
    return path.replace("\\ ", " ")


def _answer(line: str, conversation: "Chat") -> None:
    thinking = False

    def show_thinking(piece: str) -> None:
        nonlocal thinking
        thinking = True
        terminal.show_aside(piece)

    stream = conversation.stream(line, on_thinking=show_thinking)
    for piece in stream:
        if thinking:
            thinking = False
            terminal.show_aside("\n\n")
        terminal.show(piece)
    terminal.show("\n")
    terminal.show_speed(stream.result)
