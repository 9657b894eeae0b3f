"""DFlash checkpoints as the `dflash` package writes them, and its logits. `reference.py` has stored both."""

import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

import qwen3_jax as qj
from qwen3_jax.checkpoint.tensors import placement
from qwen3_jax.config.drafts import parse_dflash_config
from qwen3_jax.generation import loop
from qwen3_jax.generation.step import residuals_of
from tests.generation.speculation import reference, support
from tests.support import tune


@pytest.fixture(scope="module")
def target():
    return qj.load_model(reference.TARGET, "float32", progress=False)


@pytest.mark.parametrize("name", ["plain", "sliding"])
def test_logits_are_the_packages_over_several_rounds(target, name):
    dflash, stored = qj.load_draft(reference.STORED / name, target), np.load(reference.STORED / f"{name}.npz")
    tokens = stored["tokens"].astype(np.int32)
    features = np.asarray(residuals_of(target, target.activations(tokens), dflash.config.target_layers))
    features = np.pad(features, ((0, 0), (0, 16), (0, 0)))

    @jax.jit
    def run_round(context, residuals, first, position):
        context = dflash.extend(context, residuals, first, position - first, compute=target.compute())
        return dflash.block_logits(
            target,
            context,
            jax.numpy.asarray(tokens)[0, position],
            position,
            compute=target.compute(),
            size=reference.BLOCK,
        )

    context, first = dflash.empty_cache(1, 32), 0
    for position, wanted in zip(reference.POSITIONS, stored["logits"], strict=True):
        logits, context = run_round(context, features[:, first : first + 16], np.int32([first]), np.int32([position]))
        np.testing.assert_allclose(logits[0], wanted, atol=1e-4, rtol=0)
        first = position


@pytest.mark.slow
def test_the_loop_gives_it_the_context_of_one_pass_over_the_text(target):
    """From a prompt in two chunks, and from rounds that keep a part of their block."""
    dflash, prompt = qj.load_draft(reference.STORED / "plain", target), np.arange(20, dtype=np.int32)[None]
    options = {"max_new_tokens": 20, "capacity": 48, "sampling": qj.Sampling(presence_penalty=2)}
    with pytest.MonkeyPatch.context() as patch:
        tune(patch, prefill_widths=(16,))
        answer = np.asarray(qj.generate(target, prompt, **options).tokens)
        run = loop.start(target, prompt, draft=dflash, **options)
    run = loop.advance(target, support.prompted(run, support.script_of(prompt, [20], answer, 0.3, 96)))
    assert 0 < run.output.accepted_tokens[0] < run.output.drafted_tokens[0]

    got, held = run.drafting.draft_cache, int(run.drafting.draft_cache.filled.sum())
    assert held >= 38  # The last token may be left to a plain step.
    text = np.concatenate([prompt, answer], axis=1)
    features = residuals_of(target, target.activations(text), dflash.config.target_layers)
    want = dflash.extend(dflash.empty_cache(1, 48), features, np.int32([0]), np.int32([held]), compute=target.compute())
    np.testing.assert_array_equal(got.filled, want.filled)
    for ours, theirs in zip(got.kv.stored, want.kv.stored, strict=True):
        np.testing.assert_allclose(np.asarray(ours)[..., :held, :], np.asarray(theirs)[..., :held, :], atol=1e-4)


def test_a_config_that_names_no_layers_gets_the_packages():
    fields = json.loads((reference.STORED / "plain/config.json").read_text())
    fields |= {
        "num_target_layers": 36,
        "num_hidden_layers": 5,
        "layer_types": None,
        "dflash_config": {"mask_token_id": 0},
    }
    assert parse_dflash_config(fields | {"auto_map": {"AutoModel": "dflash.DFlashDraftModel"}}).target_layers == (
        1,
        9,
        17,
        25,
        33,
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_target_layers": 3}, "made for another target"),
        ({"vocab_size": 97}, "made for another target"),
        ({"architectures": ["DFlash2DraftModel"]}, "DFlash2DraftModel.*not implemented"),
        ({"dflash_config": {}}, "mask_token_id is missing"),
        ({"dflash_config": {"mask_token_id": 96, "target_layer_ids": [0, 1]}}, "mask_token_id is 96"),
        ({"dflash_config": {"mask_token_id": 0, "target_layer_ids": [0, 2]}}, "target_layer_ids"),
        ({"dflash_config": {"mask_token_id": 0, "target_layer_ids": [0]}}, "fc.weight has the shape"),
        ({"tensor": "markov_head.weight"}, "markov_head.weight has no place"),
    ],
)
def test_what_does_not_fit_is_refused_before_weights_are_read(target, tmp_path, monkeypatch, changes, message):
    folder = shutil.copytree(reference.STORED / "plain", tmp_path / "draft")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    if "tensor" in changes:
        tensors = safetensors.numpy.load_file(folder / "model.safetensors") | {changes["tensor"]: np.ones(1)}
        safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    monkeypatch.delattr(placement, "read_to_devices")
    with pytest.raises(qj.Qwen3Error, match=message):
        qj.load_draft(folder, target)
