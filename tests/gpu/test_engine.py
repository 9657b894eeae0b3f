"""The engine on the kernels, in bfloat16, with so few pages that requests are preempted."""

import itertools
import re

import numpy as np
import pytest

import qwen3_jax as qj
from benchmarks.gpu.decoding import LOGIT_TOLERANCE
from benchmarks.gpu.shapes import config_json
from benchmarks.gpu.text import llm_around
from qwen3_jax.config import parse_config
from qwen3_jax.engine.scheduler import Scheduler
from qwen3_jax.sampling.noise import gumbel, token_keys
from qwen3_jax.text.batching import padded
from tests.engine.support import mixed_requests, some_adapter, wait_until_idle, with_few_pages
from tests.gpu.test_features import CONFIG
from tests.support import tune

pytestmark = pytest.mark.gpu

SMALLER = {"vocab_size": 512, "num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 512}
HYBRID = parse_config(config_json("hybrid-0.8b") | SMALLER | {"linear_num_key_heads": 2, "linear_num_value_heads": 4})


@pytest.mark.parametrize(
    ("config", "kv_dtype"),
    [(CONFIG, None), (CONFIG, "int8"), (HYBRID, None)],
    ids=["dense", "int8", "hybrid"],
)
def test_each_token_is_the_plain_forward_passes_draw(config, kv_dtype, monkeypatch):
    with_few_pages(monkeypatch, 24)
    preempt, preempted = Scheduler.preempt, []
    monkeypatch.setattr(
        Scheduler, "preempt", lambda self, sequence: preempted.append(sequence) or preempt(self, sequence)
    )
    llm = llm_around(qj.random_model(config, dtype="bfloat16"), kv_dtype=kv_dtype)
    requests = [
        qj.Request(each.prompt, max_new_tokens=each.options["max_new_tokens"], seed=index, temperature=index % 2)
        for index, each in enumerate(mixed_requests(30, longest=300))
    ]
    results = llm.generate(requests)
    assert preempted and any(result.cached_tokens for result in results)
    assert llm.generate(requests[1]).backend == "megakernel"
    wait_until_idle(llm)

    texts, _ = padded([request.prompt + result.tokens for request, result in zip(requests, results, strict=True)])
    for logits, request, result in zip(
        np.asarray(llm.model(texts)), llm._parser.parse(requests, {}), results, strict=True
    ):
        count, keys = len(result.tokens), np.tile(np.array(request.params.key, np.uint32), (300, 1))
        noise = np.asarray(gumbel(token_keys(keys, np.arange(300)), np.arange(config.vocab_size)[None]))
        noisy = logits[result.prompt_tokens - 1 :][:count] + request.params.sampling.temperature * noise[:count]
        assert (noisy.max(-1) - noisy[np.arange(count), result.tokens]).max() < LOGIT_TOLERANCE


@pytest.mark.parametrize("case", ["adapters", "window", "grammar", "256 rows"])
def test_further_kinds_of_launch_against_a_plain_cache(case, monkeypatch):
    model, count = qj.random_model(CONFIG, dtype="bfloat16"), 200 if case == "256 rows" else 6
    tune(monkeypatch, batch_sizes=(256 if case == "256 rows" else 8,), chunk_sizes=((2, 128),))
    window = {"window": 100, "keep_first": 4} if case == "window" else {}
    llm, loras = (
        llm_around(model, cache_memory=0.02, **window),
        {"a": some_adapter(model, 0), "b": some_adapter(model, 1)},
    )
    names = [None, *loras] if case == "adapters" else [None]
    options = {"regex": "( w[0-9]+){99}", "stop_token_ids": [0]} if case == "grammar" else {}
    requests = [
        qj.Request(each.prompt, adapter_name=name, **options if index % 2 else {})
        for index, (each, name) in enumerate(zip(mixed_requests(count, longest=150), itertools.cycle(names)))
    ]
    results = llm.with_adapters(loras).generate(requests, max_new_tokens=40, logprobs=2, temperature=1, top_k=20)
    assert {result.backend for result in results} == {"pallas"}
    for request, result in list(zip(requests, results, strict=True))[:: count // 6]:
        own = model.with_lora(loras[name]) if (name := request.options.get("adapter_name")) else model
        text = np.pad(request.prompt + result.tokens, (0, 216 - result.prompt_tokens))[None]
        want = np.asarray(qj.score(own, text, backend="xla", **window).logprobs)[0, result.prompt_tokens - 1 :][:40]
        np.testing.assert_allclose([token.logprob for token in result.logprobs], want, atol=LOGIT_TOLERANCE)
        assert "regex" not in request.options or re.fullmatch("( w[0-9]*)+ ?", result.text)


def test_a_large_batch_applies_filters_and_penalties_inside_its_graph(monkeypatch):
    tune(monkeypatch, batch_sizes=(128,), chunk_sizes=((2, 128),))
    llm = llm_around(qj.random_model(CONFIG, dtype="bfloat16"), cache_memory=0.02)
    prompts = [[index, 1, 2] for index in range(100)]
    plain, penalized = (llm.generate(prompts, max_new_tokens=40, presence_penalty=each) for each in (0, 1e4))
    assert any(len(set(each.tokens)) < 40 for each in plain) and all(len(set(each.tokens)) == 40 for each in penalized)

    # At this temperature all tokens are about as likely, so the filters leave the best 80 and then half of those.
    drawn = llm.generate(prompts, max_new_tokens=40, temperature=1e4, top_k=80, top_p=0.5, seed=0)
    texts = np.array([prompt + each.tokens for prompt, each in zip(prompts, drawn, strict=True)])
    logits = np.asarray(llm.model(texts[:, :-1]))[:, 2:]
    own, ranked = np.take_along_axis(logits, texts[:, 3:, None], axis=2)[..., 0], np.sort(logits)
    assert (own > ranked[..., -41] - LOGIT_TOLERANCE).all() and 0.4 < (own < ranked[..., -20]).mean() < 0.6
