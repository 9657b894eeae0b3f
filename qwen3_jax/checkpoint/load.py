"""Files in, a `Decoder` out."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from qwen3_jax import sharding
from qwen3_jax.checkpoint import names, placement
from qwen3_jax.checkpoint.folder import Checkpoint, open_checkpoint
from qwen3_jax.checkpoint.source import Source
from qwen3_jax.config import RopeScaling
from qwen3_jax.dtypes import resolve_dtype
from qwen3_jax.memory import require_memory
from qwen3_jax.model import Decoder
from qwen3_jax.model.params import abstract_params, in_dtype
from qwen3_jax.progress import progress_bar


def load_model(
    source: Source,
    dtype: DTypeLike = "auto",
    *,
    revision: str | None = None,
    rope_scaling: RopeScaling | Mapping[str, Any] | None = None,
    mesh: Mesh | None = None,
    progress: bool = True,
) -> Decoder:
    """The model in a Hugging Face folder, an Orbax folder or a hub repository. It needs no tokenizer.

    `rope_scaling` replaces the checkpoint's, and is spelt as in `config.json`. With a `mesh`, whose axes are "data"
    and "model", the weights are sharded over "model", and only the parts for this process's devices are read.
    """
    dtype = resolve_dtype(dtype)
    return read_model(open_checkpoint(source, revision, rope_scaling), dtype, mesh, progress)


def read_model(checkpoint: Checkpoint, dtype: np.dtype, mesh: Mesh | None, progress: bool) -> Decoder:
    # Every refusal that the config allows comes before the download.
    sharding.check_mesh(mesh, checkpoint.config)
    expected = sharding.placed(mesh, names.flatten(dict(abstract_params(checkpoint.config, dtype))))
    require_memory(f"the model in {dtype}", sum(map(placement.shard_bytes, expected.values())))

    reader = checkpoint.open_weights(progress)
    wanted = sharding.placed(mesh, in_dtype(reader.stored_params(), dtype))
    with progress_bar("Loading weights", placement.bytes_to_read(wanted), enabled=progress) as bar:
        params = placement.read_to_devices(reader, wanted, bar.update)
    return Decoder(reader.config, names.nest(params), mesh)
