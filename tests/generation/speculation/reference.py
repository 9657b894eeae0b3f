"""Stores tiny random drafts, and the logits that their makers' code gives over several greedy rounds.

python -m tests.generation.speculation.reference [CASE ...]

It needs the `reference` extra, `pip install --no-deps dflash==0.1.0`, and on the path checkouts of deepseek-ai/DeepSpec
(afdfa7c) and sgl-project/SpecForge (a6b6b02). The targets are checkpoints of tests/model/parity.
"""

import importlib
import importlib.util
import sys
import types
from pathlib import Path

import numpy as np

STORED = Path(__file__).parent / "stored"
TARGET = Path(__file__).parents[2] / "model/parity/stored/qwen3-untied-yarn"
BLOCK = 6
POSITIONS = (11, 12, 18, 21, 22)
"""Of the newest token in each round. So the rounds before them gave 1, 6, 3 and 1 tokens."""

_MARKOV = {"markov_rank": 8, "markov_head_type": "vanilla", "mask_token_id": 5, "target_layer_ids": [0]}
_DSPARK = _MARKOV | {"enable_confidence_head": True, "confidence_head_with_markov": True}
_DFLASH2 = {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": 4, "selector_top_k": 5}
BLOCKS = {
    "plain": {"block_size": BLOCK, "dflash_config": {"mask_token_id": 7, "target_layer_ids": [0, 1]}},
    "sliding": {
        "attention_bias": True,
        "layer_types": ["sliding_attention", "full_attention"],
        "use_sliding_window": True,
        "sliding_window": 4,
        "dflash_config": {
            "block_size": BLOCK,
            "mask_token_id": 3,
            "target_layer_ids": [0],
            "input_embedding_scale": 2.0,
            "output_multiplier": 0.5,
            "final_logit_softcapping": 3.0,
        },
    },
    "dspark-deepseek": {"block_size": BLOCK, "num_anchors": 4, **_DSPARK},
    "dspark-specforge": {"block_size": BLOCK, "dflash_config": _DSPARK | {"projector_type": "dspark"}},
    "dflash2": {"block_size": BLOCK, "dflash_config": _DFLASH2 | {"mask_token_id": 7, "target_layer_ids": [0, 1]}},
}
MAKERS = {
    "plain": ("dflash.model", "DFlashDraftModel"),
    "sliding": ("dflash.model", "DFlashDraftModel"),
    "dspark-deepseek": ("deepspec.modeling.dspark.qwen3.modeling", "Qwen3DSparkModel"),
    "dspark-specforge": ("specforge.modeling.draft.dspark", "DSparkDraftModel"),
    "dflash2": ("dflash.model", "DFlash2DraftModel"),
}
HEADS = {"mtp": "qwen3_5", "mtp-experts": "qwen3_5_moe"}
"""With their targets."""
MTP_DRAFTED = 3


def store_block(name):
    import torch
    import transformers
    from dflash.model import extract_context_feature
    from safetensors.torch import load_file, save_file

    target = transformers.AutoModelForCausalLM.from_pretrained(TARGET, dtype=torch.float32)
    shared = {key: getattr(target.config, key) for key in ("vocab_size", "hidden_size")}
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    depth = target.config.num_hidden_layers
    config = transformers.Qwen3Config(**shared, **sizes, intermediate_size=24, num_target_layers=depth, **BLOCKS[name])
    module, class_name = MAKERS[name]
    draft = randomized(getattr(imported(module), class_name)(config))
    if name == "dspark-deepseek":
        draft.initialize_embeddings_and_head(embed_tokens=target.model.embed_tokens, lm_head=target.lm_head)

    tokens = torch.randint(config.vocab_size, (1, POSITIONS[-1] + 1))
    features = extract_context_feature(target(tokens, output_hidden_states=True).hidden_states, draft.target_layer_ids)
    cache, read, logits = transformers.DynamicCache(), 0, []
    for position in POSITIONS:
        block = torch.tensor([[tokens[0, position], *[draft.mask_token_id] * (BLOCK - 1)]])
        scale = BLOCKS[name].get("dflash_config", {}).get("input_embedding_scale", 1)
        inputs = {
            "noise_embedding": target.model.embed_tokens(block) * scale,
            "position_ids": torch.arange(read, position + BLOCK)[None],
            "past_key_values": cache,
            "use_cache": True,
        }
        if name == "dspark-deepseek":
            hidden = draft._forward_backbone(target_hidden_states=features[:, read:position], is_causal=False, **inputs)
        else:
            hidden = draft(target_hidden=features[:, read:position], **inputs)
        cache.crop(-BLOCK)
        read = position
        logits.append(block_logits(name, draft, target, hidden, block[:, 0])[0])

    draft.bfloat16().save_pretrained(STORED / name)
    if name == "dflash2":  # As they are published, which the package's `from_pretrained` undoes.
        tensors = load_file(file := STORED / name / "model.safetensors")
        save_file({key.replace("codebook.weight", "codebook"): value for key, value in tensors.items()}, file)
    np.savez(STORED / f"{name}.npz", tokens=tokens.numpy(), logits=np.stack(logits))


def block_logits(name, draft, target, hidden, anchor):
    """Those from which each token of the block is chosen, after the greedy ones before it."""
    import torch

    if name == "dspark-deepseek":
        return draft.sample_draft_tokens(draft.compute_logits(hidden), first_prev_token_ids=anchor)[1]
    if name == "dspark-specforge":  # With every slot, as SpecForge trains it.
        options = {"first_prev_token_ids": anchor, "hidden_states": hidden}
        return draft.markov_head.sample_block_tokens(target.lm_head(hidden), **options)[1]
    logits = draft.compute_logits(hidden[:, 1:], target.lm_head)
    if name != "dflash2":
        return logits
    # The selector gives its scores to nothing but its sampler.
    module, scores = sys.modules["dflash.model"], []
    module._sampling_probs = lambda given, _: scores.append(given) or given
    module._sample_probs = lambda given: given.argmax(-1)
    _, candidates, _ = draft.propose(hidden[:, 1:], anchor, target.lm_head, temperature=1.0)
    return torch.full_like(logits, -torch.inf).scatter(-1, candidates, torch.cat(scores, dim=1))


def store_mtp(name):
    """transformers has no such head. But its text model with one layer is that layer and the norm after it."""
    import torch
    import transformers
    from safetensors.torch import save_file

    target = transformers.AutoModelForImageTextToText.from_pretrained(TARGET.parent / HEADS[name], dtype=torch.float32)
    text, size = target.model.language_model, target.config.text_config.hidden_size
    one_layer = text.config.to_dict() | {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    head = type(text)(type(text.config)(**one_layer))
    del head.embed_tokens
    head.fc = torch.nn.Linear(2 * size, size, bias=False)
    head.pre_fc_norm_embedding, head.pre_fc_norm_hidden = (type(text.norm)(size, text.norm.eps) for _ in range(2))
    randomized(head, gain=0)

    tokens, logits = torch.randint(text.config.vocab_size, (1, POSITIONS[-1] + 1)), []
    for position in POSITIONS:
        hidden, following = text(tokens[:, :position]).last_hidden_state, tokens[:, 1 : position + 1]
        for _ in range(MTP_DRAFTED):
            parts = head.pre_fc_norm_embedding(text.embed_tokens(following)), head.pre_fc_norm_hidden(hidden)
            last = head(inputs_embeds=head.fc(torch.cat(parts, -1)), use_cache=False).last_hidden_state[:, -1:]
            logits.append(target.lm_head(last))
            hidden, following = torch.cat([hidden, last], 1), torch.cat([following, logits[-1].argmax(-1)], 1)
    tensors = {f"mtp.{key}": value.bfloat16() for key, value in head.state_dict().items()}
    save_file(tensors, STORED / f"{name}.safetensors")
    by_round = np.stack(logits).reshape(len(POSITIONS), MTP_DRAFTED, -1)
    np.savez(STORED / f"{name}.npz", tokens=tokens.numpy(), logits=by_round)


def randomized(module, gain=1):
    import torch

    for path, weight in module.eval().requires_grad_(False).named_parameters():
        noise = torch.randn_like(weight) * weight.shape[-1] ** -0.5
        weight.copy_((noise + gain * ("norm" in path)).bfloat16())
    return module


def imported(module):
    """Without the `__init__.py` of its packages, which import trainers and servers."""
    parts = module.split(".")
    root = Path(importlib.util.find_spec(parts[0]).submodule_search_locations[0]) if parts[0] != "dflash" else None
    for depth in range(1, len(parts) if root else 0):
        package = sys.modules[".".join(parts[:depth])] = types.ModuleType(".".join(parts[:depth]))
        package.__path__ = [str(root.joinpath(*parts[1:depth]))]
    return importlib.import_module(module)


if __name__ == "__main__":
    import torch

    for case in sys.argv[1:] or [*BLOCKS, *HEADS]:
        torch.manual_seed(0)
        with torch.no_grad():
            (store_mtp if case in HEADS else store_block)(case)
