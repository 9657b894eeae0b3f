"""A published format's size once it is loaded in bfloat16, beside its file's, and the peak of memory. Linux only.

    python -m benchmarks.checkpoint.published_sizes gguf|awq

`gguf` is the 8B's shape in Q4_K_M. `awq` is the 9B hybrid's, with plain `in_proj_a`, `in_proj_b` and first layer.
"""

import argparse
import json
import multiprocessing
import re
import tempfile
import time
from pathlib import Path

import gguf
import jax
import numpy as np
from safetensors.numpy import save_file

import qwen3_jax as qj
from benchmarks.checkpoint.quantized_load import peak_gigabytes
from benchmarks.gpu.formats import q4_k_m_type
from benchmarks.gpu.shapes import config_json
from qwen3_jax.config import parse_config
from qwen3_jax.model.parameters.names import pieces_by_path
from qwen3_jax.model.parameters.paths import tree_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("format", choices=("gguf", "awq"))
    write, name = (write_gguf, "model.gguf") if parser.parse_args().format == "gguf" else (write_awq, "")
    with tempfile.TemporaryDirectory() as scratch:
        # In a process of its own, whose memory does not count.
        writer = multiprocessing.get_context("spawn").Process(target=write, args=(Path(scratch, name),))
        writer.start()
        writer.join()
        stored, began = sum(path.stat().st_size for path in Path(scratch).iterdir()), time.perf_counter()
        loaded = tree_bytes(jax.block_until_ready(qj.load_model(Path(scratch, name), "bfloat16")))
    print(f"{stored / 1e9:.2f} GB in files, {loaded / 1e9:.2f} GB loaded: {loaded / stored:.3f} times as much")
    print(f"peak {peak_gigabytes():.2f} GB; {time.perf_counter() - began:.0f} s on {jax.devices()[0].device_kind}")


def tensor_shapes(config: qj.ModelConfig) -> dict[str, tuple[int, ...]]:
    return {piece.tensor: piece.tensor_shape for pieces in pieces_by_path(config).values() for piece in pieces}


def write_gguf(path: Path) -> None:
    config = qj.named_config("qwen3-8b")
    writer, names = gguf.GGUFWriter(path, "qwen3"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config.num_layers)
    writer.add_block_count(config.num_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.mlp_size)
    writer.add_head_count(config.num_heads)
    writer.add_head_count_kv(config.num_kv_heads)
    for name, shape in tensor_shapes(config).items():
        kind = q4_k_m_type(name, config.num_layers) if len(shape) == 2 else gguf.GGMLQuantizationType.F32
        data = np.zeros(gguf.quant_shape_to_byte_shape(shape, kind), np.uint8)
        writer.add_tensor(str(names.get_name(name, try_suffixes=[".weight"])), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


def write_awq(folder: Path) -> None:
    fields = config_json("hybrid-9b") | {"quantization_config": {"quant_method": "awq", "group_size": 128}}
    (folder / "config.json").write_text(json.dumps(fields))
    for name, shape in tensor_shapes(parse_config(fields)).items():
        if re.search(r"layers\.[1-9].*(_proj|_qkv|_z)\.weight", name):
            (rows, columns), module = shape, name.removesuffix("weight")
            tensors = {
                f"{module}qweight": np.ones((columns, rows // 8), np.int32),
                f"{module}qzeros": np.ones((columns // 128, rows // 8), np.int32),
                f"{module}scales": np.ones((columns // 128, rows), np.float16),
            }
        else:
            tensors = {name: np.ones(shape, np.float16)}
        save_file(tensors, folder / f"{name}.safetensors")


if __name__ == "__main__":
    main()
