"""`qwen3-jax bench --draft`: the same prompts with the draft and without it."""

import statistics
from typing import Any

from qwen3_jax.cli import terminal
from qwen3_jax.cli.flags import ModelFlags, opening_messages
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.text.llm import LLM
from qwen3_jax.text.options.keywords import Options
from qwen3_jax.text.request import Prompt
from qwen3_jax.text.results.types import Completion

_LINE = (
    "{plain_tokens_per_second:,.1f} -> {draft_tokens_per_second:,.1f} tokens/s, {speedup:.2f} times as fast; "
    "{tokens_per_pass:.2f} tokens per pass, {accepted_tokens} of {drafted_tokens} drafted ones kept"
)
_PARTED = "; rounding tipped a near tie, and the texts part at token {same_tokens}"


def bench_draft(
    source: ModelFlags, texts: list[str], options: Options, *, raw: bool, repeats: int, as_json: bool
) -> None:
    if source.options.draft is None or not texts:
        raise Qwen3Error("--draft and --prompt go together: what a draft gains depends on the text. Give both.")
    prompts: list[Prompt] = [text if raw else opening_messages(None, text) for text in texts]
    unloaded = source.open()
    unloaded.parser.parse(prompts, options)
    llm = unloaded.load()
    rows = [compare(llm, prompt, options, repeats, source.options.draft_tokens) for prompt in prompts]
    if as_json:
        terminal.show_json({"model": source.model, "draft": source.options.draft, "prompts": rows})
        return
    lines = [(_LINE + _PARTED * (row["same_tokens"] < row["tokens"])).format(**row) for row in rows]
    terminal.show_table({f"prompt {number}": line for number, line in enumerate(lines, 1)})


def compare(llm: LLM, prompt: Prompt, options: Options, repeats: int, draft_tokens: int | None) -> dict[str, Any]:
    """Speeds are of whole calls, with the reading of the prompt. The two sides take turns, and first compile."""
    without = llm.with_draft(None)

    def run(drafts: bool) -> Completion:
        # Each of these has a prefix cache of its own, so the prompt is read every time.
        fresh = llm.with_draft(llm.draft, draft_tokens) if drafts else without.with_draft(None)
        return fresh.generate(prompt, **options)

    def speed(results: tuple[Completion, ...]) -> float:
        return statistics.median(
            len(each.tokens) / (each.first_token_seconds + each.decode_seconds) for each in results
        )

    plain, drafted = zip(*[(run(False), run(True)) for _ in range(1 + repeats)][1:], strict=True)
    last, pairs = drafted[-1], zip(plain[-1].tokens, drafted[-1].tokens, strict=False)
    return {
        "tokens": len(last.tokens),
        "same_tokens": next((index for index, (a, b) in enumerate(pairs) if a != b), len(last.tokens)),
        "drafted_tokens": last.drafted_tokens,
        "accepted_tokens": last.accepted_tokens,
        "tokens_per_pass": len(last.tokens) / max(len(last.tokens) - last.accepted_tokens, 1),
        "plain_tokens_per_second": speed(plain),
        "draft_tokens_per_second": speed(drafted),
        "speedup": speed(drafted) / speed(plain),
    }
