"""The kernels' decoding and prefill through public names alone, so that an earlier release can run beside this one."""

from benchmarks.gpu.decoding import model_of, prefill_timer, prepared, step_timer
from benchmarks.gpu.harness import Measure


def decode_and_prefill(size: str, label: str = "") -> Measure:
    model = model_of(size)
    return prepared(
        {
            f"{size} 1x128 megakernel{label}": lambda: step_timer(model, 128, backend="megakernel"),
            f"{size} 8x128 pallas{label}": lambda: step_timer(model, 128, 8, backend="pallas"),
            f"{size} prefill 4096{label}": lambda: prefill_timer(model, 4096),
        }
    )
