"""A draft's files. What drafts compute is in tests/generation/speculation."""

import pytest

import qwen3_jax as qj
from qwen3_jax.checkpoint.tensors import placement
from tests.checkpoint import support
from tests.generation.speculation import reference
from tests.text import toy

DFLASH = reference.STORED / "plain"


@pytest.fixture
def target(tmp_path):
    (tmp_path / "target").mkdir()
    return toy.write_checkpoint(tmp_path / "target")


def test_faulty_weights_of_a_draft_are_refused_before_the_models_are_read(target, tmp_path, monkeypatch):
    draft = support.copy(target, tmp_path / "draft")
    support.change_json(draft / "config.json", intermediate_size=48)
    monkeypatch.delattr(placement, "read_to_devices")
    with pytest.raises(qj.Qwen3Error, match=r"draft.*has the shape"):
        qj.load(target, draft=draft)


def test_a_quantized_models_draft_is_rounded_unless_it_is_quantized_or_an_object(target, tmp_path):
    model, in_8_bits = qj.load_model(target), qj.load_model(target, quantize="int8")
    assert support.same_weights(qj.load(target, quantize="int4", draft=target).draft, in_8_bits)
    assert qj.load(target, quantize="int4", draft=model).draft is model
    assert not qj.load_draft(target, model).quantized
    in_4_bits = qj.convert(target, tmp_path / "int4", quantize="int4")
    assert support.same_weights(qj.load_draft(in_4_bits, in_8_bits), qj.load_model(in_4_bits))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dspark-deepseek", "dflash2"])
def test_so_are_the_matrices_of_dflashs_kin(name):
    model = qj.load_model(reference.TARGET, quantize="int4")
    draft = qj.load_draft(reference.STORED / name, model)
    assert all(param.values.dtype == "int8" for path, param in draft.params.items() if path.endswith("/weight"))
    got, want = (qj.generate(model, [[1, 2]], max_new_tokens=9, draft=each) for each in (draft, None))
    assert (got.tokens.tolist(), bool(got.drafted_tokens[0])) == (want.tokens.tolist(), True)


def test_dflash_is_no_model():
    with pytest.raises(qj.Qwen3Error, match=r"is a DFlash or DSpark draft.*draft="):
        qj.load(DFLASH)


def test_quantized_dflash_is_refused_by_name(tmp_path):
    draft = support.copy(DFLASH, tmp_path / "draft")
    support.change_json(draft / "config.json", quantization_config={"quant_method": "awq"})
    with pytest.raises(qj.Qwen3Error, match="quantized weights, which are not implemented for DFlash"):
        qj.load_draft(draft, qj.load_model(reference.TARGET))
