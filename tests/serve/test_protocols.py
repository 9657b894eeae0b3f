"""The `openai` and `anthropic` packages against the scripted toy, over all three protocols."""

import json

import anthropic
import openai
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from qwen3_jax.serve.responses import store
from tests.serve.scripted import ANSWER, THINKING, VALUES
from tests.serve.support import CHAT, MESSAGES, NAME, QUESTION, RESPONSES, asking

SYSTEM, RESULT = "Be brief.", "Snow."
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "degrees": {"type": "integer"}}}
TYPES = {
    CHAT: (ChatCompletion, ChatCompletionChunk),
    RESPONSES: (Response, ResponseStreamEvent),
    MESSAGES: (Message, RawMessageStreamEvent),
}
WHOLE, EVENT = ({path: pydantic.TypeAdapter(pair[index]) for path, pair in TYPES.items()} for index in (0, 1))


class Weather(pydantic.BaseModel):
    city: str
    degrees: int


def tool(path, **more):
    function = {"name": "weather", "description": "Today's.", "parameters": SCHEMA} | more
    if path == MESSAGES:
        return {key.replace("parameters", "input_schema"): value for key, value in function.items()}
    return {"type": "function"} | ({"function": function} if path == CHAT else function)


def chat_round_trip(server, streams):
    chat, messages = server.client().chat.completions, [{"role": "system", "content": SYSTEM}, *QUESTION]

    def send():
        options = {"model": NAME, "messages": messages, "tools": [tool(CHAT, strict=True)]}
        if not streams:
            return chat.create(**options).choices[0]
        with chat.stream(**options) as stream:
            return stream.get_final_completion().choices[0]

    first = send()
    (call,) = first.message.tool_calls
    messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    last = send()
    assert (first.finish_reason, last.finish_reason) == ("tool_calls", "stop")
    assert first.message.reasoning == first.message.reasoning_content
    return first.message.reasoning, call.function.name, json.loads(call.function.arguments), last.message.content


def responses_round_trip(server, streams, how="items"):
    responses = server.client().responses

    def send(**options):
        options |= {"model": NAME, "instructions": SYSTEM, "tools": [tool(RESPONSES, strict=True)]}
        if not streams:
            return responses.create(**options)
        with responses.stream(**options) as stream:
            return stream.get_final_response()

    first = send(input="Go.")
    reasoning, call = first.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    if how == "previous":
        last = send(input=[result], previous_response_id=first.id)
    else:
        items = first.output if how == "items" else [{"type": "item_reference", "id": each.id} for each in first.output]
        last = send(input=[*QUESTION, *items, result])
    assert first.status == last.status == "completed"
    return reasoning.content[0].text, call.name, json.loads(call.arguments), last.output_text


def messages_round_trip(server, streams):
    client, messages = server.anthropic().messages, [*QUESTION]
    options = {"model": NAME, "system": [{"type": "text", "text": SYSTEM}], "tools": [tool(MESSAGES, strict=True)]}
    options |= {"messages": messages, "thinking": {"type": "enabled", "budget_tokens": 1024}}

    def send():
        if not streams:
            return client.create(max_tokens=2000, **options)
        with client.stream(max_tokens=2000, **options) as stream:
            return stream.get_final_message()

    first = send()
    thinking, call = first.content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": RESULT}]}
    messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    last = send()
    assert (first.stop_reason, last.stop_reason) == ("tool_use", "end_turn")
    counted = client.count_tokens(**options).input_tokens
    assert counted == last.usage.input_tokens + last.usage.cache_read_input_tokens == len(server.service.last.prompt)
    return thinking.thinking, call.name, call.input, last.content[-1].text


@pytest.mark.parametrize(
    ("round_trip", "arguments"),
    [
        (chat_round_trip, [True]),
        (responses_round_trip, [True]),
        (responses_round_trip, [False, "previous"]),
        (messages_round_trip, [True]),
        pytest.param(chat_round_trip, [False], marks=pytest.mark.slow),
        pytest.param(responses_round_trip, [False, "references"], marks=pytest.mark.slow),
        pytest.param(messages_round_trip, [False], marks=pytest.mark.slow),
    ],
)
def test_a_tool_round_trip_has_the_same_tokens_in_every_protocol(scripted, round_trip, arguments):
    assert round_trip(scripted, *arguments) == (THINKING, "weather", VALUES, ANSWER)
    call = {"type": "function", "function": {"name": "weather", "arguments": VALUES}}
    called = {"role": "assistant", "reasoning_content": THINKING, "tool_calls": [call]}
    messages = [{"role": "system", "content": SYSTEM}, *QUESTION, called, {"role": "tool", "content": RESULT}]
    assert scripted.service.last.prompt == scripted.service.parser.tokenizer.encode_chat(
        messages, tools=[tool(CHAT, strict=True)]
    )


def test_the_protocols_draw_the_same_tokens_as_the_library(llm, server):
    shared = {"seed": 3, "temperature": 1.0, "top_k": 30}
    expected = llm.reply(QUESTION, max_new_tokens=20, **shared).text
    chat, response, message = (server.ask(path, asking(path, QUESTION, 20) | shared)[1] for path in TYPES)
    assert chat["choices"][0]["message"]["content"] == message["content"][0]["text"] == expected
    assert response["output"][0]["content"][0]["text"] == expected


def argument_pieces(events):
    found = []
    for event in events:
        if event.get("type") == "response.function_call_arguments.delta":
            found.append(event["delta"])
        elif event.get("type") == "content_block_delta" and "partial_json" in event["delta"]:
            found.append(event["delta"]["partial_json"])
        for choice in event.get("choices", ()):
            found += [call["function"]["arguments"] for call in choice["delta"].get("tool_calls", ())]
    return found


@pytest.mark.parametrize("path", TYPES)
@pytest.mark.parametrize(
    "case", ["text", "strict", *(pytest.param(each, marks=pytest.mark.slow) for each in ("loose", "cut"))]
)
def test_each_event_is_of_its_clients_types(scripted, monkeypatch, path, case):
    monkeypatch.setattr("qwen3_jax.serve.service.service._MOST_PIECES", 2)  # However fast the toy is.
    body = asking(path, QUESTION, 500) | ({} if case == "text" else {"tools": [tool(path, strict=case != "loose")]})
    body |= {RESPONSES: {"top_logprobs": 1}, CHAT: {"stream_options": {"include_usage": True}}}.get(path, {})
    if case == "cut":
        scripted.ask(path, body)
        body |= asking(
            path, QUESTION, scripted.service.last.output.index(scripted.service.parser.tokenizer.token_id("O")) + 2
        )
    whole, events = scripted.ask(path, body)[1], scripted.events(path, body)
    WHOLE[path].validate_python(whole, strict=True)
    for event in events:
        EVENT[path].validate_python(event, strict=True)

    pieces, endings = argument_pieces(events), ['"length"', '"max_tokens"', '"incomplete"']
    assert "".join(pieces) == {"text": "", "cut": '{"city": "Os'}.get(case, json.dumps(VALUES))
    assert min(len(pieces), 2) == {"text": 0, "loose": 1}.get(case, 2)
    for told in (whole, events[-2:]):
        assert any(ending in json.dumps(told) for ending in endings) == (case == "cut")
    if path == RESPONSES:
        assert [event["sequence_number"] for event in events] == list(range(len(events)))


def test_typed_answers(scripted):
    client, options = scripted.client(), {"model": NAME}
    chat = client.chat.completions.parse(messages=QUESTION, response_format=Weather, **options)
    response = client.responses.parse(input="Go.", text_format=Weather, **options)
    message = scripted.anthropic().messages.parse(messages=QUESTION, output_format=Weather, max_tokens=200, **options)
    assert chat.choices[0].message.parsed == response.output_parsed == message.parsed_output == Weather(**VALUES)


def test_logprobs_are_the_answers_and_thinking_is_counted(scripted):
    client, count = scripted.client(), lambda text: len(scripted.service.parser.tokenizer.encode(text))
    options = {"model": NAME, "messages": QUESTION, "logprobs": True}
    whole, chunks = client.chat.completions.create(**options), client.chat.completions.create(**options, stream=True)
    streamed = [entry for chunk in chunks if (scores := chunk.choices[0].logprobs) for entry in scores.content]
    response = client.responses.create(model=NAME, input="Go.", include=["message.output_text.logprobs"])
    for entries in (whole.choices[0].logprobs.content, streamed, response.output[-1].content[0].logprobs):
        assert "".join(entry.token for entry in entries) == ANSWER
    thinking = whole.usage.completion_tokens - count(f"\n\n{ANSWER}<|im_end|>")
    assert whole.usage.completion_tokens_details.reasoning_tokens == thinking
    assert response.usage.output_tokens_details.reasoning_tokens == thinking


@pytest.mark.parametrize(
    ("path", "fields", "thinks", "budget"),
    [
        (CHAT, {"enable_thinking": False}, False, None),
        (CHAT, {"reasoning_effort": "low"}, True, 1024),
        (CHAT, {"chat_template_kwargs": {"reasoning_effort": "minimal"}}, True, 256),
        (CHAT, {"thinking_token_budget": 99}, True, 99),
        (RESPONSES, {"reasoning": {"effort": "medium", "summary": "auto"}}, True, 8192),
        (RESPONSES, {"reasoning": {"effort": "none"}}, False, None),
        (MESSAGES, {"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, False, None),
        (MESSAGES, {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, True, 1024),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 99}}, True, 99),
    ],
)
def test_each_way_to_ask_for_thinking(scripted, path, fields, thinks, budget):
    assert scripted.ask(path, asking(path, QUESTION, 1) | fields)[0] == 200
    sequence = scripted.service.last
    assert ("</think>" not in sequence.tokenizer.decode(sequence.prompt), sequence.pause_at) == (thinks, budget)


def test_a_stop_sequence_is_named_and_a_last_message_of_the_assistants_goes_on(scripted):
    create, options = scripted.anthropic().messages.create, {"model": NAME, "max_tokens": 99}
    message = create(messages=QUESTION, stop_sequences=["x", " in"], **options)
    assert (message.content[-1].text, message.stop_reason, message.stop_sequence) == (
        "It snows",
        "stop_sequence",
        " in",
    )
    create(messages=[*QUESTION, {"role": "assistant", "content": "Well,"}], **options)
    assert scripted.service.parser.tokenizer.decode(scripted.service.last.prompt).endswith("Well,")


def test_the_store_is_bounded_and_private_and_keeps_no_instructions(scripted, monkeypatch):
    monkeypatch.setattr(store, "MOST_RESPONSES", 2)
    responses = scripted.client().responses

    def create(**options):
        return responses.create(model=NAME, input="Go.", max_output_tokens=1, **options)

    oldest, unstored, salted = create(), create(store=False), create(extra_body={"cache_salt": "a"})
    kept = create(instructions=SYSTEM)
    for response in (oldest, unstored, salted):
        with pytest.raises(openai.BadRequestError, match="is not stored") as refusal:
            create(previous_response_id=response.id)
        assert refusal.value.code == "previous_response_not_found"
    create(previous_response_id=kept.id)
    prompt = scripted.service.parser.tokenizer.decode(scripted.service.last.prompt)
    assert (prompt.count("Go."), SYSTEM in prompt, responses.retrieve(kept.id)) == (2, False, kept)
    responses.delete(kept.id)
    monkeypatch.setattr(store, "MOST_BYTES", 100)
    for response in (kept, create()):
        with pytest.raises(openai.NotFoundError, match="is not stored"):
            responses.retrieve(response.id)


@pytest.mark.parametrize(
    ("path", "hosted", "choice"),
    [
        (RESPONSES, {"type": "web_search"}, {"type": "web_search"}),
        (MESSAGES, {"type": "web_search_20250305", "name": "search"}, {"type": "tool", "name": "search"}),
    ],
)
def test_a_hosted_tool_is_refused_only_if_the_request_depends_on_it(scripted, path, hosted, choice):
    body = asking(path, QUESTION, 1) | {"tools": [hosted, tool(path)]}
    assert scripted.ask(path, body)[0] == 200
    assert scripted.service.last.options["tools"] == [tool(CHAT)]
    for fields in ({"tools": [hosted]}, {"tool_choice": choice}):
        status, answer = scripted.ask(path, body | fields)
        assert status == 400 and "web_search" in answer["error"]["message"]


def test_errors_have_anthropics_shape(server):
    client, valid = server.anthropic(), pydantic.TypeAdapter(anthropic.types.ErrorResponse).validate_python
    with pytest.raises(anthropic.NotFoundError) as missing:
        client.messages.create(model="other", messages=QUESTION, max_tokens=1)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as long:
        client.messages.create(model=NAME, messages=QUESTION * 500, max_tokens=1, stream=True)
    with pytest.raises(anthropic.NotFoundError, match="Leave /v1 out") as doubled:
        client.with_options(base_url=f"{client.base_url}/v1").messages.create(model=NAME, messages=[], max_tokens=1)
    types = [valid(each.value.body).error.type for each in (missing, long, doubled)]
    assert types == ["not_found_error", "invalid_request_error", "not_found_error"]


def test_a_fault_within_a_stream_is_an_event_of_that_protocol(server):
    twice = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    shared, form = {"enable_thinking": False}, {"type": "json_schema", "schema": twice}
    *_, failed = server.events(RESPONSES, asking(RESPONSES, QUESTION, 60) | shared | {"text": {"format": form}})
    assert "does not follow its schema" in EVENT[RESPONSES].validate_python(failed).response.error.message
    with pytest.raises(anthropic.APIStatusError, match="does not follow its schema"):
        options = {"output_config": {"format": form}, "extra_body": shared, "stream": True}
        list(server.anthropic().messages.create(model=NAME, messages=QUESTION, max_tokens=60, **options))
