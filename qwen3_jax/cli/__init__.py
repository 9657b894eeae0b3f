"""The `qwen3-jax` command."""

import sys
import warnings
from typing import Annotated

import typer

from qwen3_jax import __version__
from qwen3_jax.cli import compilation_cache, terminal
from qwen3_jax.cli.batch import batch
from qwen3_jax.cli.bench import bench
from qwen3_jax.cli.chat import chat
from qwen3_jax.cli.check import check
from qwen3_jax.cli.convert import convert
from qwen3_jax.cli.flags import StrictCommand
from qwen3_jax.cli.generate import generate
from qwen3_jax.cli.info import info
from qwen3_jax.cli.perplexity import perplexity
from qwen3_jax.cli.serve import serve
from qwen3_jax.errors import Qwen3Error

app = typer.Typer(
    help="Run Qwen3 and its relatives with JAX.",
    add_completion=False,
    # Typer would import pydantic to check the None of an absent `--help`, which doubles the time of a command's help.
    context_settings={"help_option_names": ["-h", "--help"], "default_map": {"help": False}},
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (generate, chat, batch, serve, convert, perplexity, bench, info, check):
    app.command(cls=StrictCommand)(command)


def _show_version(is_asked_for: bool) -> None:
    if is_asked_for:
        terminal.show(f"qwen3-jax {__version__}\n")
        raise typer.Exit


@app.callback()
def _check_stdout(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    if context.invoked_subcommand not in ("batch", "convert"):
        terminal.stdout()


def main(arguments: list[str] | None = None) -> None:
    with terminal.standard_streams(), warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            app(arguments, prog_name="qwen3-jax")
        except (Qwen3Error, OSError) as error:  # Such as a full disk under `--help`, which typer writes itself.
            terminal.show_message(f"error: {error}")
            sys.exit(1)


def _show_warning(message: Warning | str, *place: object, **details: object) -> None:
    terminal.show_message(f"warning: {message}")
    compilation_cache.clear_if_faulty(str(message))
