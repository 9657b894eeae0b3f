"""`qwen3-jax serve` under arrivals at random times, and under streams that a new kind of request joins.

As a program, it is that server, with random weights in the place of a checkpoint's.
"""

import contextlib
import http.client
import importlib.util
import json
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.gpu.harness import Figures, Measure, import_from

_SAMPLING = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "ignore_eos": True}
_ARRIVAL_SECONDS, _STREAMS, _JOINS_AFTER = 12, 16, 0.2
_BYTE_TOKENS, _LOGPROB_TOLERANCE = 256, 0.25
_NEWCOMERS = {
    "nothing": None,
    "log-probabilities": {"logprobs": 5},
    "a grammar": {"regex": "( w[0-9]+){2000}", "ignore_eos": False, "stop_token_ids": [0], "max_tokens": 600},
    "biases and penalties": {"logit_bias": {"300": 2}, "min_tokens": 5, "repetition_penalty": 1.2},
    "no top_k": {"top_k": 0, "temperature": 1},
    "a long prompt": {"prompt": list(range(300, 8300))},
}


class _Answer(NamedTuple):
    prompt: list[int]
    text: str
    asked: float
    pieces: list[float]
    """When each came."""


class _Client(NamedTuple):
    port: int

    def request(self, path: str, body: Any = None) -> http.client.HTTPResponse:
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.request(
            "POST" if body else "GET", path, body and json.dumps(body), {"Content-Type": "application/json"}
        )
        return connection.getresponse()

    def stream(self, delay: float, body: dict[str, Any]) -> _Answer:
        time.sleep(delay)
        asked, response = time.perf_counter(), self.request("/v1/completions", _SAMPLING | {"stream": True} | body)
        if response.status != 200:
            raise RuntimeError(response.read())
        events = [(time.perf_counter(), line[6:]) for line in response if line.startswith(b"data: {")]
        text = "".join(json.loads(event)["choices"][0]["text"] for _, event in events)
        return _Answer(body["prompt"], text, asked, [at for at, _ in events])

    def streams(self, work: list[tuple[float, dict[str, Any]]]) -> list[_Answer]:
        with ThreadPoolExecutor(len(work)) as threads:
            return list(threads.map(lambda job: self.stream(*job), work))

    def check(self, answers: list[_Answer], count: int) -> None:
        """Each token of one answer must pass `top_k` when the server scores the text in one pass, with no cache."""
        answer = next(each for each in answers if re.fullmatch(f"( w[0-9]+){{{count}}}", each.text))
        tokens = [_BYTE_TOKENS + int(word) for word in answer.text.split(" w")[1:]]
        scores = self.score(answer.prompt + tokens)
        for logprob, top in list(zip(scores["token_logprobs"], scores["top_logprobs"], strict=True))[-count:]:
            if logprob < sorted(top.values())[-_SAMPLING["top_k"] :][0] - _LOGPROB_TOLERANCE:
                raise AssertionError("a token is not among the likeliest")

    def score(self, tokens: list[int]) -> Any:
        body = {"prompt": tokens, "max_tokens": 0, "echo": True, "logprobs": _SAMPLING["top_k"]}
        return json.load(self.request("/v1/completions", body))["choices"][0]["logprobs"]


def server(size: str, quantize: str, scale: float = 1) -> Measure:
    """Below 1, `scale` shortens the requests, for a trial."""

    def measure() -> Figures:
        with tempfile.TemporaryDirectory() as cache:
            with _started(size, quantize, cache) as (client, first):
                ready = time.perf_counter()
                for length in (1280, 664):  # The checks compile meanwhile.
                    client.score([0] * int(length * scale))
                while b"\nqwen3_jax_compiling 1" in client.request("/metrics").read():
                    time.sleep(0.1)
                figures = {"first start s": first, "all compiled after s": first + time.perf_counter() - ready}
                figures |= _arrivals(client, 2, scale) | _arrivals(client, 12, scale) | _newcomers(client, scale)
            with _started(size, quantize, cache) as (_, second):
                return {f"server {name}": value for name, value in (figures | {"second start s": second}).items()}

    return measure


def _arrivals(client: _Client, rate: int, scale: float) -> Figures:
    draw, work, at, new = random.Random(rate), [], 0.0, int(256 * scale)
    while (at := at + draw.expovariate(rate)) < _ARRIVAL_SECONDS * scale**0.5:
        work.append((at, {"prompt": draw.choices(range(10000), k=int(1024 * scale)), "max_tokens": new}))
    client.check(answers := client.streams(work), new)
    firsts = [each.pieces[0] - each.asked for each in answers]
    later = [(each.pieces[-1] - each.pieces[0]) / (new - 1) for each in answers]
    return {
        f"{rate}/s first token ms": 1e3 * statistics.median(firsts),
        f"{rate}/s per token ms": 1e3 * statistics.median(later),
    }


def _newcomers(client: _Client, scale: float) -> Figures:
    draw, figures, new = random.Random(0), {}, int(600 * scale)
    for name, own in _NEWCOMERS.items():
        work = [(0.0, {"prompt": draw.choices(range(10000), k=64), "max_tokens": new}) for _ in range(_STREAMS)]
        work += [(_JOINS_AFTER, work[0][1] | {"max_tokens": 64} | own)] if own else []
        answers = client.streams(work)[:_STREAMS]
        waits = [b - a for each in answers for a, b in zip(each.pieces, each.pieces[1:], strict=False)]
        figures[f"longest wait beside {name} ms"] = 1e3 * max(waits)
        figures[f"16 streams beside {name} s"] = statistics.median(each.pieces[-1] - each.asked for each in answers)
        client.check(answers, new)
    return figures


@contextlib.contextmanager
def _started(size: str, quantize: str, cache: str) -> Iterator[tuple[_Client, float]]:
    """With the seconds from the start of its process until `/health` says that it is ready."""
    start, environment = time.perf_counter(), os.environ | {"XDG_CACHE_HOME": cache, "CUDA_CACHE_DISABLE": "1"}
    checkout = Path(importlib.util.find_spec("qwen3_jax").origin).parents[1]
    command = [sys.executable, "-m", __name__, size, quantize, checkout]
    with (
        subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process,
        ThreadPoolExecutor(1) as log,
    ):
        try:
            port = next(found[1] for line in process.stderr if (found := re.search(r":(\d+)/v1", line)))
            log.submit(sys.stderr.writelines, process.stderr)
            client = _Client(int(port))
            while client.request("/health").status != 200:
                time.sleep(0.05)
            yield client, time.perf_counter() - start
        finally:
            process.send_signal(signal.SIGKILL)


if __name__ == "__main__":
    size, quantize, checkout = sys.argv[1:]
    import_from(checkout)
    from benchmarks.gpu.decoding import model_of
    from benchmarks.gpu.shapes import config_json
    from benchmarks.gpu.text import standing_in
    from qwen3_jax.cli import main
    from qwen3_jax.config import parse_config

    with standing_in(parse_config(config_json(size)), "bfloat16", lambda: model_of(size, quantize)) as folder:
        main(["serve", "--model", str(folder), "--dtype", "bfloat16", "--port", "0"])
