"""The full 0.6B shape, from a safetensors folder through the command line and the kernels."""

import json
import subprocess
import sys

import numpy as np
import pytest

import qwen3_jax as qj
from benchmarks.gpu.text import write_checkpoint
from tests.pallas_kernels.support import relative_error

pytestmark = pytest.mark.gpu

PROMPT = "Kernels are checked against a model that shares none of their code. " * 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu") / "model"
    write_checkpoint(folder)
    return folder


def transformers_logits(folder, tokens, dtype):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype)).cuda()
    with torch.no_grad():
        return model(torch.tensor([tokens], device="cuda")).logits[0].float().cpu().numpy()


@pytest.mark.parametrize("backend", ["pallas", "megakernel"])
def test_is_as_close_to_float32_as_transformers_is(folder, backend):
    command = [sys.executable, "-m", "qwen3_jax", "generate", PROMPT, "--raw", "--json", "--model", folder]
    command += ["--backend", backend, "--dtype", "bfloat16", "--max-new-tokens", "40"]
    output = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert (output["backend"], len(output["tokens"])) == (backend, 40)

    llm = qj.load(folder, dtype="bfloat16")
    prompt = llm.tokenizer.encode(PROMPT)
    tokens = prompt + output["tokens"][:-1]
    logits, cache = qj.prefill(llm.model, [prompt[:-1]], llm.model.init_cache(1, 256), backend=backend)
    ours = [logits[0]]
    for token in tokens[len(prompt) - 1 :]:
        logits, cache = qj.decode_step(llm.model, [token], cache, backend=backend)
        ours.append(logits[0])
    ours = np.stack(ours)
    exact, theirs = (transformers_logits(folder, tokens, dtype)[-len(ours) :] for dtype in ("float32", "bfloat16"))

    print(f"errors: ours {relative_error(ours, exact):.2e}, transformers' bfloat16 {relative_error(theirs, exact):.2e}")
    for part in (slice(0, 1), slice(1, None)):  # The prefill, and the steps.
        assert relative_error(ours[part], exact[part]) <= 1.5 * relative_error(theirs[part], exact[part])
    shortfall = exact[1:].max(-1) - exact[1:][np.arange(40), output["tokens"]]
    assert shortfall.max() <= np.abs(theirs - exact).max(), "rounding cannot explain a chosen token"
