"""`json_schema`, `regex` and `choices`."""

import json
import re
from typing import Literal

import numpy as np
import pydantic
import pytest

import qwen3_jax as qj
from tests.text import toy
from tests.text.grammar.support import QUESTION, accepts, leaning

CHAIN = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(2500)} | {"2500": {}}
NO_THINKING = {"enable_thinking": False}


class Place(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=5)
    kind: Literal["town", "村"]


class Trip(pydantic.BaseModel):
    stops: list[Place] = pydantic.Field(min_length=1, max_length=2)
    days: int = pydantic.Field(ge=3, le=40)


@pytest.mark.sample
def test_a_class_gives_instances_and_its_schema_gives_values(llm):
    results = llm.generate(QUESTION, json_schema=Trip, n=4, **NO_THINKING, **leaning(llm))
    assert [result.parsed for result in results] == [Trip.model_validate_json(result.text) for result in results]
    assert len({result.text for result in results}) == 4
    result = llm.generate("A", json_schema={"type": "array", "items": {"enum": [1, None]}}, **leaning(llm))
    assert result.parsed == json.loads(result.text) and set(result.parsed) <= {1, None}


def test_greedy_tokens_are_the_likeliest_that_the_pattern_allows(llm):
    result = llm.generate("Count", regex="[a-g]{12}", temperature=0, logprobs=0)
    prompt, letters = llm.tokenizer.encode("Count"), np.array(llm.tokenizer.encode("abcdefg"))
    logits = np.asarray(llm.model([prompt + result.tokens]))[0, len(prompt) - 1 : -2]
    assert result.tokens == [*letters[logits[:, letters].argmax(-1)], toy.END]
    own = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    np.testing.assert_allclose(
        [each.logprob for each in result.logprobs[:-1]], own[range(12), result.tokens[:-1]], atol=1e-4
    )


def test_constrained_and_free_requests_share_a_batch_and_answer_as_alone(llm):
    requests = [
        qj.Request("one", regex=r"\d{3}-[a-z]{2,9}", seed=1),
        qj.Request("two", seed=2, max_new_tokens=30),
        qj.Request("three", choices=["yes", "no", "はい"], seed=3),
        qj.Request("four", json_schema=Place, seed=4),
    ]
    together = llm.generate(requests, **leaning(llm))
    assert [result.tokens for result in together] == [llm.generate(each, **leaning(llm)).tokens for each in requests]
    assert re.fullmatch(r"[0-9]{3}-[a-z]{2,9}", together[0].text) and together[2].text in ("yes", "no", "はい")


def test_a_call_that_cannot_share_a_batch_follows_its_grammar_too(llm):
    options = {"json_schema": Place, "n": 2, **leaning(llm)}
    alone = llm.generate("A place", logits_fn=toy.saying_anything(), **options)
    assert [result.text for result in alone] == [result.text for result in llm.generate("A place", **options)]


@pytest.mark.parametrize("is_spent", [False, True])
def test_looking_along_a_draft_leaves_the_matcher_where_it_was(llm, monkeypatch, is_spent):
    (request,) = llm._parser.parse(["A"], {"regex": "ab[cd]e"})
    (a, b, c, e), ahead, plain = (
        llm.tokenizer.encode("abce"),
        request.constraint.matcher(),
        request.constraint.matcher(),
    )
    wanted = []
    for token in (a, b, c, e, toy.END):
        wanted.append(plain.allowed())
        plain.take(token)
    ahead.allowed()
    ahead.take(a)
    np.testing.assert_array_equal(ahead.allowed_along([b, e, e]), wanted[1:3])
    with monkeypatch.context() as patch:
        spent = iter([False, False, is_spent, False, False])
        patch.setattr(type(ahead._budget), "is_spent", property(lambda _: next(spent)))
        np.testing.assert_array_equal(ahead.allowed_along([b, c, e, toy.END, a]), wanted[1 : 3 if is_spent else None])
    np.testing.assert_array_equal(ahead.allowed_along([b]), wanted[1:3])
    assert not ahead.fault


def test_another_grammar_compiles_nothing(llm, compilations):
    llm.generate("A", regex="abc", **leaning(llm))
    compilations.clear()
    assert llm.generate("B", json_schema=Place, **leaning(llm)).parsed
    assert compilations == []


def test_thinking_is_free_and_the_answer_is_not(llm):
    eager = leaning(llm, **{"<think>": 60.0, "?": 50.0, "</think>": 40.0})
    reply = llm.reply(QUESTION, json_schema=Place, presence_penalty=60, **eager)
    assert (reply.thinking, reply.parsed) == ("?", Place.model_validate_json(reply.text))
    assert accepts(llm, '<think>\nany {"thing <tool_call>\n</think>\n\nyes', choices=["yes"])
    assert accepts(llm, "yes", choices=["yes"])
    assert not accepts(llm, "<think>a</think>maybe", choices=["yes"])
    assert not accepts(llm, "<think>yes", choices=["yes"])
    assert not accepts(llm, "<think>a</think>yes", choices=["yes"], **NO_THINKING)


def test_a_prompt_that_opens_the_thinking_has_it_closed_first(llm):
    result = llm.generate("Q<think>\n", json_schema=Place, **leaning(llm, **{"</think>": 4.0}))
    thinking, _, answer = result.text.partition("</think>")
    assert thinking and result.parsed == Place.model_validate_json(answer)


def test_a_cut_answer_says_so(llm):
    result = llm.generate("A", json_schema=Trip, **leaning(llm) | {"max_new_tokens": 9})
    assert (result.finish_reason, result.parsed, result.text) == ("length", None, '{"stops":')


def test_a_validator_that_objects_loses_no_text(llm):
    class Never(pydantic.BaseModel):
        value: bool

        @pydantic.field_validator("value")
        def _object(cls, value):
            raise ValueError("not today")

    with pytest.raises(qj.InvalidAnswerError, match="not today") as caught:
        llm.generate("A", json_schema=Never, **leaning(llm))
    assert "value" in json.loads(caught.value.text)


@pytest.mark.parametrize("text", ["e\u0301t\u00e9", 'a "b" \\ /c/\n\t\x7f', "<|im_end|>x", " the 中", "😀", ""])
def test_a_choice_comes_back_as_it_was_written(llm, text):
    assert llm.generate("A", choices=[text], **leaning(llm)).text == text


def test_streams_and_chats_follow_it_and_a_saved_chat_keeps_the_schema(llm, tmp_path):
    chat = llm.chat(json_schema=Place, **NO_THINKING, **leaning(llm) | {"logit_bias": None})
    stream = chat.stream("Where?")
    assert Place.model_validate_json("".join(stream)) == stream.result.parsed
    chat.save(tmp_path / "trip.chat")
    again = llm.open_chat(tmp_path / "trip.chat")
    assert again.send("And then?").parsed == chat.send("And then?").parsed.model_dump()


def test_the_answer_that_a_request_or_a_turn_asks_for_replaces_the_general_one(llm, tmp_path):
    options = {"regex": "yes", **NO_THINKING, **leaning(llm)}
    results = llm.generate([QUESTION, qj.Request(QUESTION, choices=["no"])], **options)
    assert [result.text for result in results] == ["yes", "no"]
    chat = llm.chat(**options)
    chat.save(tmp_path / "chat")
    assert chat.send("Well?", choices=["no"]).text == "no"
    assert llm.open_chat(tmp_path / "chat", choices=["no"]).send("Well?").text == "no"


def test_a_grammar_that_runs_into_a_dead_end_fails_alone(llm):
    with pytest.raises(qj.Qwen3Error, match="grammar could not be followed in result 0") as caught:
        endless = {
            "type": "array",
            "minItems": 1,
            "items": {"$ref": "#/$defs/a"},
            "$defs": {"a": {"$ref": "#/$defs/a"}},
        }
        llm.generate([qj.Request("A", json_schema=endless), qj.Request("B", choices=["b"])], **leaning(llm))
    assert caught.value.results[1].text == "b"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"properties": {"age": {"type": "int"}}}}, "json_schema cannot be enforced.*/age/type"),
        ({"json_schema": {"name": "string", "age": "integer"}}, "no keyword of a JSON schema"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 1}}, "Unsatisfiable"),
        ({"json_schema": {"$ref": "other.json"}}, "other.json"),
        ({"json_schema": {"const": object()}}, "only JSON values"),
        ({"json_schema": {"const": "\ud800"}}, "not a character"),
        ({"json_schema": {"title": "a" * 100_000}}, "100,000 is the most"),
        ({"json_schema": {"$ref": "#/$defs/0", "$defs": CHAIN}}, "1,000 levels at most"),
        ({"json_schema": "{}"}, "a dict or a pydantic class"),
        ({"regex": "(?=a)"}, "regex cannot be enforced"),
        ({"regex": "a\\"}, "regex cannot be enforced"),
        ({"regex": r"[^\s\S]"}, "no text"),
        ({"choices": "yes"}, "a list of strings"),
        ({"choices": []}, "at least one"),
        ({"choices": ["a"], "regex": "a"}, "Give one of them"),
        ({"choices": ["a"], "min_new_tokens": 5}, "cannot be used with min_new_tokens"),
        ({"choices": ["a"], "ignore_eos": True}, "cannot be used with ignore_eos"),
    ],
)
def test_what_cannot_be_served_is_refused_before_anything_runs(llm, options, message):
    with pytest.raises(qj.Qwen3Error, match=message):
        llm.stream("A", **options)
