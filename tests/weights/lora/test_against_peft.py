"""Adapters that PEFT wrote, and ours in PEFT."""

import importlib
import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import qwen3_jax as qj
from qwen3_jax.checkpoint.folder import Checkpoint, open_checkpoint
from qwen3_jax.model.parameters.paths import tree_bytes
from qwen3_jax.text.loading import LoadOptions, Unloaded
from tests.checkpoint import support
from tests.model.parity.cases import STORED as BASES
from tests.model.parity.cases import relative_error
from tests.weights.lora import cases

SLOW = ("hybrid-experts", "fused")
NAMES = [pytest.param(name, marks=[pytest.mark.slow] if name in SLOW else []) for name in cases.ADAPTERS]


def base_of(name):
    return BASES / cases.ADAPTERS[name][0]


@pytest.mark.parametrize("name", NAMES)
def test_logits_and_gradients(name, tmp_path, record_property):
    model, expected = qj.load_model(base_of(name), "float32"), dict(np.load(cases.STORED / f"{name}.npz"))
    lora, expected_logits = qj.load_lora(cases.STORED / name, model), expected.pop("logits")

    def loss(lora, model):
        adapted = model.with_lora(lora)
        return -adapted.logprobs(cases.TOKENS, remat=True).mean(), adapted(cases.TOKENS)

    gradient, logits = jax.jit(jax.grad(loss, has_aux=True))(lora, model)
    merged = qj.load_model(base_of(name), "float32", adapter=cases.STORED / name)
    assert not merged.updates
    record_property("logits", errors := [relative_error(x, expected_logits) for x in (logits, merged(cases.TOKENS))])
    assert max(errors) < 1e-4

    found = load_file(qj.save_lora(gradient, tmp_path) / "adapter_model.safetensors")
    expected = {key.replace("language_model.", ""): each for key, each in expected.items()}
    assert found.keys() == expected.keys()
    errors = [np.abs(found[key] - each).max() / np.abs(each).max() for key, each in expected.items()]
    record_property("gradients", np.max(errors))
    # In the six layers of the hybrid, PEFT's own gradients lie 3e-4 from those that it gives in float64.
    assert np.max(errors) < (1e-3 if name == "hybrid" else 1e-4)


@pytest.mark.live
@pytest.mark.filterwarnings("error:.*missing adapter keys")
@pytest.mark.parametrize("name", NAMES)
def test_peft_loads_ours(name, tmp_path, record_property):
    pytest.importorskip("peft")
    reference, model = importlib.import_module("tests.weights.lora.reference"), qj.load_model(base_of(name), "float32")
    fresh = qj.init_lora(model, rank=3, alpha=4.5, targets="all-linear" if name != "hybrid-experts" else ".*_attn.*")
    for folder, lora in {"fresh": fresh, "tuned further": qj.load_lora(cases.STORED / name, model)}.items():
        lora = cases.with_noise(lora)
        expected = reference.logits_with(base_of(name), qj.save_lora(lora, tmp_path / folder))
        record_property(folder, error := relative_error(qj.merge_lora(model, lora)(cases.TOKENS), expected))
        assert error < 1e-4


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * ("adapted" not in name)) for name in cases.VOCABULARY_ADAPTERS],
)
def test_adapters_of_the_embedding_and_the_head(name, tmp_path):
    base, tokens = BASES / cases.VOCABULARY_ADAPTERS[name][0], cases.last_ids(name)
    model, expected = qj.load_model(base, "float32"), np.load(cases.STORED / f"{name}.npz")["logits"]
    lora = qj.load_lora(cases.STORED / name, model)
    assert relative_error(model.with_lora(lora)(tokens), expected) < 1e-4
    for folder in (cases.STORED / name, qj.save_lora(lora, tmp_path)):
        assert relative_error(qj.load_model(base, "float32", adapter=folder)(tokens), expected) < 1e-4


@pytest.mark.filterwarnings("ignore:.*the head is left untied")
@pytest.mark.parametrize("downloaded", [True, False])
def test_an_adapter_leaves_a_head_alone_that_is_tied_only_in_the_config(downloaded, tmp_path, monkeypatch):
    base, adapter = support.copy(BASES / "qwen3-tied", tmp_path / "base"), cases.STORED / "embedding-of-tied"
    tensors = support.tensors_in(base)
    head = tensors["model.embed_tokens.weight"][::-1].copy()
    support.replace_tensors(base, tensors | {"lm_head.weight": head})
    if not downloaded:
        monkeypatch.setattr(Checkpoint, "with_head_as_stored", lambda self: self)
    np.testing.assert_array_equal(qj.load_model(base, "float32", adapter=adapter).params["head"], head)


def test_before_a_download_the_index_tells_an_adapter_that_there_is_no_head(tmp_path):
    base = support.copy(BASES / "qwen2-sliding", tmp_path / "base")
    names = [name for name in support.tensors_in(base) if "lm_head" not in name]
    for file in base.glob("*.safetensors"):
        file.unlink()
    index = {"weight_map": dict.fromkeys(names, "model-00001-of-00001.safetensors")}
    (base / "model.safetensors.index.json").write_text(json.dumps(index))
    assert not open_checkpoint(base, None, adapter=cases.STORED / "grown").config.has_head


@pytest.mark.parametrize(("name", "quantize"), [("embedding-of-tied", "int4"), ("grown-and-adapted", None)])
def test_the_model_that_info_describes_has_the_adapters_vocabulary(name, quantize):
    unloaded = Unloaded(BASES / "qwen3-tied", LoadOptions(adapter=cases.STORED / name, quantize=quantize))
    described, loaded = unloaded.runtime.model, unloaded.load_runtime().model
    assert (described.config, tree_bytes(described.params)) == (loaded.config, tree_bytes(loaded.params))
    assert not described.config.tied_head


def test_training_keeps_the_one_matrix_that_peft_has_under_an_adapted_embedding_and_head(tmp_path):
    lora = qj.load_lora(cases.STORED / "kept-tied", qj.load_model(BASES / "qwen3-tied", "float32"))
    saved = load_file(qj.save_lora(cases.with_noise(lora), tmp_path) / "adapter_model.safetensors")
    assert sum("base_layer" in name for name in saved) == 1


@pytest.mark.live
@pytest.mark.parametrize("name", cases.VOCABULARY_ADAPTERS)
def test_peft_loads_those_as_we_save_them(name, tmp_path):
    pytest.importorskip("peft")
    reference, (base, _, saving) = (
        importlib.import_module("tests.weights.lora.reference"),
        cases.VOCABULARY_ADAPTERS[name],
    )
    model, tokens = qj.load_model(BASES / base, "float32"), cases.last_ids(name)
    lora = qj.load_lora(cases.STORED / name, model)
    trained = cases.with_noise(lora)
    stored = np.load(cases.STORED / f"{name}.npz")["logits"]
    for each, expected in [(lora, stored), (trained, model.with_lora(trained)(tokens))]:
        folder = qj.save_lora(each, tmp_path, overwrite=True)
        assert relative_error(reference.logits_with(BASES / base, folder, saving.get("rows"), tokens), expected) < 1e-4
