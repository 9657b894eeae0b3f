"""Where an adapter may lie, and what is refused."""

import json
import shutil
import threading
import weakref
from concurrent import futures
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import qwen3_jax as qj
from qwen3_jax.checkpoint import load
from qwen3_jax.checkpoint.tensors.tensor_file import StoredTensor
from qwen3_jax.cli import main
from tests.checkpoint import support
from tests.checkpoint.support import TIED, change_json, same_weights
from tests.text import toy
from tests.weights.lora import cases

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@pytest.fixture(scope="module")
def model():
    return qj.load_model(TIED, "float32")


@pytest.fixture(scope="module")
def merged(model):
    return qj.merge_lora(model, qj.load_lora(cases.STORED / "dense", model))


@pytest.fixture
def adapter(tmp_path):
    return support.copy(cases.STORED / "dense", tmp_path / "adapter")


def test_a_folder_with_only_an_adapter_names_its_base(adapter, merged):
    with pytest.raises(qj.Qwen3Error, match=r"does not name its base.*adapter="):
        qj.load_model(adapter)
    change_json(adapter / CONFIG, base_model_name_or_path="/gone/base")
    with pytest.raises(qj.Qwen3Error, match=r"base cannot be used.*adapter=.*/gone/base"):
        qj.load_model(adapter)
    change_json(adapter / CONFIG, base_model_name_or_path=str(TIED))
    assert same_weights(qj.load_model(adapter, "float32"), merged)
    shutil.copy(TIED / "config.json", adapter)
    assert same_weights(qj.load_model(adapter, "float32"), merged)


def test_a_base_that_bitsandbytes_made_can_be_replaced(adapter, merged, tmp_path):
    base = support.copy(TIED, tmp_path / "base")
    change_json(base / "config.json", quantization_config={"load_in_4bit": True})
    change_json(adapter / CONFIG, base_model_name_or_path=str(base))
    with pytest.raises(qj.Qwen3Error, match=r"adapter=.*bitsandbytes"):
        qj.load_model(adapter)
    assert same_weights(qj.load_model(TIED, "float32", adapter=adapter), merged)


def test_a_base_in_the_home_folder_is_stored_as_peft_can_find_it(adapter, model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(TIED.parent))
    saved = qj.save_lora(qj.load_lora(adapter, model), tmp_path / "saved", base=f"~/{TIED.name}")
    assert json.loads((saved / CONFIG).read_text())["base_model_name_or_path"] == str(TIED)


def test_an_adapter_in_memory_is_no_source(adapter, model):
    with pytest.raises(qj.Qwen3Error, match=r"the adapter must be a folder or a hub id, got Lora.*with_lora"):
        qj.load_model(TIED, adapter=qj.load_lora(adapter, model))


def test_what_lies_beside_an_adapter_is_not_passed_over(adapter):
    change_json(adapter / CONFIG, base_model_name_or_path=str(TIED))
    shutil.copy(TIED / "config.json", adapter)
    (adapter / "pytorch_model.bin").write_bytes(b"weights")
    with pytest.raises(qj.Qwen3Error, match=r"pytorch_model\.bin holds pickled"):
        qj.load_model(adapter)


def test_an_adapter_beside_the_weights_is_applied_once(adapter, model, merged, tmp_path):
    both = shutil.copytree(TIED, adapter, dirs_exist_ok=True)
    assert not same_weights(model, merged)
    assert same_weights(qj.load_model(both, "float32"), merged)
    assert same_weights(qj.load_model(both, "float32", adapter=both), merged)
    assert same_weights(qj.load_model(qj.convert(both, tmp_path / "out", dtype="float32"), "float32"), merged)
    with pytest.raises(qj.Qwen3Error, match="has an adapter of its own"):
        qj.load_model(both, adapter=cases.STORED / "dense")


def test_loading_frees_each_weight_that_it_has_merged(adapter, monkeypatch):
    merge_into, left = load.merge_into, []

    def watched(params, updates, mesh):
        originals = [weakref.ref(params[path]) for path in updates]
        merge_into(params, updates, mesh)
        left.extend(original() is not None for original in originals)

    monkeypatch.setattr(load, "merge_into", watched)
    qj.load_model(TIED, "float32", adapter=adapter)
    assert left == [False] * 5


def test_convert_keeps_the_type_and_quantizes_after_merging(adapter, merged, tmp_path):
    kept = qj.convert(TIED, tmp_path / "kept", to="safetensors", adapter=adapter)
    assert {tensor.dtype.name for tensor in support.tensors_in(kept).values()} == {"bfloat16"}
    assert same_weights(qj.load_model(kept, "bfloat16"), qj.load_model(TIED, "bfloat16", adapter=adapter))
    flags = ["--adapter", str(adapter), "--quantize", "int8", "--dtype", "float32"]
    with pytest.raises(SystemExit, match="0"):
        main(["convert", str(TIED), str(tmp_path / "int8"), *flags])
    assert same_weights(qj.load_model(tmp_path / "int8", "float32"), qj.quantize(merged, "int8"))


def test_over_quantized_weights_it_stays_apart(adapter, model):
    loaded = qj.load_model(TIED, "float32", quantize="int8", adapter=adapter)
    expected = qj.quantize(model, "int8").with_lora(qj.load_lora(adapter, model))
    assert loaded.updates
    jax.tree.map(np.testing.assert_array_equal, loaded, expected)


def test_an_adapters_own_tokenizer_is_used_and_saved(tmp_path):
    (base := tmp_path / "base").mkdir()
    llm = qj.load(toy.write_checkpoint(base))
    adapter = toy.write_tokenizer(qj.save_lora(qj.init_lora(llm.model), tmp_path / "adapter", base=base))
    (adapter / "chat_template.jinja").write_text("tuned: {{ messages[0].content }}")
    tuned = qj.load(adapter)
    for source in (adapter, qj.save(tuned, tmp_path / "saved"), qj.convert(base, tmp_path / "out", adapter=adapter)):
        assert qj.load(source).tokenizer.render_chat([{"role": "user", "content": "Hi"}]) == "tuned: Hi"


def test_saving_gives_the_same_adapter_and_overwrites_only_when_told(adapter, model):
    lora = qj.load_lora(adapter, model)
    (adapter / "notes.txt").write_text("mine")
    before = support.contents(adapter)
    with pytest.raises(qj.Qwen3Error, match="overwrite=True"):
        qj.save_lora(lora, adapter)
    with pytest.raises(qj.Qwen3Error, match=r"writing .*notes\.txt failed"):
        qj.save_lora(lora, adapter / "notes.txt")
    assert support.contents(adapter) == before
    jax.tree.map(np.testing.assert_array_equal, qj.load_lora(qj.save_lora(lora, adapter, overwrite=True), model), lora)
    assert support.contents(adapter).keys() == before.keys()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, 'peft_type is "IA3", which is not implemented'),
        ({"use_dora": True}, "use_dora is True"),
        ({"lora_bias": True}, "lora_bias is True"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication is"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices is"),
        ({"alora_invocation_tokens": [3]}, "alora_invocation_tokens is"),
        ({"target_parameters": ["gate_up_proj"]}, "target_parameters is"),
        ({"use_a_later_variant": True}, "use_a_later_variant is"),
        ({"init_lora_weights": "pissa"}, 'init_lora_weights is "pissa"'),
        ({"r": 0}, "r is 0"),
        ({"r": 4}, r"layers.0.mlp.gate_proj.lora_A.weight has the shape \[2, 32\].*\[4, 32\]"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern has a faulty regular expression"),
        ({"exclude_modules": ".*k_proj"}, "k_proj.lora_A.weight has no place"),
    ],
)
def test_other_variants_are_refused_by_name(adapter, changes, message):
    change_json(adapter / CONFIG, **changes)
    with pytest.raises(qj.Qwen3Error, match=message):
        qj.load_model(TIED, adapter=adapter)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        ("lm_head.lora_A.weight", "adapter_config.json names its module"),
        ("model.layers.0.mlp.experts.lora_A.weight", "LoRA on routed experts is not implemented"),
        ("model.layers.0.self_attn.q_proj.base_layer.bias", "Biases are read only"),
        ("score.weight", "made for this model"),
    ],
)
def test_other_tensors_are_refused_by_name(adapter, model, tensor, message):
    save_file(load_file(adapter / WEIGHTS) | {f"base_model.model.{tensor}": np.ones(2, np.float32)}, adapter / WEIGHTS)
    with pytest.raises(qj.Qwen3Error, match=f"{tensor} has no place.*{message}"):
        qj.load_lora(adapter, model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"intermediate_size": 64}, r"layers.0.mlp.down_proj.lora_A.weight has the shape \[1, 48\].*\[1, 64\]"),
        ({"num_hidden_layers": 1}, r"the tensor .*layers\.1\..*lora_A.weight has no place"),
        ({"num_hidden_layers": 3}, r"lacks the tensor .*layers\.2\..*lora_A.weight"),
    ],
)
def test_an_adapter_for_another_base_is_refused_before_any_weight_is_read(adapter, tmp_path, changes, message):
    change_json(adapter / CONFIG, target_modules="all-linear")
    config = json.loads((TIED / "config.json").read_text()) | changes | {"layer_types": None}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(qj.Qwen3Error, match=message):
        qj.load_model(tmp_path, adapter=adapter)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_adapter_that_is_not_finite_is_refused(adapter, model, tmp_path, value):
    lora = qj.load_lora(adapter, model)
    broken = jax.tree.map(lambda leaf: np.where(leaf == leaf.max(), value, leaf), jax.device_get(lora))
    name = min(tensors := load_file(adapter / WEIGHTS))
    save_file(tensors | {name: np.full_like(tensors[name], value)}, adapter / WEIGHTS)
    for call in (
        lambda: qj.convert(TIED, tmp_path / "out", adapter=adapter),
        lambda: qj.load_model(TIED, adapter=adapter),
        lambda: qj.load_lora(adapter, model),
        lambda: qj.merge_lora(model, broken),
        lambda: qj.save_lora(broken, tmp_path / "out"),
    ):
        with pytest.raises(qj.Qwen3Error, match="holds NaN or infinity"):
            call()
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("overwrite", [True, False])
def test_two_writers_leave_one_whole_adapter(model, tmp_path, monkeypatch, overwrite):
    """The second starts when the first has replaced one of its two files. A file lock holds between threads too."""
    first, second = (qj.init_lora(model, rank) for rank in (2, 3))
    replace, rivals = Path.replace, []

    def let_the_second_in(path, target):
        replace(path, target)
        if threading.current_thread() is threading.main_thread() and not rivals:
            rivals.append(pool.submit(qj.save_lora, second, tmp_path, overwrite=overwrite))
            futures.wait(rivals, timeout=0.3)

    monkeypatch.setattr(Path, "replace", let_the_second_in)
    with futures.ThreadPoolExecutor(1) as pool:
        qj.save_lora(first, tmp_path)
    assert (rivals[0].exception() is None) == overwrite
    jax.tree.map(np.testing.assert_array_equal, qj.load_lora(tmp_path, model), second if overwrite else first)
    assert {path.name for path in tmp_path.iterdir()} == {CONFIG, WEIGHTS}


def test_a_save_that_ends_between_its_two_files_leaves_no_mixture(model, tmp_path, monkeypatch):
    qj.save_lora(qj.init_lora(model, alpha=16), tmp_path)
    replace = Path.replace

    def stop_after_the_weights(path, target):
        replace(path, target)
        if target.name == WEIGHTS:
            raise SystemExit

    monkeypatch.setattr(Path, "replace", stop_after_the_weights)
    with pytest.raises(SystemExit):
        qj.save_lora(qj.init_lora(model, alpha=32), tmp_path, overwrite=True)
    with pytest.raises(qj.Qwen3Error, match=r"cut short.*save the adapter again"):
        qj.load_lora(tmp_path, model)


def test_an_adapter_that_is_replaced_while_it_is_read_is_refused(model, tmp_path, monkeypatch):
    first, second = (qj.init_lora(model, key=jax.random.key(seed)) for seed in (0, 1))
    qj.save_lora(first, tmp_path)
    read_rows = StoredTensor.read_rows

    def save_after_one(tensor, *rows):
        monkeypatch.undo()
        values = read_rows(tensor, *rows)
        qj.save_lora(second, tmp_path, overwrite=True)
        return values

    monkeypatch.setattr(StoredTensor, "read_rows", save_after_one)
    with pytest.raises(qj.Qwen3Error, match="was replaced while"):
        qj.load_lora(tmp_path, model)


def test_ensure_weight_tying_gives_the_head_the_new_embedding(model, tmp_path):
    embedding = np.asarray(model.params["embedding"]) + 1
    qj.save_lora(qj.Lora({}, {"model.embed_tokens.weight": embedding}), tmp_path)
    change_json(tmp_path / CONFIG, ensure_weight_tying=True)
    np.testing.assert_array_equal(qj.load_model(TIED, "float32", adapter=tmp_path).params["head"], embedding)


def test_missing_and_pickled_files(adapter, model):
    with pytest.raises(qj.Qwen3Error, match=f"has no {CONFIG}"):
        qj.load_lora(TIED, model)
    (adapter / WEIGHTS).rename(adapter / "adapter_model.bin")
    with pytest.raises(qj.Qwen3Error, match="pickled"):
        qj.load_lora(adapter, model)
    (adapter / "adapter_model.bin").unlink()
    with pytest.raises(qj.Qwen3Error, match=f"{WEIGHTS} is missing"):
        qj.load_lora(adapter, model)
