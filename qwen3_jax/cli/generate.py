"""`qwen3-jax generate`"""

from typing import Annotated

import typer

from qwen3_jax.cli import terminal
from qwen3_jax.cli.flags import JsonFlag, ModelFlags, OptionFlags, SystemFlag, opening_messages, with_flag_groups
from qwen3_jax.errors import Qwen3Error

_JSON_FIELDS = (
    "text",
    "tokens",
    "finish_reason",
    "prompt_tokens",
    "backend",
    "drafted_tokens",
    "accepted_tokens",
    "first_token_seconds",
    "decode_tokens_per_second",
)


@with_flag_groups
def generate(
    source: ModelFlags,
    options: OptionFlags,
    prompt: Annotated[str | None, typer.Argument(help="The prompt, or - to read it from standard input.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt as it is, without the template.")] = False,
    system: SystemFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Answer one prompt."""
    if raw and (system is not None or "enable_thinking" in options):
        raise Qwen3Error("--system and --thinking act through the chat template, which --raw leaves out. Drop one.")
    if prompt is None and terminal.stdin().isatty():
        raise Qwen3Error("Give a prompt, or - to read it from standard input.")
    # Editors and `echo` end a text with a newline that its writer did not mean.
    text = terminal.read_stdin().rstrip("\n") if prompt is None or prompt == "-" else prompt
    if not (text if raw else text.strip()):
        raise Qwen3Error("The prompt is empty. Give some text.")
    request = text if raw else opening_messages(system, text)

    unloaded = source.open()
    unloaded.parser.parse([request], options)
    llm = unloaded.load()
    if as_json:
        result = llm.generate(request, **options)
        terminal.show_json({name: getattr(result, name) for name in _JSON_FIELDS})
    else:
        stream = llm.stream(request, **options)
        for piece in stream:
            terminal.show(piece)
        terminal.show("\n")
        result = stream.result
    terminal.show_speed(result)
