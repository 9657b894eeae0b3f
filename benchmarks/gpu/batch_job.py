"""`qwen3-jax batch` beside `llm.generate`, on the mixed workload. Loading and compiling are left out of both."""

import json
import tempfile
import time
from pathlib import Path
from typing import Any

import qwen3_jax as qj
from benchmarks.gpu import workload
from benchmarks.gpu.batching import compile_usual_programs
from benchmarks.gpu.decoding import model_of
from benchmarks.gpu.harness import Figures, Measure
from benchmarks.gpu.text import llm_around
from qwen3_jax.batch.answerer import Answerer
from qwen3_jax.batch.job import run_job

_REPEATS = 2


def mixed(size: Any) -> Measure:
    model = model_of(size)
    llm = llm_around(model, cache_memory=0.9)
    compile_usual_programs(llm, pages=2**31)
    prompts, limits = workload.mixed()
    requests = [
        qj.Request(prompt, max_new_tokens=limit, seed=seed)
        for seed, (prompt, limit) in enumerate(zip(prompts, limits, strict=True))
    ]
    options: Any = {"temperature": workload.TEMPERATURE, "ignore_eos": True}

    def generate() -> tuple[float, list[str]]:
        unshared = llm.with_model(model)  # It has the same pool, and finds nothing in it.
        start = time.perf_counter()
        results = unshared.generate(requests, **options)
        seconds = time.perf_counter() - start
        assert [len(result.tokens) for result in results] == limits
        return seconds, [result.text for result in results]

    def job() -> tuple[float, list[str]]:
        """From the file of requests to that of answers, with the model's fingerprint."""
        with tempfile.TemporaryDirectory() as folder:
            source, answers = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
            source.write_text("".join(_line(request, options) for request in requests))
            start = time.perf_counter()
            run_job(source, answers, lambda: Answerer(llm.with_model(model), "model", {}), progress=False)
            seconds = time.perf_counter() - start
            lines = sorted(map(json.loads, answers.read_text().splitlines()), key=lambda line: line["line"])
        bodies = [line["response"]["body"] for line in lines]
        assert [body["usage"]["completion_tokens"] for body in bodies] == limits
        return seconds, [body["choices"][0]["text"] for body in bodies]

    def measure() -> Figures:
        direct, jobs = zip(*[(generate(), job()) for _ in range(_REPEATS)], strict=True)
        (generate_seconds, want), (job_seconds, got) = min(direct), min(jobs)
        # In 16 bits a close choice may tip, and the texts part there. With other seeds or prompts, all would at once.
        assert sum(a.split()[:3] == b.split()[:3] for a, b in zip(want, got, strict=True)) > len(want) / 2
        return {
            f"{size} mixed tokens/s beside a job": sum(limits) / generate_seconds,
            f"{size} mixed tokens/s of a job": sum(limits) / job_seconds,
            f"{size} job's share of generate": generate_seconds / job_seconds,
        }

    job()  # It compiles the fingerprint, and spells each token for the first time.
    return measure


def _line(request: qj.Request, options: dict[str, Any]) -> str:
    own = {"max_tokens": request.options["max_new_tokens"], "seed": request.options["seed"]}
    return json.dumps({"url": "/v1/completions", "body": {"prompt": request.prompt} | own | options}) + "\n"
