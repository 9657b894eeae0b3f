"""Has each format's own package write a tiny checkpoint, and stores transformers' logits for its dequantized weights.

The packages are no dependencies of the project. To write `stored/` again, in an environment of its own:

    pip install torch transformers autoawq gptqmodel compressed-tensors "mlx[cpu]" mlx-lm auto-round nvidia-modelopt
    GPTQMODEL_CPU_WORKERS=2 python -m tests.checkpoint.quantized.makers [NAME ...]
"""

import functools
import importlib.metadata
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.checkpoint.quantized.cases import PROMPT, STORED

GROUP = 32
# A row of the MLP's last matrix has an odd count of groups.
_SHAPE = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
_SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 128}
DENSE = ("qwen3", _SHAPE | {"tie_word_embeddings": True})
EXPERTS = ("qwen3_moe", _SHAPE | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32})
_LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_TWO_GROUPS = {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}
HYBRID = ("qwen3_5_moe_text", EXPERTS[1] | _LINEAR | _TWO_GROUPS | {"shared_expert_intermediate_size": 32})


def save_original(model, dtype, folder):
    model_type, fields = model
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **fields))
    random = np.random.default_rng(0)
    for path, param in model.named_parameters():
        noise = random.standard_normal(param.shape)
        if path.endswith("up_proj.weight"):  # A row with no negative weight has a zero point of 0: a case for GPTQ.
            noise[1] = np.abs(noise[1])
        param.data = torch.tensor(1 + 0.3 * noise if "norm" in path else 0.15 * noise, dtype=dtype)
    model.save_pretrained(folder)


def pack_projections(original, folder, pack, packs=r"_proj\.weight"):
    """`pack` gives a module's tensors and their float32 weights. transformers has no modules for single experts."""
    tensors, weights = load_file(original / "model.safetensors"), {}
    for name in [name for name in tensors if re.search(packs, name)]:
        module = name.removesuffix(".weight")
        packed, weights[name] = pack(module, tensors.pop(name))
        tensors |= {f"{module}.{suffix}": tensor.contiguous() for suffix, tensor in packed.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    shutil.copy(original / "config.json", folder)
    return weights


def autoawq(original, folder):
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    # Its search for scales does not run beside transformers 5, and does not bear on the layout.
    quantizer = AwqQuantizer.__new__(AwqQuantizer)
    quantizer.w_bit, quantizer.group_size, quantizer.zero_point = 4, GROUP, True

    def pack(_, weight):
        linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
        linear.weight.data, scales, zeros = quantizer.pseudo_quantize_tensor(weight)
        packed = WQLinear_GEMM.from_linear(linear, 4, GROUP, scales=scales.T, zeros=zeros.T)
        return packed.state_dict(), dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, GROUP).T

    weights = pack_projections(original, folder, pack)
    fields = json.loads((folder / "config.json").read_text())
    fields["quantization_config"] = AwqConfig(q_group_size=GROUP).to_transformers_dict()
    (folder / "config.json").write_text(json.dumps(fields, indent=2) + "\n")
    return weights


def save_tokenizer(folder):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(64)}, "0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0", pad_token="1").save_pretrained(folder)


def auto_round(original, folder, form, **options):
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    def dequantized(qweight, qzeros, scales):
        if form.endswith("awq"):
            return dequantize_gemm(qweight, qzeros, scales.float(), 4, GROUP).T
        columns = len(scales) * GROUP
        linear = QuantLinear(32 * len(qweight) // columns, GROUP, columns, scales.shape[1], bias=False)
        linear.qweight, linear.qzeros, linear.scales = qweight, qzeros, scales.float()
        return linear(torch.eye(columns)).T

    save_tokenizer(original)
    settings = {"bits": 4, "group_size": GROUP, "iters": 0, "disable_opt_rtn": True, "enable_torch_compile": False}
    AutoRound(str(original), **settings | options).quantize_and_save(str(folder), format=form)
    for file in [*next(folder.rglob("config.json")).parent.iterdir()]:  # It may make a folder within.
        file.rename(folder / file.name)
    tensors = load_file(folder / "model.safetensors")
    modules = [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]
    parts = ("qweight", "qzeros", "scales")
    # On a CPU it may round the plain tensors to bfloat16.
    plain = {name: tensor.float() for name, tensor in tensors.items() if name.endswith(".weight")}
    return plain | {f"{name}.weight": dequantized(*(tensors[f"{name}.{part}"] for part in parts)) for name in modules}


def modelopt(original, folder):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.utils import update_quant_cfg_with_kv_cache_quant

    model = transformers.AutoModelForCausalLM.from_pretrained(original)
    settings = update_quant_cfg_with_kv_cache_quant(mtq.FP8_DEFAULT_CFG, mtq.FP8_KV_CFG["quant_cfg"])
    export_hf_checkpoint(mtq.quantize(model, settings, lambda model: model(torch.tensor([PROMPT]))), export_dir=folder)
    tensors = load_file(folder / "model.safetensors")
    scaled = [name for name in tensors if f"{name}_scale" in tensors]
    return {name: tensors[name].float() * tensors[f"{name}_scale"] for name in scaled}


def modelopt_fp4(original, folder, recipe):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import MXFP4QTensor, NVFP4QTensor

    model = transformers.AutoModelForCausalLM.from_pretrained(original)
    model = mtq.quantize(model, getattr(mtq, recipe), lambda model: model(torch.tensor([PROMPT])))
    export_hf_checkpoint(model, export_dir=folder)
    tensors = load_file(folder / "model.safetensors")

    def dequantized(name):
        rows, pairs = tensors[name].shape
        kind, size = (NVFP4QTensor, 16) if f"{name}_scale_2" in tensors else (MXFP4QTensor, 32)
        scales = {"scale": tensors[f"{name}_scale"], "double_scale": tensors.get(f"{name}_scale_2")}
        return kind(torch.Size([rows, 2 * pairs]), torch.float32, tensors[name]).dequantize(
            **scales, block_sizes={-1: size}
        )

    return {name: dequantized(name) for name in tensors if f"{name}_scale" in tensors}


def gptqmodel(original, folder, **options):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    save_tokenizer(original)
    settings = {"group_size": GROUP, "desc_act": False, "pack_impl": "original", "offload_to_disk": False}
    model = GPTQModel.load(str(original), QuantizeConfig(**settings | options), dtype=torch.float16)
    rows = np.random.default_rng(0).integers(2, 64, (8, 64)).tolist()
    model.quantize([{"input_ids": row, "attention_mask": [1] * len(row)} for row in rows], backend=BACKEND.TORCH)
    model.save(str(folder))
    fields = json.loads((folder / "config.json").read_text())
    fields["quantization_config"]["meta"] = {"quantizer": fields["quantization_config"]["meta"]["quantizer"]}
    weights = {}
    loaded = GPTQModel.load(str(folder), backend=BACKEND.TORCH, device="cpu", dtype=torch.float16)
    for name, module in loaded.model.named_modules():
        if hasattr(module, "qweight"):
            module.scales = module.scales.float()
            weights[f"{name}.weight"] = module.dequantize_weight().T
    (folder / "config.json").write_text(json.dumps(fields, indent=2) + "\n")
    return weights


def compressed_tensors(original, folder, groups, **which):
    """`groups` has, for a target, its scheme's other keys."""
    from compressed_tensors.compressors import BaseCompressor, ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams
    from compressed_tensors.utils.match import match_name

    schemes = [QuantizationScheme(targets=[target], **keys) for target, keys in groups.items()]

    def pack(module, weight):
        scheme = next(each for each in schemes if each.targets == ["Linear"] or match_name(module, each.targets[0]))
        (rows, columns), args = weight.shape, scheme.weights
        whole = {"tensor": (rows, columns), "channel": (1, columns)}
        height, width = args.block_structure or whole.get(args.strategy, (1, args.group_size))
        blocks = weight.reshape(rows // height, height, columns // width, width)
        if "fp4" in scheme.format:
            return pack_fp4(scheme, weight, blocks.amin((1, 3)), blocks.amax((1, 3)))
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
        if args.strategy == "tensor":
            scale, zero = scale.reshape(1), zero.reshape(1)
        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        packed = compressor.compress({"weight": weight, "weight_scale": scale, "weight_zero_point": zero}, scheme)
        return packed, compressor.decompress(packed | {"weight_scale": scale.float()}, scheme)["weight"]

    def pack_fp4(scheme, weight, least, most):
        from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
        from compressed_tensors.quantization.lifecycle.forward import dequantize
        from compressed_tensors.quantization.utils import generate_gparam

        overall = generate_gparam(least.min(), most.max()) if scheme.weights.group_size == 16 else None
        scale, _ = calculate_qparams(least, most, scheme.weights, global_scale=overall)
        tensors = {"weight": weight, "weight_scale": scale} | (
            {} if overall is None else {"weight_global_scale": overall}
        )
        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        packed = compressor.compress(tensors, scheme)
        # Its `decompress` would round the weights to bfloat16.
        levels = unpack_fp4_from_uint8(packed["weight_packed"], *weight.shape, dtype=torch.float32)
        scale = compressor.decompress(packed, scheme)["weight_scale"].float()
        return packed, dequantize(levels, scale, args=scheme.weights, global_scale=overall, dtype=torch.float32)

    weights = pack_projections(original, folder, pack, **which)
    forms = {scheme.format for scheme in schemes}
    config = QuantizationConfig(
        config_groups={f"group_{i}": scheme for i, scheme in enumerate(schemes)},
        format=forms.pop() if len(forms) == 1 else "mixed-precision",
        quantization_status="compressed",
        ignore=["lm_head"],
    )
    ModelCompressor(quantization_config=config).update_config(folder)
    return weights


def mlx(original, folder, bits, overrides=None):
    import mlx.core as mx
    from mlx.utils import tree_flatten
    from mlx_lm import utils

    # It knows only the spellings of transformers 4.
    fields = json.loads((original / "config.json").read_text())
    older = {"rope_theta": fields["rope_parameters"]["rope_theta"]}
    older |= {"num_experts": fields["num_local_experts"]} if "num_local_experts" in fields else {}
    model, config = utils.load_model(original, model_config=older)
    predicate = overrides and (lambda path, _: overrides.get(path, True))
    model, config = utils.quantize_model(model, config, GROUP, bits, quant_predicate=predicate)
    utils.save_model(folder, model)
    utils.save_config(config, folder / "config.json")
    model.set_dtype(mx.float32)
    weights = {}
    for name, weight in tree_flatten(utils.dequantize_model(model).parameters()):
        weight = torch.tensor(np.array(weight))
        if "switch_mlp" in name:
            weights |= {name.replace("switch_mlp", f"experts.{i}"): each for i, each in enumerate(weight)}
        else:
            weights[name] = weight
    return weights


def _scheme(form, bits, strategy, **keys):
    return {"format": f"{form}-quantized", "weights": {"num_bits": bits, "strategy": strategy} | keys}


_FOUR_BITS = functools.partial(_scheme, "pack", 4, "group", group_size=GROUP)
_FP8 = functools.partial(_scheme, "float", 8, type="float")
_FP8_BLOCKS = {"re:.*q_proj": _FP8("tensor"), "re:.*mlp": _FP8("block", block_structure=[16, 32])}
_COMPRESSED_MIXED = {
    "re:.*q_proj": _scheme("pack", 8, "channel", symmetric=False),
    "re:.*o_proj": _scheme("pack", 8, "group", group_size=GROUP),
    "re:.*0.mlp.up_proj": _FP8("channel"),
    "re:.*down_proj": _scheme("int", 8, "channel", symmetric=False),
    "Linear": _FOUR_BITS(),
}
_NVFP4 = _scheme("nvfp4-pack", 4, "tensor_group", type="float", group_size=16, scale_dtype=torch.float8_e4m3fn)
_MXFP4 = _scheme("mxfp4-pack", 4, "group", type="float", group_size=32, scale_dtype=torch.uint8)
_AFTER_LAYER_0 = r"layers\.[1-9].*(_proj|in_proj_qkv|in_proj_z)\.weight"
_MLX_MIXED = {
    "model.layers.0.self_attn.v_proj": {"bits": 8, "group_size": 64},
    "model.layers.1.mlp.down_proj": {"bits": 8, "group_size": 32},
}
_EIGHT_BIT_VALUES = {"model.layers.0.self_attn.v_proj": {"bits": 8}}
_F16, _BF16, _with = torch.float16, torch.bfloat16, functools.partial
MAKERS = {
    "awq": (DENSE, _F16, autoawq),
    "awq-experts": (EXPERTS, _F16, autoawq),
    "gptq-4": (DENSE, _F16, _with(gptqmodel, bits=4, sym=False)),
    "gptq-4-v2": (DENSE, _F16, _with(gptqmodel, bits=4, sym=False, format="gptq_v2")),
    "gptq-4-desc-act": (DENSE, _F16, _with(gptqmodel, bits=4, desc_act=True)),
    "gptq-8": (DENSE, _F16, _with(gptqmodel, bits=8)),
    "auto-round-gptq": (DENSE, _F16, _with(auto_round, form="auto_round:auto_gptq", layer_config=_EIGHT_BIT_VALUES)),
    "auto-round-awq": (DENSE, _F16, _with(auto_round, form="auto_round:auto_awq", sym=False)),
    "modelopt-fp8": (DENSE, _BF16, modelopt),
    "compressed-4": (DENSE, _BF16, _with(compressed_tensors, groups={"Linear": _FOUR_BITS(symmetric=False)})),
    "compressed-4-experts": (EXPERTS, _BF16, _with(compressed_tensors, groups={"Linear": _FOUR_BITS()})),
    "compressed-fp8": (DENSE, _BF16, _with(compressed_tensors, groups=_FP8_BLOCKS | {"Linear": _FP8("channel")})),
    "compressed-mixed": (DENSE, _BF16, _with(compressed_tensors, groups=_COMPRESSED_MIXED)),
    "compressed-hybrid": (
        HYBRID,
        _BF16,
        _with(compressed_tensors, groups={"Linear": _FOUR_BITS()}, packs=_AFTER_LAYER_0),
    ),
    "compressed-fp4": (
        DENSE,
        _BF16,
        _with(compressed_tensors, groups={"re:.*(v|down)_proj": _MXFP4, "Linear": _NVFP4}),
    ),
    "modelopt-nvfp4": (DENSE, _BF16, _with(modelopt_fp4, recipe="NVFP4_DEFAULT_CFG")),
    "modelopt-mxfp4": (DENSE, _BF16, _with(modelopt_fp4, recipe="MXFP4_DEFAULT_CFG")),
    "mlx-4-mixed": (DENSE, _BF16, _with(mlx, bits=4, overrides=_MLX_MIXED)),
    "mlx-8": (DENSE, _BF16, _with(mlx, bits=8)),
    "mlx-4-experts": (EXPERTS, _BF16, _with(mlx, bits=4)),
}
_PACKAGES = (
    "transformers",
    "autoawq",
    "gptqmodel",
    "compressed-tensors",
    "mlx",
    "mlx-lm",
    "auto-round",
    "nvidia-modelopt",
)


@torch.no_grad()
def store(name):
    model, dtype, maker = MAKERS[name]
    with tempfile.TemporaryDirectory() as scratch:
        original, made = Path(scratch, "original"), Path(scratch, "made")
        save_original(model, dtype, original)
        made.mkdir()
        weights = {name: weight.contiguous() for name, weight in maker(original, made).items()}
        assert weights and all(weight.dtype == torch.float32 for weight in weights.values())
        (STORED / name).mkdir(parents=True, exist_ok=True)
        for file in ("config.json", "model.safetensors"):
            shutil.copyfile(made / file, STORED / name / file)

        save_file(load_file(original / "model.safetensors") | weights, original / "model.safetensors", {"format": "pt"})
        plain, report = transformers.AutoModelForCausalLM.from_pretrained(
            original, dtype=torch.float32, output_loading_info=True
        )
        assert not any(report.values()), report
        installed = (each for package in _PACKAGES for each in importlib.metadata.distributions(name=package))
        versions = ", ".join(f"{each.name} {each.version}" for each in installed)
        np.savez_compressed(STORED / name, logits=plain(torch.tensor([PROMPT])).logits[0].numpy(), versions=versions)


if __name__ == "__main__":
    for name in sys.argv[1:] or MAKERS:
        store(name)
