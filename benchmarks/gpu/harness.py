"""Runs benchmarks in processes of their own, which compile side by side and are timed one at a time."""

import contextlib
import dataclasses
import importlib
import multiprocessing
import os
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

Figures = dict[str, float]
Measure = Callable[[], Figures]
"""What a benchmark returns once it has compiled everything and checked its results."""

_CONTEXT_GIB = 1


@dataclasses.dataclass(frozen=True)
class Job:
    benchmark: str
    """`module.function` in this package. It is imported only in the job's process."""
    arguments: tuple = ()
    gibibytes: float = 4
    checkout: str = ""
    """An earlier one, from which to import `qwen3_jax`. The name of each figure then ends in "before"."""
    from_checkout: bool = False
    """Whether the benchmark would come from there too, as it must if it uses names that have changed."""
    card: str = ""
    """The compute capability of another one, for which to build the kernels. It ends the name of each figure."""

    @property
    def suffix(self) -> str:
        return " before" * bool(self.checkout) + f" as {self.card}" * bool(self.card)


def median_seconds(run: Callable[[], object], repeats: int = 5) -> float:
    def once() -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(repeats))


def run_all(jobs: Sequence[Job], card_gibibytes: float) -> dict[Job, Figures]:
    """Takes as many jobs at once as fit the card. A job that fails prints why, and is left out of the result."""
    waves: list[list[Job]] = []
    for job in jobs:
        fitting = (w for w in waves if sum(j.gibibytes + _CONTEXT_GIB for j in [*w, job]) < card_gibibytes)
        if (wave := next(fitting, None)) is None:
            waves.append(wave := [])
        wave.append(job)
    return {job: figures for wave in waves for job, figures in _run_wave(wave, card_gibibytes).items()}


def _run_wave(jobs: Sequence[Job], card_gibibytes: float) -> dict[Job, Figures]:
    context = multiprocessing.get_context("spawn")
    started = []
    for job in jobs:
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(job, job.gibibytes / card_gibibytes, theirs), daemon=True)
        process.start()
        theirs.close()
        started.append((job, process, ours))

    def answer(pipe: Any) -> Any:
        try:
            return pipe.recv()
        except EOFError:
            return None

    results = {}
    for job, process, pipe in [(job, process, pipe) for job, process, pipe in started if answer(pipe)]:
        pipe.send("measure")
        if figures := answer(pipe):
            print(*(f"{name}: {value:.6g}" for name, value in figures.items()), sep="\n", flush=True)
            results[job] = figures
        process.join()
    return results


def import_from(checkout: str, *, benchmarks_too: bool = False) -> None:
    assert "qwen3_jax" not in sys.modules, "this checkout would be timed against itself"
    folder = os.path.join(checkout, *__package__.split(".")) if benchmarks_too else os.path.dirname(__file__)
    sys.modules[__package__].__path__ = [folder]
    sys.path.insert(0, checkout)


def _building_for(card: str) -> contextlib.AbstractContextManager:
    if not card:
        return contextlib.nullcontext()
    return importlib.import_module("tests.pallas_kernels.cards").building_for(card)


def _serve(job: Job, share_of_card: float, pipe: Any) -> None:
    os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "true", "XLA_PYTHON_CLIENT_MEM_FRACTION": f"{share_of_card:.4f}"}
    if job.checkout:
        import_from(job.checkout, benchmarks_too=job.from_checkout)
    module, function = job.benchmark.split(".")
    try:
        with _building_for(job.card):
            measure = getattr(importlib.import_module(f"{__package__}.{module}"), function)(*job.arguments)
            pipe.send("ready")
            pipe.recv()
            pipe.send({name + job.suffix: value for name, value in measure().items()})
    except Exception:
        traceback.print_exc()
