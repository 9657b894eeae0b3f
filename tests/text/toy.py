"""A toy checkpoint's text files: one token for each byte, a few merges, and Qwen3's kind of added tokens."""

import json
from pathlib import Path

import pytest
from tokenizers import pre_tokenizers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
PLAIN = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
# The last one is a space and the first byte of a Chinese character.
MERGES = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("E", "N"), ("Ċ", "Ċ"), ("Ġ", "ä")]
TOKENS = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
END = len(TOKENS) + SPECIAL.index("<|im_end|>")
VOCAB_SIZE = len(TOKENS) + len(SPECIAL) + len(PLAIN)

# Like Qwen3's, it forgets thinking from before the last question.
TEMPLATE = """\
{% if tools %}<|im_start|>tools
{{ tools | tojson }}<|im_end|>
{% endif %}
{% for message in messages %}
<|im_start|>{{ message.role }}
{% if message.reasoning_content and "user" not in messages[loop.index:] | map(attribute="role") %}
<think>{{ message.reasoning_content }}</think>
{% endif %}
{{ message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}
{% endif %}"""


def write_tokenizer(folder, **config):
    added = {
        len(TOKENS) + index: {"content": token, "special": token in SPECIAL, "normalized": False}
        for index, token in enumerate(SPECIAL + PLAIN)
    }
    defaults = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|im_end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added} | defaults | config))
    (folder / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(TOKENS)}))
    merges = "".join(f"{left} {right}\n" for left, right in MERGES)
    (folder / "merges.txt").write_text("#version: 0.2\n" + merges, encoding="utf-8")
    return folder


def qwen3_tokenizer_folder():
    """Qwen3's own tokenizer files are not ours to ship, so they are looked for beside the checkout."""
    folder = Path(__file__).parents[3] / "shared/data/tokenizer"
    if not folder.is_dir():
        pytest.skip("needs Qwen3's tokenizer in ../shared/data/tokenizer")
    return folder
