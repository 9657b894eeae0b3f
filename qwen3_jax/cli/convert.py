"""`qwen3-jax convert`"""

from typing import Annotated

import typer

from qwen3_jax import checkpoint
from qwen3_jax.checkpoint.write import Format
from qwen3_jax.cli import terminal
from qwen3_jax.cli.flags import AdapterFlag, ProgressFlag, QuantizeFlag, RevisionFlag


def convert(
    source: Annotated[str, typer.Argument(help="A hub id, a Hugging Face folder or an Orbax folder.")],
    dest: Annotated[str, typer.Argument(help="The folder to write.")],
    to: Annotated[Format, typer.Option(help="The format to write.")] = "orbax",
    dtype: Annotated[
        str | None, typer.Option(help="bfloat16, float16 or float32. By default the weights keep their bits.")
    ] = None,
    quantize: QuantizeFlag = None,
    adapter: AdapterFlag = None,
    revision: RevisionFlag = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a checkpoint at DEST.")] = False,
    progress: ProgressFlag = True,
) -> None:
    """Convert a checkpoint between safetensors and Orbax, with its tokenizer."""
    folder = checkpoint.convert(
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
