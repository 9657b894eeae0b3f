"""Seeded traffic with every option, over a tiny pool. Each request must give what it gives alone."""

import dataclasses
import functools
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import qwen3_jax as qj
from qwen3_jax.engine.scheduler import Scheduler
from tests.engine.support import SAMPLINGS, some_adapter, wait_until_idle, with_few_pages, with_steps
from tests.model.parity import cases
from tests.support import tune
from tests.text import toy

LONGEST = 256
slow = pytest.mark.slow
KINDS = [
    pytest.param("qwen3_next", {"quantize": "int8"}, 0, id="quantized hybrid with experts"),
    *(
        pytest.param(name, settings, seed, marks=slow, id=f"{name} {settings} {seed}")
        for seed in (1, 2)
        for name, settings in [
            ("qwen3-tied", {"draft": "lookup"}),
            ("qwen3-tied", {"draft": "itself", "prefix_cache": False}),
            ("qwen3-tied", {"window": 150}),
            ("qwen3-tied", {"kv_dtype": "int8"}),
            ("qwen3_5_text", {"draft": "lookup" if seed == 1 else "itself"}),
            ("qwen3_5_text", {"window": 130, "keep_first": 2}),
            ("qwen3_moe", {"quantize": "int4"}),
            ("qwen2-sliding", {}),
            ("starcoder2", {}),
        ]
    ),
]


def some_options(draw):
    options = {"seed": draw.randrange(2**32), "max_new_tokens": draw.choice([1, 6, 30, 90]), "logprobs": 1}
    options |= draw.choice(SAMPLINGS) | {"adapter_name": draw.choice([None, "a", "b"]), "cache_salt": draw.choice("ab")}
    return options | draw.choice(
        [
            {"ignore_eos": True},
            {"ignore_eos": True, "logprobs": None},
            {"regex": "[a-f]{3,60}"},
            {"choices": ["yes", "no"], "logprobs": 3},
            {"logit_bias": {draw.randrange(200): 5.0}, "min_new_tokens": 1},
            {"stop": list("abcd"), "stop_token_ids": draw.sample(range(200), 9)},
        ]
    )


def some_client(draw, beginning, *, chats=False):
    """A function of an `LLM`, which gives each of its results with the prompt and the options that it came from."""
    prompts = [
        beginning[: draw.choice([0, 20, 64, 130])] + draw.choices(range(200), k=draw.randint(1, 30)) for _ in "abc"
    ]
    options, texts = [some_options(draw) for _ in prompts], ["".join(draw.choices("xyz ", k=20)) for _ in "ab"]

    def listed(llm):
        results = llm.generate([qj.Request(prompt, **own) for prompt, own in zip(prompts, options, strict=True)])
        return list(zip(prompts, options, results, strict=True))

    def streamed(llm):
        stream = llm.stream(prompts[0], **options[0])
        assert "".join(stream) == stream.result.text
        return [(prompts[0], options[0], stream.result)]

    def cancelled(llm):
        with llm.stream(prompts[0], max_new_tokens=90, ignore_eos=True) as stream:
            next(stream, None)
        return []

    def chatted(llm):
        own = options[0] | {"max_new_tokens": 12}
        chat, turns = llm.chat(**own), []
        for text in texts:
            turns.append(([*chat.messages, {"role": "user", "content": text}], own, chat.send(text)))
        return turns

    return chatted if chats else draw.choice([listed, listed, streamed, cancelled, chatted])


def crowding(llm):
    """Too long for the pool to hold all of them at once."""
    prompts, options = [[index] * 40 for index in range(3)], {"max_new_tokens": 130, "ignore_eos": True, "logprobs": 0}
    return [(prompt, options, result) for prompt, result in zip(prompts, llm.generate(prompts, **options), strict=True)]


@pytest.mark.parametrize(("name", "settings", "seed"), KINDS)
def test_each_request_gives_what_it_gives_alone(tmp_path, monkeypatch, name, settings, seed):
    draw, preempt, preempted = random.Random(seed), Scheduler.preempt, []
    with_few_pages(monkeypatch, 7)
    tune(monkeypatch, batch_sizes=(1, 4) if seed else (4,), chunk_sizes=((2, 32),))
    with_steps(monkeypatch, functools.partial(random.Random(seed).choice, [1, 2, 7, 40, 256]))
    monkeypatch.setattr(Scheduler, "preempt", lambda self, sequence: preempted.append(1) or preempt(self, sequence))
    config = dataclasses.replace(qj.load_model(cases.STORED / name).config, vocab_size=toy.VOCAB_SIZE, max_context=512)
    folder = toy.write_tokenizer(qj.save(qj.random_model(config), tmp_path / "model", to="safetensors"))
    settings = settings | ({"draft": folder} if settings.get("draft") == "itself" else {})
    base = qj.load(folder, dtype="float32", **settings)
    loras = {"a": some_adapter(base.model, 0), "b": some_adapter(base.model, 1)}
    llm, beginning = base.with_adapters(loras), draw.choices(range(200), k=130)

    clients = [crowding, *(some_client(draw, beginning) for _ in range(40 if seed else 12))]
    # Among the others, these rows may happen never to run together, and a chat never to keep its pages.
    outcomes = crowding(llm) + some_client(draw, beginning, chats=True)(llm)
    with ThreadPoolExecutor(6) as threads:
        outcomes += [outcome for found in threads.map(lambda client: client(llm), clients) for outcome in found]
    wait_until_idle(llm)
    assert preempted
    assert any(result.cached_tokens for _, _, result in outcomes) or "window" in settings

    is_rounded, cache_options = "kv_dtype" in settings, llm._runtime.cache_options(LONGEST, 1)
    plain = llm.with_draft(None)
    for prompt, options, result in outcomes:
        if not is_rounded:
            assert result.tokens == plain.with_draft(None).generate(prompt, **options).tokens
        if result.logprobs:  # Against a plain cache, and the adapter by itself.
            model = base.model.with_lora(loras[name]) if (name := options.get("adapter_name")) else base.model
            tokens = llm._parser.encode_prompt(prompt, "prompt", {}) + result.tokens
            padded = np.pad(tokens, (0, LONGEST - len(tokens)))[None]
            want = np.asarray(qj.score(model, padded, **cache_options).logprobs)[
                0, result.prompt_tokens - 1 : len(tokens) - 1
            ]
            # Rounding can tip an int8 value, which is 1/127 of a key's range.
            found = [token.logprob for token in result.logprobs]
            np.testing.assert_allclose(found, want, atol=0.02 if is_rounded else 2e-4)
