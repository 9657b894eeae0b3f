"""Tables of a run's figures, which are milliseconds unless their names say otherwise."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from benchmarks.gpu.harness import Figures
from benchmarks.gpu.shapes import config_json
from qwen3_jax import Decoder
from qwen3_jax.config import parse_config
from qwen3_jax.model.footprint import step_weight_bytes
from qwen3_jax.model.parameters.paths import abstract_by_path, nested

SIZES = ("0.6b", "1.7b", "4b", "8b")
ENGINES = ("transformers eager", "transformers compiled", "PyTorch CUDA graph", "xla", "pallas", "megakernel")
RATED_TB_S = {"NVIDIA H100 80GB HBM3": 3.35, "NVIDIA H200": 4.8}
"""What NVIDIA gives for each card's memory. No kernel reads at quite that rate."""

_STEP_TARGETS = (
    ("8b 1x128 xla", 7.0, 6.0),
    ("8b 1x128 xla in a jit", 7.0, 6.0),
    ("8b 8x128 xla", 8.0, 6.8),
    ("8b 8x128 xla LLM", 8.0, 6.8),
    *((f"8b {count} more at 128", 6.5, 5.7) for count in (8, 16)),
    *((f"8b {count} more at 8192", 7.2, 6.2) for count in (8, 16)),
    ("8b first token of 128", 15, 9),
    ("0.6b decode_step", 0.8, 0.55),
    *((f"8b {levels} megakernel", 2.92, 2.65) for levels in ("int8", "fp8")),
    ("8b int4 megakernel", 1.86, 1.58),
    ("8b Q4_K_M 1x128 auto", 3.0, 2.3),
    ("8b NVFP4 1x128 auto", 2.8, 2.0),
    ("32b int4 megakernel", 7.0, 6.1),
    ("30b-a3b int4 megakernel", 1.6, 1.2),
    ("0.6b int4 megakernel", 0.46, 0.36),
    ("8b int4 batch 8", 3.2, 2.4),
    ("0.6b 1x128 adapter", 1.4, 1.1),
    ("0.6b 8x128 adapter", 1.6, 1.25),
    ("hybrid-9b prefill 4096", 130, 112),
    ("hybrid-9b 32 rows", 7.5, 6.9),
    ("27b int4 prefill 4096", 440, 390),
    ("35b-a3b int4 prefill 4096", 105, 75),
    ("35b-a3b int4 4 tokens", 3.5, 2.7),
    ("35b-a3b int4 32 rows", 8.0, 6.5),
    ("lookup round", 6.8, 5.9),
    ("small round", 9.0, 7.8),
    ("dflash round", 8.5, 7.2),
    ("int4 dflash round", 3.9, 3.3),
    ("int4 dspark round", 3.5, 2.9),
    ("8b int4 4 tokens", 2.35, 2.0),
    ("8b int4 16 tokens", 2.55, 2.1),
    ("8b int4 32 rows", 3.4, 2.8),
    ("8b int4 prefill 512", 22, 17),
    ("8b fp8 16 tokens", 3.3, 3.0),
    ("8b fp8 128 rows", 6.0, 5.0),
)
_TRAFFIC_TARGETS = (
    ("0.6b mixed first call s", 25, 15),
    ("server first start s", 50, 30),
    ("server second start s", 20, 12),
    ("server 2/s first token ms", 65, 50),
    ("server 12/s per token ms", 14, 10),
)


class Target(NamedTuple):
    case: str
    value: float
    form: str
    must: float
    aim: float | None = None
    lower_is_better: bool = False

    def reaches(self, goal: float) -> bool:
        return self.value <= goal if self.lower_is_better else self.value >= goal


def floor(figures: Figures, size: str, cached_tokens: int = 0) -> float:
    """The milliseconds it takes to read a step's matrices, and a cache of that many tokens, once."""
    return _gigabytes(size, cached_tokens) / figures["read TB/s"]


def _gigabytes(size: str, cached_tokens: int = 0) -> float:
    config = parse_config(config_json(size))
    cache = 2 * config.num_kv_layers * config.num_kv_heads * config.head_dim * cached_tokens
    return (step_weight_bytes(Decoder(config, nested(abstract_by_path(config, "bfloat16")))) + 2 * cache) / 1e9


def speeds(figures: Figures, card: str) -> str:
    def row(name: str, value: Callable[[str], float], form: str = "{:.3g}") -> list[str]:
        return [name, *(form.format(value(size)) for size in SIZES)]

    def time(engine: str, size: str) -> float:
        return figures.get(f"{size} 1x128 {engine}", math.nan)

    def share(rate: float, size: str) -> float:
        return _gigabytes(size) / time("megakernel", size) / rate

    rows = [row(engine, functools.partial(time, engine)) for engine in ENGINES]
    for kind, rate in (("measured", figures["read TB/s"]), ("rated", RATED_TB_S.get(card, math.nan))):
        rows.append(row(f"megakernel, of the {kind} {rate:.2f} TB/s", functools.partial(share, rate), "{:.0%}"))
    return _table(["ms a token", *map(str.upper, SIZES)], rows)


def targets(figures: Figures) -> str:
    def judged(target: Target, goal: float | None) -> str:
        return "" if goal is None else target.form.format(goal) + ("" if target.reaches(goal) else " (missed)")

    measured = [t for t in _targets(collections.defaultdict(lambda: math.nan, figures)) if not math.isnan(t.value)]
    rows = [[t.case, t.form.format(t.value), judged(t, t.must), judged(t, t.aim)] for t in measured]
    return _table(["case", "measured", "must reach", "aim"], rows)


def _targets(f: Figures) -> Iterator[Target]:
    ms, share, times = "{:.3g} ms", "{:.0%}", "{:.2f}x"
    yield Target("0.6B, megakernel", f["0.6b 1x128 megakernel"], ms, 0.65, 0.5, True)
    yield Target("0.6B, pallas", f["0.6b 1x128 pallas"], ms, 0.95, None, True)
    for size, must, aim in (("1.7b", 0.7, 0.85), ("4b", 0.8, 0.92), ("8b", 0.8, 0.92)):
        yield Target(
            f"{size.upper()}, megakernel, of bandwidth",
            floor(f, size) / f[f"{size} 1x128 megakernel"],
            share,
            must,
            aim,
        )
    long = floor(f, "0.6b", 8192 + 64) / f["0.6b 1x8192 megakernel"]
    yield Target("0.6B at context 8,192, megakernel, of bandwidth", long, share, 0.65, 0.85)
    yield Target(
        "`llm.stream`, of `generate`'s speed", f["generate 1024 tokens"] / f["stream 1024 tokens"], share, 0.85, 0.95
    )
    for backend in ("pallas", "megakernel"):
        base = f[f"{backend} capacity 1024"]
        yield Target(
            f"capacity 32,768 over 1,024, {backend}", f[f"{backend} capacity 32768"] / base, times, 1.05, None, True
        )
        yield Target(f"sampled over greedy, {backend}", f[f"{backend} sampled"] / base, times, 1.1, None, True)
    yield Target("first token from a cold start", f["cold start s"], "{:.1f} s", 15, None, True)
    again = f["second command's first token s"] / f["first command's first token s"]
    yield Target("a second command's first token, over the first's", again, times, 0.5, None, True)
    compilations = [seconds for name, seconds in f.items() if name.endswith("compile s")]
    yield Target(
        "megakernel's compilation, slowest size", max(compilations, default=math.nan), "{:.1f} s", 15, None, True
    )
    for size in ("0.6b", "8b"):
        for batch in (8, 64):
            reached = floor(f, size, batch * (1024 + 64)) / f[f"{size} {batch}x1024 pallas"]
            yield Target(f"{size.upper()}, batch {batch}, context 1,024, of bandwidth", reached, share, 0.6, 0.8)
    for batch, context in ((1, 32768), (64, 2048)):
        name, case = f"attention {batch}x{context}", f"decode attention, batch {batch} x {context:,}"
        ours, cache_bytes = f[f"{name} bfloat16"], batch * context * 2 * 8 * 128 * 2
        yield Target(f"{case}, of bandwidth", cache_bytes / (f["read TB/s"] * 1e9) / ours, share, 0.8, 0.92)
        yield Target(f"{case}, speed over cuDNN's", f[f"{name} cudnn"] / ours, times, 1)
        yield Target(f"{case}, speed over XLA's", f[f"{name} xla"] / ours, times, 1)
        yield Target(f"{case}, int8's speed over bfloat16's", ours / f[f"{name} int8"], times, 1.5, 1.85)
    faster = f["8b prefill 4096 transformers"] / f["8b prefill 4096"]
    yield Target("8B, prefill of 4,096, speed over transformers'", faster, times, 1, 1.3)
    for size, must, aim in (("30b-a3b", 0.45, 0.7), ("hybrid-0.8b", 0.4, 0.65)):
        ours = f[f"{size} 1x128 megakernel"]
        reached = floor(f, size) / ours
        yield Target(f"{size}, of bandwidth for its active weights", reached, share, must, aim)
        yield Target(f"{size}, speed over eager transformers'", f[f"{size} 1x128 transformers eager"] / ours, times, 1)
    for size, must, aim in (("0.6b", 20_500, 23_000), ("8b", 7_700, 9_000)):
        yield Target(f"{size}, the mixed workload, tokens a second", f[f"{size} mixed tokens/s"], "{:,.0f}", must, aim)
    kept = f["hybrid-9b mixed tokens/s"] / f["8b mixed tokens/s"]
    yield Target("the 9B hybrid, the mixed workload, of the 8B's speed", kept, times, 0.85, 1)
    for name, must, aim in _TRAFFIC_TARGETS:
        yield Target(name, f[name], "{:.3g}", must, aim, True)
    for name in [name for name in f if name.startswith("server longest wait") and "before" not in name]:
        yield Target(name, f[name], ms, 150, 80, True)
    slower = f["0.6b 32 requests over 8 named adapters s"] / f["0.6b 32 requests over one named adapter s"]
    yield Target("32 requests over 8 adapters, time over one's", slower, times, 1.3, None, True)
    slower = f["server 16 streams beside a grammar s"] / f["server 16 streams beside nothing s"]
    yield Target("16 streams beside a grammar, time over theirs alone", slower, times, 1.25, None, True)
    yield Target("32 streams beside a prompt of 32,768, longest stall", f["longest stall"], ms, 100, None, True)
    for kind, library, must in (("stream", "llm.stream", 0.9), ("mixed", "llm.generate mixed", 0.85)):
        kept = f[f"HTTP {kind} tokens/s"] / f[f"{library} tokens/s"]
        yield Target(f"0.6B, {kind} over HTTP, of the library's speed", kept, share, must)
    for name in [name for name in f if name.startswith("constrained tokens/s") and "before" not in name]:
        yield Target(f"0.6B, {name}", f[name], "{:,.0f}", 1300, 1700)
    for name, must, aim in _STEP_TARGETS:
        yield Target(name, f[name], ms, must, aim, True)
    for case, must in (("edited", 1.2), ("recorded", 1.2), ("on a mesh of one", 1.15)):
        yield Target(
            f"0.6B {case}, time over plain pallas", f[f"0.6b {case}"] / f["0.6b plain"], times, must, 1.05, True
        )
    for weights, kind in itertools.product(("", "int4 "), ("lookup", "small", "dflash", "dspark")):
        slower = f[f"{weights}{kind} 1000 tokens"] / f[f"{weights}plain 1000 tokens"]
        yield Target(f"8B, {weights}{kind} that is never right, time over no draft's", slower, times, 1.05, None, True)
    steps = f["27b int4 mtp round"] / f["27b int4 plain round"]
    yield Target("27B in int4, a round of MTP, time over a plain step's", steps, times, 1.6, 1.35, True)
    yield Target(
        "8B in int4, a stream with DSpark, tokens a second", f["dspark stream tokens/s"], "{:,.0f}", 1000, 1250
    )
    slower = f["35b-a3b partly int4 1x128 auto"] / f["35b-a3b int4 1x128 auto"]
    yield Target("35B-A3B, time with some plain matrices over all in int4", slower, times, 1.4, None, True)
    slower = f["8b int4 prefill"] / f["8b bfloat16 prefill"]
    yield Target("8B, prefill of 4,096, int4's time over bfloat16's", slower, times, 1.25, 1.1, True)
    for levels in ("int8", "fp8", "int4"):
        slower = f[f"8b {levels} xla"] / f["8b bfloat16 xla"]
        yield Target(f"8B on xla, {levels}'s time over bfloat16's", slower, times, 1, None, True)
    for name in [name for name in f if name.endswith(" before") and "pages" not in name]:
        now, most = name.removesuffix(" before"), 1.05 if name.startswith("lone stream") else 1.03
        slower = f[name] / f[now] if "tokens/s" in name else f[now] / f[name]
        yield Target(f"{now}, time over the earlier checkout's", slower, times, most, None, True)
    near, far = (f[f"linear layer 1x{context} us"] for context in (128, 32768))
    yield Target("a linear layer at context 32,768 over 128", far / near, times, 1.05, None, True)
    extra = f["0.6b prefill 131072 extra GB"]
    yield Target("0.6B, prefill of 131,072, memory beyond weights and cache", extra, "{:.2f} GB", 2, None, True)


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])
