"""What a user of the text API sees, on a checkpoint folder of the 0.6B shape with random weights."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import tokenizers

import qwen3_jax as qj
from benchmarks.gpu.decoding import check_tokens
from benchmarks.gpu.harness import Figures, Measure, median_seconds
from qwen3_jax.config import config_fields
from qwen3_jax.text.loading import Unloaded

_PROMPT = "The quick brown fox jumps over the lazy dog. " * 3
_TOKENS = 1024


def write_checkpoint(folder: Path) -> None:
    model = qj.random_model("qwen3-0.6b", dtype="bfloat16")
    qj.save(model, folder, to="safetensors", progress=False)
    _write_tokenizer(folder, model.config.vocab_size)


def llm_around(model: qj.Decoder, **settings: Any) -> qj.LLM:
    """As `qj.load` would give it, without the weights' trip to the disk."""
    with standing_in(model.config, model.dtype.name, lambda: model) as folder:
        return qj.load(folder, dtype=model.dtype, progress=False, **settings)


@contextlib.contextmanager
def standing_in(config: qj.ModelConfig, dtype: str, make_model: Callable[[], qj.Decoder]) -> Iterator[Path]:
    """A checkpoint's small files. Loading them gives that model."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(config_fields(config, dtype)))
        _write_tokenizer(folder, config.vocab_size)
        with mock.patch.object(Unloaded, "load_runtime", lambda self: self.runtime.with_model(make_model())):
            yield folder


def _write_tokenizer(folder: Path, vocab_size: int) -> None:
    """It has a token for each byte, and a made-up word for every other row of the embedding."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words = [*alphabet, *(f"Ġw{index}" for index in range(vocab_size - len(alphabet)))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def streaming_and_cold_start() -> Measure:
    scratch = tempfile.TemporaryDirectory()
    write_checkpoint(Path(scratch.name, "model"))
    llm = qj.load(Path(scratch.name, "model"))
    prompt = np.array([llm.tokenizer.encode(_PROMPT)], np.int32)

    def generate() -> np.ndarray:
        return np.asarray(qj.generate(llm.model, prompt, max_new_tokens=_TOKENS).tokens)

    check_tokens(llm.model, prompt, checked := generate())
    text = llm.tokenizer.decode(checked[0].tolist())

    def stream() -> None:
        assert "".join(llm.stream(_PROMPT, max_new_tokens=_TOKENS)) == text

    def run_command() -> tuple[float, float]:
        """A new process's seconds from start to exit, and from the end of loading to its first token."""
        command = [sys.executable, "-m", "qwen3_jax", "generate", _PROMPT, "--raw", "--json", "--max-new-tokens", "1"]
        command += ["--model", f"{scratch.name}/model"]
        environment = os.environ | {"XDG_CACHE_HOME": f"{scratch.name}/cache", "CUDA_CACHE_DISABLE": "1"}
        start = time.perf_counter()
        output = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
        seconds = time.perf_counter() - start
        check_tokens(llm.model, prompt, np.array([output["tokens"]], np.int32))
        return seconds, output["first_token_seconds"]

    def measure() -> Figures:
        (cold, first), (warm, second) = run_command(), run_command()
        return {
            "generate 1024 tokens": 1e3 * median_seconds(lambda: np.testing.assert_equal(generate(), checked), 3),
            "stream 1024 tokens": 1e3 * median_seconds(stream, 3),
            "cold start s": cold,
            "warm start s": warm,
            "first command's first token s": first,
            "second command's first token s": second,
        }

    stream()
    return measure


def lone_stream() -> Measure:
    """Greedy, and with Qwen3's sampling."""
    llm = llm_around(qj.random_model("qwen3-0.6b", dtype="bfloat16"))
    prompt = np.array([llm.tokenizer.encode(_PROMPT)], np.int32)

    def timer(**options: Any) -> Callable[[], float]:
        def stream() -> qj.Completion:
            pieces = llm.with_model(llm.model).stream(_PROMPT, max_new_tokens=_TOKENS, **options)
            assert "".join(pieces) == pieces.result.text
            return pieces.result

        checked = stream()
        assert (checked.backend, len(checked.tokens)) == ("megakernel", _TOKENS)
        check_tokens(llm.model, prompt, np.array([checked.tokens], np.int32), among=options.get("top_k", 1))
        return lambda: 1e3 * median_seconds(lambda: np.testing.assert_equal(stream().tokens, checked.tokens), 3)

    timers = {"greedy": timer(), "sampled": timer(temperature=0.6, top_k=20, top_p=0.95, seed=0)}
    return lambda: {f"lone stream, {name}": timer() for name, timer in timers.items()}
