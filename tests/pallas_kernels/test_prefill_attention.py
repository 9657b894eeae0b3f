"""The prefill attention kernel: lowered and interpreted on any machine, and run on a GPU."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import KeyValues, prefill_attention
from pallas_kernels.gpu import card
from tests.pallas_kernels.support import needs_mosaic, paged

LAYER = 1
# Of the largest difference, relative to the largest output of that token: a few roundings of the type.
TOLERANCE = {"bfloat16": 2e-2, "float16": 3e-3}


@dataclasses.dataclass(frozen=True)
class Case:
    time: int
    capacity: int
    offsets: tuple[int, ...]
    counts: tuple[int, ...]
    q_heads: int = 4
    kv_heads: int = 2
    head_dim: int = 128
    dtype: str = "bfloat16"
    int8: bool = False
    page_size: int | None = None
    causal: bool = True

    def operands(self):
        """Everything that must not be used is NaN: padding, slots past the lengths, and the other layer."""
        rng = np.random.default_rng(0)
        offsets, counts = np.array(self.offsets, np.int32), np.array(self.counts, np.int32)
        q = 2 * rng.standard_normal((len(counts), self.time, self.q_heads, self.head_dim), np.float32)
        q[np.arange(self.time) >= counts[:, None]] = np.nan
        shape = (2, len(counts), self.kv_heads, self.capacity)
        used = (np.arange(self.capacity) < (offsets + counts)[:, None, None]) & (np.indices(shape)[0] == LAYER)
        if self.int8:
            levels = rng.integers(-127, 128, (2, *shape, self.head_dim), np.int8)
            kv = KeyValues(*levels, *np.where(used, rng.uniform(0.005, 0.02, (2, *shape)), np.nan).astype(np.float16))
        else:
            numbers = rng.standard_normal((2, *shape, self.head_dim), np.float32)
            kv = KeyValues(*np.where(used[..., None], numbers, np.nan).astype(jnp.dtype(self.dtype)))
        return q.astype(jnp.dtype(self.dtype)), kv, offsets, counts, np.int32(LAYER)


CASES = {
    "ragged chunks": Case(384, 1024, (0, 1, 127, 128, 500, 640, 77, 0), (384, 129, 1, 128, 300, 384, 0, 0)),
    "more jobs than SMs": Case(1280, 1536, (0, 200), (1280, 1100), q_heads=10),
    "one KV head, float16": Case(200, 328, (128, 3), (200, 64), kv_heads=1, head_dim=64, dtype="float16"),
    "no groups, tiny cache": Case(5, 8, (0, 3), (5, 5), q_heads=3, kv_heads=3, head_dim=64),
    "odd capacity": Case(1, 131, (130, 0), (1, 1)),
    "int8": Case(256, 700, (444, 0, 63), (256, 100, 2), int8=True),
    "int8, long": Case(130, 4352, (4200,), (130,), int8=True, page_size=64),
    "int8, tiny cache": Case(3, 3, (0,), (3,), head_dim=64, dtype="float16", int8=True),
    "odd capacity, many tokens": Case(130, 131, (1,), (130,)),
    "small pages": Case(256, 768, (444, 0), (256, 100), page_size=64),
    "large pages, int8": Case(256, 768, (444, 0), (256, 100), int8=True, page_size=256),
    "few, long": Case(16, 9216, (9001,), (16,), q_heads=32, kv_heads=8),
    "few, ragged, on pages": Case(16, 640, (57, 0, 624, 100, 0), (16, 5, 16, 0, 0), q_heads=16, page_size=64),
    "few, int8, on pages": Case(9, 384, (120, 3), (9, 8), q_heads=10, int8=True, page_size=192),
    "few, in several runs": Case(120, 1000, (850,), (100,), q_heads=6, head_dim=192, dtype="float16"),
    "few, in a large group": Case(4, 256, (200,), (3,), q_heads=24),
    "few, fewer than a group of rows": Case(4, 1100, (1024, 3), (4, 2), q_heads=32, kv_heads=8),
    "a draft's block": Case(7, 640, (500, 0, 61), (7, 7, 4), q_heads=32, kv_heads=8, page_size=64, causal=False),
    "a long block, in several runs": Case(200, 512, (250, 0), (200, 70), q_heads=8, causal=False),
    "many, wide heads": Case(300, 704, (400, 0), (300, 17), q_heads=8, head_dim=256),
    "many, wide heads, on pages": Case(1024, 1536, (500,), (1000,), q_heads=24, kv_heads=4, head_dim=256, page_size=64),
    "many, heads of 192": Case(200, 264, (60,), (200,), head_dim=192, dtype="float16"),
}


def on_pages(case, operands):
    q, kv, *rest = operands
    return q, paged(kv, case.page_size) if case.page_size else kv, *rest


def attend(q, kv, offsets, counts, layer, causal=True):
    return prefill_attention(q, kv, offsets, counts, layer=layer, causal=causal, implementation="pallas")


def assert_is_attention(got, q, kv, offsets, counts, layer, causal=True):
    """Against the formula in NumPy's float32, a row at a time."""
    assert (got.shape, got.dtype) == (q.shape, q.dtype)
    got = np.asarray(got, np.float32)
    keys, values = (x[layer].astype(np.float32) for x in (kv.keys, kv.values))
    if kv.quantized:
        keys, values = keys * kv.key_scales[layer, ..., None], values * kv.value_scales[layer, ..., None]
    for row, (offset, count) in enumerate(zip(offsets, counts, strict=True)):
        np.testing.assert_array_equal(got[row, count:], 0)
        if count == 0:
            continue
        k, v = (x[row, :, : offset + count].repeat(q.shape[2] // x.shape[1], axis=0) for x in (keys, values))
        scores = q[row, :count].astype(np.float32).swapaxes(0, 1) @ k.swapaxes(1, 2) * q.shape[3] ** -0.5
        scores = np.where(np.tri(count, offset + count, offset, dtype=bool) | (not causal), scores, -np.inf)
        weights = np.exp(scores - scores.max(axis=2, keepdims=True))
        want = (weights / weights.sum(axis=2, keepdims=True) @ v).swapaxes(0, 1)
        error = np.abs(got[row, :count] - want).max(axis=2) / np.abs(want).max(axis=2)
        assert error.max() < TOLERANCE[q.dtype.name], f"row {row}"


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_kernel_computes_attention_with_the_same_bits_each_time(name):
    operands, causal = CASES[name].operands(), CASES[name].causal
    run = functools.partial(jax.jit(attend, static_argnums=5), *jax.device_put(on_pages(CASES[name], operands)), causal)
    got = run()
    assert_is_attention(got, *operands, causal)
    for _ in range(5):
        np.testing.assert_array_equal(run(), got)


@pytest.mark.gpu
def test_the_pieces_of_a_prompt_share_their_int8_pages():
    case = Case(384, 512, (70, 0), (300, 100), int8=True, page_size=64)
    q, kv, _, _, layer = on_pages(case, operands := case.operands())
    kv = dataclasses.replace(kv, page_table=kv.page_table[[0, 0, 0, 1]])
    offsets, counts = np.int32([70, 198, 326, 0]), np.int32([128, 128, 44, 100])
    got = jax.jit(attend)(q.reshape(6, 128, *q.shape[2:])[:4], kv, offsets, counts, layer)
    assert_is_attention(np.concatenate([got, np.zeros_like(got[:2])]).reshape(q.shape), *operands)


@needs_mosaic
@pytest.mark.parametrize("name", ["ragged chunks", "int8, tiny cache", "small pages", "large pages, int8"])
def test_kernel_lowers_for_cuda(name):
    lowered = jax.jit(attend).trace(*on_pages(CASES[name], CASES[name].operands())).lower(lowering_platforms=("cuda",))
    assert "mosaic_gpu" in lowered.as_text()


@pytest.fixture
def interpreter(monkeypatch):
    """Pallas' interpreter, with stand-ins for what it lacks: a preset accumulator, and an operand in registers."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from pallas_kernels.gpu import layouts, tensor_cores
    from pallas_kernels.prefill_attention import kernel as prefill_kernel
    from pallas_kernels.prefill_attention import split

    wgmma, staging = plgpu.wgmma, []

    def with_staging(kernel, **threads):
        def staged(*args):
            def body(smem):
                staging.append((smem, bool(threads)))
                kernel(*args)

            pl.run_scoped(body, {width: plgpu.SMEM((2, 64, width), jnp.bfloat16) for width in (64, 128)}, **threads)

        return staged

    def staged_wgmma(acc, a, b):
        if isinstance(a, jax.Array):
            by_width, threaded = staging[-1]
            smem = by_width[a.shape[1]].at[jax.lax.axis_index("warpgroup") if threaded else 0]
            smem[...], a = a, smem
            plgpu.commit_smem()
        wgmma(acc, a, b)

    @dataclasses.dataclass(frozen=True, eq=False)
    class PresetSum(tensor_cores.WgmmaSum):
        start: jax.Array | int

        def total(self, pending=0):
            return self.start + super().total(pending)

    def accumulate(body, *starts):
        values = [0 if isinstance(start, tuple) else start for start in starts]
        types = [plgpu.ACC(getattr(start, "shape", start)) for start in starts]
        return pl.run_scoped(lambda *accumulators: body(*map(PresetSum, accumulators, values)), *types)

    monkeypatch.setattr(prefill_kernel, "_kernel", with_staging(prefill_kernel._kernel, collective_axes="warpgroup"))
    monkeypatch.setattr(split, "_attend", with_staging(split._attend))
    monkeypatch.setattr(layouts, "load", lambda ref, layout: ref[...])
    monkeypatch.setattr(tensor_cores, "accumulate", accumulate)
    monkeypatch.setattr(plgpu, "wgmma", staged_wgmma)
    monkeypatch.setattr(card, "multiprocessors", lambda: 3)
    with plgpu.force_gpu_interpret_mode(), jax.default_device(jax.devices("cpu")[0]):
        yield


@needs_mosaic
@pytest.mark.parametrize(
    "case",
    [
        Case(256, 512, (200, 0), (250, 100), q_heads=2, kv_heads=1, head_dim=64, page_size=64),
        Case(8, 192, (124,), (7,), q_heads=2, kv_heads=1, head_dim=64, page_size=64),
        Case(16, 192, (120,), (13,), q_heads=8, kv_heads=1, head_dim=64, causal=False),
    ],
    ids=["many", "few", "a block in two runs"],
)
def test_interpreted_kernel_computes_attention(interpreter, case):
    operands = case.operands()
    assert_is_attention(attend(*on_pages(case, operands), case.causal), *operands, case.causal)


@pytest.mark.parametrize(
    ("head_dim", "dtype", "cache_dtype", "complaint"),
    [
        (96, "bfloat16", "bfloat16", "head_dim .* got 96"),
        (64, "float32", "float32", "queries, got float32"),
        (64, "float16", "bfloat16", "cache .* got bfloat16"),
    ],
)
def test_what_the_kernel_cannot_take_is_refused(head_dim, dtype, cache_dtype, complaint):
    q, keys = np.zeros((1, 4, 2, head_dim), jnp.dtype(dtype)), np.zeros((2, 1, 1, 8, head_dim), jnp.dtype(cache_dtype))
    with pytest.raises(ValueError, match=complaint):
        attend(q, KeyValues(keys, keys), [0], [4], LAYER)
