import hashlib
import subprocess
import sys

import jax
import numpy as np
import pytest

import qwen3_jax as qj

pytestmark = pytest.mark.gpu

BUSY = """
import jax, jax.numpy as jnp
x, square = jnp.ones((4096, 4096), jnp.bfloat16), jax.jit(lambda x: x @ x / 4096)
square(x).block_until_ready()
print("busy", flush=True)
while True:
    square(x).block_until_ready()
"""


def test_ten_thousand_tokens_have_the_same_bits_beside_another_process():
    model = qj.random_model("qwen3-0.6b", dtype="bfloat16")
    # Sampling keeps random weights from repeating one token.
    options = {"sampling": qj.Sampling(temperature=1, top_k=20), "key": jax.random.key(0), "logprobs": 0}

    def digest():
        result = qj.generate(model, [[1]], max_new_tokens=10_000, backend="megakernel", **options)
        assert result.lengths[0] == 10_000
        assert len(np.unique(result.tokens)) > 100
        parts = (result.tokens, result.logprobs, result.cache.kv.keys[-1], result.cache.kv.values[-1])
        return [hashlib.sha256(np.asarray(part).tobytes()).hexdigest() for part in parts]

    first = digest()
    with subprocess.Popen([sys.executable, "-c", BUSY], stdout=subprocess.PIPE, text=True) as other:
        try:
            assert other.stdout.readline() == "busy\n"
            assert digest() == first
            assert other.poll() is None
        finally:
            other.kill()
