"""`qwen3-jax convert`"""

from typing import Annotated

import typer

import qwen3_jax as qj
from qwen3_jax.cli import terminal
from qwen3_jax.cli.flags import LOAD_OPTIONS
from qwen3_jax.files import Format


def convert(
    source: Annotated[str, typer.Argument(help="A hub id, a Hugging Face or Orbax folder, or a GGUF file.")],
    dest: Annotated[str, typer.Argument(help="The folder to write.")],
    to: Annotated[Format, typer.Option(help="The format to write.")] = "orbax",
    dtype: Annotated[
        str | None, typer.Option(help="bfloat16, float16 or float32. By default the weights keep their bits.")
    ] = None,
    quantize: Annotated[str | None, typer.Option(help=LOAD_OPTIONS["quantize"].description)] = None,
    adapter: Annotated[str | None, typer.Option(help="A folder or hub id with a LoRA adapter to merge.")] = None,
    revision: Annotated[str | None, typer.Option(help=LOAD_OPTIONS["revision"].description)] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a checkpoint at DEST.")] = False,
    progress: Annotated[bool, typer.Option(help="Show progress bars in a terminal.")] = True,
) -> None:
    """Convert a checkpoint between safetensors and Orbax, with its tokenizer."""
    folder = qj.convert(
        source,
        dest,
        to=to,
        dtype=dtype,
        quantize=quantize,
        adapter=adapter,
        revision=revision,
        overwrite=overwrite,
        progress=progress,
    )
    terminal.show_message(f"Wrote {folder}")
