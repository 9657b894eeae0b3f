"""Kinds of weights that are not read as a folder, known by the names of their files or by their tensors."""

from collections.abc import Iterable
from fnmatch import fnmatch

from qwen3_jax.checkpoint.tensors.tensor_file import StoredTensor
from qwen3_jax.errors import Qwen3Error

_KINDS = [
    (
        ("adapter_model.safetensors",),
        "the weights of a PEFT adapter, not a whole model. Name a folder that has adapter_config.json beside them",
    ),
    (
        ("pytorch_model*.bin", "adapter_model.bin", "*.pt", "*.pth", "*.ckpt", "*.pkl"),
        "pickled weights, which are not read because unpickling can run code. Use a safetensors copy; "
        "if you trust the file, transformers' from_pretrained() and save_pretrained() make one",
    ),
]


def is_a_model(file_name: str) -> bool:
    """Whether it holds a whole model that is not read. Trainers leave other pickles beside an adapter."""
    return fnmatch(file_name.lower(), "pytorch_model*.bin")


def refuse(place: str, file_names: Iterable[str]) -> None:
    """For a place with no usable weights: raises if the files there tell what it holds instead."""
    names = sorted(file_names)
    if ggufs := [name for name in names if name.lower().endswith(".gguf")]:
        raise Qwen3Error(
            f"{place} holds GGUF files. Name one of them, or on the hub add the end of its name, as in "
            f"owner/name:Q4_K_M. It has {', '.join(ggufs)}"
        )
    names = list(filter(is_a_model, names)) or names
    for patterns, explanation in _KINDS:
        for name in names:
            if any(fnmatch(name.lower(), pattern) for pattern in patterns):
                raise Qwen3Error(f"{place}: {name} holds {explanation}")


def refuse_mlx(tensors: Iterable[StoredTensor]) -> None:
    """MLX transposes a hybrid's convolutions, and adds 1 to its gains."""
    for tensor in tensors:
        # A convolution's one input channel is its last axis there, and its middle one in transformers.
        transposed = tensor.shape[2:] == (1,) and tensor.shape[1] > 1
        if transposed and tensor.name.endswith("linear_attn.conv1d.weight"):
            raise Qwen3Error(
                f"{tensor} is in MLX's layout, which is not read. Use the checkpoint that this one was converted from"
            )
