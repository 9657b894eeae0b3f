"""Has llama.cpp convert and round tiny checkpoints, and stores transformers' logits for their dequantized weights.

To write `stored/` again, with `llama-quantize` on the path and llama.cpp's source in LLAMA_CPP:

    pip install torch transformers accelerate sentencepiece
    python -m tests.checkpoint.gguf.makers [NAME ...]
"""

import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import pre_tokenizers

from tests.checkpoint.gguf.cases import PROMPT, STORED, TEMPLATE, TEXT
from tests.checkpoint.quantized.makers import save_original

_SMALL = {"vocab_size": 272, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
_SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128}
_SMALL |= {"tie_word_embeddings": True, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "norm_topk_prob": True}
_HYBRID = {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2}
_HYBRID |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
}
_SHARED = _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 12}
_STRETCH = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 32}
_LLAMA3 = _STRETCH | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# K-quants need rows of a multiple of 256.
_WIDE = _SMALL | {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
_WIDE_HYBRID = _WIDE | _SHARED | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
_WIDE_HYBRID |= {"linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
# Narrower ones would get Q5_0, which transformers does not read for a hybrid.
_NARROW_ROWS = [
    word for kind in ("ssm_out=q4_0", "attn_output=q4_1", "ffn_down=q8_0") for word in ("--tensor-type", kind)
]

MODELS = {
    "qwen3": ("qwen3", _SMALL | {"head_dim": 8, "rope_parameters": _STRETCH | {"rope_type": "yarn"}}),
    "qwen2": ("qwen2", _SMALL | {"tie_word_embeddings": False}),
    "llama": ("llama", _SMALL | {"head_dim": 16, "attention_bias": True, "mlp_bias": True, "rope_parameters": _LLAMA3}),
    "phi3": ("phi3", _SMALL | {"hidden_size": 32, "partial_rotary_factor": 0.75, "sliding_window": 8}),
    "starcoder2": ("starcoder2", _SMALL),
    "qwen3moe": ("qwen3_moe", _SMALL | _EXPERTS | {"head_dim": 8}),
    "qwen3next": ("qwen3_next", _SMALL | _SHARED),
    "qwen35": ("qwen3_5_text", _SMALL | _HYBRID | {"mtp_num_hidden_layers": 1}),
    "qwen3-Q4_K_M": ("qwen3", _WIDE | {"intermediate_size": 32}),
    "qwen35moe-Q4_K_M": ("qwen3_5_moe_text", _WIDE_HYBRID),
}


def save_tokenizer(folder):
    merges = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("1", "2"), ("Ċ", "Ċ"), ("'", "s")]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = transformers.Qwen2Tokenizer({token: i for i, token in enumerate(tokens)}, merges)
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>"]})
    tokenizer.add_tokens(["<think>"])
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    transformers.GenerationConfig(do_sample=True, temperature=0.6, top_k=20, top_p=0.95).save_pretrained(folder)
    return tokenizer.encode(TEXT)


def add_mtp_head(folder):
    """Its layer is a copy of the model's last, its norms are the final one, and `fc` has the embedding's rows."""
    tensors = load_file(folder / "model.safetensors")
    head = {name.replace("model.layers.1.", "layers.0."): each for name, each in tensors.items() if ".1." in name}
    head |= {f"{name}.weight": tensors["model.norm.weight"] for name in ("norm", "pre_fc_norm_embedding")}
    head["pre_fc_norm_hidden.weight"] = -tensors["model.norm.weight"]
    head["fc.weight"] = tensors["model.embed_tokens.weight"][:32].reshape(16, 32)
    head = {f"mtp.{name}": each.clone() for name, each in head.items()}
    save_file(tensors | head, folder / "model.safetensors", {"format": "pt"})


def convert(folder, path, *options):
    """The converter knows a splitting rule only by the ids that a published vocabulary gives."""
    from conversion.base import TextModel
    from conversion.phi import Phi3MiniModel
    from conversion.qwen import Qwen3NextModel

    arguments = ["convert", str(folder), "--outfile", str(path), "--outtype", "bf16", "--model-name", "tiny", *options]
    with (
        mock.patch.object(TextModel, "get_vocab_base_pre", lambda *_: "qwen2"),
        mock.patch.object(Phi3MiniModel, "set_vocab", TextModel._set_vocab_gpt2),
        mock.patch.object(Qwen3NextModel, "no_mtp", False),  # An option would stay set for the next model.
        mock.patch.object(sys, "argv", arguments),
    ):
        runpy.run_path(f"{os.environ['LLAMA_CPP']}/convert_hf_to_gguf.py", run_name="__main__")


@torch.no_grad()
def store(name):
    path, (_, _, rounding) = STORED / f"{name}.gguf", name.partition("-")
    with tempfile.TemporaryDirectory() as scratch:
        save_original(MODELS[name], torch.bfloat16, folder := Path(scratch, "original"))
        ids = save_tokenizer(folder)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        if name == "qwen35":
            add_mtp_head(folder)
        convert(folder, path, *["--no-mtp"] * (name in ("qwen3next", "qwen35moe-Q4_K_M")))
        if rounding:
            rounded, narrow = Path(scratch, path.name), _NARROW_ROWS if "moe" in name else []
            subprocess.run(["llama-quantize", *narrow, path, rounded, rounding, "1"], check=True)
            path.write_bytes(rounded.read_bytes())
            options = {"gguf_file": path.name, "config": model.config, "dtype": torch.float32}
            model = transformers.AutoModelForCausalLM.from_pretrained(scratch, **options)
        logits = model(torch.tensor([PROMPT])).logits[0, :, ::4].numpy()
        np.savez_compressed(STORED / name, logits=logits, ids=ids, versions=f"transformers {transformers.__version__}")


if __name__ == "__main__":
    sys.path[:0] = os.environ["LLAMA_CPP"], f"{os.environ['LLAMA_CPP']}/gguf-py"
    for name in sys.argv[1:] or MODELS:
        store(name)
