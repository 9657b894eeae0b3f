"""A trial of every form of every kernel but the megakernel, whose reference is the model."""

from pallas_kernels import decode_attention, prefill_attention, project, write_kv
from pallas_kernels.attention_step import attention_step
from pallas_kernels.common import samples
from pallas_kernels.common.samples import CacheFormat, Tokens, WeightFormat
from pallas_kernels.common.trials import Trial
from pallas_kernels.delta_step import delta_step
from pallas_kernels.expert_matmul import run_experts
from pallas_kernels.expert_route import route

_BFLOAT16, _FLOAT16 = WeightFormat("bfloat16"), WeightFormat("float16")
_INT4 = WeightFormat("uint8", 128, ("float16", "float16"))
_INT8, _FP8 = (WeightFormat(levels, 128, ("bfloat16",)) for levels in ("int8", "float8_e4m3fn"))
_NVFP4 = WeightFormat("fp4", 16, ("float16",))
_CACHES = [
    (4, CacheFormat("bfloat16", 128, paged=False)),
    (2, CacheFormat("int8", 128, paged=True)),
    (8, CacheFormat("bfloat16", 256, paged=True)),
    (3, CacheFormat("float16", 64, paged=False)),
]


def trials() -> list[Trial]:
    found = [
        Trial(project, samples.projection, (Tokens(1, "float32"), WeightFormat("float32"), 0)),
        Trial(project, samples.projection, (Tokens(16, "bfloat16"), _BFLOAT16, 16)),
        Trial(project, samples.projection, (Tokens(16, "float16"), _INT4, 0)),
        Trial(prefill_attention, samples.prefill_queries, (Tokens(16, "bfloat16"), *_CACHES[0], False)),
        Trial(route, samples.scores, (256, 8, True)),
    ]
    for weights in (_BFLOAT16, _FLOAT16, _INT4, _INT8, _FP8, _NVFP4):
        dtype, counts = ("bfloat16", (1, 16, 32, 256)) if weights.scaling else (weights.values, (1, 32, 64, 256))
        found += [Trial(project, samples.projection, (Tokens(count, dtype), weights, 0)) for count in counts]
    for weights in (_BFLOAT16, _INT4):
        found += [
            Trial(run_experts, samples.experts, (Tokens(count, "bfloat16"), weights)) for count in (1, 2, 16, 256)
        ]
    for group, cache in _CACHES:
        one, few, many = (Tokens(count, "bfloat16" if cache.dtype == "int8" else cache.dtype) for count in (1, 16, 200))
        found += [
            Trial(write_kv, samples.cache_write, (few, cache)),
            Trial(decode_attention, samples.decode_queries, (one, group, cache, cache.paged)),
            Trial(prefill_attention, samples.prefill_queries, (many, group, cache, True)),
            *(Trial(attention_step, samples.projected_heads, (tokens, group, cache, 64)) for tokens in (one, few)),
        ]
    forms = Tokens(1, "float32"), Tokens(8, "float32"), Tokens(200, "bfloat16"), Tokens(200, "float16")
    return found + [Trial(delta_step, samples.delta_inputs, (tokens, 2, 4, 128)) for tokens in forms]
