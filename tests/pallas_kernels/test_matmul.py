"""The batched projection: its reference, and its kernel lowered and interpreted anywhere and run on a GPU."""

import dataclasses
import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.common.matrix import LowRank, Matrix
from pallas_kernels.gpu import card
from pallas_kernels.gpu.matmul.tiling import Cut
from pallas_kernels.matmul import project, why_unsupported
from pallas_kernels.matmul.plan import plan_projection
from tests.pallas_kernels.cards import CARDS
from tests.pallas_kernels.support import interpreted, needs_mosaic


@dataclasses.dataclass(frozen=True)
class Case:
    batch: int
    features: int
    channels: int
    terms: str = ""
    dtype: str = "bfloat16"
    x_dtype: str = "float32"
    out_dtype: str = "float32"
    x_scale: float = 1.0
    stacked: bool = True
    rank: int = 16

    def operands(self):
        """The layer that is not asked for is NaN."""
        rng = np.random.default_rng(0)

        def parameter(*shape, scale=1.0):
            layer = (scale * rng.standard_normal(shape, np.float32)).astype(jnp.dtype(self.dtype))
            return np.stack([np.full_like(layer, np.nan), layer]) if self.stacked else layer

        def update(rank):
            a, b = parameter(rank, self.channels, scale=self.channels**-0.5), parameter(self.features, rank, scale=0.2)
            return LowRank(a.astype(np.float32), b.astype(np.float32))

        makers = {
            "update": lambda: update(self.rank),
            "gate_update": lambda: update(self.rank // 2),
            "weights": lambda: parameter(self.features, self.channels, scale=self.channels**-0.5),
            "gate": lambda: parameter(self.features, self.channels, scale=self.channels**-0.5),
            "gain": lambda: parameter(self.channels),
            "bias": lambda: parameter(self.features),
            "residual": lambda: rng.standard_normal((self.batch, self.features), np.float32),
        }
        row_scales = self.x_scale * rng.uniform(0.5, 2, (self.batch, 1))
        x = (row_scales * rng.standard_normal((self.batch, self.channels))).astype(jnp.dtype(self.x_dtype))
        terms = {name: makers[name]() for name in ["weights", *self.terms.split()]}
        return {"x": x, "layer": np.int32(1) if self.stacked else None, **terms}

    def function(self, implementation):
        return jax.jit(functools.partial(project, out_dtype=self.out_dtype, implementation=implementation))

    def check(self, got, operands):
        """Against the formula in float64, with nothing rounded on the way."""
        terms = jax.tree.map(lambda x: x.astype(np.float64), operands | {"layer": None})
        x, residual = terms.pop("x"), terms.pop("residual", 0)
        if self.stacked:
            terms = jax.tree.map(lambda stack: stack[1], terms)
        for matrix, update in (("weights", "update"), ("gate", "gate_update")):
            if update in terms:
                terms[matrix] += terms[update].b @ terms[update].a
        if "gain" in terms:
            x = x / np.sqrt((x * x).mean(axis=1, keepdims=True) + 1e-6) * terms["gain"]
        want = x @ terms["weights"].T + terms.get("bias", 0)
        if "gate" in terms:
            gate = x @ terms["gate"].T
            want *= gate / (1 + np.exp(-gate))
        want += residual
        assert (got.shape, got.dtype) == (want.shape, jnp.dtype(self.out_dtype))
        error = np.abs(np.asarray(got, np.float64) - want).max(axis=1) / np.abs(want).max(axis=1)
        assert error.max() < 2 * jnp.finfo(self.dtype).eps


ADAPTED = {
    "adapted qkv, one row": Case(1, 4096, 1024, "gain update", rank=48),
    "adapted MLP": Case(8, 3072, 1024, "gain gate update gate_update"),
    "adapted down, in parts": Case(16, 1024, 3072, "residual update", x_dtype="bfloat16", rank=5),
    "adapted gate alone, many rows": Case(100, 200, 256, "gain gate bias gate_update", stacked=False, rank=256),
}
CASES = ADAPTED | {
    "0.6B qkv": Case(8, 4096, 1024, "gain bias"),
    "0.6B out": Case(8, 1024, 2048, "residual", x_dtype="bfloat16"),
    "0.6B gate and up": Case(16, 3072, 1024, "gain gate", out_dtype="bfloat16"),
    "0.6B down, 64 rows": Case(64, 1024, 3072, "bias residual", x_dtype="bfloat16"),
    "0.6B down, 81 rows": Case(81, 1024, 3072, "bias residual update", x_dtype="bfloat16"),
    "0.6B out, 256 rows": Case(256, 1024, 2048, "residual", x_dtype="bfloat16"),
    "1.7B gate and up, 130 rows": Case(130, 6144, 2048, "gain gate gate_update", out_dtype="bfloat16"),
    "8B out, 64 rows": Case(64, 4096, 4096, "residual", x_dtype="bfloat16"),
    "4B down, 24 rows": Case(24, 2560, 9728, "residual"),
    "SmolLM2 qkv, 2 rows": Case(2, 960, 576, "gain", x_dtype="bfloat16"),
    "SmolLM2 down, 3 rows": Case(3, 576, 1536, "residual"),
    "SmolLM2 out, 20 rows": Case(20, 576, 576, "gain residual"),
    "SmolLM2 head, 13 rows": Case(13, 49152, 576, "gain", stacked=False),
    "DSpark's Markov head, one row": Case(1, 151936, 256, "residual", x_dtype="bfloat16", stacked=False),
    "Qwen3.5 inputs, part of a last block": Case(8, 8224, 1024, "gain"),
    "every term, less than a block": Case(3, 24, 256, "gain bias gate residual", out_dtype="bfloat16"),
    "every term, 128 rows": Case(128, 1536, 576, "gain bias gate residual"),
    "every term, two blocks on each SM": Case(77, 12296, 256, "gain bias gate residual update", out_dtype="bfloat16"),
    "8B down, 100 rows": Case(100, 4096, 12288, "bias residual update", x_dtype="bfloat16"),
    "x beyond float16": Case(5, 128, 64, "gain gate residual", dtype="float16", x_scale=1e5),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_kernel_computes_the_formula_with_the_same_bits_each_time(name):
    case = CASES[name]
    operands = case.operands()
    run = functools.partial(case.function("pallas"), **jax.device_put(operands))
    got = run()
    case.check(got, operands)
    for _ in range(5):
        np.testing.assert_array_equal(run(), got)


@pytest.mark.parametrize("name", ["every term, 128 rows", "x beyond float16", "adapted MLP"])
@pytest.mark.parametrize("stacked", [True, False])
def test_reference_computes_the_formula(name, stacked):
    case = dataclasses.replace(CASES[name], stacked=stacked)
    operands = case.operands()
    case.check(case.function("xla")(**operands), operands)


@needs_mosaic
@pytest.mark.parametrize(
    "name", ["0.6B qkv", "0.6B down, 64 rows", "SmolLM2 qkv, 2 rows", "every term, 128 rows", *ADAPTED]
)
def test_kernel_lowers_for_cuda(name):
    lowered = CASES[name].function("pallas").trace(**CASES[name].operands()).lower(lowering_platforms=("cuda",))
    assert "mosaic_gpu" in lowered.as_text()


@needs_mosaic
@pytest.mark.parametrize(
    "batch", [8, 32, 128, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 16, 24, 40, 64, 120, 130, 256, 1024))]
)
@pytest.mark.parametrize(("levels", "group_size"), [(None, None), ("uint8", 128), ("uint8", 32), ("int8", 64)])
@pytest.mark.parametrize(
    "capability", ["8.6", "9.0", *(pytest.param(c, marks=pytest.mark.slow) for c in ("8.0", "12.0"))]
)
def test_every_plan_covers_the_channels_and_fits_in_shared_memory(batch, levels, group_size, capability, monkeypatch):
    from pallas_kernels.gpu import layouts
    from pallas_kernels.gpu.matmul.row_bands import Bands
    from pallas_kernels.matmul import kernel

    monkeypatch.setattr(card, "current", lambda: CARDS[capability])

    def abstract_matrix(features, channels):
        if levels is None:
            return Matrix(jax.ShapeDtypeStruct((features, channels), jnp.bfloat16))
        numbers = jax.ShapeDtypeStruct((features, channels // math.gcd(channels, group_size)), jnp.float16)
        return Matrix(jax.ShapeDtypeStruct((features, channels // (1 + (levels == "uint8"))), levels), numbers, numbers)

    sides = [64, 512, 576, 960, 1024, 1536, 2048, 2560, 3072, 4096, 5120, 6144, 9728, 12288, 17408, 25600, 151936]
    x = jax.ShapeDtypeStruct((), jnp.float32)
    for features, channels, matrices, normed in itertools.product(sides, sides, (1, 2), (False, True)):
        matrix = abstract_matrix(features, channels)
        if why_unsupported(batch, matrix, matrix if matrices == 2 else None, jnp.bfloat16):
            assert matrix.groups * matrices > (400 if capability == "9.0" else 150) if levels else batch > 128
            continue
        plan = plan_projection(batch, features, Cut.of(matrix), matrices=matrices, normed=normed)
        assert plan.parts * plan.steps * plan.tile_channels == channels
        bands, residual = [Bands(x, (), features, Cut.of(matrix))] * matrices, x if plan.fused_finish else None
        operands = kernel.Operands(x, bands, [], None, None, None, residual)
        shared = kernel._allocate(plan, operands, jnp.bfloat16, jnp.float32)
        assert layouts.fit(shared) and plan.stages <= 32, plan


@needs_mosaic
@pytest.mark.parametrize("terms", ["gain bias gate residual", "", "gain gate update gate_update"])
def test_interpreted_kernel_computes_the_formula(terms):
    # 29 tiles are more than the ring holds, and a prime number of them means no cluster, which the interpreter lacks.
    case = Case(8, 128, 29 * 64, terms, rank=2)
    operands = case.operands()
    with jax.default_device(jax.devices("cpu")[0]):
        case.check(interpreted(lambda operands: case.function("pallas")(**operands))(operands), operands)


@pytest.mark.parametrize(
    ("case", "complaint"),
    [
        (Case(2, 64, 64, dtype="float32"), "weights, got float32"),
        (Case(257, 64, 64), "batch of 1 to 256 .* got 257"),
        (Case(129, 4096, 4096, stacked=False), "batch of 1 to 128 .* got 129"),
        (Case(2, 68, 64), "68 by 64"),
        (Case(2, 64, 96), "64 by 96"),
    ],
)
def test_what_the_kernel_cannot_take_is_refused(case, complaint):
    with pytest.raises(ValueError, match=complaint):
        case.function("pallas")(**case.operands())


@pytest.mark.parametrize("name", ["x", "gain", "bias", "gate", "residual"])
def test_a_misshapen_operand_is_named(name):
    operands = Case(2, 64, 64, "gain bias gate residual").operands()
    operands[name] = operands[name][..., 1:]
    with pytest.raises(ValueError, match=f"^{name} must have shape"):
        project(**operands)
