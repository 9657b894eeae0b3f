"""Fits the two costs in a device's profile by which drafts are planned, from the times of steps with several tokens.

    python benchmarks/step_costs.py [--model qwen3-8b] [--layers N] [--quantize int4] [--tokens 4 8 16 ...]

Both are in bytes for each weight, at the speed at which a step of one token reads them. The weights are random.
"""

import argparse
import dataclasses
import time

import jax
import numpy as np
from jax import lax

import qwen3_jax as qj
from pallas_kernels.common.device import profile
from qwen3_jax.backends import choose_backend
from qwen3_jax.config import named_config
from qwen3_jax.generation.speculation.costs import weights_in
from qwen3_jax.generation.step import step
from qwen3_jax.model.footprint import read_by_a_step, step_weight_bytes
from qwen3_jax.model.parameters.paths import by_path, nested
from qwen3_jax.quantization.scheme import is_matrix

CONTEXT = 128


def step_seconds(model: qj.Decoder, tokens: int, repeats: int) -> float:
    """Of so many tokens of one row, with their logits. On a CPU, in processor time."""
    backend, clock = choose_backend("auto", model, 1), time.process_time if profile().is_cpu else time.perf_counter

    @jax.jit(donate_argnums=2)
    def run(model: qj.Decoder, block: jax.Array, cache: qj.Cache) -> tuple[jax.Array, qj.Cache]:
        def once(_: jax.Array, carry: tuple[jax.Array, qj.Cache]) -> tuple[jax.Array, qj.Cache]:
            logits, after, _ = step(model, backend, carry[0], np.int32([tokens]), carry[1])
            return logits.argmax(-1), qj.Cache(**vars(after) | {"lengths": cache.lengths})

        return lax.fori_loop(0, repeats, once, (block, cache))

    cache = qj.Cache(**vars(model.init_cache(1, CONTEXT + tokens)) | {"lengths": np.int32([CONTEXT])})
    carry, seconds = (np.zeros((1, tokens), np.int32), cache), []
    for _ in range(4):
        started, carry = clock(), jax.block_until_ready(run(model, *carry))
        seconds.append(clock() - started)
    return min(seconds) / repeats


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="qwen3-0.6b" if profile().is_cpu else "qwen3-8b")
    parser.add_argument("--layers", type=int, help="fewer than the model has, to save time")
    parser.add_argument("--quantize")
    parser.add_argument(
        "--tokens", type=int, nargs="+", default=[profile().few_tokens * n // 16 for n in (2, 4, 8, 16, 32)]
    )
    options = parser.parse_args()
    config = named_config(options.model)
    config = dataclasses.replace(config, num_layers=options.layers or config.num_layers)
    model = qj.random_model(config, dtype="bfloat16", quantize=options.quantize)
    if profile().is_cpu:  # As `qj.load` leaves it there.
        wide = {path: param.astype(np.float32) for path, param in by_path(model.params).items() if not is_matrix(path)}
        model = model.with_params(nested(by_path(model.params) | wide))
    one, *several = (step_seconds(model, n, 1 if profile().is_cpu else 20) for n in (1, *options.tokens))
    bytes_per_weight = step_weight_bytes(model) / read_by_a_step(model.config, model.params, 1, weights_in)
    beyond = (np.array(several) / one - 1) * bytes_per_weight
    for_each, fixed = np.polyfit(options.tokens, beyond, 1, w=1 / np.array(several))
    for count, seconds in zip((1, *options.tokens), (one, *several), strict=True):
        print(f"{count} tokens: {1e3 * seconds:.2f} ms, {seconds / one:.2f} steps")
    print(f"several_tokens_cost={fixed:.2f}, token_cost={for_each:.3f}")


if __name__ == "__main__":
    main()
