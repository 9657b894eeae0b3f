"""`qwen3-jax batch`, in this process."""

import json
import sys

import numpy as np
import pytest
import safetensors.numpy

import qwen3_jax as qj
from qwen3_jax.batch.input import InputFile
from qwen3_jax.batch.output import OutputFile, opened_output
from qwen3_jax.text.running import as_completed
from tests.serve.support import CHAT, EMBED, QUESTION, TEXT, running
from tests.text import toy

FLAGS = "--max-new-tokens", 4, "--temperature", 1, "--seed", 5
PROMPTS = [{"custom_id": f"p{index}", "prompt": f"Text {index % 4}"} for index in range(9)]


class Job:
    def __init__(self, run, folder):
        self._run, self.input, self.output = run, folder / "in.jsonl", folder / "out.jsonl"

    def write(self, lines):
        spelled = (line if isinstance(line, bytes) else json.dumps(line).encode() for line in lines)
        self.input.write_bytes(b"".join(line + b"\n" for line in spelled))
        return self

    def run(self, *flags, status=0):
        return self._run("batch", self.input, self.output, *flags, status=status).err

    def results(self):
        lines = list(map(json.loads, self.output.read_bytes().splitlines()))
        by_number = {line["line"]: line for line in lines}
        assert len(by_number) == len(lines)
        return by_number

    def texts(self):
        answered = (line for line in self.results().values() if line["response"])
        return {line["custom_id"]: line["response"]["body"]["choices"][0]["text"] for line in answered}


@pytest.fixture
def job(run, tmp_path, monkeypatch):
    monkeypatch.setattr(as_completed, "_READ_AHEAD", 2)
    return Job(run, tmp_path)


@pytest.fixture(scope="module")
def server(folder):
    with running(qj.load(folder, dtype="float32")) as server:
        yield server


def test_a_line_in_openais_format_gets_the_servers_response(server, job):
    requests = [
        (CHAT, {"messages": QUESTION, "max_tokens": 5, "seed": 1, "n": 3, "logprobs": True, "top_logprobs": 2}),
        (TEXT, {"prompt": ["A", "Be"], "seed": 2, "logprobs": 1, "stop": "e", "model": "org/model"}),
        (EMBED, {"input": ["A", "B"], "dimensions": 4}),
        (EMBED, {"input": "Cd"}),
        (TEXT, {"prompt": "A", "temperature": 7}),
    ]
    job.write({"custom_id": url + str(body), "method": "POST", "url": url, "body": body} for url, body in requests)
    job.run("--name", "org/model")

    def comparable(body):
        return json.loads(
            json.dumps(body | {"id": 0, "created": 0}), parse_float=lambda x: pytest.approx(float(x), 1e-3)
        )

    *answers, (_, refusal) = [server.ask(url, body) for url, body in requests]
    results = job.results()
    for number, (status, want) in enumerate(answers, 1):
        got = results[number]["response"]
        for body in (want, got["body"]):
            body["usage"].pop("prompt_tokens_details", None)
        assert (got["status_code"], got["body"] | {"id": 0, "created": 0}) == (status, comparable(want))
    assert results[5]["error"] == refusal["error"] | {"message": f"Line 5: {refusal['error']['message']}"}


def test_a_short_line_has_its_own_options_or_the_flags_or_the_checkpoints(job, llm):
    job.write([{"id": 7, "prompt": "A", "label": 1}, {"messages": QUESTION, "max_tokens": 2, "prompt": None}])
    job.run("--max-new-tokens", 20)
    text, chat = (job.results()[number] for number in (1, 2))
    assert (text["custom_id"], chat["custom_id"]) == (7, None)
    assert text["response"]["body"]["choices"][0]["text"] == llm.generate("A", max_new_tokens=20).text
    assert chat["response"]["body"]["choices"][0]["message"]["content"] == llm.reply(QUESTION, max_new_tokens=2).text


BAD = [
    (b'{"prompt": "A"', "not valid JSON"),
    (b'{"prompt": "caf\xe9"}', "not UTF-8"),
    (b"[" * 100_000, "not valid JSON"),
    (["A"], "one JSON object"),
    ({"question": "A"}, "needs a prompt"),
    ({"prompt": ""}, "empty"),
    ({"prompt": "\ud800"}, "not a character"),
    ({"prompt": "A" * 5000}, "too long"),
    ({"prompt": "A", "temprature": 1}, "Did you mean temperature"),
    ({"prompt": "A", "stream": True}, "stream"),
    ({"prompt": "A", "echo": True}, "echo"),
    ({"prompt": "A", "model": "gpt"}, "--name"),
    ({"prompt": "A", "custom_id": "p0"}, "that of line 1 "),
    ({"prompt": "A", "custom_id": []}, "custom_id must be"),
    ({"messages": [{"role": "user"}]}, "content"),
    ({"url": "/v1/moderations", "body": {}}, "url must be"),
    ({"url": TEXT, "method": "GET", "body": {"prompt": "A"}}, "POST"),
    ({"url": EMBED, "body": {"input": "A", "dimensions": 999}}, "dimensions"),
]


def test_a_bad_line_gives_an_error_with_its_number_and_may_be_mended(job):
    lines = [PROMPTS[0], b"", *(line for line, _ in BAD), PROMPTS[1]]
    said = job.write(lines).run(*FLAGS)
    assert f"2 answered now, 0 before, and {len(BAD)} failed" in said and "warning: Line 3: " in said
    for number, (_, words) in enumerate(BAD, 3):
        message = job.results()[number]["error"]["message"]
        assert message.startswith(f"Line {number}: ") and words in message

    lines[2] = PROMPTS[2]
    assert f"2 answered now, 2 before, and {len(BAD) - 1} failed" in job.write([*lines, PROMPTS[3]]).run(*FLAGS)
    assert sorted(job.texts()) == ["p0", "p1", "p2", "p3"] and len(job.results()) == len(BAD) + 3


def test_after_any_cut_a_run_adds_what_an_unbroken_one_has(job):
    job.write(PROMPTS).run(*FLAGS)
    want, whole = job.texts(), job.output.read_bytes()
    assert len(set(want.values())) > 4, "equal prompts get other samples"
    end = whole.index(b"\n", len(whole) // 2)
    for left in (whole[:3], whole[:end], whole[: end + 40], whole[: end + 1] + bytes(99), whole):
        job.output.write_bytes(left)
        job.run(*FLAGS)
        assert job.texts() == want
        assert job.output.read_bytes().startswith(left[: left.rfind(b"\n") + 1])
    assert sorted(path.name for path in job.input.parent.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_each_answer_is_on_disk_before_the_next_and_ctrl_c_keeps_it(job, monkeypatch):
    append = OutputFile.append

    def interrupted(output, line):
        if job.output.read_bytes().count(b"\n") == 3:
            raise KeyboardInterrupt
        append(output, line)

    with monkeypatch.context() as patch:
        patch.setattr(OutputFile, "append", interrupted)
        job.write(PROMPTS).run(*FLAGS, status=130)
    assert "6 answered now, 3 before" in job.run(*FLAGS)


def test_an_output_of_anything_else_is_refused_and_left_alone(job, tmp_path_factory):
    job.write([*PROMPTS[:2], b"bad"]).run(*FLAGS)
    other = toy.write_checkpoint(tmp_path_factory.mktemp("other"))
    assert "0 answered now, 2 before" in job.run(*FLAGS, "--model", other), "the folder's name is of no account"
    before, weights = job.output.read_bytes(), safetensors.numpy.load_file(other / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][3, 3] += np.float32(0.5)
    safetensors.numpy.save_file(weights, other / "model.safetensors")
    for flags in ([*FLAGS, "--model", other], [*FLAGS, "--window", 64], FLAGS[:-2]):
        assert "another model" in job.run(*flags, status=1)
    for lines in (PROMPTS[1:], PROMPTS[:1]):
        assert "another input" in job.write(lines).run(*FLAGS, status=1)
    assert job.output.read_bytes() == before

    for text in (b"Notes", job.input.read_bytes(), b'{"id": "batch_req_1", "response": null}\n'):
        job.output.write_bytes(text)
        assert "not written by this command" in job.run("--model", "nowhere", status=1)
        assert job.output.read_bytes() == text


@pytest.mark.parametrize(
    ("name", "text"),
    [("chat_template.jinja", "{{ messages[0].content }}"), ("generation_config.json", '{"suppress_tokens": [5]}')],
)
def test_so_are_answers_from_before_a_change_to_the_checkpoints_other_files(job, tmp_path_factory, name, text):
    other = toy.write_checkpoint(tmp_path_factory.mktemp("other"))
    job.write(PROMPTS[:1]).run(*FLAGS, "--model", other)
    assert "another model" in job.run(*FLAGS, "--model", other, "--kv-dtype", "int8", status=1)
    (other / name).write_text(text)
    assert "another model" in job.run(*FLAGS, "--model", other, status=1)


def test_an_id_stays_with_the_line_that_was_answered(job):
    job.write([b'{"custom_id": "p0", ', PROMPTS[0]]).run(*FLAGS)
    assert "that of line 2 " in job.write([PROMPTS[0], PROMPTS[0]]).run(*FLAGS)
    assert [bool(job.results()[number]["response"]) for number in (1, 2)] == [False, True]


def test_an_input_that_is_cut_short_meanwhile_is_no_success(job):
    requests = InputFile(job.write(PROMPTS).input)
    job.write(PROMPTS[:3])
    with pytest.raises(qj.Qwen3Error, match=r"Line 4 of .* has changed"):
        list(requests.lines(skipping=np.zeros(len(requests.digests), bool)))


def test_lines_of_different_kinds_neither_fail_nor_part_each_others_batches(job, monkeypatch):
    monkeypatch.setattr(as_completed, "_READ_AHEAD", 8)
    start, started = as_completed.ReadAhead._start, []
    monkeypatch.setattr(
        as_completed.ReadAhead, "_start", lambda self, new: started.append(len(new)) or start(self, new)
    )
    embedding = {"url": EMBED, "body": {"input": "A"}}
    job.write([PROMPTS[0], embedding, {"messages": QUESTION}, embedding, PROMPTS[1]])
    assert "5 answered now" in job.run(*FLAGS, "--no-thinking")
    assert started[0] == 3


def test_what_would_fail_every_line_fails_the_command(job):
    assert "Cannot read" in job.run(status=1)
    assert "is empty" in job.write([b" "]).run(status=1)
    assert "Line 1: It is not valid JSON" in job.write([b"prompt,label", b"A,1"]).run(status=1)
    assert "top_p" in job.write(PROMPTS).run("--top-p", 2, status=1)
    with opened_output(job.output, InputFile(job.input)):
        assert "Another job" in job.run(status=1)
    assert not job.output.exists()
    assert "1 failed. Line 1: " in job.write([{"prompt": ""}]).run(status=1)


def test_windows_line_ends_and_a_byte_order_mark_change_nothing(job):
    job.write(PROMPTS[:2]).run(*FLAGS)
    job.input.write_bytes(b"\xef\xbb\xbf" + job.input.read_bytes().replace(b"\n", b"\r\n").rstrip())
    assert "0 answered now, 2 before, and 0 failed" in job.run(*FLAGS)


def test_ray_is_an_extra(job, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "qwen3_jax.batch.cluster", raising=False)
    assert "'.[ray]'" in job.write(PROMPTS).run("--ray", "127.0.0.1:1", status=1)
