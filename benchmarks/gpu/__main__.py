"""Decoding and prefill beside their peers, in one run. Needs a Hopper GPU and the `reference` extra.

python -m benchmarks.gpu [GROUP ...] [--json FILE] [--against CHECKOUT]
"""

import argparse
import dataclasses
import json
import subprocess
from pathlib import Path

from benchmarks.gpu import report
from benchmarks.gpu.harness import Job, run_all

_WEIGHTS_GIB = {"0.6b": 1.2, "1.7b": 3.3, "4b": 7.6, "8b": 15.3}
_RUN_ON_BOTH = ("releases.", "features.", "step_sizes.", "traffic.", "text.lone_stream", "batching.first_call")

# transformers compiles for longest, so its jobs come first and share one wait.
GROUPS = {
    "transformers": [
        Job("peer.decode_and_prefill", (size, 4096 if size == "8b" else 0), weights * 1.1 + 1)
        for size, weights in _WEIGHTS_GIB.items()
    ],
    "decode": [Job("decoding.backends", (size,), weights * 1.2 + 4) for size, weights in _WEIGHTS_GIB.items()],
    "steps": [
        Job("steps.xla", ("8b",), 24),
        Job("steps.few_tokens", ("8b",), 30),
        Job("steps.python_loop", ("0.6b",), 3),
    ],
    "variations": [Job("decoding.variations", (backend,), 7) for backend in ("megakernel", "pallas")],
    "text": [Job("text.streaming_and_cold_start", (), 4.5)],
    "long": [
        Job("decoding.backends", ("0.6b", ("megakernel", "pallas"), 8192), 7),
        Job("decoding.longest_prompt", (), 18),
    ],
    "attention": [Job("kernels.attention", shape, 5) for shape in ((1, 32768), (64, 2048))],
    "compile": [Job("kernels.megakernel_compilation", (), 4)],
    "batch": [
        Job("decoding.batched", ("8b", 64), 32),
        Job("decoding.batched", ("8b", 8), 22),
        Job("decoding.batched", ("0.6b", 64), 13),
        Job("decoding.batched", ("0.6b", 8), 4.5),
    ],
    "kernels": [
        Job("releases.decode_and_prefill", (size,), gibibytes)
        for size, gibibytes in (("30b-a3b", 74), ("8b", 27), ("0.6b", 7), ("hybrid-0.8b", 7))
    ],
    "compilation": [Job("releases.compilation", (size,), 6) for size in ("30b-a3b", "8b", "0.6b", "hybrid-0.8b")],
    "features": [Job("features.adapter", (), 5), Job("features.hooks_and_mesh", (), 7)],
    "levels": [
        Job("levels.decode_and_prefill", (size, weights, further), gibibytes)
        for size, weights, further, gibibytes in (
            ("32b", "bfloat16", (), 65),
            ("30b-a3b", "bfloat16", (), 60),
            ("8b", "bfloat16", ("xla", "batch 8", "prefill"), 21),
            ("32b", "int4", (), 22),
            ("30b-a3b", "int4", (), 19),
            ("8b", "int4", ("xla", "batch 8", "prefill"), 12),
            ("8b", "int8", ("xla",), 11.5),
            ("8b", "fp8", ("xla",), 11.5),
            ("0.6b", "bfloat16", (), 3),
            ("0.6b", "int4", (), 3),
        )
    ],
    "cards": [
        Job("other_cards.steps", ("bfloat16", ("pallas", "xla")), 20.5),
        Job("other_cards.steps", ("bfloat16", ("pallas",)), 20.5, card="8.6"),
        Job("other_cards.steps", ("int4", ("pallas", "xla", "megakernel")), 11),
        Job("other_cards.steps", ("int4", ("pallas",)), 9, card="8.6"),
        *(Job("kernels.attention", (64, 2048), 5, card=card) for card in ("", "8.6")),
    ],
    "many": [
        Job("batching.mixed", ("8b",), 77, from_checkout=True),
        Job("batching.mixed", ("0.6b",), 26.5, from_checkout=True),
        Job("batching.mixed", ("8b", "fp8"), 41),
        Job("batching.mixed", ("0.6b", None, "int8"), 14.5),
        Job("batching.first_call", ("0.6b",), 26.5),
        Job("batching.adapters", ("0.6b",), 8),
        Job("batching.stall", (), 11),
        Job("text.lone_stream", (), 4.2),
        Job("peer.mixed", ("0.6b", 30), 2),
    ],
    "job": [Job("batch_job.mixed", ("0.6b",), 26.5), Job("batch_job.mixed", ("8b",), 77)],
    "serving": [
        Job("serving.mixed", (), 26.5),
        Job("serving.one_stream", (), 6),
        Job("serving.constrained", (), 8, from_checkout=True),
    ],
    "traffic": [Job("traffic.server", ("8b", "fp8"), 40)],
    "speculation": [
        Job("speculation.rounds", (("lookup", "small", "dflash"),), 30),
        Job("speculation.rounds", (("dspark", "dflash"), "int4"), 14),
        Job("speculation.rounds", (("mtp",), "int4", False, ("qwen3.5-27b",), "27b"), 26),
        Job("speculation.stream", (), 12),
    ],
    "family-peers": [
        Job("peer.decode_and_prefill", ("30b-a3b", 4096, False), 62),
        Job("peer.decode_and_prefill", ("hybrid-0.8b", 4096, False), 4),
    ],
    "formats": [
        Job("formats.steps", ("8b", "Q4_K_M", "auto", (1, 8)), 10),
        Job("formats.steps", ("8b", "NVFP4", "auto", (1, 8)), 11),
        *(Job("formats.steps", ("35b-a3b", format), 26) for format in ("int4", "partly int4")),
    ],
    "few-bits": [
        Job("step_sizes.steps", ("8b", "int4", ("4 tokens", "16 tokens", "32 rows", "prefill 512")), 10),
        Job("step_sizes.steps", ("8b", "fp8", ("16 tokens", "128 rows")), 17),
    ],
    "hybrids": [
        Job("step_sizes.steps", ("hybrid-9b", None, ("prefill 4096", "32 rows")), 29),
        Job("step_sizes.steps", ("35b-a3b", "int4", ("prefill 4096", "4 tokens", "32 rows")), 31),
        Job("step_sizes.steps", ("27b", "int4", ("prefill 4096", "1 token")), 24),
    ],
    "many-hybrids": [
        Job("batching.mixed", arguments, 77) for arguments in (("hybrid-9b",), ("35b-a3b", "int4"), ("27b", "int4"))
    ],
    "linear": [Job("linear.linear_layer", (), 6)],
    "training": [
        Job("training_peer.forward_and_gradient", ("0.6b", 4096), 16),
        Job("training.forward_and_gradient", ("0.6b", 4096), 17),
        Job("training_peer.forward_and_gradient", ("hybrid-0.8b", 2048), 12),
        Job("training.long_gradient", ("hybrid-0.8b", 2048), 8),
        Job("training.lora_step", ("8b", "int4", 4096), 17),
        Job("training.long_gradient", ("0.6b", 32768), 16),
    ],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(GROUPS)}; all by default")
    parser.add_argument("--json", type=Path, help="where to write the figures")
    parser.add_argument("--against", type=Path, help="an earlier checkout, on which the jobs that can also run")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"unknown groups: {', '.join(unknown)}")

    query = ["nvidia-smi", "--id=0", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
    card, mebibytes = subprocess.run(query, capture_output=True, text=True, check=True).stdout.split(", ")
    jobs = [*(job for group in options.groups or GROUPS for job in GROUPS[group]), Job("kernels.read_bandwidth", (), 5)]
    if options.against:
        both = [job for job in jobs if job.from_checkout or job.benchmark.startswith(_RUN_ON_BOTH)]
        jobs += [dataclasses.replace(job, checkout=str(options.against.resolve())) for job in both]
    results = run_all(jobs, int(mebibytes) / 1024 - 1)
    figures = {name: value for found in results.values() for name, value in found.items()}
    if options.json:
        options.json.write_text(json.dumps(figures, indent=1) + "\n")
    print(f"\n{card}\n\n{report.speeds(figures, card)}\n\n{report.targets(figures)}")
    if failed := [job for job in jobs if job not in results]:
        raise SystemExit(f"These failed, and their figures are missing above: {failed}")


if __name__ == "__main__":
    main()
