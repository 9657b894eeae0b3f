"""Files in, a `Decoder` out."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from qwen3_jax import sharding
from qwen3_jax.checkpoint.folder import Checkpoint, open_checkpoint
from qwen3_jax.checkpoint.locate.source import Source
from qwen3_jax.checkpoint.tensors import placement
from qwen3_jax.checkpoint.tensors.reader import params_in
from qwen3_jax.config import ModelConfig, RopeScaling
from qwen3_jax.dtypes import resolve_dtype
from qwen3_jax.model import Decoder, Lora
from qwen3_jax.model.footprint import require_memory_for
from qwen3_jax.model.parameters.lora import check_lora, low_rank_updates, replace_tensors
from qwen3_jax.model.parameters.paths import is_quantized, nested
from qwen3_jax.quantization.scheme import Scheme, optional_scheme, quantized_as
from qwen3_jax.weights.adapt import beside, merge_into


def load_model(
    source: Source,
    dtype: DTypeLike = "auto",
    *,
    quantize: str | None = None,
    adapter: Source | None = None,
    revision: str | None = None,
    rope_scaling: RopeScaling | Mapping[str, Any] | None = None,
    mesh: Mesh | None = None,
    progress: bool = True,
) -> Decoder:
    """The model in a Hugging Face folder, an Orbax folder, a GGUF file or a hub repository. It needs no tokenizer.

    `quantize` is as for `qj.quantize`, and is applied as the weights are read, so the original never has to fit.
    An `adapter` in PEFT's files is merged into the weights, or if those are quantized applied beside them.
    `rope_scaling` replaces the checkpoint's, and is spelt as in `config.json`. With a `mesh`, whose axes are "data"
    and "model", the weights are sharded over "model", and only the parts for this process's devices are read.
    """
    dtype, scheme = resolve_dtype(dtype), optional_scheme(quantize)
    return load_weights(open_checkpoint(source, revision, rope_scaling, adapter), dtype, scheme, mesh, progress)


def load_weights(
    checkpoint: Checkpoint,
    dtype: np.dtype,
    scheme: Scheme | None,
    mesh: Mesh | None,
    progress: bool,
    keep_16_bits: bool = False,
) -> Decoder:
    """With `keep_16_bits`, matrices that are stored in those are not widened to `dtype`."""
    # Every refusal that the config allows comes before the download. It gives only roughly a quantized model's size.
    sharding.check_mesh(mesh, checkpoint.config)
    expected = (
        None if checkpoint.is_estimated else quantized_as(scheme, checkpoint.expected_params(dtype, keep_16_bits))
    )
    if expected:
        require_memory_for(expected, mesh)
    if adapter := checkpoint.adapter:
        adapter.read(checkpoint.config, progress)

    reader = checkpoint.open_weights(progress, scheme)
    params = params_in(reader, dtype, keep_16_bits)
    if params != expected:
        require_memory_for(params, mesh)
    lora = adapter.read(reader.config, progress) if adapter else None  # The download may have untied the head.
    params = placement.read_to_devices(reader, sharding.placed(mesh, params), "Loading weights", progress)
    return adapted_model(reader.config, mesh, params, lora)


def adapted_model(config: ModelConfig, mesh: Mesh | None, params: dict[str, Any], lora: Lora | None) -> Decoder:
    """The adapter is merged into `params`, which are by path, or if those are quantized applied beside them."""
    if lora is None or is_quantized(params):
        model = Decoder(config, nested(params), mesh)
        return model if lora is None else model.with_lora(beside(model, lora))
    # Only `params` holds the weights, so merging needs room for one more of them, not for a second model.
    check_lora(lora, config)
    config = replace_tensors(params, lora, config, mesh)
    merge_into(params, low_rank_updates(lora.factors, lora.rslora, config), mesh)
    return Decoder(config, nested(params), mesh)
