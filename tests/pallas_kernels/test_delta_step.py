"""The reference is compared with `transformers` through the model, in tests/model/parity."""

import functools

import jax
import numpy as np
import pytest

from pallas_kernels.delta_step import DeltaWeights, Recurrent, delta_step, replay
from tests.pallas_kernels import cards, support


def operands(heads, group, active):
    normal = functools.partial(support.normal, np.random.default_rng(0), dtype="float32")
    batch, channels, each = len(active), (2 + group) * 128, (2, heads, group)
    weights = DeltaWeights(
        normal((2, heads, 4, channels)), np.exp(normal(each)), 3 * normal(each) - 2, normal((2, 128))
    )
    stacks = normal((2, batch, heads, 3, channels)), normal((2, batch, heads, group, 128, 128))
    return normal((batch, 1, heads, channels + group * 130)), *stacks, np.int32(1), np.array(active), weights


def step(implementation, **options):
    return functools.partial(delta_step, eps=1e-6, implementation=implementation, **options)


def prompts(heads, group, counts, time):
    """The padding is NaN."""
    one, *others = operands(heads, group, counts)
    inputs = support.normal(np.random.default_rng(1), (len(counts), time, heads, one.shape[-1]), "float32")
    inputs[np.arange(time) >= np.array(counts)[:, None]] = np.nan
    return inputs, *others


@pytest.mark.parametrize(
    ("wrap", "heads", "group", "active"),
    [
        pytest.param(support.interpreted, 2, 2, [False, True], marks=support.needs_mosaic),
        pytest.param(jax.jit, 16, 1, [True], marks=pytest.mark.gpu),
        pytest.param(jax.jit, 16, 1, [False], marks=pytest.mark.gpu),
        pytest.param(jax.jit, 16, 3, [True, False, True], marks=pytest.mark.gpu),
    ],
)
def test_the_kernel_is_the_reference(wrap, heads, group, active):
    arrays = operands(heads, group, active)
    (out, past, state), want = wrap(step("pallas"))(*arrays), jax.jit(step("xla"))(*arrays)
    if any(active):  # The output for padding means nothing.
        assert (
            support.relative_error(np.asarray(out)[active], np.asarray(want[0])[active]) < support.ROUNDING["float32"]
        )
    assert support.relative_error(state, want[2]) < support.ROUNDING["float32"]
    assert support.same_bits((past, state[0]), (want[1], arrays[2][0]))
    assert [not support.same_bits(state[:, row], arrays[2][:, row]) for row in range(len(active))] == active


@pytest.mark.parametrize(
    ("wrap", "heads", "group", "counts"),
    [
        pytest.param(support.interpreted, 1, 2, [2, 0], marks=support.needs_mosaic),
        pytest.param(jax.jit, 16, 3, [3, 0, 1], marks=pytest.mark.gpu),
    ],
)
def test_several_tokens_are_as_many_single_steps(wrap, heads, group, counts):
    inputs, past, state, layer, counts, weights = prompts(heads, group, counts, 3)
    out, *got = wrap(step("pallas"))(inputs, past, state, layer, counts, weights)
    for token in range(max(counts)):
        real = token < counts
        want, past, state = jax.jit(step("xla"))(inputs[:, token, None], past, state, layer, real, weights)
        assert (
            support.relative_error(out[real, token], want.reshape(out[:, 0].shape)[real]) < support.ROUNDING["float32"]
        )
    assert support.same_bits(got[0], past)
    assert support.relative_error(got[1], state) < support.ROUNDING["float32"]


@pytest.mark.parametrize(
    ("wrap", "heads", "group", "counts"),
    [
        pytest.param(support.interpreted, 1, 1, [1, 5], marks=support.needs_mosaic),
        pytest.param(jax.jit, 16, 3, [3, 0, 1], marks=pytest.mark.gpu),
    ],
)
def test_a_replay_is_a_step_of_each_layer(wrap, heads, group, counts):
    inputs, past, state, _, counts, weights = prompts(heads, group, counts, 3)
    run = functools.partial(replay, operand_dtype="bfloat16", implementation="pallas")
    got = wrap(run)(by_layer := np.stack([inputs, -inputs]), Recurrent(past, state), counts, weights)
    for layer, own in enumerate(by_layer):
        _, past, state = jax.jit(step("xla"))(own, past, state, layer, counts, weights)
    assert support.same_bits(got.conv, past)
    assert support.relative_error(got.state, state) < support.ROUNDING["float32"]


def interpreted_without_wgmma(function):
    """The interpreter's takes no operand in registers."""
    return cards.building_for("10.0")(support.interpreted(function))


def on_gpu(*case):
    return pytest.param(support.with_poisoned_outputs, *case, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("wrap", "heads", "group", "counts", "time", "dtype"),
    [
        pytest.param(interpreted_without_wgmma, 1, 1, [66], 70, "bfloat16", marks=support.needs_mosaic),
        on_gpu(16, 2, [1000, 0, 1, 2, 64, 65, 333], 1000, "bfloat16"),
        on_gpu(2, 3, [256, 130], 256, "float16"),
        on_gpu(3, 1, [17], 17, "bfloat16"),
    ],
)
def test_the_chunks_are_the_reference(wrap, heads, group, counts, time, dtype):
    arrays, real = prompts(heads, group, counts, time), np.arange(time) < np.array(counts)[:, None]
    run = wrap(step("pallas", operand_dtype=dtype))
    (out, past, state), want = run(*arrays), jax.jit(step("xla"))(*arrays)
    assert np.isfinite(out).all()
    for row in np.flatnonzero(counts):
        assert support.relative_error(out[row][real[row]], want[0][row][real[row]]) < 2 * support.ROUNDING[dtype]
        assert support.relative_error(state[1, row], want[2][1, row]) < 2 * support.ROUNDING[dtype]
    assert support.same_bits((past, state[0]), (want[1], arrays[2][0]))
    assert support.same_bits(state[:, ~real[:, 0]], arrays[2][:, ~real[:, 0]])
    assert wrap is interpreted_without_wgmma or support.same_bits(run(*arrays), (out, past, state))


@pytest.mark.parametrize(
    ("implementation", "time", "bound"),
    [
        ("xla", 4, support.ROUNDING["float32"]),
        pytest.param("pallas", 4, support.ROUNDING["float32"], marks=pytest.mark.gpu),
        pytest.param("pallas", 128, 2 * support.ROUNDING["bfloat16"], marks=pytest.mark.gpu),
    ],
)
def test_rows_that_share_a_state_are_one_prompt(implementation, time, bound):
    counts = [0, 2 * time + 1, 0, 2, 0]
    inputs, past, state, layer, _, weights = arrays = prompts(2, 2, counts, 3 * time)
    want = jax.jit(step("xla"))(*arrays)
    run = step(implementation, places=np.int32([3, 1, 1, 1, 1]), operand_dtype="bfloat16")
    pieces = np.concatenate([inputs[3:4, :time], inputs[1].reshape(3, time, *inputs.shape[2:]), inputs[:1, :time]])
    out, *got = jax.jit(run)(pieces, past, state, layer, np.int32([2, time, time, 1, 0]), weights)
    assert support.relative_error(out[0, :2], want[0][3, :2]) < bound
    assert support.relative_error(np.concatenate(out[1:])[: counts[1]], want[0][1, : counts[1]]) < bound
    assert support.same_bits((got[0], got[1][:, ::2]), (want[1], state[:, ::2]))
    assert support.relative_error(got[1][1, 1::2], want[2][1, 1::2]) < bound


@pytest.mark.parametrize("implementation", ["xla", pytest.param("pallas", marks=pytest.mark.gpu)])
def test_single_tokens_find_their_own_states(implementation):
    inputs, past, state, layer, counts, weights = arrays = operands(2, 2, [True, False, True])
    want, rows = jax.jit(step("xla"))(*arrays), np.int32([2, 1, 0])
    run = step(implementation, places=np.int32([2, 2, 0]))
    out, *got = jax.jit(run)(inputs[rows], past, state, layer, counts[rows], weights)
    assert support.relative_error(out[::-2], want[0][::2]) < support.ROUNDING["float32"]
    assert support.same_bits(got[0], want[1])
    assert support.relative_error(got[1], want[2]) < support.ROUNDING["float32"]


@support.needs_mosaic
@pytest.mark.parametrize(("time", "name"), [(1, "delta_step"), (17, "delta_scan")])
def test_it_lowers(time, name):
    assert name in support.lower_for_cuda(step("pallas", operand_dtype="bfloat16"), *prompts(2, 2, [time], time))
