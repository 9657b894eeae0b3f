"""What `training.py` times, in transformers: random bfloat16 weights of its own, and SDPA attention."""

import torch

from benchmarks.gpu.harness import Figures, Measure, median_seconds
from benchmarks.gpu.peer import _model


def forward_and_gradient(size: str, length: int) -> Measure:
    model = _model(size).requires_grad_(True)
    model.gradient_checkpointing_enable()
    tokens = torch.randint(model.config.vocab_size, (1, length), device="cuda")

    @torch.no_grad()
    def forward() -> None:
        assert model.eval()(tokens, use_cache=False).logits[0, -1].isfinite().all()

    def gradient() -> None:
        model.train().zero_grad()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        assert 0 < model.model.embed_tokens.weight.grad[tokens[0, 0]].norm() < torch.inf

    def measure() -> Figures:
        runs = {"forward": forward, "gradient": gradient}
        return {f"{size} {name} {length} transformers": 1e3 * median_seconds(run) for name, run in runs.items()}

    for _ in range(2):
        forward()
        gradient()
    return measure
