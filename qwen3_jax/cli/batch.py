"""`qwen3-jax batch`"""

import dataclasses
import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from qwen3_jax.cli import terminal
from qwen3_jax.cli.flags import ModelFlags, OptionFlags, opening_messages, with_flag_groups
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.files import user_path

if TYPE_CHECKING:
    from qwen3_jax.batch.answerer import Answerer
    from qwen3_jax.batch.cluster import Cluster


@with_flag_groups
def batch(
    source: ModelFlags,
    options: OptionFlags,
    requests: Annotated[Path, typer.Argument(help="JSONL in OpenAI's batch format, or with a prompt or messages.")],
    answers: Annotated[Path, typer.Argument(help="The JSONL file to write, or to complete.")],
    name: Annotated[str | None, typer.Option(help="What the lines call the model; --model by default.")] = None,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on the Ray cluster at this address.")] = None,
) -> None:
    """Answer a file of requests. Run again, it does only what is missing.

    The flags for sampling hold for each line that does not set them itself.
    """
    if "-" in (str(requests), str(answers)):
        raise Qwen3Error("A job reads both its files again when it is resumed, so neither may be -. Name files.")
    from qwen3_jax.batch.job import run_job

    settings = source, name or source.model, options
    tally = run_job(
        user_path(requests),
        user_path(answers),
        lambda: _answerer(*settings) if ray is None else _cluster(ray, *settings),
        progress=source.keywords["progress"],
    )
    summary = f"{answers}: {tally.answered:,} answered now, {tally.earlier:,} before, and {tally.failed:,} failed."
    if tally.first_error and not tally.answered + tally.earlier:
        raise Qwen3Error(f"{summary} {tally.first_error.error}")
    terminal.show_message(summary)
    if tally.first_error:
        terminal.show_message(f"warning: {tally.first_error.error}")


def _answerer(source: ModelFlags, name: str, options: OptionFlags) -> "Answerer":
    from qwen3_jax.batch.answerer import Answerer
    from qwen3_jax.text.options.keywords import FOR_REPLIES

    unloaded = source.open()
    # A bad flag would fail each line. A model without a template may still continue texts.
    unloaded.parser.parse(
        [opening_messages(None, "Hi") if {*FOR_REPLIES} & {*options} else [0]], options, cut_to_fit=True
    )
    return Answerer(unloaded.load(), name, options)


def _cluster(address: str, source: ModelFlags, name: str, options: OptionFlags) -> "Cluster":
    """This process starts no device, as it may share a GPU's node with a worker."""
    try:
        from qwen3_jax.batch.cluster import Cluster
    except ModuleNotFoundError as error:
        raise Qwen3Error(f"--ray needs {error.name}. Install qwen3-jax with its extra, as '.[ray]'.") from None
    folders = {key: _from_anywhere(source.keywords[key]) for key in ("adapter", "adapters", "draft")}
    source = dataclasses.replace(source, model=_from_anywhere(source.model)).with_keywords(**folders, progress=False)
    return Cluster(address, functools.partial(_answerer, source, name, options), source.tensor_parallel)


def _from_anywhere(source: Any) -> Any:
    """Workers have another working directory."""
    if isinstance(source, dict):
        return {name: _from_anywhere(each) for name, each in source.items()}
    return os.path.abspath(source) if source not in (None, "lookup") and os.path.exists(source) else source
