"""A hub cache that lacks files, and a branch that moves."""

import pytest
import tokenizers
from huggingface_hub import constants

import qwen3_jax as qj
from tests.checkpoint import support, test_source
from tests.checkpoint.test_source import COMMIT, hub  # noqa: F401
from tests.text import toy

TOOL_USE = "additional_chat_templates/tool_use.jinja"
NAME = "someone/tuned"


@pytest.fixture
def files(hub, tmp_path):  # noqa: F811
    (folder := tmp_path / "toy").mkdir()
    toy.write_checkpoint(folder)
    vocabulary = tokenizers.models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
    tokenizers.Tokenizer(vocabulary).save(str(folder / "tokenizer.json"))
    hub.repositories["tuned"] = support.contents(folder) | {
        "special_tokens_map.json": b"{}",
        TOOL_USE: b"{{ tools[0].name }}: {{ messages[0].content }}",
    }
    return hub.repositories["tuned"]


@pytest.fixture
def snapshot(files, monkeypatch):
    """The cached folder of a model that was loaded once, before the connection went."""
    folder = qj.load(NAME).source
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return folder


def test_further_templates_are_downloaded(files):
    tokenizer = qj.load(NAME).tokenizer
    assert tokenizer.render_chat([{"role": "user", "content": "Hi"}], tools=[{"name": "f"}]) == "f: Hi"


def test_offline_only_the_files_that_are_read_must_be_there(snapshot, tmp_path):
    for name in ("vocab.json", "merges.txt", "special_tokens_map.json"):
        (snapshot / name).unlink()
    for revision in (None, COMMIT):
        assert qj.load(NAME, revision=revision).tokenizer.eos_token_id == toy.END

    for name in ("generation_config.json", TOOL_USE):
        (snapshot / name).unlink()
    assert qj.load_model(NAME).config.vocab_size == toy.CONFIG["vocab_size"]
    for call in (lambda: qj.load(NAME), lambda: qj.convert(NAME, tmp_path / "converted")):
        with pytest.raises(qj.Qwen3Error, match=rf"lacks {TOOL_USE}, generation_config\.json, and the hub"):
            call()


def test_the_weights_come_from_the_tokenizers_commit(files, monkeypatch):
    answer = test_source.Handler.answer

    def move_the_branch_once_it_is_read(handler, status, headers=None, body=b""):
        if b'"sha"' in body and handler.server.asked_for:
            body = body.replace(COMMIT.encode(), b"b" * 40)
        answer(handler, status, headers, body)

    monkeypatch.setattr(test_source.Handler, "answer", move_the_branch_once_it_is_read)
    folder = qj.load(NAME).source
    assert (folder.name, (folder / "model.safetensors").exists()) == (COMMIT, True)
