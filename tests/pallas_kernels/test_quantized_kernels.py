"""Every kernel that multiplies by a matrix, on levels: scales of both signs, any count of groups, NaN all around."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import Matrix, project, project_experts
from pallas_kernels.expert_matmul import run_experts
from pallas_kernels.gpu import card
from tests.pallas_kernels import support
from tests.weights.quantization.support import plain, random_matrix

pytestmark = support.needs_mosaic

ONE_TOKEN = 1e-5
"""The token is taken to 16 bits, as a bfloat16 and its remainder."""


@dataclasses.dataclass(frozen=True)
class Case:
    levels: str
    rows: int
    columns: int
    groups: int
    numbers: str = "float16"
    terms: str = ""
    offsets: bool | None = None
    """None for what is usual with these levels."""
    x_scale: float = 1.0

    def stack(self, *leading, seed=0):
        """The first layer's scales are NaN."""
        shape = (2, *leading, self.rows, self.columns)
        matrix = random_matrix(shape, self.levels, self.groups, jnp.dtype(self.numbers), seed)
        matrix.scales[0] = np.nan
        offsets = matrix.offsets if self.offsets is None else matrix.scales[..., ::-1].copy() if self.offsets else None
        return dataclasses.replace(matrix, offsets=offsets)

    def operands(self, tokens, dtype="float32"):
        rng = np.random.default_rng(0)
        makers = {
            "gate": lambda: self.stack(seed=1),
            "gain": lambda: support.normal(rng, (2, self.columns), dtype),
            "bias": lambda: support.normal(rng, (2, self.rows), dtype),
            "residual": lambda: support.normal(rng, (tokens, self.rows), "float32"),
        }
        x = support.normal(rng, (tokens, self.columns), dtype) * np.asarray(self.x_scale, jnp.dtype(dtype))
        return {"x": x, "weights": self.stack(), **{name: makers[name]() for name in self.terms.split()}}


def in_float64(x, weights, gate=None, gain=None, bias=None, residual=0):
    x = x.astype(np.float64)
    if gain is not None:
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * plain(gain)[1]
    out = x @ plain(weights)[1].T + (0 if bias is None else plain(bias)[1])
    if gate is not None:
        opened = x @ plain(gate)[1].T
        out *= opened * (1 + np.tanh(opened / 2)) / 2
    return out + residual


def kernel(dtype):
    return lambda operands: project(**operands, layer=1, operand_dtype=dtype, implementation="pallas")


CASES = {
    "8B gate and up": Case("int4", 2056, 4096, 32, terms="gain gate"),
    "8B down": Case("int4", 1024, 12288, 96, terms="residual"),
    "32B down": Case("int4", 136, 25600, 200, "bfloat16"),
    "an expert's down, 6 groups": Case("int4", 2048, 768, 6, terms="bias"),
    "5 groups": Case("int4", 72, 640, 5, "float32", "gain bias gate residual"),
    "9 groups of 64": Case("int4", 576, 576, 9, terms="gain"),
    "groups of 32, no offsets": Case("int4", 128, 5120, 160, offsets=False),
    "groups of 96": Case("int4", 64, 1152, 12),
    "0.6B qkv": Case("int4", 4096, 1024, 8, terms="gain"),
    "the least": Case("int4", 8, 64, 1),
    "int8 head": Case("int8", 9496, 1024, 8, "bfloat16", "gain", offsets=False),
    "int8, 19 groups with offsets": Case("int8", 200, 2432, 19, terms="gate"),
    "int8, groups of 16": Case("int8", 64, 192, 12, "float32"),
    "FP8": Case("fp8", 1024, 4096, 32, "bfloat16", "gain gate"),
    "FP8, one group": Case("fp8", 64, 9728, 1, "float32", "residual"),
    "FP8 with offsets": Case("fp8", 64, 448, 7, "float32", offsets=True),
    "NVFP4 gate and up": Case("fp4", 1032, 4096, 256, terms="gain gate"),
    "NVFP4 down": Case("fp4", 256, 12288, 768, terms="residual"),
    "NVFP4, a short row": Case("fp4", 72, 320, 20, terms="bias"),
    "MXFP4": Case("fp4", 128, 2880, 90, "bfloat16"),
    "groups of 16 with offsets": Case("int4", 128, 1280, 80, terms="gain"),
    "groups of 48": Case("int4", 64, 576, 12),
    "Q4_K, with a last tile of fewer groups": Case("int4", 72, 7680, 240, terms="residual"),
    "Q6_K": Case("int8", 136, 4096, 256, terms="gain gate", offsets=False),
    "35B out, in clusters of four": Case("int4", 2048, 4096, 32, terms="residual"),
}
EXTREMES = {f"x of {size}": Case("int4", 64, 256, 2, x_scale=size) for size in (1e-12, 1e11)}
MANY_GROUPS = ("NVFP4 gate and up", "NVFP4 down", "Q4_K, with a last tile of fewer groups", "Q6_K")
"""A block for several tokens holds its rows' scales, and with 99 KB of shared memory these do not fit."""


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES | EXTREMES)
def test_one_token(name):
    operands = (CASES | EXTREMES)[name].operands(1)
    got = support.with_poisoned_outputs(kernel("bfloat16"))(operands)
    # A row that is too long for the card's shared memory is rounded, and goes the way of several tokens.
    is_rounded = name == "32B down" and support.on_a_small_card()
    assert support.relative_error(got, in_float64(**operands)) < (
        support.ROUNDING["bfloat16"] if is_rounded else ONE_TOKEN
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        *zip(
            CASES,
            [8, 16, 3, 128, 40, 2, 32, 24, 8, 64, 16, 8, 72, 8, 100, 5, 16, 8, 40, 8, 200, 3, 8, 16, 32],
            strict=True,
        ),
        ("35B out, in clusters of four", 4),
        *[("8B gate and up", 1024), ("8B down", 500), ("5 groups", 130), ("groups of 96", 24), ("int8 head", 256)],
        *[("9 groups of 64", 16), ("groups of 96", 8), ("FP8", 192), *((name, 32) for name in EXTREMES)],
    ],
)
def test_several_tokens(name, tokens):
    dtype = "float16" if tokens in (2, 40) else "bfloat16"
    operands, run = (CASES | EXTREMES)[name].operands(tokens, dtype), support.with_poisoned_outputs(kernel(dtype))
    if name in MANY_GROUPS and support.on_a_small_card():
        with pytest.raises(ValueError, match="too many for shared memory"):
            run(operands)
        return
    got = run(operands)
    assert support.relative_error(got, in_float64(**operands)) < 2 * support.ROUNDING[dtype]
    assert support.same_bits(got, run(operands))


@pytest.mark.gpu
def test_blocks_that_crowd_a_multiprocessor_read_each_others_sums_whole(monkeypatch):
    """With three on each, a read that no fence holds back goes wrong in one launch of ten on an H100."""
    from pallas_kernels.matmul import kernel as blocks

    if not card.current().has_tma:
        pytest.skip("this card has no clusters")
    plan, small = blocks.plan_projection, {"parts": 2, "tile_channels": 128, "stages": 2}
    monkeypatch.setattr(
        blocks, "plan_projection", lambda *args, **more: dataclasses.replace(plan(*args, **more), **small)
    )
    operands = Case("fp8", 12288, 4096, 32, "float32", "gate").operands(16, "bfloat16")

    @jax.jit
    def wrong_launches(operands):
        xs = jnp.stack([operands["x"], operands["x"][::-1]])  # In turns, or what is stale would be right.

        def run(turn):
            return kernel("bfloat16")(operands | {"x": xs[turn % 2]})

        first = jax.lax.map(run, jnp.arange(2))
        return jax.lax.map(lambda turn: (run(turn) != first[turn % 2]).any(), jnp.arange(20_000)).sum()

    assert wrong_launches(operands) == 0


def expert_stacks(levels, hidden, width, group_size):
    shapes = [(width, hidden), (width, hidden), (hidden, width)]
    return [Case(levels, *shape, shape[1] // group_size).stack(6, seed=seed) for seed, shape in enumerate(shapes)]


@pytest.mark.gpu
@pytest.mark.parametrize("levels", ["int4", "fp4", "fp8"])
def test_one_tokens_experts(levels):
    (gate, up, _), chosen = expert_stacks(levels, 768, 192, 64), np.int32([5, 0, 3])
    x = support.normal(np.random.default_rng(0), (3, 768), "float32")
    run = functools.partial(project_experts, layer=1, implementation="pallas")
    got = support.with_poisoned_outputs(lambda x, up, gate: run(x, up, chosen, gate=gate))(x, up, gate)
    want = [in_float64(row, plain(up)[:, i], plain(gate)[:, i]) for row, i in zip(x, chosen, strict=True)]
    assert support.relative_error(got, want) < ONE_TOKEN


def on_gpu(*case):
    return pytest.param(support.with_poisoned_outputs, *case, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("wrap", "levels", "tokens", "hidden", "width", "group_size"),
    [
        (support.interpreted, "int4", 2, 128, 64, 32),
        on_gpu("int4", 8, 2048, 768, 128),
        on_gpu("int4", 700, 384, 320, 64),
        on_gpu("int8", 50, 640, 384, 128),
        on_gpu("fp4", 20, 512, 256, 16),
        on_gpu("fp8", 300, 256, 192, 32),
    ],
)
def test_several_tokens_experts(wrap, levels, tokens, hidden, width, group_size):
    rng, stacks = np.random.default_rng(0), expert_stacks(levels, hidden, width, group_size)
    x, chosen = support.normal(rng, (tokens, hidden), "bfloat16"), np.argsort(rng.random((tokens, 6)))[:, :2]
    got = wrap(functools.partial(run_experts, layer=1, implementation="pallas"))(x, np.int32(chosen), *stacks)
    gate, up, down = map(plain, stacks)
    by_expert = np.stack([in_float64(in_float64(x, up[:, i], gate[:, i]), down[:, i]) for i in range(6)], axis=1)
    want = np.take_along_axis(by_expert, chosen[..., None], axis=1)
    assert support.relative_error(got, want) < 2 * support.ROUNDING["bfloat16"]


@pytest.mark.parametrize(
    ("case", "tokens"),
    [
        (Case("int4", 64, 320, 5, terms="gain gate"), 8),
        (Case("int4", 64, 192, 3), 3),  # A tile has too few channels for each warp to have its own.
        (Case("int8", 64, 384, 6, terms="residual"), 16),
    ],
)
def test_several_tokens_interpreted(case, tokens):
    operands = case.operands(tokens, "bfloat16")
    with jax.default_device(jax.devices("cpu")[0]):
        got = support.interpreted(kernel("bfloat16"))(operands)
    assert support.relative_error(got, in_float64(**operands)) < 2 * support.ROUNDING["bfloat16"]


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("5 groups", 1),
        ("FP8 with offsets", 1),
        ("9 groups of 64", 8),
        ("the least", 140),
        ("NVFP4, a short row", 1),
        ("MXFP4", 8),
    ],
)
def test_lowers(name, tokens):
    support.lower_for_cuda(kernel("bfloat16"), CASES[name].operands(tokens, "bfloat16"))


@pytest.mark.parametrize(
    ("tokens", "changes", "reason"),
    [
        (1, {"weights": Case("int4", 8, 64, 8).stack()}, "multiple of 16 in a group and of 64 in a row, got 8 and 64"),
        (2, {"gate": Case("int8", 8, 64, 1).stack()}, "a gate must be stored as its weights are"),
        (1, {"weights": Matrix(np.ones((2, 8, 64), np.int8), np.ones((2, 8, 3)))}, "divide its 64 columns"),
        (1, {"weights": Matrix(np.ones((2, 8, 64), np.int8), np.ones((2, 9, 1)))}, "scales and offsets must have"),
        (1, {"weights": Matrix(np.ones((2, 8, 64), np.float32), np.ones((2, 8, 1)))}, "quantized weights must be int8"),
        (2, Case("int4", 8, 25600, 800).operands(2), "800 groups in a row are too many"),
    ],
)
def test_what_the_kernels_cannot_take_is_refused(tokens, changes, reason):
    with pytest.raises(ValueError, match=reason):
        kernel("bfloat16")(CASES["the least"].operands(tokens) | changes)
