"""Run by `test_generate.py`, in a process that has two devices."""

import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import qwen3_jax as qj
from qwen3_jax.sharding import tensor_parallel_mesh
from tests.generation.speculation import reference
from tests.text import toy

small, options = Path(sys.argv[1]), {"max_new_tokens": 24, "sampling": qj.Sampling(presence_penalty=1), "n": 2}
whole = qj.load_model(reference.TARGET, "float32", progress=False)
wanted = qj.generate(whole, [[1, 2, 3, 1, 2]], **options).tokens
explicit = jax.make_mesh((1, 2), ("data", "model"), (jax.sharding.AxisType.Explicit,) * 2)
for mesh, source in [
    (tensor_parallel_mesh(2), reference.STORED / "plain"),
    (explicit, reference.TARGET),
    (explicit, reference.STORED / "dflash2"),
    (explicit, reference.STORED / "dspark-specforge"),
]:
    model = qj.load_model(reference.TARGET, "float32", mesh=mesh, progress=False)
    result = qj.generate(model, [[1, 2, 3, 1, 2]], draft=(draft := qj.load_draft(source, model)), **options)
    with pytest.raises(qj.Qwen3Error, match="must be on the model's mesh"):
        qj.generate(whole, [[1]], draft=draft, **options)
    np.testing.assert_array_equal(result.tokens, wanted)
    assert (np.asarray(result.drafted_tokens) > 0).all()

config = qj.ModelConfig(**vars(whole.config) | {"vocab_size": 320})
qj.save(qj.random_model(config), small, progress=False)
llm = qj.load(toy.write_tokenizer(small), dtype="float32", mesh=explicit, draft=small)
got, want = (each.generate(["One", "Two"], max_new_tokens=20) for each in (llm, llm.with_draft(None)))
assert [each.tokens for each in got] == [each.tokens for each in want]
assert all(each.accepted_tokens for each in got)
