"""The mask of a training batch against that of transformers, under TRL's training templates.

Those mark what the assistant wrote. They are not ours to ship, so they are looked for beside the checkout.
"""

import pytest

import qwen3_jax as qj
from tests import smollm2
from tests.text import toy
from tests.text.tokenizer.test_training import CALL, TOOLS, turns

pytestmark = pytest.mark.live

RESULT = {"role": "tool", "content": "2"}
CONVERSATIONS = {
    "one turn": turns("Hi", "Hello"),
    "scripts": [{"role": "system", "content": "S"}, *turns("你好", "Привет 🙂 مرحبا", reasoning_content="想")],
    "two turns": turns("a", "b", "c", "\nd"),
    "thinking twice": turns("a", "b", reasoning_content="x") + turns("c", "d", reasoning_content="y"),
    "calls": [
        *turns("a", "", reasoning_content="r", tool_calls=[CALL, CALL]),
        *(RESULT, RESULT),
        turns("", "two", reasoning_content="s")[1],
    ],
}
_REWRITTEN = {"two turns", "thinking twice"}
"""Where TRL keeps a block of thinking in earlier turns, and the template for inference does not."""


@pytest.mark.parametrize(
    ("name", "other_text"),
    [
        ("qwen3", _REWRITTEN),
        ("qwen3_5_think", _REWRITTEN),
        ("qwen3_5_nothink", _REWRITTEN),
        ("qwen3_6", _REWRITTEN),
        ("qwen3_8", set()),
        ("qwen3_instruct_2507", set()),
        ("qwen3_coder", set()),
        ("smollm2", set()),
    ],
)
def test_the_mask_is_trls_wherever_the_text_is(name, other_text, tmp_path):
    transformers = pytest.importorskip("transformers")
    if not (templates := toy.qwen3_tokenizer_folder().parent / "trl").is_dir():
        pytest.skip("needs TRL's chat templates in ../shared/data/trl")
    folder = smollm2.folder() if name == "smollm2" else toy.qwen3_tokenizer_folder()
    (tmp_path / "chat_template.jinja").write_bytes((templates / f"{name}.jinja").read_bytes())
    ours, theirs = qj.Tokenizer(folder, tmp_path), transformers.AutoTokenizer.from_pretrained(folder)
    theirs.chat_template = (templates / f"{name}_training.jinja").read_text(encoding="utf-8")

    differing = set()
    for case, messages in CONVERSATIONS.items():
        if (tools := TOOLS if case == "calls" else None) and name == "smollm2":  # It knows none.
            continue
        want = theirs.apply_chat_template(messages, tools=tools, return_assistant_tokens_mask=True, return_dict=True)
        (tokens,), (length,), (mask,) = ours.batch([messages], tools=tools)
        if tokens[:length].tolist() == want["input_ids"]:
            assert mask[:length].tolist() == want["assistant_masks"], case
        else:
            differing.add(case)
    assert differing == other_text
