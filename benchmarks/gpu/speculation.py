"""What a round of each kind of draft costs, what a draft that is never right does, and a stream with a good one.

All is sampled, on random weights, which say nothing of how often a real draft is right. In `rounds` hardly any is, so
each round also rewinds. In `stream` the acceptance is simulated.
"""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import qwen3_jax as qj
from benchmarks.gpu.conditioning import conditioned
from benchmarks.gpu.decoding import check_tokens, prepared, random_prompt
from benchmarks.gpu.harness import Figures, Measure
from benchmarks.gpu.text import llm_around
from benchmarks.random_drafts import Scripted, random_dflash, random_mtp_head
from qwen3_jax.config.drafts import DFlashConfig, DSparkConfig
from qwen3_jax.engine.prefix_cache import common_length
from qwen3_jax.generation import loop
from qwen3_jax.generation.speculation.draft import Text
from qwen3_jax.generation.speculation.draft_length import Costs
from qwen3_jax.generation.speculation.kinds.lookup import LookupDraft

CONTEXT, LEAD_IN, ROUNDS, TOKENS = 1024, 8, 128, 1000
WIDTHS = {"plain": None, "lookup": 8, "small": 4, "dflash": 15, "dspark": 7, "mtp": 3}
DSPARK_TOKENS_PER_ROUND = 3.7
"""As published for the 8B on MT-Bench."""
_LOOK_AHEAD = 128
_SAMPLING = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
_FREE = Costs(np.float32(0.5), np.float32(0))
"""With these, each round drafts all that it may, however often it was wrong."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Lookup(LookupDraft):
    insists: Any
    """Whether it proposes something even without a match, of which a random text has none."""

    def has_offer(self, text: Text) -> jax.Array:
        return super().has_offer(text) | self.insists


def _draft(kind: str, model: qj.Decoder, small: Any) -> Any:
    """A block's is shaped as z-lab's and DeepSeek's for the 8B: five layers like the target's, which read five."""
    depth = model.config.num_layers
    block = {
        "layers": dataclasses.replace(model.config, num_layers=5, delta_net=None),
        "target_layers": tuple(np.linspace(1, depth - 3, 5).round().astype(int).tolist()),
        "target_depth": depth,
        "mask_token": 0,
    }
    return {
        "plain": lambda: None,
        "lookup": lambda: "lookup",
        "small": lambda: qj.random_model(
            small, seed=1, dtype=model.dtype, quantize="int8" if model.quantized else None
        ),
        "dflash": lambda: random_dflash(DFlashConfig(**block), model),
        "dspark": lambda: random_dflash(DSparkConfig(**block, block_size=7, markov_rank=256), model),
        "mtp": lambda: random_mtp_head(model),
    }[kind]()


def rounds(
    kinds: tuple[str, ...],
    quantize: str | None = None,
    never_right: bool = True,
    sizes: tuple = ("qwen3-8b", "qwen3-0.6b"),
    label: str = "",
) -> Measure:
    model = conditioned(qj.random_model(sizes[0], dtype="bfloat16", quantize=quantize))
    timers = prepared(
        {
            kind: functools.partial(_timer, model, _draft(kind, model, sizes[-1]), WIDTHS[kind], never_right)
            for kind in ("plain", *kinds)
        }
    )
    prefix = "".join(f"{part} " for part in (label, quantize) if part)
    return lambda: {f"{prefix}{kind} {name}": ms for kind, figures in timers().items() for name, ms in figures.items()}


def _timer(model: qj.Decoder, draft: Any, width: int | None, never_right: bool) -> Callable[[], Figures]:
    prompt = random_prompt(model, 1, CONTEXT - LEAD_IN)
    options = {"sampling": qj.Sampling(**_SAMPLING), "key": jax.random.key(0), "draft": draft, "draft_tokens": width}

    def start(forced: bool) -> loop.Run:
        run = loop.start(model, prompt, max_new_tokens=TOKENS, **options)
        if speculation := run.speculation:
            changes = {"draft": _Lookup(np.bool_(forced))} if isinstance(draft, str) else {}
            speculation = dataclasses.replace(speculation, costs=_FREE if forced else speculation.costs, **changes)
        return dataclasses.replace(run, speculation=speculation)

    def launch(steps: int) -> tuple[float, float, np.ndarray]:
        """Its seconds and its rounds, and all tokens so far."""
        run = loop.advance(model, start(forced=True), LEAD_IN)
        before, started = jax.device_get(run.output), time.perf_counter()
        after = jax.device_get(loop.advance(model, run, steps).output)
        seconds = time.perf_counter() - started
        count = (after.drafted_tokens - before.drafted_tokens)[0] / width if width else steps
        return seconds, count, after.tokens[:, : after.lengths[0]]

    def some_rounds() -> tuple[float, np.ndarray]:
        """What more rounds add to a launch, as for a step."""
        (short, few, _), (long, many, tokens) = launch(LEAD_IN), launch(LEAD_IN + ROUNDS)
        assert many - few == int(many - few) > ROUNDS / 2
        return 1e3 * (long - short) / (many - few), tokens

    def many_tokens() -> Figures:
        """From the prompt on, since a draft has to read that too."""
        started = time.perf_counter()
        output = jax.device_get(loop.advance(model, start(forced=False)).output)
        milliseconds = 1e3 * (time.perf_counter() - started)
        assert output.lengths[0] == TOKENS
        check_tokens(model, prompt, output.tokens, among=_SAMPLING["top_k"])
        return {"1000 tokens": milliseconds} | ({"1000 tokens, kept": int(output.accepted_tokens[0])} if width else {})

    def measure() -> Figures:
        times, tokens = zip(*(some_rounds() for _ in range(3)), strict=True)
        assert all(np.array_equal(each, checked) for each in tokens)
        return {"round": float(np.median(times))} | (many_tokens() if never_right else {})

    check_tokens(model, prompt, checked := some_rounds()[1], among=_SAMPLING["top_k"])
    return measure


def stream(size: Any = "qwen3-8b", quantize: str | None = "int4") -> Measure:
    """Tokens per second from the first piece on. DSpark's network runs, and a script then replaces what it proposes.

    The script is the answer with some tokens made wrong. The answer rounds differently with other rounds, so it is
    found in turns: each run is right for longer than the last, until one gives the answer that its script had.
    """
    model = qj.random_model(size, dtype="bfloat16", quantize=quantize)
    plain, prompt = llm_around(model), random_prompt(model, 1, CONTEXT)
    network, is_wrong = _draft("dspark", model, None), _wrong_tokens(WIDTHS["dspark"] or 0)
    drafting = plain.with_draft(_scripted(network, np.zeros(TOKENS)))

    def run(llm: qj.LLM, count: int = TOKENS) -> tuple[float, qj.Completion]:
        pieces = llm.stream(prompt[0].tolist(), max_new_tokens=count, ignore_eos=True, seed=0, **_SAMPLING)
        next(pieces)
        started = time.perf_counter()
        for _ in pieces:
            pass
        # The first piece has at most a round's tokens.
        return (count - network.usual_width - 1) / (time.perf_counter() - started), pieces.result

    def with_script(answer: list[int]) -> qj.LLM:
        return drafting.with_draft(_scripted(network, (np.array(answer) + is_wrong) % model.config.vocab_size))

    answer, known = run(plain)[1].tokens, 0
    for _ in range(TOKENS):
        found = run(with_script(answer), min(known + _LOOK_AHEAD, TOKENS))[1].tokens
        answer, known = found + answer[len(found) :], common_length(found, answer)
        if known == TOKENS:
            break
    check_tokens(model, prompt, np.int32([answer]), among=_SAMPLING["top_k"])

    def measure() -> Figures:
        speeds, results = zip(*(run(with_script(answer)) for _ in range(3)), strict=True)
        assert all(result.tokens == answer for result in results)
        return {
            "dspark stream tokens/s": float(np.median(speeds)),
            "dspark stream tokens per round": TOKENS / (TOKENS - results[0].accepted_tokens),
            "plain stream tokens/s": run(plain.with_draft(None))[0],
        }

    return measure


def _scripted(network: Any, answer: np.ndarray) -> Scripted:
    return Scripted(network, jnp.int32(np.pad(answer, (CONTEXT, 0))[None]))


def _wrong_tokens(width: int) -> np.ndarray:
    """Each token is right by the same chance. Of 200 such draws, the one nearest to the published tokens per round."""

    def tokens_per_round(is_wrong: np.ndarray) -> float:
        made = count = 0
        while made < TOKENS:
            made, count = made + [*is_wrong[made : made + width], True].index(True) + 1, count + 1
        return TOKENS / count

    draws = np.random.default_rng(0).random((200, TOKENS)) > 0.76
    return min(draws, key=lambda is_wrong: abs(tokens_per_round(is_wrong) - DSPARK_TOKENS_PER_ROUND))
