"""Drafts on the kernels, in bfloat16. Rounding may tip a near tie, so the tokens are checked as the benchmarks' are."""

import dataclasses

import jax
import numpy as np
import pytest

import qwen3_jax as qj
from benchmarks.gpu.decoding import check_tokens
from benchmarks.gpu.text import llm_around
from benchmarks.random_drafts import random_dflash
from qwen3_jax.backends import Backend
from qwen3_jax.generation import loop
from qwen3_jax.generation.speculation.draft import Span, Text
from qwen3_jax.generation.step import FOR_DRAFT, step
from tests.generation.speculation import support
from tests.model.family import shapes
from tests.pallas_kernels.support import relative_error

pytestmark = pytest.mark.gpu

DENSE = dataclasses.replace(shapes.EXPERTS, architecture="qwen3", experts=None, mlp_size=128)
HYBRID = dataclasses.replace(shapes.WIDE_HYBRID, architecture="qwen3_5_text", experts=None, mlp_size=128)
NEW = 48


def assert_logprobs_of_one_pass(model, prompt, tokens, logprobs):
    """A key or a state that a wrong token had left behind would show in those after it."""
    scores = qj.score(model, np.concatenate([prompt, tokens], axis=1), backend="xla")
    np.testing.assert_allclose(logprobs, scores.logprobs[:, prompt.shape[1] - 1 :], atol=0.15)


@pytest.mark.parametrize(
    ("config", "kind", "batch", "quantize", "kv_dtype"),
    [
        pytest.param(DENSE, "lookup", 2, None, "int8", id="lookup, int8 cache"),
        pytest.param(DENSE, "model", 1, None, None, id="small model"),
        pytest.param(DENSE, "dflash", 1, "int4", None, id="dflash, int4"),
        pytest.param(HYBRID, "model", 1, None, None, id="hybrids"),
        pytest.param(HYBRID, "dflash", 2, None, None, id="dflash, hybrid"),
        pytest.param(DENSE, "dspark", 1, "int4", None, id="dspark, int4"),
        pytest.param(HYBRID, "dflash2", 1, None, None, id="dflash 2, hybrid"),
        pytest.param(HYBRID, "mtp", 1, "int4", None, id="mtp, int4"),
    ],
)
def test_partly_accepted_drafts_give_the_models_tokens(config, kind, batch, quantize, kv_dtype):
    model = qj.random_model(config, dtype="bfloat16", quantize=quantize)
    prompt, draft = (
        np.random.default_rng(0).integers(320, size=(batch, 14), dtype=np.int32),
        support.draft_of(kind, model),
    )

    def generate(script, sampling):
        options = {"sampling": sampling, "logprobs": 0, "kv_dtype": kv_dtype, "draft": draft}
        run = loop.advance(model, support.prompted(loop.start(model, prompt, max_new_tokens=NEW, **options), script))
        assert (run.backend.name != "xla", run.cache.lengths.tolist()) == (True, [14 + NEW - 1] * batch)
        return jax.device_get(run.output)

    # Without a penalty, a random model soon repeats one token.
    for sampling in (qj.Sampling(), qj.Sampling(frequency_penalty=1)):
        own = generate(np.full((batch, 14 + NEW), -1, np.int32), sampling)
        script = support.script_of(prompt, [14] * batch, own.tokens, 0.3, 320)
        script[:, 15] = own.tokens[:, 1]  # Past a near tie that tips the other way, the script is never right again.
        partly = generate(script, sampling)
        assert ((partly.accepted_tokens > 0) & (partly.accepted_tokens < partly.drafted_tokens)).all()
        assert kind != "model" or own.accepted_tokens[0] > 0.7 * own.drafted_tokens[0]
        for output in (own, partly):
            assert_logprobs_of_one_pass(model, prompt, output.tokens, output.logprobs)
            if not sampling.frequency_penalty:
                check_tokens(model, prompt, output.tokens)


@pytest.mark.parametrize("kind", ["dflash", "dspark", "mtp"])
def test_a_draft_on_the_kernels_is_the_draft_in_plain_jax(kind):
    """A block has the published heads and size. Only a round's first place does not depend on a choice."""
    model = qj.random_model(HYBRID if kind == "mtp" else DENSE, dtype="bfloat16", quantize="int4")
    draft = support.draft_of(kind, model)
    if kind != "mtp":
        layers = dataclasses.replace(draft.config.layers, num_layers=2, num_heads=32, num_kv_heads=8, head_dim=128)
        block_size = {"dflash": 16, "dspark": 7}[kind]
        draft = random_dflash(dataclasses.replace(draft.config, layers=layers, block_size=block_size), model)
    rng, width = np.random.default_rng(0), draft.usual_width
    residuals = rng.normal(size=(2, 64, len(draft.layers) * model.config.hidden_size)).astype(np.float32)
    tokens = rng.integers(320, size=(2, 65), dtype=np.int32)

    @jax.jit(static_argnums=2)
    def first_scores(draft, model, backend):
        cache, pick = draft.empty(2, 256), support.NotingPicker()
        for span in np.int32([[[0, 0], [64, 9]], [[64, 9], [11, 64]]]):
            cache = draft.extend(model, backend, cache, Span(tokens, residuals, *span))
        draft.propose(
            model, backend, cache, Text(None, np.int32([76, 74]), tokens[:, 0]), np.int32([width] * 2), pick, width
        )
        return pick.seen[0]

    ours, plain = (np.asarray(first_scores(draft, model, Backend(name))) for name in ("pallas", "xla"))
    assert relative_error(ours, plain) < 0.03


@pytest.mark.parametrize("kind", ["dspark", "mtp"])
def test_the_engine_drafts_for_many_rows_with_grammars_or_none(kind):
    model = qj.random_model(HYBRID if kind == "mtp" else DENSE, dtype="bfloat16")
    llm, prompts = llm_around(model).with_draft(support.draft_of(kind, model)), np.arange(400).reshape(8, 50) % 320
    options = {"max_new_tokens": 40, "logprobs": 0, "temperature": 1.0, "seed": 0, "logit_bias": {65: 7.0}}
    for grammar in ({}, {"regex": "[a-z]{99}", "stop_token_ids": [0]}):
        results = llm.generate([qj.Request(prompt) for prompt in prompts.tolist()], **grammar, **options)
        assert 0 < sum(each.accepted_tokens for each in results) < sum(each.drafted_tokens for each in results)
        found = [[token.logprob for token in each.logprobs] for each in results]
        assert_logprobs_of_one_pass(model, prompts, [each.tokens for each in results], found)


@pytest.mark.parametrize("config", [DENSE, shapes.WIDE_HYBRID], ids=["dense", "hybrid with experts"])
def test_the_megakernel_gives_a_draft_the_residual_streams(config):
    model, layers = qj.random_model(config, dtype="bfloat16"), tuple(range(config.num_layers))

    @jax.jit(static_argnums=1)
    def streams(model, backend):
        return step(model, backend, np.int32([[7]]), np.int32([1]), model.init_cache(1, 64), layers=layers).recorded

    ours, plain = (np.asarray(streams(model, Backend(name))[FOR_DRAFT]) for name in ("megakernel", "xla"))
    assert relative_error(ours, plain) < 0.03


def test_the_engine_drafts_across_the_edges_of_pages():
    model = qj.random_model(DENSE, dtype="bfloat16")
    llm, prompt = llm_around(model).with_draft(support.blurred(model)), np.arange(50, dtype=np.int32)[None]
    result = llm.generate(qj.Request(prompt[0].tolist()), max_new_tokens=100, frequency_penalty=1, logprobs=0)
    assert 0 < result.accepted_tokens < result.drafted_tokens
    assert_logprobs_of_one_pass(model, prompt, [result.tokens], [[token.logprob for token in result.logprobs]])
