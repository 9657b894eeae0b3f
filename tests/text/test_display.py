import html.parser

import pytest

import qwen3_jax as qj
from tests.text import toy

pytestmark = pytest.mark.usefixtures("one_chunk_width")

HOSTILE = "<script>alert(1)</script> \"><img src=x onerror='y'> &amp;"


class Page(html.parser.HTMLParser):
    def __init__(self, result):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(result._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_all_text_stays_text(llm, tmp_path):
    chat = llm.chat(HOSTILE)
    reply = chat.send(HOSTILE, logits_fn=toy.saying(llm.tokenizer, f"<think>{HOSTILE}</think>{HOSTILE}"))
    hostile_folder = tmp_path / HOSTILE
    hostile_folder.mkdir(parents=True)
    named = qj.load(toy.write_checkpoint(hostile_folder))
    scored = llm.score("Once upon", [HOSTILE, "!"], logprobs=3)[0]
    for result, count in ((reply, 2), (chat, 4), (named, 1), (scored, 1)):
        page = Page(result)
        assert page.text.count(HOSTILE) == count
        assert page.tags <= {"div", "pre", "span", "b", "details", "summary"}
        assert page.attributes <= {"style", "title"}
