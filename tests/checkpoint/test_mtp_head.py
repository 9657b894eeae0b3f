"""Conversions keep a checkpoint's MTP head. What it computes is in tests/generation/speculation."""

import json
import types

import pytest

import qwen3_jax as qj
from qwen3_jax.checkpoint.folder import open_checkpoint
from tests.checkpoint import support
from tests.generation.speculation.support import with_mtp_head

pytestmark = pytest.mark.filterwarnings("ignore:only the text model")


def head_in(folder):
    return support.bits({name: each for name, each in support.tensors_in(folder).items() if name.startswith("mtp.")})


def test_the_head_keeps_its_bits_through_orbax_and_back(tmp_path):
    source = with_mtp_head("mtp", tmp_path / "source")
    orbax = qj.convert(source, tmp_path / "orbax", progress=False)
    assert head_in(qj.convert(orbax, tmp_path / "back", to="safetensors", progress=False)) == head_in(source) != {}

    qj.convert(source, orbax, to="safetensors", overwrite=True, progress=False)
    assert head_in(orbax) == head_in(source)


@pytest.mark.slow
def test_a_quantized_export_says_that_its_head_is_plain(tmp_path):
    source = with_mtp_head("mtp", tmp_path / "source")
    export = qj.convert(source, tmp_path / "int8", to="safetensors", quantize="int8", progress=False)
    assert head_in(export) == head_in(source)
    ignored = json.loads((export / "config.json").read_text())["quantization_config"]["ignore"]
    assert {"mtp.fc", "mtp.layers.0.self_attn.q_proj"} < set(ignored)
    assert open_checkpoint(export, None).open_mtp_head(progress=False)


@pytest.mark.slow
def test_save_keeps_the_head_of_the_folder_that_a_model_came_from(tmp_path):
    source = with_mtp_head("mtp-experts", tmp_path / "source")
    loaded = types.SimpleNamespace(model=qj.load_model(source), companions=open_checkpoint(source, None).companions)
    saved = qj.save(loaded, tmp_path / "saved", to="safetensors", progress=False)
    assert head_in(saved) == head_in(qj.convert(source, tmp_path / "converted", to="safetensors", progress=False)) != {}


def test_a_faulty_head_is_left_out_with_a_warning(tmp_path):
    source = with_mtp_head("mtp", tmp_path / "source")
    support.replace_tensors(
        source, {name: each for name, each in support.tensors_in(source).items() if "fc." not in name}
    )
    with pytest.warns(UserWarning, match="the MTP head is left out.*mtp.fc.weight"):
        assert head_in(qj.convert(source, tmp_path / "plain", to="safetensors", progress=False)) == {}
