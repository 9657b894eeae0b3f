"""One of the two hosts that `test_sharding.py` joins over loopback."""

import json
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import qwen3_jax as qj
from tests.sharding.common import LENGTHS, TOKENS, assert_close, largest_share


def main(address, index, folder):
    jax.distributed.initialize(address, num_processes=2, process_id=index, coordinator_bind_address=address)
    mesh = jax.make_mesh((1, 4), ("data", "model"))
    alone = qj.load_model(folder / "saved-by-one", "float32")
    model = qj.load_model(folder / "saved-by-one", "float32", mesh=mesh)
    assert not model.params["embedding"].is_fully_addressable
    assert largest_share(model.params["layers"]) == pytest.approx(1 / 4, rel=0.05)

    logits = np.asarray(jax.jit(lambda model: model(TOKENS, lengths=LENGTHS))(alone))
    assert_close(jax.jit(lambda model: model(TOKENS, lengths=LENGTHS))(model), logits)

    # The rows are on different hosts, no seed is given and one host is slow, yet both must stay in step.
    llm = qj.load(folder / "saved-by-one", dtype="float32", mesh=jax.make_mesh((2, 2), ("data", "model")))
    results = llm.generate(["Hi", "Hello"], max_new_tokens=24, temperature=1.0)
    pieces = [time.sleep(0.02 * index) or piece for piece in llm.stream("Hi", max_new_tokens=40, temperature=1.0)]
    (folder / f"text-of-{index}").write_text(json.dumps([[result.text for result in results], "".join(pieces)]))

    qj.save(model, folder / "saved-by-four")
    with pytest.raises(qj.Qwen3Error, match="exists"):
        qj.save(model, folder / "saved-by-four")
    with pytest.raises(qj.Qwen3Error, match="only with to='orbax'"):
        qj.save(model, folder / "other", to="safetensors")
    qj.convert(folder / "saved-by-four", folder / f"converted-by-{index}", to="safetensors")
    qj.convert(folder / "saved-by-four", folder / "converted-by-both")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
