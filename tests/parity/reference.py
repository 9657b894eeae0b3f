"""What transformers gives, in float32. To write `stored/` again: `python -m tests.parity.reference`."""

import copy
import shutil

import numpy as np
import torch
import transformers

from tests.parity import cases


def save_small_model(name, folder):
    """Every parameter is random, norm gains and biases too, so that none can be dropped or swapped unnoticed."""
    model_type, fields = cases.SMALL_MODELS[name]
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(fields))
    model = transformers.AutoModelForCausalLM.from_config(config)
    random = np.random.default_rng(0)
    for path, param in model.named_parameters():
        noise = random.standard_normal(param.shape)
        value = 1 + 0.3 * noise if "norm" in path else 0.3 * noise if "bias" in path else 0.25 * noise
        param.data = torch.tensor(value, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="30KB" if "untied" in name else "1GB")


def load(source):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


@torch.no_grad()
def outputs(source, rows):
    """The logits at each row's positions, one row after another, and each row's greedy tokens."""
    model = load(source)
    logits = np.concatenate([model(torch.tensor([row])).logits[0].numpy() for row in rows])
    width = max(map(len, rows))
    ids = torch.tensor([[0] * (width - len(row)) + row for row in rows])
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows])
    # With no end token, every row runs to the limit.
    model.generation_config = transformers.GenerationConfig(max_new_tokens=cases.NEW_TOKENS, pad_token_id=0)
    model.config.eos_token_id = None
    return {"logits": logits, "greedy": model.generate(ids, attention_mask=mask)[:, width:].numpy()}


def smollm2_outputs():
    tokenizer = transformers.AutoTokenizer.from_pretrained(cases.SMOLLM2)
    rows = [
        tokenizer(prompt).input_ids
        if isinstance(prompt, str)
        else tokenizer.apply_chat_template(prompt, add_generation_prompt=True).input_ids
        for prompt in cases.PROMPTS
    ]
    tokens, lengths = cases.padded(rows)
    return {"tokens": tokens, "lengths": lengths} | outputs(cases.SMOLLM2, rows)


def main():
    shutil.rmtree(cases.STORED, ignore_errors=True)
    version = {"transformers_version": transformers.__version__}
    for name in cases.SMALL_MODELS:
        save_small_model(name, cases.STORED / name)
        np.savez_compressed(cases.STORED / name, **outputs(cases.STORED / name, cases.SMALL_PROMPTS), **version)
    found = smollm2_outputs()
    found["logits"] = found["logits"][:, :: cases.STORED_ID_STRIDE]
    np.savez_compressed(cases.STORED / "smollm2", **found, **version)


if __name__ == "__main__":
    main()
