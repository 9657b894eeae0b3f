"""Weights in 8 and 4 bits, beside 16."""

from benchmarks.gpu.decoding import model_of, prefill_timer, prepared, step_timer
from benchmarks.gpu.harness import Measure


def decode_and_prefill(size: str, weights: str, further: tuple[str, ...] = ()) -> Measure:
    """The megakernel, and the `further` cases. `weights` is "bfloat16" or what `quantize=` takes."""
    model = model_of(size, None if weights == "bfloat16" else weights)
    cases = {
        "megakernel": lambda: step_timer(model, 128, backend="megakernel"),
        "xla": lambda: step_timer(model, 128, backend="xla"),
        "batch 8": lambda: step_timer(model, 128, 8, backend="pallas"),
        "prefill": lambda: prefill_timer(model, 4096),
    }
    return prepared({f"{size} {weights} {name}": cases[name] for name in ("megakernel", *further)})
