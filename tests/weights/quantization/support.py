"""Random levels, and what they mean in plain NumPy."""

import jax
import jax.numpy as jnp
import numpy as np

import qwen3_jax as qj
from pallas_kernels.common.matrix import Matrix
from pallas_kernels.common.mixed import Mixed
from qwen3_jax.model.parameters.paths import by_path, nested, shapes_by_path
from qwen3_jax.quantization.scheme import is_matrix


def random_matrix(shape, levels, groups, dtype=np.float16, seed=0):
    """Scales have both signs, and the weights keep the variance of what they multiply."""
    rng = np.random.default_rng(seed)
    scales, offsets = rng.standard_normal((2, *shape[:-1], groups), np.float32) / np.sqrt(shape[-1])
    if levels in ("int4", "fp4"):
        values = rng.integers(256, size=(*shape[:-1], shape[-1] // 2), dtype=np.uint8)
        offsets = None if levels == "fp4" else offsets.astype(dtype)
        return Matrix(values, (scales / 8).astype(dtype), offsets, fp4=levels == "fp4")
    values = rng.integers(256, size=shape, dtype=np.uint8)
    if levels == "int8":
        return Matrix(values.view(np.int8), (scales / 64).astype(dtype), offsets.astype(dtype))
    return Matrix(np.where(values & 127 == 127, 0, values).view(jnp.float8_e4m3fn), (scales / 128).astype(dtype))


def plain(param):
    """The weights in float64."""
    if isinstance(param, Mixed):
        return _joined(param)
    if not isinstance(param, Matrix):
        return np.asarray(param, np.float64)
    levels = np.asarray(param.values).astype(np.float64)
    if param.values.dtype == np.uint8:
        levels = np.stack([levels % 16, levels // 16], axis=-1).reshape(*levels.shape[:-1], -1)
    if param.fp4:
        levels = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[levels.astype(int) % 8] * (-1) ** (levels // 8)
    group = np.arange(levels.shape[-1]) * param.scales.shape[-1] // levels.shape[-1]
    offsets = 0 if param.offsets is None else plain(param.offsets)[..., group]
    return levels * plain(param.scales)[..., group] + offsets


def _joined(mixed):
    """Each part's rows are taken in turn, as the patterns call for them."""
    rows = [
        iter(np.moveaxis(plain(part), -2, 1).reshape(-1, *part.shape[1:-2], part.shape[-1])) for part in mixed.parts
    ]
    turns = ([number for number, count in pattern for _ in range(count)] for pattern in mixed.patterns)
    layers = [[next(rows[number]) for number in turn * (mixed.shape[-2] // len(turn))] for turn in turns]
    return np.moveaxis(np.array(layers), 1, -2)


def random_levels(config, groups=2):
    """A float32 model whose matrices take turns at each kind of levels."""
    rng, params = np.random.default_rng(0), {}
    for number, (path, shape) in enumerate(shapes_by_path(config).items()):
        if is_matrix(path):
            params[path] = random_matrix(shape, ("int4", "int8", "int4", "fp8")[len(path) % 4], groups, seed=number)
        else:
            params[path] = rng.uniform(0.5, 1, shape).astype(np.float32)
    return qj.Decoder(config, nested(params))


def widened(model):
    params = {path: plain(param).astype(np.float32) for path, param in by_path(model.params).items()}
    return qj.Decoder(model.config, nested(params))


def same_weights(first, second):
    """In the same kinds of levels, though perhaps not in the same groups."""
    return all(
        Matrix.of(one).values.dtype == Matrix.of(other).values.dtype and np.array_equal(plain(one), plain(other))
        for one, other in zip(by_path(first.params).values(), by_path(second.params).values(), strict=True)
    )


def temporary_bytes(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes
