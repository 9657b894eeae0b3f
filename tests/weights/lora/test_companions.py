"""The small files that a trainer saves with an adapter."""

import json

import numpy as np
import pytest

import qwen3_jax as qj
from tests.text import toy
from tests.text.common import llm, toy_folder  # noqa: F401

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def adapter(llm, tmp_path):  # noqa: F811
    return qj.save_lora(qj.init_lora(llm.model), tmp_path / "adapter", base=llm.source)


def loaded_and_rewritten(adapter):
    yield (tuned := qj.load(adapter))
    yield qj.load(qj.convert(adapter, adapter.with_name("converted"), to="safetensors"))
    yield qj.load(qj.save(tuned, adapter.with_name("saved"), to="safetensors"))


def test_an_adapters_generation_config_replaces_the_bases(adapter):
    (adapter / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, toy.END], "max_new_tokens": 3}))
    for tuned in loaded_and_rewritten(adapter):
        assert (tuned._parser.defaults.eos_token_ids, tuned._parser.defaults.max_new_tokens) == ((7, toy.END), 3)


def test_an_adapters_template_needs_no_tokenizer_beside_it(adapter):
    (adapter / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    for tuned in loaded_and_rewritten(adapter):
        assert tuned.tokenizer.render_chat(HELLO) == "Q: Hello"


def test_a_template_in_half_a_tokenizer_is_refused(adapter):
    (adapter / "tokenizer_config.json").write_text('{"chat_template": "Hi"}')
    with pytest.raises(qj.Qwen3Error, match=r"tokenizer_config\.json has a chat template.*tokenizer\.json"):
        qj.load(adapter)


def test_a_resized_embedding_comes_with_its_tokens(llm, tmp_path):  # noqa: F811
    rows, hidden = llm.model.params["embedding"].shape
    grown = np.random.default_rng(0).standard_normal((rows + 3, hidden), np.float32)
    whole = dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), grown)
    adapter = qj.save_lora(qj.Lora({}, whole), tmp_path, base=llm.source)
    added = [*toy.SPECIAL, *toy.PLAIN, *(f"<new{id}>" for id in range(toy.VOCAB_SIZE, rows + 3))]
    toy.write_tokenizer(adapter, added_tokens_decoder=dict(enumerate(({"content": t} for t in added), len(toy.TOKENS))))
    (adapter / "generation_config.json").write_text(json.dumps({"eos_token_id": rows + 2}))
    result = qj.load(adapter).generate(f"<new{rows}>", max_new_tokens=4, logit_bias={rows + 2: 100})
    assert (list(result.prompt_ids), result.finish_reason) == ([rows], "stop")
