"""The Python examples of every recorded release still run, a page at a time, with toy checkpoints for the real ones."""

import shutil

import huggingface_hub.constants
import jax
import numpy as np
import optax
import pytest

import qwen3_jax as qj
from tests.release.record import python_blocks, recorded_examples
from tests.text import toy

# What would take a cluster, a real vocabulary or minutes.
STAND_INS = {
    "jax.distributed.initialize()": "",
    "make_mesh((2, 4)": "make_mesh((1, 1)",
    "make_mesh((jax.device_count() // 8, 8)": "make_mesh((1, 1)",
    '"/shared/': '"shared/',
    "[9707": "[97",
    "[504, 3575, 282, 4649, 314]": "[54, 35, 282, 46, 314]",
    "[6403, 1980, 253, 0, 0]": "[64, 19, 253, 0, 0]",
    "max_new_tokens=100_000": "max_new_tokens=1100",
}
MODELS = [f"Qwen/Qwen3-{size}" for size in ("0.6B", "8B", "8B-AWQ", "8B-FP8", "32B")]
MODELS += [toy.SMOLLM2, "models/my-qwen", "shared/qwen3-32b"]
# These also run on the oldest jax and on the newest. All of them would take CI too long.
SAMPLE = ("3f3126d/", "8165790/kernels", "8165790/quantization", "1d81c10/checkpoints", "1d81c10/fine-tuning")
SETTINGS = ["jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working and home directory. A folder there wins over the hub id that it spells."""
    (tmp_path / "toy").mkdir()
    # Several end tokens keep the replies short. None is ASCII, which a grammar may need.
    toy.write_checkpoint(tmp_path / "toy", generation_config={"eos_token_id": [toy.END, *range(100, 250, 25)]})
    for name in MODELS:
        shutil.copytree(tmp_path / "toy", tmp_path / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    settings = {name: getattr(jax.config, name) for name in SETTINGS}
    yield tmp_path
    for name, value in settings.items():
        jax.config.update(name, value)


def taken_for_granted(page, folder):
    """What a page's examples use without making it."""
    model = qj.load_model(folder / "toy")
    tokens = np.array([[54, 35, 282, 46, 314]])
    match page.stem:
        case "architectures":
            return {"qj": qj, "model": model, "tokens": tokens, "cache": model.init_cache(batch=1, capacity=256)}
        case "checkpoint-format":
            qj.convert(folder / "toy", folder / "qwen3-orbax")
        case "checkpoints":
            return {"tuned": model}
        case "insides":
            return {"optax": optax}
        case "long-contexts" | "quantization":
            return {"qj": qj, "model": model, "tokens": tokens}
    return {}


def as_case(page):
    name = f"{page.parent.name}/{page.stem}"
    return pytest.param(page, id=name, marks=[pytest.mark.sample] if name.startswith(SAMPLE) else [])


@pytest.mark.parametrize("page", [as_case(page) for page in recorded_examples()])
def test_a_pages_examples_run(page, folder):
    blocks = python_blocks(page)
    assert blocks
    names = taken_for_granted(page, folder)
    for number, code in enumerate(blocks, 1):
        for real, stand_in in STAND_INS.items():
            code = code.replace(real, stand_in)
        assert "distributed.initialize" not in code, "it would look for a cluster"
        exec(compile(code, f"<{page.name}, example {number}>", "exec"), names)
