"""Both formats, both ways, and the Orbax folder whole and damaged."""

import asyncio
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from orbax.checkpoint import v1 as ocp

import qwen3_jax as qj
from qwen3_jax.checkpoint.orbax import writer as orbax_writer
from qwen3_jax.checkpoint.safetensors import writer as safetensors_writer
from qwen3_jax.cli import main
from tests.checkpoint import support
from tests.checkpoint.support import bits, change_json, same_weights, tensors_in
from tests.model.parity import cases
from tests.text import toy

VERSION_1 = Path(__file__).parent / "fixtures/version-1"


@pytest.mark.sample
@pytest.mark.parametrize("form", ["tied", "tied with a head", "untied", "mixed types and odd bits"])
def test_to_orbax_and_back_is_bit_for_bit(form, tied, untied, tmp_path, monkeypatch):
    source, tensors = untied if form == "untied" else tied, tensors_in(tied)
    if form == "tied with a head":
        support.replace_tensors(tied, tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]})
    elif form == "mixed types and odd bits":
        gains = np.array([0x8000_0000] * 29 + [0x7FC0_1234, 0xFF80_0000, 1], np.uint32).view(np.float32)
        zeros = {name: np.full_like(tensor, -0.0) for name, tensor in tensors.items() if "input_layernorm" in name}
        support.replace_tensors(tied, tensors | zeros | {"model.norm.weight": gains})
    elif form == "untied":
        # As a large model is written: in several chunks and shards.
        monkeypatch.setattr(orbax_writer, "_CHUNK_BYTES", 1000)
        monkeypatch.setattr(safetensors_writer, "SHARD_BYTES", 20_000)

    orbax = qj.convert(source, tmp_path / "orbax")
    back = qj.convert(orbax, tmp_path / "back", to="safetensors")
    assert bits(tensors_in(back)) == bits(tensors_in(source))
    original, *others = (qj.load_model(folder, "float32") for folder in (source, orbax, back))
    assert all(same_weights(model, original) and model.config == original.config for model in others)
    if form == "untied":
        index = json.loads((back / "model.safetensors.index.json").read_text())["weight_map"]
        assert set(index) == set(tensors_in(source))
        assert set(index.values()) == {file.name for file in back.glob("model-*-of-*.safetensors")}
    assert len({file.stat().st_mode for file in back.iterdir()}) == 1


def test_plain_orbax_reads_the_weights(converted):
    assert bits(ocp.load(converted / "weights")) == bits(qj.load_model(support.TIED, "bfloat16").params)


@pytest.mark.sample
def test_a_version_1_folder_opens():
    """The fixture is never written again: every later release must open these very files."""
    model = qj.load_model(VERSION_1, "float32")
    assert json.loads((VERSION_1 / "qwen3_jax.json").read_text())["format_version"] == 1
    tokens, lengths = cases.padded(cases.SMALL_PROMPTS)
    logits = np.asarray(model(tokens, lengths=lengths))[np.arange(tokens.shape[1]) < lengths[:, None]]
    assert cases.relative_error(logits, np.load(VERSION_1.with_suffix(".npz"))["logits"]) < 1e-4


def test_the_command(tmp_path, tied_model, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(["convert", *map(str, arguments)])
        return ended.value.code, capsys.readouterr().err

    assert run(support.TIED, tmp_path / "orbax") == (0, f"Wrote {tmp_path / 'orbax'}\n")
    code, message = run(support.TIED, tmp_path / "orbax")
    assert code == 1
    assert "--overwrite" in message
    assert run(tmp_path / "orbax", tmp_path / "back", "--to", "safetensors", "--dtype", "float32")[0] == 0
    assert {tensor.dtype.name for tensor in tensors_in(tmp_path / "back").values()} == {"float32"}
    assert same_weights(qj.load_model(tmp_path / "back", "float32"), tied_model)


@pytest.mark.parametrize("to", ["orbax", "safetensors"])
def test_a_saved_llm_is_complete_in_itself(to, tmp_path):
    (source := tmp_path / "source").mkdir()
    llm = qj.load(toy.write_checkpoint(source), dtype="float32")
    changed = llm.with_model(jax.tree.map(lambda leaf: np.asarray(leaf) * 2, llm.model))
    with pytest.raises(qj.Qwen3Error, match="is or holds the source"):
        qj.save(changed, source, to=to, overwrite=True)
    small_files = {name: data for name, data in support.contents(source).items() if name.startswith(("gen", "tok"))}
    saved = qj.save(changed, tmp_path / "saved", to=to)
    shutil.rmtree(source)

    again, messages = qj.load(saved, dtype="float32"), [{"role": "user", "content": "Hi"}]
    assert same_weights(again.model, changed.model)
    assert again.tokenizer.render_chat(messages) == llm.tokenizer.render_chat(messages)
    assert small_files.items() <= support.contents(saved).items()


def test_it_works_while_an_event_loop_runs_as_in_jupyter(tmp_path, tied_model):
    async def cell():
        return qj.load_model(qj.save(tied_model, tmp_path / "saved"), "float32")

    assert same_weights(asyncio.run(cell()), tied_model)


def test_a_terminal_gets_progress_bars(tmp_path, capsys, monkeypatch):
    qj.load_model(support.TIED)
    assert not capsys.readouterr().err
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    qj.load_model(qj.convert(support.TIED, tmp_path / "back", to="safetensors"))
    shown = capsys.readouterr().err
    assert "Writing weights" in shown
    assert "Loading weights" in shown
    qj.load_model(support.TIED, progress=False)
    assert not capsys.readouterr().err


def test_what_cannot_be_saved(tied_model, tmp_path):
    for model, options, message in [
        (tied_model.params, {}, "takes a Decoder or an LLM"),
        (tied_model.edit(residual=lambda x, layer, positions: x), {}, r"edits \(residual\)"),
        (jax.eval_shape(lambda: tied_model), {}, "shapes but no values"),
        (tied_model, {"to": "gguf"}, "to must be"),
    ]:
        with pytest.raises(qj.Qwen3Error, match=message):
            qj.save(model, tmp_path / "saved", **options)
    with pytest.raises(qj.Qwen3Error, match="outside jit"):
        jax.jit(lambda model: qj.save(model, tmp_path / "saved"))(tied_model)
    assert not list(tmp_path.iterdir())


def test_any_missing_or_truncated_file_is_reported(orbax):
    files = [path for path in (orbax / "weights").rglob("*") if path.is_file() and path.stat().st_size]
    assert len(files) > 5
    for path in files:
        data = path.read_bytes()
        path.unlink()
        with pytest.raises(qj.Qwen3Error, match=f"is incomplete: .*{path.name} is missing"):
            qj.load_model(orbax)
        if path.parent.name == "d" or path.suffix == ".ocdbt":
            path.write_bytes(data[:-1])
            with pytest.raises(qj.Qwen3Error, match=f"{path.name} is truncated"):
                qj.load_model(orbax)
        path.write_bytes(data)


@pytest.mark.parametrize("load", [qj.load_model, qj.load])
def test_a_newer_format_version(load, orbax):
    (orbax / "qwen3_jax.json").write_text('{"format_version": 4}')
    change_json(orbax / "config.json", model_type="qwen9")
    with pytest.raises(qj.Qwen3Error, match=r"format version 4, which is newer.*Upgrade"):
        load(orbax)


def zero(path):
    path.write_bytes(bytes(path.stat().st_size))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "qwen3_jax.json").unlink(), "incomplete Orbax checkpoint"),
        (lambda folder: (folder / "qwen3_jax.json").write_text('{"format_version": 1}'), "is damaged"),
        (lambda folder: shutil.rmtree(folder / "weights"), "is incomplete"),
        (lambda folder: zero(folder / "weights/state/manifest.ocdbt"), "is damaged"),
        (lambda folder: change_json(folder / "config.json", vocab_size=97), r"embedding has the shape \[96, 32\]"),
        (lambda folder: change_json(folder / "config.json", tie_word_embeddings=False), "lacks the array head"),
        (lambda folder: change_json(folder / "config.json", model_type="llama", architectures=None), "has no place"),
    ],
)
def test_a_damaged_orbax_folder(damage, message, orbax):
    damage(orbax)
    with pytest.raises(qj.Qwen3Error, match=message):
        qj.load_model(orbax)
