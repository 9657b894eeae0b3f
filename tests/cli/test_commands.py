import inspect
import io
import json
import math
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import qwen3_jax as qj
from qwen3_jax import public
from qwen3_jax.cli import main
from qwen3_jax.cli.convert import convert
from qwen3_jax.cli.generate import generate
from qwen3_jax.cli.info import info
from tests.text import toy


def test_generate_streams_the_answer_to_stdout_and_the_speed_to_stderr(run, llm):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    expected = llm.generate(messages, max_new_tokens=9, enable_thinking=False, temperature=2, seed=3)
    flags = ["--max-new-tokens", 9, "--no-thinking", "--temperature", 2, "--seed", 3]
    output = run("generate", "Hi", "--system", "Be brief.", *flags)
    assert output.out == expected.text + "\n"
    assert "tokens/s" in output.err


@pytest.mark.parametrize("saved", ["é\nb".encode(), "é\r\nb\r\n".encode("utf-8-sig")])
def test_a_raw_prompt_from_a_file_as_json(run, llm, saved):
    expected = llm.generate("é\nb", max_new_tokens=5)
    printed = json.loads(run("generate", "-", "--raw", "--json", "--max-new-tokens", 5, stdin=saved).out)
    for name in ("text", "tokens", "finish_reason", "prompt_tokens"):
        assert printed[name] == getattr(expected, name)


@pytest.mark.parametrize(
    ("arguments", "stdin", "complaint"),
    [
        (["generate", ""], b"", "empty"),
        (["generate", "-"], "Hi".encode("utf-16"), "UTF-8"),
        (["generate", "-"], "Hi".encode("utf-16-le"), "UTF-8"),
        (["generate", "Hi", "--top-p", 2], b"", "top_p"),
        (["generate", "Hi", "--max-new-tokens", 5000], b"", "4096"),
        (["generate", "Hi", "--raw", "--system", "a"], b"", "--raw"),
        (["generate", "Hi", "--rope-scaling", "yarn"], b"", "JSON"),
        (["generate", "Hi", "--tensor-parallel", 999], b"", "--tensor-parallel: a mesh can have from 1 to"),
        (["generate", "Hi", "--draft", ""], b"", "draft must be"),
        (["generate"], None, "no standard input"),
        (["chat"], None, "no standard input"),
        (["chat", "--system", "\udce9"], b"", "UTF-8"),
        (["chat", "--resume", "~no-such-user/a.chat"], b"", "a.chat"),
        (["perplexity", "~no-such-user/a.txt"], b"", "a.txt"),
        (["bench", "--batch", 10**12], b"", "--batch"),
        (["chat", "--resume", "absent.chat"], b"", "absent.chat"),
        (["perplexity", "absent.txt"], b"", "absent.txt"),
        (["perplexity", "-"], b"a", "longer text"),
        (["perplexity", "-", "--context", 5000], b"abc", "4096"),
        (["bench", "--prompt-tokens", 5000], b"", "4096"),
    ],
)
def test_mistakes_are_refused_before_the_weights_are_read(run, tmp_path, arguments, stdin, complaint):
    (toy.write_checkpoint(tmp_path) / "model.safetensors").unlink()
    output = run(*arguments, "--model", tmp_path, stdin=stdin, status=1)
    assert output.out == ""
    assert output.err.startswith("error: ") and complaint in output.err


def test_the_package_run_as_a_module_prints_no_traceback(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["qwen3_jax", "generate", "Hi", "--model", str(tmp_path / "absent")])
    with pytest.raises(SystemExit) as exit:
        runpy.run_module("qwen3_jax", run_name="__main__")
    assert exit.value.code == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: there is no folder")


def test_stdout_is_utf_8_whatever_the_locale(run, llm, monkeypatch):
    expected = llm.generate("é\nb", max_new_tokens=5).text
    assert not expected.isascii()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), encoding="ascii", newline="\n"))
        run("generate", "é\nb", "--raw", "--max-new-tokens", 5)
        assert written.getvalue() == f"{expected}\n".encode()


def test_chat_undoes_saves_and_resumes(run, llm, tmp_path):
    path, chat = tmp_path / "a b.chat", llm.chat(max_new_tokens=5)
    first, dropped = chat.send("Hi").text, chat.fork().send("Oops").text
    second = chat.send("More", enable_thinking=False).text
    script = f"Hi\r\n\nOops\n/undo\n/sve x\n/?\n/nothink\n/save {path}\n/exit\nNot read\n"
    assert run("chat", "--max-new-tokens", 5, stdin=script.encode()).out == f"{first}\n{dropped}\n"
    resumed = run("chat", "--resume", path, stdin=b"More\n/bye\nNot read\n")
    assert resumed.out == f"{second}\n"
    assert "cached" in resumed.err


def test_perplexity_is_the_mean_score_of_its_segments(run, llm):
    def measured(*flags):
        return json.loads(run("perplexity", "-", "--json", *flags, stdin=b"abcdefg").out)

    segments = llm.score("a", ["bcd"]) + llm.score("d", ["efg"])
    assert measured("--context", 4)["loss"] == pytest.approx(-sum(each.logprob for each in segments) / 6, rel=1e-5)
    whole = measured()
    assert whole["tokens"] == 6
    assert whole["perplexity"] == pytest.approx(llm.score("a", ["bcdefg"])[0].perplexity, rel=1e-4)
    windowed = measured("--window", 2, "--keep-first", 0)
    assert not math.isclose(windowed["perplexity"], whole["perplexity"], rel_tol=1e-2)


def test_bench_reports_the_median_of_the_runs_after_the_first(run, monkeypatch):
    # Each run reads the clock at its start, at its first token and at its end.
    clock = iter([0, 10.5, 20, 30, 30.4, 32.5, 40, 40.5, 40.9, 50, 51, 51.7])
    monkeypatch.setattr("qwen3_jax.cli.bench_steps.time", SimpleNamespace(perf_counter=clock.__next__))
    figures = json.loads(run("bench", "--prompt-tokens", 8, "--new-tokens", 8, "--json").out)
    expected = {
        "compile_seconds": 10,
        "first_token_ms": 500,
        "prefill_tokens_per_second": 16,
        "decode_ms_per_step": 100,
        "decode_tokens_per_second": 10,
    }
    assert {name: figures[name] for name in expected} == pytest.approx(expected)


def test_each_keyword_of_load_and_convert_is_a_flag():
    flags = inspect.signature(info).parameters
    assert inspect.signature(qj.load).parameters.keys() - flags == {"source", "mesh"}  # --model, --tensor-parallel
    assert inspect.signature(qj.convert).parameters.keys() - inspect.signature(convert).parameters == {"destination"}


def test_each_field_of_sampling_is_a_flag():
    assert vars(qj.Sampling()).keys() <= inspect.signature(generate).parameters.keys()


_WITHOUT_JAX = """
import sys
from qwen3_jax.cli import app, main

commands = [command.callback.__name__ for command in app.registered_commands]
for line in ["--help", "--version", "nonsense", "generate --top-k many", "convert a", *map("{} -h".format, commands)]:
    try:
        main(line.split())
    except SystemExit as ending:
        assert ending.code == (0 if line.endswith(("-h", "--help", "--version")) else 2), line
assert not sys.modules.keys() & {"jax", "numpy"}
"""


def test_help_and_usage_errors_do_not_wait_for_jax():
    subprocess.run([sys.executable, "-c", _WITHOUT_JAX], cwd=Path(__file__).parents[2], check=True)


def test_the_package_has_each_name_that_it_lists_and_no_other():
    assert {name for name in vars(public) if not name.startswith("_")} == set(qj.__all__) <= set(dir(qj))
    assert qj.load is public.load and not hasattr(qj, "lode")


def test_bars_show_in_a_terminal_unless_they_are_turned_off(run, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    arguments = "generate", "é\nb", "--raw", "--max-new-tokens", 5
    assert "Loading weights" in run(*arguments).err
    assert "Loading weights" not in run(*arguments, "--no-progress").err


def test_info_knows_what_an_adapter_does_to_the_back_end(run, llm, tmp_path, monkeypatch):
    monkeypatch.setattr("qwen3_jax.backends.choose.why_no_kernels", lambda model: None)
    adapter = qj.save_lora(qj.init_lora(llm.model), tmp_path / "adapter")
    facts = json.loads(run("info", "--json", "--adapter", adapter, "--draft", "lookup").out)
    assert (facts["adapter"], facts["draft"]) == (f"{adapter}, merged into the weights", "lookup")
    assert "adapter" not in facts["back end"]

    arguments = "info", "--json", "--adapter", adapter, "--quantize", "int8"
    facts = json.loads(run(*arguments).out)
    assert facts["adapter"] == f"{adapter}, beside the quantized weights"
    assert "adapter that is not merged" in facts["back end"]
    assert "adapter that is not merged" in run(*arguments, "--backend", "megakernel", status=1).err


def test_info_needs_no_weights_for_a_named_size(run):
    printed = run("info", "--model", "qwen3-32b", "--backend", "xla").out
    assert "32,762,123,264" in printed
    assert "back end      xla" in printed
    assert "should be a dict" in run("info", "--model", "qwen3-32b", "--rope-scaling", "[]", status=1).err


@pytest.mark.parametrize(
    ("arguments", "flag"),
    [
        ("generate --adapter a --adapter b Hi", "--adapter"),
        ("serve --adapter a --adapter=b", "--adapter"),
        ("convert a b --to orbax --to safetensors", "--to"),
        ("info -m a --model b", "--model"),
    ],
)
def test_a_flag_that_takes_one_value_is_not_given_twice(capsys, arguments, flag):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert f"{flag} takes one value, but is given 2 times" in capsys.readouterr().err


def test_generation_config_replaces_the_checkpoints_keys(run):
    printed = run("info", "--json", "--generation-config", '{"do_sample": true, "temperature": 0.25}').out
    assert json.loads(printed)["sampling"] == "temperature=0.25"
