"""Assembles every kernel for other cards, at real models' shapes, and lists their registers' spills. Needs no GPU.

JAX_PLATFORMS=cpu python -m benchmarks.gpu.assemble [--cards ...] [--models ...]

It needs jax's CUDA plugin and `ptxas`, which the `cuda` extra has.
A kernel that does not fit a card's shared memory, or that uses an instruction which it lacks, ends the run.
"""

import argparse
import collections
import functools
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp

import qwen3_jax as qj
from benchmarks.gpu.shapes import config_json
from pallas_kernels import KeyValues, decode_attention, write_kv
from qwen3_jax.backends import Backend, megakernel
from qwen3_jax.config import ModelConfig, parse_config
from qwen3_jax.generation.step import step
from tests.pallas_kernels import cards

# Weights, the cache's type, rows, and tokens in each. Together they take each form of each kernel.
STEPS = [
    (None, None, 1, 1),
    ("int4", "int8", 1, 1),
    ("int4", None, 1, 16),
    (None, "int8", 64, 1),
    ("fp8", None, 128, 1),
    (None, None, 128, 1),
    (None, "int8", 1, 4096),
]


def programs(size: str, capability: str) -> Iterator[tuple[Callable, ...]]:
    """Each is a function, and then its arguments. One group of layers has the kernels of all."""
    settings = config_json(size)
    config = parse_config(settings | {"num_hidden_layers": len(parse_config(settings).layer_group)})
    for weights, kv_dtype, batch, time in STEPS:
        model = jax.eval_shape(functools.partial(qj.random_model, config, dtype="bfloat16", quantize=weights))
        cache = jax.eval_shape(
            functools.partial(qj.Decoder.init_cache, batch=batch, capacity=4096, kv_dtype=kv_dtype), model
        )
        arguments = model, jnp.zeros((batch, time), jnp.int32), jnp.full(batch, time), cache
        yield functools.partial(_step, "pallas"), *arguments
        if batch * time == 1 and cards.CARDS[capability].has_tma:
            with cards.building_for(capability):
                fits = not megakernel.why_unsupported(model, 1, records=False)
            if fits:
                yield functools.partial(_step, "megakernel"), *arguments
        if batch * time == 1:
            yield functools.partial(_unfused_attention, config), cache.kv


def _step(backend: str, model: qj.Decoder, tokens: jax.Array, *rest: Any) -> Any:
    return step(model, Backend(backend), tokens, *rest, head=tokens.shape[1] == 1)


def _unfused_attention(config: ModelConfig, kv: KeyValues) -> jax.Array:
    q, new = (jnp.ones((1, heads, config.head_dim), jnp.bfloat16) for heads in (config.num_heads, config.num_kv_heads))
    kv = write_kv(kv, new[None], new[None], [0], [1], layer=0, implementation="pallas")
    return decode_attention(q, kv, [1], layer=0, implementation="pallas")


def report(sizes: list[str], capability: str) -> str:
    spills = collections.defaultdict(list)
    for size in sizes:
        for program in programs(size, capability):
            for kernel in cards.assemble(capability, *program):
                spills[kernel.name].append(kernel.spilled_bytes)
    counts = ", ".join(f"{len(each)} {name}" for name, each in spills.items())
    most = [f"{name} {max(each)} (in {sum(map(bool, each))})" for name, each in spills.items() if any(each)]
    return f"{capability} takes {counts}.\n  Most bytes spilled: {', '.join(most) or 'none'}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cards", nargs="+", choices=cards.CARDS, default=[c for c in cards.CARDS if c != "9.0"])
    parser.add_argument("--models", nargs="+", default=["0.6b", "8b", "30b-a3b", "hybrid-0.8b"])
    parser.add_argument("--processes", type=int, default=2)
    options = parser.parse_args()
    # A process assembles for the first card that it compiles for, and for no other.
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for line in pool.map(functools.partial(report, options.models), options.cards):
            print(line, flush=True)


if __name__ == "__main__":
    main()
