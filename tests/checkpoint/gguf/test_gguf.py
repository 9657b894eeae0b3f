"""Files that llama.cpp wrote: see `makers.py`."""

import json
import tracemalloc

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

import qwen3_jax as qj
from benchmarks.checkpoint.gguf_against_llama_cpp import SCRIPTS
from pallas_kernels import Matrix, Mixed
from qwen3_jax.checkpoint.folder import open_checkpoint
from qwen3_jax.checkpoint.gguf.blocks import BLOCK_TYPES
from qwen3_jax.checkpoint.tensors.reader import read_region, whole
from qwen3_jax.model.parameters.paths import by_path, tree_bytes
from qwen3_jax.text.loading import Unloaded
from qwen3_jax.text.options.loading import LoadOptions
from tests.checkpoint import support
from tests.checkpoint.gguf.cases import PROMPT, STORED, TEXT
from tests.checkpoint.gguf.support import load, rewritten
from tests.model.parity.cases import relative_error
from tests.text import toy
from tests.weights.quantization.support import plain

DENSE, HYBRID = STORED / "qwen3-Q4_K_M.gguf", STORED / "qwen35moe-Q4_K_M.gguf"
UP = "blk.1.ffn_up.weight"


def unloaded(path):
    return Unloaded(path, LoadOptions(progress=False))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(path.stem, marks=[] if path == HYBRID or path.stem == "llama" else [pytest.mark.slow])
        for path in sorted(STORED.glob("*.gguf"))
    ],
)
def test_logits_are_those_of_transformers(name):
    logits = np.asarray(load(STORED / f"{name}.gguf")([PROMPT]))[0, :, ::4]
    assert relative_error(logits, np.load(STORED / f"{name}.npz")["logits"]) < 1e-4


def random_blocks(kind, rows, columns):
    """Random bytes, less the blocks whose scales are huge or not numbers."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(256, size=(40 * rows * columns // weights, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, kind)).max(1)
    return blocks[(largest < 1e3) & (largest > 1e-9)][: rows * columns // weights].reshape(rows, -1)


@pytest.mark.parametrize("kind", BLOCK_TYPES, ids=lambda kind: kind.name)
def test_each_type_keeps_its_levels_exactly(kind, tmp_path):
    blocks = random_blocks(kind, 32, 256)
    model = load(rewritten(DENSE.stem, tmp_path / "model.gguf", tensors={UP: (blocks, kind)}))
    up = model.params["layers"]["mlp"]["up"]["weight"]
    own = up.parts[-1] if isinstance(up, Mixed) else up
    assert own.packing == (2 if kind.name[:2] in ("Q2", "Q3", "Q4", "MX", "NV") else 1)
    np.testing.assert_array_equal(plain(up)[1].astype(np.float32), gguf.dequantize(blocks, kind))


def test_a_tensors_own_scale_is_applied_and_those_for_activations_are_not(tmp_path):
    blocks = random_blocks(Kind.NVFP4, 32, 256)
    scales = ("ffn_up.scale", "ffn_up.input_scale", "attn_k.k_scale", "attn_v.v_scale")
    tensors = {UP: (blocks, Kind.NVFP4)} | {f"blk.1.{name}": (np.float32([0.25]), Kind.F32) for name in scales}
    up = load(rewritten(DENSE.stem, tmp_path / "model.gguf", tensors=tensors)).params["layers"]["mlp"]["up"]["weight"]
    np.testing.assert_array_equal(plain(up)[1], gguf.dequantize(blocks, Kind.NVFP4) / 4)


def test_another_type_is_dequantized_and_info_says_so(tmp_path):
    blocks = random_blocks(Kind.IQ2_XS, 32, 256)
    path = rewritten(DENSE.stem, tmp_path / "model.gguf", tensors={UP: (blocks, Kind.IQ2_XS)})
    with pytest.warns(UserWarning, match=f"dequantized.*{UP} is IQ2_XS"):
        model, described = load(path), unloaded(path)
    quantized, widened = model.params["layers"]["mlp"]["up"]["weight"].parts
    assert isinstance(quantized, Matrix) and described.note_on_size == "the file's IQ2_XS matrices are dequantized"
    np.testing.assert_array_equal(widened[0], gguf.dequantize(blocks, Kind.IQ2_XS))


def test_a_16_bit_model_has_16_bit_scales_and_the_size_that_was_promised():
    model = qj.load_model(DENSE, "bfloat16")
    assert model.params["layers"]["mlp"]["up"]["weight"].scales.dtype == np.float16
    assert tree_bytes(open_checkpoint(DENSE, None).expected_params(model.dtype)) == tree_bytes(model.params)


@pytest.mark.parametrize("path", [DENSE, HYBRID], ids=lambda path: path.stem)
@pytest.mark.slow
def test_orbax_keeps_every_bit_and_the_tokenizer(path, tmp_path):
    folder = qj.convert(path, tmp_path / "orbax")
    for dtype in ("float32", "bfloat16"):
        assert support.same_weights(qj.load_model(folder, dtype), qj.load_model(path, dtype))
    assert qj.Tokenizer(folder).encode(TEXT) == np.load(path.with_suffix(".npz"))["ids"].tolist()


def test_converting_never_replaces_the_files_folder(tmp_path):
    (path := tmp_path / "model.gguf").write_bytes(DENSE.read_bytes())
    with pytest.raises(qj.Qwen3Error, match="never overwritten"):
        qj.convert(path, tmp_path, overwrite=True)


def test_the_tokenizer_the_template_and_the_defaults():
    parser = unloaded(STORED / "qwen3.gguf").parser
    tokenizer, defaults = parser.tokenizer, parser.defaults
    assert (ids := tokenizer.encode(TEXT)) == np.load(STORED / "qwen3.npz")["ids"].tolist()
    assert tokenizer.decode(ids, skip_special_tokens=True) == "the café's 123 北京\n\n<think> the end"
    assert tokenizer.vocab_size == 266  # The embedding has 272 rows.
    assert (
        tokenizer.decode(tokenizer.encode_chat([{"role": "user", "content": "Hi"}])) == "<|im_start|>user\nHi<|im_end|>"
    )
    assert {tokenizer.decode([end]) for end in defaults.eos_token_ids} == {"<|im_end|>", "<|endoftext|>"}
    assert (defaults.sampling.temperature, defaults.sampling.top_k, defaults.sampling.top_p) == (0.6, 20, 0.95)


@pytest.mark.slow
def test_qwen3s_vocabulary_gives_the_ids_of_its_own_files(tmp_path):
    own = qj.Tokenizer(folder := toy.qwen3_tokenizer_folder())
    added = json.loads((folder / "tokenizer_config.json").read_bytes())["added_tokens_decoder"].values()
    vocab = json.loads((folder / "vocab.json").read_bytes())
    keys = {
        "tokens": [*sorted(vocab, key=vocab.get), *(token["content"] for token in added), "[PAD]"],
        "token_type": [1] * len(vocab) + [3 if token["special"] else 4 for token in added] + [5],
        "merges": [line for line in (folder / "merges.txt").read_text("utf-8").splitlines() if "#version" not in line],
    }
    path = rewritten("qwen3", tmp_path / "model.gguf", {f"tokenizer.ggml.{key}": each for key, each in keys.items()})
    ours = qj.Tokenizer((checkpoint := open_checkpoint(path, None)).folder)
    assert (checkpoint.gguf.source, ours.vocab_size) == (str(path), own.vocab_size)
    for text in [*SCRIPTS, TEXT, "cafe\u0301", (support.ROOT / "README.md").read_text("utf-8")]:
        assert ours.encode(text) == own.encode(text)


@pytest.mark.parametrize("nfc", [None, True])
def test_text_is_normalized_if_the_file_says_so(nfc, tmp_path):
    keys = {"tokenizer.ggml.pre": "gpt-2", "tokenizer.ggml.normalizer.nfc": nfc}
    tokenizer = unloaded(rewritten("qwen3", tmp_path / "model.gguf", keys)).parser.tokenizer
    assert tokenizer.decode(tokenizer.encode("cafe\u0301")) == ("caf\u00e9" if nfc else "cafe\u0301")


@pytest.mark.parametrize(("name", "blanks"), [("llama", ["▁"]), ("phi3", [])])
def test_sentencepiece_joins_the_pieces_with_the_best_score_first(name, blanks, tmp_path):
    pieces = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "ab": -2.0, "bc": -1.0, "▁a": -3.0}
    tokens = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", *pieces]
    own = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 3, 6, 6] + [1] * 7, "merges": None}
    own |= {"scores": [0.0] * 5 + [*pieces.values()], "add_bos_token": True, "bos_token_id": 1, "eos_token_id": 2}
    keys = {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    tokenizer = unloaded(rewritten(name, tmp_path / "model.gguf", keys)).parser.tokenizer
    assert [tokens[id] for id in tokenizer.encode("</s> a")] == ["<s>", "</s>", *blanks, "▁a"]
    assert [tokens[id] for id in tokenizer.encode("abc é")] == ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(tokenizer.encode("abc é"), skip_special_tokens=True) == "abc é"


@pytest.mark.parametrize(("stored", "multiplier"), [(0.8782488562869419, 1.0), (1.25, 1.25)])
def test_yarns_multiplier_is_that_of_the_original(stored, multiplier, tmp_path):
    """The first is the `attn_factor` of DeepSeek-R1-0528-Qwen3-8B, and the second an `attention_factor`."""
    path = rewritten("qwen3", tmp_path / "model.gguf", {"qwen3.rope.scaling.yarn_attn_factor": stored})
    assert open_checkpoint(path, None).config.rope_scaling.attention_factor == pytest.approx(multiplier)


def test_the_mtp_head():
    """`makers.py` made it of the model's own tensors."""
    checkpoint = open_checkpoint(STORED / "qwen35.gguf", None)
    reader, model = checkpoint.open_mtp_head(progress=False), by_path(load(STORED / "qwen35.gguf").params)
    gain = model["final_norm/gain"]
    own = {"final_norm/gain": gain, "embedding_norm/gain": gain, "hidden_norm/gain": -gain}
    own["join/weight"] = model["embedding"][:32].reshape(16, 32)
    for path, like in reader.stored_params().items():
        found = read_region(reader, path, whole(like.shape), like).astype(np.float32)
        np.testing.assert_array_equal(found, own[path] if path in own else model[path][-1:], path)
    assert open_checkpoint(HYBRID, None).open_mtp_head(progress=False) is None


def test_a_dequantized_model_is_exported_with_a_plain_mtp_head(tmp_path):
    kind, tensors = Kind.Q4_1, gguf.GGUFReader(STORED / "qwen35.gguf").tensors
    blocks = gguf.quants.quantize(np.random.default_rng(0).standard_normal((16, 32), np.float32), kind)
    [name] = [tensor.name for tensor in tensors if "eh_proj" in tensor.name]
    llm = qj.load(rewritten("qwen35", tmp_path / "model.gguf", tensors={name: (blocks, kind)}), dtype="float32")
    saved = qj.save(llm.with_model(qj.dequantize(llm.model)), tmp_path / "saved", to="safetensors")
    found = support.tensors_in(saved)["mtp.fc.weight"]
    np.testing.assert_allclose(found, gguf.quants.dequantize(blocks, kind), atol=1e-6)


def test_an_adapter_finds_the_file_that_is_its_base(tmp_path, monkeypatch):
    monkeypatch.chdir(STORED)
    qj.save_lora(qj.init_lora(model := load("qwen3.gguf")), tmp_path, base="qwen3.gguf")
    monkeypatch.chdir(tmp_path)
    assert load(tmp_path).config == model.config


def test_split_parts_are_found_from_any_of_them(tmp_path):
    rewritten(DENSE.stem, tmp_path / "model.gguf", split_max_tensors=10)
    first, second, third = sorted(tmp_path.iterdir())
    assert support.same_weights(load(second), load(DENSE))
    third.unlink()
    with pytest.raises(qj.Qwen3Error, match=r"cannot read .*model-00003-of-00003\.gguf"):
        load(first)
    with pytest.raises(qj.Qwen3Error, match="is one of 3 parts"):
        load(first.rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"general.architecture": "gemma3"}, "general.architecture is 'gemma3', which is not implemented"),
        ({"general.type": "adapter"}, "general.type is 'adapter'"),
        ({"prism.hadamard.version": 1}, "prism.hadamard.version says that the weights are rotated"),
        ({"tokenizer.ggml.pre": "tekken"}, "tokenizer.ggml.pre is 'tekken'"),
        ({"tokenizer.ggml.model": "t5"}, 'tokenizer.ggml.model is "t5"'),
        ({"tokenizer.ggml.normalizer.lowercase": True}, "normalizer.lowercase is true, which is not implemented"),
        ({"tokenizer.ggml.merges": ["no such"]}, "its vocabulary is damaged"),
        ({"qwen3.final_logit_softcapping": 30.0}, "qwen3.final_logit_softcapping is 30.0, which is not implemented"),
        ({"qwen3.attention.causal": False}, "is_causal is false"),
        ({"qwen3.attention.head_count": 0}, "head_count must be a count"),
        ({"qwen3.attention.key_length": 2**30}, "a far larger model than its tensors hold"),
        ({"qwen3.block_count": None}, "qwen3.block_count is missing"),
        ({"qwen3.block_count": 1}, "the tensor blk.1.* has no place"),
        ({"qwen3.feed_forward_length": 32}, r"ffn_gate.weight has the shape \[24, 16\], but its header calls for"),
        ({UP: None}, "lacks the tensor model.layers.1.mlp.up_proj.weight"),
        ({"cls.output.weight": (np.ones((2, 16), "f"), Kind.F32)}, "cls.output.weight has no place"),
        ({UP: (np.ones((24, 16), np.int32), Kind.I32)}, "is I32, which is not read"),
    ],
)
def test_what_is_not_implemented_or_does_not_fit_is_named(changes, message, tmp_path):
    tensors = {name: each for name, each in changes.items() if name.endswith(".weight")}
    keys = {key: value for key, value in changes.items() if key not in tensors}
    with pytest.raises(qj.Qwen3Error, match=f"model.gguf.*{message}"):
        load(rewritten("qwen3", tmp_path / "model.gguf", keys, tensors))


def test_a_cut_file_is_refused(tmp_path):
    data, path = (STORED / "qwen3.gguf").read_bytes(), tmp_path / "model.gguf"
    for size in (0, 3, 20, 2000, 6000, len(data) - 40):
        path.write_bytes(data[:size])
        with pytest.raises(qj.Qwen3Error, match=r"model\.gguf.*(truncated|not a GGUF file)"):
            load(path)


@pytest.mark.parametrize("step", [97, pytest.param(1, marks=pytest.mark.slow)])
def test_a_damaged_header_opens_or_is_refused_in_little_memory(step, tmp_path):
    data, path, refused = (STORED / "qwen35.gguf").read_bytes(), tmp_path / "model.gguf", 0
    tracemalloc.start()
    for place in range(0, gguf.GGUFReader(STORED / "qwen35.gguf").data_offset, step):
        path.write_bytes(data[:place] + b"\x7f" + data[place + 1 :])
        try:
            open_checkpoint(path, None).open_weights(progress=False)
        except qj.Qwen3Error:
            refused += 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert refused > 20 and peak < 110e6
