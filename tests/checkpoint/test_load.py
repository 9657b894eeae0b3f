"""Hugging Face folders as they are found, whole and broken."""

import json
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import qwen3_jax as qj
from qwen3_jax import memory
from qwen3_jax.checkpoint.tensors import named_reader, placement
from tests.checkpoint import support
from tests.checkpoint.support import change_json, replace_tensors, same_weights, tensors_in

EMBEDDING, HEAD, UP = "model.embed_tokens.weight", "lm_head.weight", "model.layers.1.mlp.up_proj.weight"
INDEX = "model.safetensors.index.json"
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1503300328\n"


def load(source):
    return qj.load_model(source, "float32")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_each_type_has_the_documented_layout_and_compiles_nothing(dtype, compilations, monkeypatch):
    monkeypatch.setattr(named_reader, "_RUN_ELEMENTS", 200)
    model, stored = qj.load_model(support.UNTIED, dtype), tensors_in(support.UNTIED)
    assert not compilations
    assert {leaf.dtype.name for leaf in jax.tree.leaves(model)} == {dtype}
    params = jax.tree.map(np.asarray, model.params)
    np.testing.assert_array_equal(params["head"], stored[HEAD].astype(dtype))
    np.testing.assert_array_equal(params["layers"]["mlp"]["up"]["weight"][1], stored[UP].astype(dtype))
    q, k, v = (stored[f"model.layers.1.self_attn.{letter}_proj.weight"].reshape(2, -1, 16, 32) for letter in "qkv")
    fused = params["layers"]["attention"]["qkv"]["weight"][1].reshape(2, 4, 16, 32)
    np.testing.assert_array_equal(fused, np.concatenate([q, k, v], axis=1).astype(dtype))


def test_the_way_to_an_accelerator_gives_the_same_weights(tied_model, orbax, monkeypatch):
    monkeypatch.setattr(placement, "shares_host_memory", lambda device: False)
    monkeypatch.setattr(placement, "SLAB_BYTES", 2500)  # Five slabs for the embedding, and the last overlaps.
    monkeypatch.setattr(placement, "_AHEAD_BYTES", 10_000)
    assert same_weights(load(support.TIED), tied_model)
    assert same_weights(load(orbax), tied_model)


@pytest.mark.gpu
@pytest.mark.parametrize("to", ["orbax", "safetensors"])
def test_from_the_gpu_and_back(to, make_model, tmp_path):
    model = make_model(dtype="bfloat16", vocab_size=300_001, mlp_size=100_000)
    loaded = qj.load_model(qj.save(model, tmp_path / "saved", to=to), "bfloat16")
    assert same_weights(loaded, model)
    assert all(leaf.devices() == {jax.devices()[0]} for leaf in jax.tree.leaves(loaded))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="about the CPU's buffers")
def test_the_model_holds_the_buffers_that_were_read_into(make_model, tmp_path):
    folder = qj.save(make_model(vocab_size=50_000), tmp_path / "wide", to="safetensors")
    tracemalloc.start()
    model = load(folder)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    # Only NumPy's memory is traced, so a copy that JAX made would not count as held.
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(model))
    assert size <= held <= peak < 1.1 * size


@pytest.mark.parametrize("form", ["both names", "head only", "no prefix", "rope buffers", "mixed types"])
def test_forms_of_the_tensors(form, tied, tied_model):
    tensors = tensors_in(tied)
    changed = {
        "both names": tensors | {HEAD: tensors[EMBEDDING]},
        "head only": {HEAD if name == EMBEDDING else name: tensor for name, tensor in tensors.items()},
        "no prefix": {name.removeprefix("model."): tensor for name, tensor in tensors.items()},
        "rope buffers": tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, np.float32)},
        "mixed types": tensors | {UP: tensors[UP].astype(np.float32)},
    }
    replace_tensors(tied, changed[form])
    assert same_weights(load(tied), tied_model)


def test_a_tied_config_with_a_head_of_its_own_is_untied(tied):
    tensors = tensors_in(tied)
    head = tensors[EMBEDDING].copy()
    head[-1, -1] = 7
    replace_tensors(tied, tensors | {HEAD: head})
    with pytest.warns(UserWarning, match="differs from the embedding"):
        model = load(tied)
    np.testing.assert_array_equal(model.params["head"], head.astype(np.float32))


def test_tensors_of_another_head_are_left_with_a_warning(tied, tied_model):
    replace_tensors(tied, tensors_in(tied) | {"v_head.summary.weight": np.ones((1, 32), np.float32)})
    with pytest.warns(UserWarning, match="v_head.summary.weight"):
        assert same_weights(load(tied), tied_model)


@pytest.mark.parametrize("form", ["absent", "garbage", "other files", "wrong shard", "merged", "leftover shards"])
def test_a_stale_or_absent_index(form, untied, untied_model):
    index = json.loads((untied / INDEX).read_text())["weight_map"]
    assert len(set(index.values())) > 1
    if form == "absent":
        (untied / INDEX).unlink()
    elif form == "garbage":
        (untied / INDEX).write_text("{")
    elif form == "other files":
        change_json(untied / INDEX, weight_map=dict.fromkeys(index, "model-00001-of-00009.safetensors"))
    elif form == "wrong shard":
        change_json(untied / INDEX, weight_map=dict.fromkeys(index, index[HEAD]))
    elif form == "merged":
        replace_tensors(untied, tensors_in(untied))
        (untied / INDEX).write_text(json.dumps({"weight_map": index}))
    else:
        save_file(tensors_in(support.TIED), untied / "model-00001-of-00001.safetensors")
    assert same_weights(load(untied), untied_model)


def test_two_sets_of_shards_and_no_index(untied):
    save_file(tensors_in(support.TIED), untied / "model-00001-of-00001.safetensors")
    (untied / INDEX).unlink()
    with pytest.raises(qj.Qwen3Error, match="several sets of shards"):
        load(untied)


def test_paths_as_people_write_them(tmp_path, tied_model, monkeypatch):
    folder = support.copy(support.TIED, tmp_path / "mes modèles" / "Qwen 3 [copie]")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for source in ("mes modèles/Qwen 3 [copie]", "~/mes modèles/Qwen 3 [copie]/", folder.relative_to(tmp_path)):
        assert same_weights(load(source), tied_model)
    qj.convert("./mes modèles/Qwen 3 [copie]", "~/mes modèles/é #1 100%")
    assert same_weights(load("mes modèles/é #1 100%"), tied_model)


def test_a_snapshot_of_links(untied, untied_model, tmp_path):
    (snapshot := tmp_path / "snapshots" / "abc").mkdir(parents=True)
    for number, file in enumerate(list(untied.iterdir())):
        file.rename(untied / str(number))
        (snapshot / file.name).symlink_to(f"../../untied/{number}")
    assert same_weights(load(snapshot), untied_model)
    with pytest.raises(qj.Qwen3Error, match=r"no config\.json\. Did you mean .*snapshots/abc"):
        load(tmp_path)
    assert not any(path.is_symlink() for path in qj.convert(snapshot, tmp_path / "orbax").iterdir())


@pytest.fixture
def fp8(tied):
    """The tied checkpoint in FP8 blocks that do not divide its matrices, and the values that it stands for."""
    random, stored, values = np.random.default_rng(0), tensors_in(tied), tensors_in(tied)
    for name in [name for name in values if name.endswith("proj.weight")]:
        rows, columns = values[name].shape
        scales = random.uniform(0.001, 0.01, (-(-rows // 20), -(-columns // 12))).astype(np.float32)
        stored[name] = random.uniform(-448, 448, (rows, columns)).astype(jnp.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = scales
        values[name] = stored[name].astype(np.float32) * np.kron(scales, np.ones((20, 12), "f"))[:rows, :columns]
    plain = support.copy(tied, tied.with_name("plain"))
    replace_tensors(plain, values)
    replace_tensors(tied, stored)
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [20, 12]}
    change_json(tied / "config.json", quantization_config=scheme)
    return tied, plain, stored


def test_fp8_keeps_its_levels(fp8, tmp_path):
    folder, plain, stored = fp8
    for source in (folder, qj.convert(folder, tmp_path / "converted", to="safetensors")):
        up = load(source).params["layers"]["mlp"]["up"]["weight"]
        assert np.asarray(up.values)[1].tobytes() == stored[UP].tobytes()
        np.testing.assert_array_equal(up.weights(), load(plain).params["layers"]["mlp"]["up"]["weight"])


def test_fp8_needs_its_scales_and_its_config(fp8):
    folder, _, stored = fp8
    replace_tensors(folder, {name: tensor for name, tensor in stored.items() if name != f"{UP}_scale_inv"})
    with pytest.raises(qj.Qwen3Error, match=f"lacks the tensor {UP}_scale_inv"):
        load(folder)
    change_json(folder / "config.json", quantization_config=None)
    with pytest.raises(qj.Qwen3Error, match=r"is FP8, but config\.json has no quantization_config"):
        load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(UP), f"lacks the tensor {UP}"),
        (lambda tensors: tensors.update({UP: tensors[UP].T}), rf"{UP} has the shape \[32, 48\].* \[48, 32\]"),
        (lambda tensors: tensors.update({UP: tensors[UP].astype(np.int8)}), f"{UP} has the type I8"),
        (
            lambda tensors: tensors.update({UP.replace("1", "2"): tensors[UP]}),
            "layers.2.mlp.up_proj.weight has no place",
        ),
        (lambda tensors: tensors.update({UP.replace("weight", "bias"): np.ones(48)}), "up_proj.bias has no place"),
    ],
)
def test_a_wrong_tensor_is_named_with_its_file(change, message, tied):
    change(tensors := tensors_in(tied))
    replace_tensors(tied, tensors)
    with pytest.raises(qj.Qwen3Error, match=rf"tied/model\.safetensors.*{message}"):
        load(tied)


def test_an_untied_model_needs_its_head_to_predict(tied):
    change_json(tied / "config.json", tie_word_embeddings=False)
    with pytest.raises(qj.Qwen3Error, match=f"has no {HEAD}.*tie_word_embeddings"):
        qj.generate(load(tied), [[1, 2]], max_new_tokens=2)


def test_a_weight_that_float16_cannot_hold(tied):
    tensors = tensors_in(tied)
    replace_tensors(tied, tensors | {UP: np.full_like(tensors[UP], 1e5)})
    with pytest.raises(qj.Qwen3Error, match=f"{UP} has values too large for float16"):
        qj.load_model(tied, "float16")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], r"the tensor model\.norm\.weight ends at byte .* truncated"),
        (lambda data: data[:100], "is truncated"),
        (lambda data: b"", "is truncated"),
        (lambda data: data[:8] + b"x" + data[9:], "damaged safetensors header"),
        (lambda data: data.replace(b"[96,32]", b"[96,31]"), "embed_tokens.weight has 6,144 bytes"),
        (lambda data: LFS_POINTER.encode(), "Git LFS pointer.*git lfs pull"),
    ],
)
def test_a_damaged_file(damage, message, tied):
    file = tied / "model.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(qj.Qwen3Error, match=rf"model\.safetensors.*{message}"):
        load(tied)


def test_a_missing_shard(untied):
    (shard := sorted(untied.glob("*.safetensors"))[1]).unlink()
    with pytest.raises(qj.Qwen3Error, match=rf"{shard.name}, which holds \S+, is missing"):
        load(untied)
    (untied / INDEX).unlink()
    with pytest.raises(qj.Qwen3Error, match=f"{shard.name} is missing"):
        load(untied)


@pytest.mark.parametrize("with_config", [True, False])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("pytorch_model-00001-of-00002.bin", "pickled.*Use a safetensors copy"),
        ("adapter_model.safetensors", "adapter.*adapter_config.json beside"),
        ("adapter_model.bin", "pickled"),
    ],
)
def test_other_kinds_of_weights_are_refused_by_name(name, message, with_config, tied):
    (tied / "model.safetensors").rename(tied / name)
    if not with_config:
        (tied / "config.json").unlink()
    for source in (tied, tied / name):
        with pytest.raises(qj.Qwen3Error, match=f"{name} holds .*{message}"):
            load(source)


def test_a_model_larger_than_the_device_is_refused_from_its_config_alone(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text((support.ROOT / "configs/qwen3-32b.json").read_text())
    monkeypatch.setattr(memory, "device_memory", lambda device: 24 * 10**9)
    with pytest.raises(qj.Qwen3Error, match=r"needs 65\.52 GB.* has 24\.00 GB"):
        qj.load_model(tmp_path, "bfloat16")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dtype": "int4"}, "dtype must be"),
        ({"revision": "main"}, "is a local folder"),
        ({"rope_scaling": {"rope_type": "ntk"}}, "rope_scaling.rope_type"),
        ({"mesh": 2}, "mesh must be"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(qj.Qwen3Error, match=message):
        qj.load_model(support.TIED, **arguments)
