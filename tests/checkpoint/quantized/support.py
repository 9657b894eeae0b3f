"""Looking at a model's quantized weights."""

import functools
import warnings

import numpy as np

import qwen3_jax as qj
from pallas_kernels.common.matrix import Matrix
from qwen3_jax.checkpoint.tensors.tensor_file import list_tensors
from qwen3_jax.model.parameters.paths import by_path
from qwen3_jax.quantization.parts import in_parts
from tests.checkpoint.quantized.cases import STORED
from tests.weights.quantization.support import plain

WARNED_OF = ("gptq-4-desc-act", "modelopt-fp8", "modelopt-nvfp4", "modelopt-mxfp4")
UP = "model.layers.1.mlp.up_proj"


def tensors_in(folder):
    """The safetensors library reads no FP8 into NumPy."""
    return {each.name: each.read_rows(0, each.shape[0]) for each in list_tensors(folder / "model.safetensors")}


def load(folder, **keywords):
    return qj.load_model(folder, "float32", **keywords)


@functools.cache
def stored_model(name):
    with warnings.catch_warnings(action="ignore" if name in WARNED_OF else "error", category=UserWarning):
        return load(STORED / name)


def matrices(model):
    return {path: part for path, part in in_parts(by_path(model.params)).items() if isinstance(part, Matrix)}


def weights(model):
    """By path, in NumPy, which compiles nothing."""
    return {path: plain(param).astype(np.float32) for path, param in by_path(model.params).items()}
