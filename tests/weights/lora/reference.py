"""What PEFT gives, in float32. To write `stored/` again: `python -m tests.weights.lora.reference`."""

import shutil

import numpy as np
import peft
import torch
import transformers

from tests.model.parity.cases import STORED as BASES
from tests.model.parity.reference import _auto_class, load
from tests.weights.lora import cases


def save_adapter(folder, base, options, rows=None, **saving):
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(BASES / base)
    model = _auto_class(config).from_pretrained(BASES / base, dtype=torch.float32)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=3, lora_dropout=0.1, **options)).eval()
    model.peft_config["default"].base_model_name_or_path = None
    model.base_model.model.name_or_path = None
    random = np.random.default_rng(0)
    for param in model.parameters():
        if param.requires_grad:
            param.data += torch.tensor(0.2 * random.standard_normal(param.shape)).float()
    model.save_pretrained(folder, **saving)
    (folder / "README.md").unlink()
    return model


def outputs(model):
    """The logits, and under each tensor's name in the file the gradient of the mean loss."""
    tokens = torch.tensor(cases.TOKENS)
    out = model(tokens, labels=tokens)
    out.loss.backward()
    gradients = {name: param if param.grad is None else param.grad for name, param in model.named_parameters()}
    named = peft.get_peft_model_state_dict(model, gradients)
    return {"logits": out.logits.detach().numpy()} | {name: each.numpy() for name, each in named.items()}


@torch.no_grad()
def logits_with(base, adapter, rows=None, tokens=cases.TOKENS):
    model = load(base)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    return peft.PeftModel.from_pretrained(model, adapter)(torch.tensor(tokens)).logits.numpy()


def main():
    shutil.rmtree(cases.STORED, ignore_errors=True)
    for name, case in cases.ADAPTERS.items():
        np.savez_compressed(cases.STORED / name, **outputs(save_adapter(cases.STORED / name, *case)))
    store_vocabulary_adapters()


def store_vocabulary_adapters():
    for name, (base, options, saving) in cases.VOCABULARY_ADAPTERS.items():
        save_adapter(folder := cases.STORED / name, base, options, **saving)
        np.savez_compressed(folder, logits=logits_with(BASES / base, folder, saving.get("rows"), cases.last_ids(name)))


if __name__ == "__main__":
    main()
