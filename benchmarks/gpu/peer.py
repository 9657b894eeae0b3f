"""transformers and plain PyTorch on the same shapes, with random bfloat16 weights of their own and SDPA attention."""

import functools
import time
from collections.abc import Callable

import torch
import transformers

from benchmarks.gpu import workload
from benchmarks.gpu.cuda_graph import GraphDecoder
from benchmarks.gpu.harness import Figures, Measure, median_seconds
from benchmarks.gpu.shapes import config_json

_CONTEXT, _TOKENS, _EAGER_TOKENS = 128, 128, 16
_LOGIT_TOLERANCE = 0.5
"""Its residual stream and logits are bfloat16, so they move more than ours. A random token lies 3 to 6 below."""
_EXPERTS_TOLERANCE = 1.0
"""Rounding can also tip the choice between two experts whose scores are nearly tied."""


def _model(size: str) -> transformers.PreTrainedModel:
    config = transformers.AutoConfig.for_model(**config_json(size))
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model.eval().requires_grad_(False)


def decode_and_prefill(size: str, prefill_length: int = 0, compiled: bool = True) -> Measure:
    model = _model(size)
    prompt = torch.randint(model.config.vocab_size, (1, _CONTEXT), device="cuda")
    long_prompt = torch.randint(model.config.vocab_size, (1, prefill_length), device="cuda")

    def generate(count: int, **options: str) -> torch.Tensor:
        ones = torch.ones_like(prompt)
        return model.generate(
            prompt,
            attention_mask=ones,
            max_new_tokens=count,
            do_sample=False,
            eos_token_id=None,
            pad_token_id=0,
            **options,
        ).cpu()

    def step_milliseconds(count: int, generate: Callable[[int], torch.Tensor]) -> float:
        rows: list[torch.Tensor] = []
        whole = median_seconds(lambda: rows.append(generate(count + 1)), repeats=3)
        row = rows[-1].cuda()
        logits = model(row[:, :-1]).logits[0, _CONTEXT - 1 :].float()
        shortfall = logits.max(-1).values - logits.gather(1, row[0, _CONTEXT:, None])[:, 0]
        assert len(shortfall) == count + 1
        tolerance = _EXPERTS_TOLERANCE if "num_experts" in config_json(size) else _LOGIT_TOLERANCE
        assert shortfall.max() < tolerance, shortfall.max()
        return (whole - median_seconds(lambda: generate(1), repeats=3)) / count * 1e3

    def prefill() -> None:
        assert model(long_prompt, logits_to_keep=1).logits.isfinite().all()

    def measure() -> Figures:
        figures = {}
        if compiled:
            figures[f"{size} 1x128 transformers compiled"] = step_milliseconds(_TOKENS, with_static_cache)
            figures[f"{size} 1x128 PyTorch CUDA graph"] = step_milliseconds(
                _TOKENS, functools.partial(graph.generate, prompt[0])
            )
        figures[f"{size} 1x128 transformers eager"] = step_milliseconds(_EAGER_TOKENS, generate)
        if prefill_length:
            figures[f"{size} prefill {prefill_length} transformers"] = 1e3 * median_seconds(prefill)
        return figures

    with_static_cache = functools.partial(generate, cache_implementation="static")  # This calls `torch.compile`.
    if compiled:
        graph = GraphDecoder(model, _CONTEXT + _TOKENS + 64)
        graph.capture()
        graph.read(prompt[0])
        with_static_cache(_TOKENS + 1)
    generate(2)
    if prefill_length:
        prefill()
    return measure


def mixed(size: str, most_seconds: float = 600) -> Measure:
    """Its continuous batching, which takes the memory that is free when it starts: give it the last turn of a wave."""
    model, (prompts, limits) = _model(size), workload.mixed()
    sampling = transformers.GenerationConfig(do_sample=True, temperature=workload.TEMPERATURE, top_k=0, eos_token_id=-1)

    def measure() -> Figures:
        with model.continuous_batching_context_manager(generation_config=sampling) as manager:
            manager.add_request(prompts[0][::-1], max_new_tokens=4)
            manager.get_result(timeout=most_seconds)
            start, ended = time.perf_counter(), []
            for index, (prompt, limit) in enumerate(zip(prompts, limits, strict=True)):
                manager.add_request(prompt, request_id=str(index), max_new_tokens=limit)
            while len(ended) < len(prompts) and time.perf_counter() - start < most_seconds:
                ended += filter(None, [manager.get_result(timeout=0.1)])
            seconds, unfinished = (
                time.perf_counter() - start,
                list(manager.batch_processor.scheduler.active_requests.values()),
            )
            count = sum(len(request.generated_tokens) for request in [*ended, *unfinished])
            attention = model.config._attn_implementation
            manager.stop(hard_stop=True)
        assert all(len(result.generated_tokens) == limits[int(result.request_id)] for result in ended)
        name = f"{size} mixed transformers, {attention},"
        return {f"{name} tokens/s": count / seconds, f"{name} share done": count / sum(limits)}

    return measure
