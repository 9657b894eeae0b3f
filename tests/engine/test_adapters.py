"""Named adapters: each request gets its own, in one batch."""

import json

import jax
import numpy as np
import pytest

import qwen3_jax as qj
from qwen3_jax.text.grammar.vocabulary import grammar_vocabulary
from qwen3_jax.text.llm import embedder_of
from tests.engine.support import noting_launches, some_adapter, wait_for_the_compiler
from tests.serve.support import QUESTION, running
from tests.text import toy

PROMPT, OPTIONS = "The same long beginning for all. " * 3, {"max_new_tokens": 6, "ignore_eos": True}


@pytest.fixture(scope="module")
def loras(llm):
    return {"law": some_adapter(llm.model, 0), "code": some_adapter(llm.model, 1)}


@pytest.fixture(scope="module")
def folders(loras, tmp_path_factory):
    return {name: qj.save_lora(lora, tmp_path_factory.mktemp(name) / "adapter") for name, lora in loras.items()}


def test_they_share_a_batch_but_no_pages_and_new_values_compile_nothing(llm, loras, monkeypatch, compilations):
    requests = [qj.Request(PROMPT, adapter_name=name, **OPTIONS) for name in (None, "law", "code")]

    def check(loras):
        results = llm.with_adapters(loras).generate(requests)
        wait_for_the_compiler()
        count = len(compilations)
        merged = [llm, *(llm.with_model(qj.merge_lora(llm.model, lora)) for lora in loras.values())]
        assert [each.tokens for each in results] == [each.generate(PROMPT, **OPTIONS).tokens for each in merged]
        assert len({tuple(each.tokens) for each in results}) == 3
        assert [each.cached_tokens for each in results] == [0, 0, 0]
        return count

    launches = noting_launches(monkeypatch)
    check(loras)
    assert any(launch.steps and len(launch.sequences) == 3 for launch in launches)
    others = jax.tree.map(lambda factor: jax.device_put(-np.asarray(factor)[::-1]), loras)
    compilations.clear()
    assert check({name: others[name] for name in loras}) == 0


def test_a_folders_own_template_and_defaults_hold_for_its_requests(toy_folder, loras, tmp_path):
    folder = qj.save_lora(loras["law"], tmp_path / "law")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (folder / "generation_config.json").write_text(json.dumps({"max_new_tokens": 3}))
    llm = qj.load(toy_folder, dtype="float32", adapters={"law": folder, "code": loras["code"]})
    law, code = llm._parser.parse([qj.Request(QUESTION, adapter_name=name) for name in ("law", "code")], {})
    assert (llm.tokenizer.decode(law.prompt), law.params.max_new_tokens) == (QUESTION[0]["content"], 3)
    assert (code.prompt, code.params.max_new_tokens > 3) == (llm._parser.parse([QUESTION], {})[0].prompt, True)


def test_a_folders_copy_of_the_tokenizer_needs_no_index_of_its_own(llm, loras, tmp_path):
    tuned = llm.with_adapters({"law": toy.write_tokenizer(qj.save_lora(loras["law"], tmp_path / "law"))})
    own = tuned._parser.for_adapter("law").tokenizer
    assert own is not llm.tokenizer
    assert grammar_vocabulary(own, toy.VOCAB_SIZE) is grammar_vocabulary(llm.tokenizer, toy.VOCAB_SIZE)


def test_a_folders_own_pooling_holds_for_its_embeddings(toy_folder, llm, loras, tmp_path):
    folder = qj.save_lora(loras["law"], tmp_path / "law")
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    pooling = {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    named = embedder_of(llm.with_adapters({"law": folder}), "law")("Hi there", None, None)
    np.testing.assert_allclose(named, qj.load(toy_folder, dtype="float32", adapter=folder).embed("Hi there"), atol=1e-5)


def test_on_the_server_the_model_chooses_one(llm, folders, loras):
    body = {"prompt": PROMPT, "max_tokens": 6, "temperature": 0, "ignore_eos": True}
    merged = llm.with_model(qj.merge_lora(llm.model, loras["code"]))
    with running(llm.with_adapters(folders)) as server:
        assert [card["id"] for card in server.ask("/v1/models")[1]["data"]][1:] == ["law", "code"]
        answer = server.ask("/v1/completions", body | {"model": "code"})[1]
        assert (answer["model"], answer["choices"][0]["text"]) == ("code", merged.generate(PROMPT, **OPTIONS).text)
        vector = server.ask("/v1/embeddings", {"model": "code", "input": "Hi"})[1]["data"][0]["embedding"]
        np.testing.assert_allclose(vector, (want := merged.embed("Hi")) / np.linalg.norm(want), atol=1e-5)
        assert server.ask("/v1/completions", body | {"model": "medicine"})[0] == 404


def test_refusals(llm, loras, folders, toy_folder, tmp_path):
    law = loras["law"]
    other = toy.write_tokenizer(qj.save_lora(law, tmp_path / "other"))
    vocabulary = json.loads((other / "vocab.json").read_text())
    (other / "vocab.json").write_text(json.dumps(vocabulary | {"a": vocabulary["b"], "b": vocabulary["a"]}))
    longer = toy.write_tokenizer(qj.save_lora(law, tmp_path / "longer"))
    fields = json.loads((longer / "tokenizer_config.json").read_text())
    fields["added_tokens_decoder"][llm.tokenizer.vocab_size] = {"content": "<|done|>", "special": True}
    (longer / "tokenizer_config.json").write_text(json.dumps(fields))
    for adapters, message in [
        ({"law": longer}, f"tokenizer whose id {llm.tokenizer.vocab_size}"),
        ([law], "must be a dict from names"),
        ({"": law}, "must be a dict from names"),
        ({"law": jax.tree.map(lambda factor: factor * np.nan, law)}, "adapter 'law'.*NaN"),
        ({"law": qj.Lora(law.factors, {"lm_head.weight": np.zeros((320, 32), np.float32)})}, "replaces lm_head"),
        ({"law": other}, "tokenizer whose id 64"),
    ]:
        with pytest.raises(qj.Qwen3Error, match=message):
            llm.with_adapters(adapters)
    with pytest.raises(qj.Qwen3Error, match="not merged"):
        llm.with_model(llm.model.with_lora(law)).with_adapters(loras)
    with pytest.raises(qj.Qwen3Error, match=r"no such adapter. Use one of law, code"):
        llm.with_adapters(loras).generate("a", adapter_name="medicine")
    with pytest.raises(qj.Qwen3Error, match="Load it with adapters="):
        llm.generate("a", adapter_name="law")
    with pytest.raises(qj.Qwen3Error, match="Load it with adapters="):
        llm.as_completed(["a"], adapter_name="law")
