"""How a model lies on a mesh: heads, MLP width and vocabulary over "model", and batches over "data"."""

import jax
from jax.sharding import Mesh, NamedSharding, Sharding, SingleDeviceSharding
from jax.sharding import PartitionSpec as P

from qwen3_jax.config import ModelConfig
from qwen3_jax.errors import Qwen3Error

DATA, MODEL = "data", "model"

# The axis of each parameter that is split. The first matrix of a block is split by its outputs and the last by its
# inputs, so a block needs one sum over the devices. Whatever is not listed is on every device.
_SPLIT_AXIS = {
    "embedding": 0,
    "head": 0,
    "layers/attention/qkv/weight": 1,
    "layers/attention/qkv/bias": 1,
    "layers/attention/out/weight": 2,
    "layers/mlp/gate/weight": 1,
    "layers/mlp/gate/bias": 1,
    "layers/mlp/up/weight": 1,
    "layers/mlp/up/bias": 1,
    "layers/mlp/down/weight": 2,
}


def check_mesh(mesh: Mesh | None, config: ModelConfig) -> None:
    if mesh is None:
        return
    example = f'such as jax.make_mesh((1, 2), ("{DATA}", "{MODEL}"))'
    if not isinstance(mesh, Mesh):
        raise Qwen3Error(f"mesh must be a jax.sharding.Mesh, {example}, got {mesh!r}")
    if not mesh.axis_names or not set(mesh.axis_names) <= {DATA, MODEL}:
        raise Qwen3Error(f"the mesh's axes must be '{DATA}', '{MODEL}' or both, {example}, got {mesh.axis_names}")
    ways = mesh.shape.get(MODEL, 1)
    if config.num_kv_heads % ways or config.mlp_size % ways:
        fits = [n for n in range(1, config.num_kv_heads + 1) if not (config.num_kv_heads % n or config.mlp_size % n)]
        raise Qwen3Error(
            f"the mesh's '{MODEL}' axis has {ways} devices, which does not divide the model's {config.num_kv_heads} "
            f"key/value heads and MLP width of {config.mlp_size}. Give it {' or '.join(map(str, fits))}, "
            f"and put other devices on the '{DATA}' axis"
        )


def param_sharding(mesh: Mesh | None, path: str, shape: tuple[int, ...]) -> Sharding:
    """With no mesh, the default device."""
    if mesh is None:
        return SingleDeviceSharding(next(iter(jax.device_put(0).devices())))
    split = _SPLIT_AXIS.get(path)
    spec = (_dividing(mesh, MODEL, size) if axis == split else None for axis, size in enumerate(shape))
    return NamedSharding(mesh, P(*spec))


def _dividing(mesh: Mesh, axis: str, size: int) -> str | None:
    """A batch or a vocabulary that the axis does not divide stays whole."""
    return axis if axis in mesh.shape and size % mesh.shape[axis] == 0 else None
