"""A hybrid model's linear layer at a short and a long context."""

import statistics
import tempfile
from pathlib import Path

from benchmarks.gpu.decoding import model_of
from benchmarks.gpu.harness import Figures, Measure
from benchmarks.gpu.phases import MEGAHERTZ, Tracer

_LINEAR_PHASES = ("delta_inputs", "delta_rule", "receive_gated", "delta_out")


def linear_layer() -> Measure:
    """Microseconds of a linear layer's DeltaNet, projections and waits included, on the megakernel's own clock."""
    model, folder = model_of("hybrid-0.8b"), tempfile.TemporaryDirectory()
    tracer = Tracer(model, 32768, Path(folder.name))
    traces = {context: tracer.at(context) for context in (128, 32768)}

    def microseconds(context: int) -> float:
        cycles = traces[context]()
        whole = sum(statistics.mean(cycles[phase]) for phase in _LINEAR_PHASES)
        return whole / len(model.config.layers_with("delta_net")) / MEGAHERTZ

    def measure() -> Figures:
        with folder:
            return {f"linear layer 1x{n} us": statistics.median(microseconds(n) for _ in range(3)) for n in traces}

    microseconds(128)
    return measure
