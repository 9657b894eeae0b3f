"""The keywords of `load`. Each is also a flag of the command line."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from jax.sharding import Mesh
from jax.typing import DTypeLike

from qwen3_jax.config import RopeScaling
from qwen3_jax.generation.speculation.choosing import AnyDraft
from qwen3_jax.model import Lora


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """The keywords of `load`."""

    revision: str | None = None
    """A branch, tag or commit on the hub."""
    dtype: DTypeLike = "auto"
    """Of activations and unquantized weights: "bfloat16", "float16" or "float32". "auto" suits the device.
    On a CPU it is float32, with 16-bit matrices kept as they are, and widened as they are read."""
    quantize: str | None = None
    """Round the matrices to "int4", "int8" or "fp8" as they are loaded."""
    adapter: str | os.PathLike[str] | None = None
    """A folder or hub id with a LoRA adapter in PEFT's files. It is merged, unless the weights are quantized."""
    adapters: Mapping[str, str | os.PathLike[str] | Lora] | None = None
    """Adapters by name, of which a request chooses one with `adapter_name`. They share batches, and none is merged."""
    draft: str | os.PathLike[str] | AnyDraft | None = None
    """Proposes tokens, which the model then checks several at a time: "lookup", "mtp" for the checkpoint's own head,
    or the hub id or folder of a DSpark or DFlash checkpoint or of a smaller model with the same tokenizer. With a
    quantized model, it is rounded to 8 bits as it is read."""
    draft_tokens: int | None = None
    """The most tokens that the draft proposes at a time."""
    kv_dtype: DTypeLike | None = None
    """Of the KV cache: "int8", or a type that `dtype` takes. By default, the model's."""
    backend: str = "auto"
    """One of "xla", "pallas" and "megakernel". "auto" is the fastest that can run."""
    window: int | None = None
    """Keep only this many of the last tokens, so that a text of any length fits in fixed memory."""
    keep_first: int | None = None
    """With a window, also keep this many of the first tokens. By default 4, on which attention relies."""
    rope_scaling: Mapping[str, Any] | RopeScaling | None = None
    """As in `config.json`, such as `{"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32768}`."""
    generation_config: Mapping[str, Any] | None = None
    """Keys that replace those of `generation_config.json`. One that is None (null in JSON) is removed."""
    mesh: Mesh | None = None
    """Shard the model over these devices, with axes `data` and `model`."""
    cache_memory: float = 0.8
    """The share of the device's free memory up to which the KV cache may grow."""
    prefix_cache: bool = True
    """Let requests start from the keys and values that others with the same beginning have left."""
    progress: bool = True
    """Show bars while loading, compiling, prefilling a long prompt and working through a list."""
