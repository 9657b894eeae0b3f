import random
import time

import qwen3_jax as qj
from qwen3_jax.engine import sizes
from tests.text import toy

SAMPLINGS = [
    {},
    {"temperature": 1.0},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.95},
    {"temperature": 1.5, "top_p": 0.7, "repetition_penalty": 1.3},
    {"frequency_penalty": 0.5},
]


def mixed_requests(count, vocab_size=toy.VOCAB_SIZE, longest=200):
    """Many begin alike, and each has a seed and options of its own."""
    draw = random.Random(0)
    beginning = draw.choices(range(vocab_size), k=longest)

    def request(index):
        ids = beginning[: draw.choice([0, 20, 64, longest])] + draw.choices(range(vocab_size), k=draw.randint(1, 40))
        limit = draw.choice([1, 7, 40, longest])
        return qj.Request(ids, max_new_tokens=limit, seed=index, ignore_eos=True, **SAMPLINGS[index % len(SAMPLINGS)])

    return [request(index) for index in range(count)]


def with_few_pages(monkeypatch, pages):
    """For an `LLM` that has not run yet."""
    monkeypatch.setattr(sizes, "_rounded", lambda _: pages)


def wait_until_idle(llm):
    engine, deadline = llm._runtime.engine, time.monotonic() + 60
    while engine._is_running and time.monotonic() < deadline:
        time.sleep(0.002)
    assert (engine._is_running, engine.usage.rows, engine.usage.pages_in_use) == (False, 0, 0)
