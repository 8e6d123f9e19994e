"""`/v1/responses`, through OpenAI's own client, which here checks every answer and event against its types."""

import base64
import json
import random
import signal
from typing import Literal

import openai
import pytest
from pydantic import BaseModel
from running import CHECKPOINTS, FRANCE, PARIS, ROOMY, Server, damaged, expected

ROUTE = "/v1/responses"
CHATS = expected()["chats"]
QUESTION = FRANCE[0]["content"]
TOOLS = [{"type": "function", **tool["function"]} for tool in CHATS[5]["tools"]]
ZURICH, TWO_CITIES = CHATS[5]["messages"], CHATS[6]["messages"]
SIDE = {"properties": {"side": {"enum": ["heads", "tails"]}}, "required": ["side"], "additionalProperties": False}
COIN = {"type": "function", "name": "flip", "strict": True, "parameters": SIDE}


class Place(BaseModel):
    city: Literal["Paris", "Rome"]


def api(server, key="key"):
    options = {"api_key": key, "max_retries": 0, "_strict_response_validation": True}
    return openai.OpenAI(base_url=f"{server.url}/v1", **options).responses


def ask(server, input=QUESTION, key="key", **fields):
    return api(server, key).create(model="tiny", input=input, **fields)


def text_of(item):
    return item.arguments if item.type == "function_call" else "".join(part.text for part in item.content)


def summary(response):
    return [(getattr(item, "name", item.type), text_of(item)) for item in response.output]


def streamed(server, input=QUESTION, **fields):
    """The events, once they are known to be in order and to add up to the last."""
    with api(server).stream(model="tiny", input=input, **fields) as stream:
        events = list(stream)
    output = events[-1].response.output
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type for event in events[:2]] == ["response.created", "response.in_progress"]
    indices = [event.output_index for event in events[2:-1]]
    assert indices == sorted(indices) and set(indices) == set(range(len(output)))
    for index, item in enumerate(output):
        added, *middle, done = [event for event in events[2:-1] if event.output_index == index]
        assert (added.type, text_of(added.item), added.item.id) == ("response.output_item.added", "", item.id)
        assert (done.type, text_of(done.item), done.item.status) == (
            "response.output_item.done",
            text_of(item),
            item.status,
        )
        assert {event.item_id for event in middle} <= {item.id}
        assert "".join(event.delta for event in middle if event.type.endswith(".delta")) == text_of(item)
    return events


def both_ways(server, input=QUESTION, **fields):
    """The response, once streaming has given the same."""
    whole, last = ask(server, input, **fields), streamed(server, input, **fields)[-1]
    assert (summary(last.response), last.type) == (summary(whole), f"response.{whole.status}")
    assert last.response.usage.total_tokens == whole.usage.total_tokens
    return whole


def result(call):
    return {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}


def agrees(response, chat):
    return (response.output_text, response.usage.input_tokens) == (chat["text"], len(chat["prompt_ids"]))


@pytest.mark.parametrize("chat", CHATS[:5])
def test_chats_get_upstreams_answers_and_counts(tiny, chat):
    response = both_ways(tiny, chat["messages"])
    assert agrees(response, chat) and response.usage.output_tokens == len(chat["output_ids"])


def test_every_form_of_input_gives_the_same_prompt(tiny):
    system, *rest = CHATS[4]["messages"]
    kinds = {"user": "input_text", "assistant": "output_text"}
    typed = [
        {"type": "message", "role": turn["role"], "content": [{"type": kinds[turn["role"]], "text": turn["content"]}]}
        for turn in rest
    ]
    foreign = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "gAAAAB"}
    assert agrees(ask(tiny, typed, instructions=system["content"]), CHATS[4])
    assert agrees(ask(tiny, [{**system, "role": "developer"}, foreign, *rest]), CHATS[4])
    harmless = {"metadata": {"a": "b"}, "include": [], "truncation": "auto", "extra_body": {"colour": 1}}
    response = ask(tiny, **harmless)
    assert agrees(response, CHATS[0]) and response.metadata == {"a": "b"}


def test_events_have_the_documented_order_and_names(tiny):
    lines = tiny.call(ROUTE, {"input": QUESTION, "stream": True, "max_output_tokens": 1}).text.split("\n")
    names = [line.removeprefix("event: ") for line in lines[:-1:3]]
    assert names == [json.loads(line.removeprefix("data: "))["type"] for line in lines[1::3]]
    steps = "output_item.added content_part.added output_text.delta output_text.done content_part.done output_item.done"
    assert names == [f"response.{name}" for name in ["created", "in_progress", *steps.split(), "incomplete"]]


def test_a_limit_leaves_the_response_incomplete(tiny):
    response = both_ways(tiny, max_output_tokens=2)
    assert (response.output_text, response.output[0].status) == ("The capital", "incomplete")
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_tool_loop_goes_on_from_items_from_references_and_from_an_id(tiny):
    first = both_ways(tiny, ZURICH, tools=TOOLS)
    assert summary(first) == [("get_weather", '{"city": "Zürich"}')]
    assert first.usage.input_tokens == len(CHATS[5]["prompt_ids"])
    [call] = first.output
    as_parts = {**result(call), "output": [{"type": "input_text", "text": "sunny"}]}
    for input, fields in [
        ([*ZURICH, call, result(call)], {}),
        ([*ZURICH, {"type": "item_reference", "id": call.id}, as_parts], {}),
        ([*ZURICH, {"id": call.id}, result(call)], {}),
        ([result(call)], {"previous_response_id": first.id}),
    ]:
        response = both_ways(tiny, input, tools=TOOLS, **fields)
        assert agrees(response, CHATS[7]) and response.usage.input_tokens_details.cached_tokens >= 32


def test_arguments_stream_as_they_are_written(tiny):
    events = streamed(tiny, TWO_CITIES, tools=TOOLS)
    done = [event.arguments for event in events if event.type == "response.function_call_arguments.done"]
    assert done == ['{"city": "Paris"}', '{"city": "Rome"}']
    assert sum(event.type == "response.function_call_arguments.delta" for event in events) > 4
    assert len({call.call_id for call in events[-1].response.output}) == 2


def test_a_call_that_is_cut_off_is_never_complete_and_is_accepted_back(tiny):
    fields = {"tools": TOOLS, "max_output_tokens": len(CHATS[5]["output_ids"]) - 5}
    [raw] = ask(tiny, ZURICH, **fields).output
    assert raw.type == "message" and CHATS[5]["text"].startswith(text_of(raw))
    events = streamed(tiny, ZURICH, **fields)
    call, text = events[-1].response.output
    assert (call.status, text_of(text)) == ("incomplete", text_of(raw))
    assert "response.function_call_arguments.done" not in [event.type for event in events]
    ask(tiny, [*ZURICH, call, text, result(call)], **fields)
    ask(tiny, previous_response_id=events[-1].response.id, **fields)


def test_tool_choice_is_enforced(tiny):
    assert agrees(ask(tiny, tools=TOOLS, tool_choice="none"), CHATS[0])
    assert len(both_ways(tiny, TWO_CITIES, tools=TOOLS, tool_choice="required").output) == 2
    assert len(both_ways(tiny, TWO_CITIES, tools=TOOLS, parallel_tool_calls=False).output) == 1
    flip = {"type": "function", "name": "flip"}
    for choice in [flip, {"type": "allowed_tools", "mode": "required", "tools": [flip]}]:
        forced = both_ways(tiny, ZURICH, tools=[*TOOLS, COIN], tool_choice=choice, parallel_tool_calls=False)
        [(name, arguments)] = summary(forced)
        assert name == "flip" and json.loads(arguments)["side"] in ["heads", "tails"]


def test_a_function_keeps_its_namespace_both_ways(tiny):
    tools = [{"type": "namespace", "name": "coin", "description": "Luck.", "tools": [COIN]}]
    first = both_ways(tiny, tools=tools, tool_choice="required", parallel_tool_calls=False)
    [call] = first.output
    assert (call.namespace, call.name) == ("coin", "flip")
    sent = ask(tiny, [*FRANCE, call, result(call)], tools=tools, max_output_tokens=1)
    stored = ask(tiny, [result(call)], tools=tools, max_output_tokens=1, previous_response_id=first.id)
    assert sent.usage.input_tokens == stored.usage.input_tokens


def test_reasoning_is_an_item_that_is_counted_and_can_be_turned_off(thinker):
    response = both_ways(thinker)
    assert summary(response) == [("reasoning", "That is Paris."), ("message", PARIS)]
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens
    plain = both_ways(thinker, reasoning={"effort": "none"})
    assert (summary(plain), plain.usage.output_tokens_details.reasoning_tokens) == ([("message", PARIS)], 0)


def test_every_form_of_reasoning_reaches_the_template(rethinker):
    thought, _ = ask(rethinker, include=["reasoning.encrypted_content"]).output
    call = {"type": "function_call", "call_id": "c", "name": "get_weather", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "c", "output": "sunny"}

    def count(*items):
        return ask(rethinker, [*ZURICH, *items, call, output], tools=TOOLS, max_output_tokens=1).usage.input_tokens

    forms = [
        thought,
        {"type": "item_reference", "id": thought.id},
        {"type": "reasoning", "summary": [], "encrypted_content": thought.encrypted_content},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "That is Paris."}]},
        {"role": "assistant", "content": "<think>\nThat is Paris.\n</think>"},
    ]
    [with_thought] = {count(form) for form in forms}
    assert with_thought > count()


def test_parse_gets_the_schema_after_any_thinking(tiny, thinker):
    for server in [tiny, thinker]:
        assert type(api(server).parse(model="tiny", input=QUESTION, text_format=Place).output_parsed) is Place
    assert ask(tiny, text={"format": {"type": "json_object"}}, max_output_tokens=9).output_text.startswith("{")


def test_logprobs_spell_the_text(tiny):
    fields = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
    entries = ask(tiny, CHATS[2]["messages"], **fields).output[0].content[0].logprobs
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == CHATS[2]["text"]
    assert {len(entry.top_logprobs) for entry in entries} == {2}
    deltas = [event for event in streamed(tiny, CHATS[2]["messages"], **fields) if event.type.endswith(".delta")]
    assert [entry.token for delta in deltas for entry in delta.logprobs] == [entry.token for entry in entries]


def test_images_get_upstreams_answers_and_stay_in_the_history():
    def image(name):
        data = base64.b64encode((CHECKPOINTS / f"images/{name}.png").read_bytes()).decode()
        return {"type": "input_image", "image_url": f"data:image/png;base64,{data}", "detail": "auto"}

    turn = {"role": "user", "content": [image("wide"), image("small"), {"type": "input_text", "text": "Compare them."}]}
    with Server(model="internvl2-awq") as server:
        first = both_ways(server, [turn])
        assert agrees(first, expected("internvl2-awq")["chats"][5])
        sent = ask(server, [turn, *first.output, *FRANCE], max_output_tokens=1)
        assert (
            ask(server, previous_response_id=first.id, max_output_tokens=1).usage.total_tokens
            == sent.usage.total_tokens
        )


def test_a_chain_keeps_every_turn_but_no_instructions(tiny):
    system, question, answer, last = CHATS[4]["messages"]
    first = ask(tiny, [question], instructions="Speak like a pirate.", max_output_tokens=0)
    second = streamed(tiny, [answer], previous_response_id=first.id, max_output_tokens=0)[-1].response
    assert agrees(ask(tiny, [last], previous_response_id=second.id, instructions=system["content"]), CHATS[4])


def assert_unknown(server, response, key="key"):
    for reach in [api(server, key).retrieve, api(server, key).delete]:
        with pytest.raises(openai.NotFoundError):
            reach(response.id)
    with pytest.raises(openai.NotFoundError, match=r"input\[0\]\.id"):
        ask(server, [{"type": "item_reference", "id": response.output[0].id}], key)
    with pytest.raises(openai.BadRequestError, match="`previous_response_id` names"):
        ask(server, key=key, previous_response_id=response.id)


def test_a_response_is_kept_for_its_own_key_until_it_is_deleted():
    with Server("--api-keys", "key", "other") as server:
        response = ask(server)
        assert_unknown(server, response, key="other")
        assert api(server).retrieve(response.id).to_dict() == response.to_dict()
        later = ask(server, previous_response_id=response.id, max_output_tokens=1)
        api(server).delete(response.id)
        assert_unknown(server, response)
        with pytest.raises(openai.BadRequestError, match="`previous_response_id` names"):
            ask(server, previous_response_id=later.id)
        assert_unknown(server, ask(server, store=False))
        with pytest.raises(openai.AuthenticationError):
            api(server, "wrong").retrieve(later.id)


def test_a_full_store_forgets_the_oldest_of_the_key_that_holds_most():
    large = json.dumps({"input": QUESTION, "max_output_tokens": 1, "user": "x" * (7 << 20)})
    with Server("--api-keys", "key", "other") as server:
        quiet, oldest = ask(server, key="other"), ask(server)
        for _ in range(256 // 7 + 1):
            assert server.call(ROUTE, large, Authorization="Bearer key").status == 200
        assert_unknown(server, oldest)
        assert api(server, "other").retrieve(quiet.id).output_text == PARIS


def test_references_recall_no_more_than_a_body_holds(tiny):
    references = [{"id": ask(tiny).output[0].id}] * 100_000
    response = tiny.call(ROUTE, {"input": references})
    assert response.status == 400 and "recalls over 8388608 bytes" in response.text


def part(**fields):
    return {"input": [{"role": "user", "content": [fields]}]}


BAD = [
    ("input", {"input": None}),
    ("input", {"input": 3}),
    ("input", {"input": "word " * 5000}),
    ("input[0].role", {"input": [{"role": "tool", "content": ""}]}),
    ("input[0].content", {"input": [{"role": "user"}]}),
    ("input[0].type", {"input": [{"type": "computer_call"}]}),
    ("input[0].call_id", {"input": [{"type": "function_call_output", "output": ""}]}),
    ("input[0].content[0].type", part(type="input_file", file_id="f")),
    ("input[0].content[0].image_url", part(type="input_image", image_url="data:,")),
    ("max_output_tokens", {"max_output_tokens": "many"}),
    ("temperature", {"temperature": -1}),
    ("reasoning.effort", {"reasoning": {"effort": "heroic"}}),
    ("tools[0].type", {"tools": [{"type": "web_search"}]}),
    ("tools[0].name", {"tools": [{"type": "function", "name": ""}]}),
    ("tool_choice", {"tool_choice": "required"}),
    ("tool_choice", {"tools": TOOLS, "tool_choice": {"type": "function", "name": "other"}}),
    ("tool_choice", {"tools": TOOLS, "tool_choice": {"type": "mcp"}}),
    ("text.format.type", {"text": {"format": {"type": "xml"}}}),
    ("text.format", {"text": {"format": {"type": "json_schema", "schema": {"$ref": "#/nowhere"}}}}),
    ("background", {"background": True}),
    ("conversation", {"conversation": "conv_1"}),
    ("prompt", {"prompt": {"id": "pmpt_1"}}),
]


@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_field_is_a_400_that_names_it(tiny, stream):
    for param, fields in BAD:
        response = tiny.call(ROUTE, {"input": QUESTION, "stream": stream, **fields})
        assert (response.status, json.loads(response.text)["error"]["param"]) == (400, param), response.text


def test_no_damage_to_a_request_is_a_server_error(tiny):
    first = ask(tiny, ZURICH, tools=TOOLS)
    thought = {"type": "reasoning", "summary": [{"text": "a"}], "content": [{"text": "b"}], "encrypted_content": "AA=="}
    said = part(type="input_text", text="a")["input"]
    sound = {
        "previous_response_id": first.id,
        "input": [*said, thought, first.output[0].to_dict(), {"id": first.output[0].id}, result(first.output[0])],
        "tools": [COIN, {"type": "namespace", "name": "n", "tools": TOOLS}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "flip"}]},
        "text": {"format": {"type": "text"}},
        "reasoning": {"effort": "low"},
        "stream": True,
    }
    chance = random.Random(0)
    bodies = [{**sound, name: damaged(sound[name], chance)} for name in chance.choices(list(sound), k=300)]
    assert {tiny.call(ROUTE, {**body, "max_output_tokens": 1}).status for body in bodies} - {404} == {200, 400}


def test_a_closed_stream_frees_its_place_and_a_failed_one_says_why():
    endless = {"input": QUESTION, "stream": True, "ignore_eos": True}
    with Server(ROOMY, "--max-concurrent-requests=2", "--drain-timeout=0.2") as server:
        running = [server.send(ROUTE, endless) for _ in range(2)]
        server.await_metric("sequences_running", 2)
        with pytest.raises(openai.RateLimitError):
            ask(server)
        running.pop().close()
        server.await_metric("sequences_running", 1)
        stream = ask(server, stream=True, extra_body={"ignore_eos": True})
        server.process.send_signal(signal.SIGTERM)
        *_, error, failed = [line for line in running[0].getresponse() if line.startswith(b"data: ")]
        with pytest.raises(openai.APIError, match="shut down before the answer was whole"):
            list(stream)
    assert "shut down" in openai.types.responses.ResponseErrorEvent.model_validate_json(error[6:]).message
    response = openai.types.responses.ResponseFailedEvent.model_validate_json(failed[6:]).response
    assert (response.status, response.error.code, response.output[0].status) == ("failed", "server_error", "incomplete")
