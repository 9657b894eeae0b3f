"""Drafts as their makers store them, and their logits. `reference.py` has stored both."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import qwen3_jax as qj
from qwen3_jax.backends import Backend
from qwen3_jax.checkpoint.draft import MtpCheckpoint, load_draft_weights
from qwen3_jax.checkpoint.folder import open_checkpoint
from qwen3_jax.checkpoint.tensors import placement
from qwen3_jax.config.drafts import parse_dflash_config
from qwen3_jax.generation import loop
from qwen3_jax.generation.speculation.draft import Span, Text
from qwen3_jax.generation.step import residuals_of
from tests.generation.speculation import reference, support
from tests.support import tune


@pytest.fixture(scope="module")
def target():
    return qj.load_model(reference.TARGET, "float32", progress=False)


def loaded(name, target, folder):
    if name in reference.BLOCKS:
        return target, qj.load_draft(reference.STORED / name, target)
    model = qj.load_model(support.with_mtp_head(name, folder), "float32")
    return model, load_draft_weights(MtpCheckpoint(open_checkpoint(folder, None)), model, progress=False)


@pytest.mark.parametrize("name", [*reference.BLOCKS, *reference.HEADS])
def test_logits_are_the_makers_over_several_rounds(target, tmp_path, name):
    (model, draft), stored = loaded(name, target, tmp_path / "model"), np.load(reference.STORED / f"{name}.npz")
    tokens, width = stored["tokens"].astype(np.int32), stored["logits"].shape[1]
    assert width == draft.usual_width
    residuals = np.asarray(residuals_of(model, model.activations(tokens)["residual"], draft.layers))
    tokens, residuals = np.pad(tokens, ((0, 0), (0, 16))), np.pad(residuals, ((0, 0), (0, 16), (0, 0)))

    @jax.jit
    def run_round(cache, span, text):
        pick, cache = support.NotingPicker(), draft.extend(model, Backend("xla"), cache, span)
        drafted, cache = draft.propose(model, Backend("xla"), cache, text, jnp.int32([width]), pick, width)
        return drafted[0], jnp.concatenate(pick.seen), cache

    cache, first = draft.empty(1, 32), 0
    for position, wanted in zip(reference.POSITIONS, stored["logits"], strict=True):
        extent = np.int32([first]), np.int32([position - first])
        span = Span(tokens[:, first : first + 17], residuals[:, first : first + 16], *extent)
        drafted, logits, cache = run_round(cache, span, Text(None, np.int32([position + 1]), tokens[:, position]))
        np.testing.assert_array_equal(drafted, wanted.argmax(-1))
        if name == "dflash2":  # It scores only its candidates, in any order.
            logits, wanted = np.sort(logits), np.sort(wanted[np.isfinite(wanted)].reshape(width, -1))
        np.testing.assert_allclose(logits, wanted, atol=1e-4, rtol=0)
        first = position


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plain", "mtp"])
def test_the_loop_gives_it_the_context_of_one_pass_over_the_text(target, tmp_path, name):
    """From a prompt in two chunks, from rounds that keep a part of their block, and from the plain steps of pauses."""
    (model, draft), prompt = loaded(name, target, tmp_path / "model"), np.arange(20, dtype=np.int32)[None]
    options = {"max_new_tokens": 80, "capacity": 112, "sampling": qj.Sampling(presence_penalty=2)}
    with pytest.MonkeyPatch.context() as patch:
        tune(patch, prefill_widths=(16,))
        answer = np.asarray(qj.generate(model, prompt, **options).tokens)
        run = loop.start(model, prompt, draft=draft, **options)
    script = support.script_of(prompt, [20], answer, 0.3, 96)
    script[:, 40:] = support.script_of(prompt, [20], answer, 1, 96)[:, 40:]
    run = loop.advance(model, support.prompted(run, script, costs=None))
    assert 0 < run.output.accepted_tokens[0] < run.output.drafted_tokens[0] < 80

    got = run.drafting.caught_up(draft, model, run.backend).cache
    support.assert_has_read(got, model, draft, np.concatenate([prompt, answer], axis=1)[0])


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
        ({"architectures": ["DominoDraftModel"]}, "DominoDraftModel.*not implemented"),
        ({"architectures": ["DFlash2DraftModel"]}, "conv_kernel_size is missing"),
        ({"architectures": ["Qwen3DSparkModel"], "markov_rank": 8}, "lacks the tensor markov_head"),
        ({"architectures": ["DSparkDraftModel"], "markov_head_type": "rnn"}, "markov_head_type.*rnn"),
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
