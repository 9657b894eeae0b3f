"""`qwen3-jax bench`"""

from typing import Annotated

import typer

from qwen3_jax.cli.flags import JsonFlag, ModelFlags, OptionFlags, with_flag_groups
from qwen3_jax.errors import Qwen3Error


@with_flag_groups
def bench(
    source: ModelFlags,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="The length of the random prompt.")] = 128,
    new_tokens: Annotated[int, typer.Option(min=2, help="How many tokens to generate, greedily.")] = 128,
    batch: Annotated[int, typer.Option(min=1, help="How many rows.")] = 1,
    repeats: Annotated[int, typer.Option(min=1, help="Timed runs after the one that compiles.")] = 3,
    prompt: Annotated[list[str] | None, typer.Option(help="With --draft, a text to answer. May be repeated.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue each --prompt as it is, without the template.")] = False,
    temperature: Annotated[float, typer.Option(help="With --prompt; 0 is greedy.")] = 0,
    as_json: JsonFlag = False,
) -> None:
    """Measure prefill and decoding, and report the median.

    --model may also name a size, such as qwen3-8b, which gets random weights and needs no download.
    With --draft, it answers each --prompt with the draft and without it, and compares the two.
    """
    from qwen3_jax.cli.bench_draft import bench_draft
    from qwen3_jax.cli.bench_steps import bench_steps

    if source.options.draft is not None or prompt or raw or temperature:
        if batch != 1:
            raise Qwen3Error("--draft is measured on one prompt at a time. Leave --batch out.")
        options: OptionFlags = {"max_new_tokens": new_tokens, "temperature": temperature, "seed": 0}
        return bench_draft(source, prompt or [], options, raw=raw, repeats=repeats, as_json=as_json)
    bench_steps(source, prompt_tokens, new_tokens, batch, repeats=repeats, as_json=as_json)
