"""Checkpoints as trainers and other libraries save them."""

import json
import math

import numpy as np
import pytest

import qwen3_jax as qj
from qwen3_jax.cli.flags import ModelFlags
from qwen3_jax.cli.info import info
from tests.checkpoint import support
from tests.checkpoint.support import change_json
from tests.model.parity.cases import STORED
from tests.text import toy

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "toy").mkdir()
    return toy.write_checkpoint(tmp_path / "toy")


def config_with(folder, override=None, **changes):
    change_json(folder / "config.json", **changes)
    return qj.load_model(folder, "float32", rope_scaling=override).config


@pytest.mark.parametrize(
    "classes", [["FSDPQwen3ForCausalLM"], ["Qwen2ForCausalLM"], ["Qwen3ForCausalLM", "Qwen3Model"]]
)
def test_a_class_that_was_wrapped_or_renamed(folder, classes):
    assert config_with(folder) == config_with(folder, architectures=classes)


def test_a_class_with_code_or_a_head_of_its_own_is_refused(folder):
    code = {"AutoModelForCausalLM": "diffusion.DiffusionForCausalLM"}
    assert config_with(folder, architectures=["FSDPQwen3ForCausalLM"], auto_map=code)
    for name in ("DiffusionForCausalLM", "BidirectionalQwen3Model", "FSDPQwen3ForTokenClassification"):
        with pytest.raises(qj.Qwen3Error, match=f"architectures is .*{name}"):
            config_with(folder, architectures=[name])


@pytest.mark.parametrize(
    ("keys", "magnitude"),
    [
        ({"attn_factor": 0.8782488562869419}, 1.0),
        ({"attn_factor": 0.5, "attention_factor": 1.25}, 1.25),
        ({"mscale": 2, "mscale_all_dim": 1}, (1 + 0.2 * math.log(4)) / (1 + 0.1 * math.log(4))),
        ({"mscale": 2, "finetuned": True}, 1 + 0.1 * math.log(4)),
    ],
)
def test_each_spelling_of_yarns_magnitude_is_read_and_converted(folder, keys, magnitude):
    assert config_with(folder, rope_scaling=YARN | keys).rope_scaling.magnitude == pytest.approx(magnitude, rel=1e-12)
    converted = qj.convert(folder, folder.parent / "converted", to="safetensors")
    assert config_with(converted) == config_with(folder)


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_an_override_replaces_a_scaling_before_that_is_checked(folder, key):
    unknown = {"rope_type": "new", "alpha": 3, "rope_theta": 5e5, "original_max_position_embeddings": 2048}
    config = config_with(folder, {"rope_type": "yarn", "factor": 4}, **{key: unknown})
    assert config.rope_scaling == qj.RopeScaling(kind="yarn", factor=4, original_context=2048)
    assert (config.rope_theta, config.max_context) == (5e5, 8192)
    assert qj.load(folder, rope_scaling={"rope_type": "default"}).model.config.rope_scaling is None


def test_an_override_leaves_none_of_the_files_reach(folder):
    assert config_with(folder, {"rope_type": "default"}, rope_scaling=YARN | {"factor": 32}).max_context == 4096


def test_the_original_context_at_the_top_wins_but_not_over_an_override(folder):
    assert config_with(folder, original_max_position_embeddings=512, rope_scaling=YARN).rope_scaling == qj.RopeScaling(
        kind="yarn", factor=4, original_context=512
    )
    assert config_with(folder, YARN).rope_scaling.original_context == 1024


def test_a_null_theta_beside_the_nested_one(folder):
    assert config_with(folder, rope_theta=None, rope_parameters={"rope_theta": 5e5}).rope_theta == 5e5


def test_info_needs_only_the_config(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(toy.CONFIG))
    info.__wrapped__(ModelFlags(str(tmp_path)), as_json=True)
    facts = json.loads(capsys.readouterr().out)
    assert (facts["context"], facts["sampling"]) == ("4,096 tokens", "greedy")


def test_a_model_without_its_head(folder):
    tensors, expected = support.tensors_in(folder), qj.load(folder).embed("a text")
    del tensors["lm_head.weight"]
    support.replace_tensors(folder, {name.removeprefix("model."): tensor for name, tensor in tensors.items()})
    for source in (folder, *(qj.convert(folder, folder.parent / to, to=to) for to in ("orbax", "safetensors"))):
        llm = qj.load(source)
        np.testing.assert_array_equal(llm.embed("a text"), expected)
    for predict in (lambda: llm.generate("a"), lambda: llm.model([[1]]), lambda: llm.score_pairs([("a", "b")])):
        with pytest.raises(qj.Qwen3Error, match=r"no lm_head.weight.*tie_word_embeddings"):
            predict()
    assert config_with(folder, tie_word_embeddings=True).tied_head


def test_a_model_saved_inside_a_wrapper(folder):
    support.replace_tensors(folder, {f"_orig_mod.{name}": each for name, each in support.tensors_in(folder).items()})
    with pytest.raises(qj.Qwen3Error, match=r"It has _orig_mod\..* inside a wrapper"):
        qj.load_model(folder)


def test_mlxs_hybrid(tmp_path):
    folder = support.copy(STORED / "qwen3_5", tmp_path / "mlx")
    tensors = {
        name.replace("model.language_model.", "language_model.model."): each.swapaxes(1, 2) if each.ndim == 3 else each
        for name, each in support.tensors_in(folder).items()
    }
    support.replace_tensors(folder, tensors)
    with pytest.raises(qj.Qwen3Error, match=r"conv1d\.weight is in MLX's layout"):
        qj.load_model(folder)


def test_mlxs_experts(tmp_path):
    folder = support.copy(STORED / "qwen3_moe", tmp_path / "mlx")
    tensors = support.tensors_in(folder)
    for name in [name for name in tensors if ".experts.0." in name]:
        experts = [tensors.pop(name.replace(".experts.0.", f".experts.{expert}.")) for expert in range(6)]
        tensors[name.replace("experts.0", "switch_mlp")] = np.stack(experts)
    support.replace_tensors(folder, tensors)
    assert support.same_weights(qj.load_model(folder), qj.load_model(STORED / "qwen3_moe"))


def test_every_template_survives_a_conversion_that_can_be_overwritten(folder, tmp_path):
    (templates := folder / "additional_chat_templates").mkdir()
    for name in ("tool_use", "rag"):
        (templates / f"{name}.jinja").write_text(name)
    for _ in range(2):
        converted = qj.convert(folder, tmp_path / "converted", to="safetensors", overwrite=True)
    assert support.contents(converted / templates.name) == support.contents(templates)
    (converted / templates.name / "notes.txt").touch()
    with pytest.raises(qj.Qwen3Error, match=r"other things.*additional_chat_templates/notes\.txt"):
        qj.convert(folder, converted, to="safetensors", overwrite=True)
