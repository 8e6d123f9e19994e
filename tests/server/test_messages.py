"""`/v1/messages`, through Anthropic's own client, which here checks every answer and event against its types."""

import base64
import json
import random
import signal
from typing import Literal

import anthropic
import pytest
from pydantic import BaseModel
from running import CHECKPOINTS, FRANCE, PARIS, ROOMY, Server, damaged, expected

ROUTE, COUNT = "/v1/messages", "/v1/messages/count_tokens"
CHATS = expected()["chats"]
TOOLS = [{"name": "get_weather", "input_schema": CHATS[5]["tools"][0]["function"]["parameters"]}]
ZURICH, TWO_CITIES = CHATS[5]["messages"], CHATS[6]["messages"]
SIDE = {"properties": {"side": {"enum": ["heads", "tails"]}}, "required": ["side"], "additionalProperties": False}
COIN = {"name": "flip", "strict": True, "input_schema": SIDE}
THINK = {"type": "enabled", "budget_tokens": 1024}


class Place(BaseModel):
    city: Literal["Paris", "Rome"]


def api(server, **key):
    options = {"max_retries": 0, "timeout": 120, "_strict_response_validation": True}
    return anthropic.Anthropic(base_url=server.url, **(key or {"api_key": "key"}), **options).messages


def ask(server, messages=FRANCE, max_tokens=64_000, **fields):
    """The default limit is far above the context, as agents send it."""
    return api(server).create(model="tiny", messages=messages, max_tokens=max_tokens, **fields)


def count(server, messages, **fields):
    return api(server).count_tokens(model="tiny", messages=messages, **fields).input_tokens


def streamed(server, messages=FRANCE, max_tokens=64_000, **fields):
    """The message that the events add up to, and those events, once they are known to be in order."""
    with api(server).stream(model="tiny", messages=messages, max_tokens=max_tokens, **fields) as stream:
        events = [event for event in stream if event.type.startswith(("message", "content_block"))]
        message = stream.get_final_message()
    steps = [(event.type, getattr(event, "index", None)) for event in events]
    blocks = [
        (f"content_block_{step}", at) for at in range(len(message.content)) for step in ["start", "delta", "stop"]
    ]
    order = [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]
    assert [step for at, step in enumerate(steps) if step not in steps[at + 1 : at + 2]] == order
    return message, events


def summary(message):
    fields = {"text": ["text"], "thinking": ["thinking", "signature"], "tool_use": ["name", "input"]}
    blocks = [tuple(getattr(block, name) for name in fields[block.type]) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence


def tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens, message.usage.output_tokens


def both_ways(server, messages=FRANCE, **fields):
    """The message, once streaming has given the same."""
    whole, (joined, _) = ask(server, messages, **fields), streamed(server, messages, **fields)
    assert (summary(joined), tokens(joined)) == (summary(whole), tokens(whole))
    return whole


def agrees(message, chat):
    counts = len(chat["prompt_ids"]), len(chat["output_ids"])
    return (summary(message), tokens(message)) == (([(chat["text"],)], "end_turn", None), counts)


def text(words):
    return {"type": "text", "text": words}


def after(blocks, **result):
    """A chat in which the last of these blocks is a call, and has its result."""
    last = blocks[-1]
    answer = {"type": "tool_result", "tool_use_id": last["id"] if isinstance(last, dict) else last.id, **result}
    return [*ZURICH, {"role": "assistant", "content": blocks}, {"role": "user", "content": [answer]}]


@pytest.mark.parametrize("chat", CHATS[:5])
def test_chats_get_upstreams_answers_and_counts(tiny, chat):
    assert agrees(both_ways(tiny, chat["messages"]), chat)
    assert count(tiny, chat["messages"]) == len(chat["prompt_ids"])


def test_every_form_of_system_and_content_gives_the_same_prompt(tiny):
    system, *rest = CHATS[4]["messages"]
    cached = {**text(system["content"]), "cache_control": {"type": "ephemeral"}}
    as_blocks = [{**turn, "content": [text(turn["content"])]} for turn in rest]
    document = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": rest[0]["content"]}}
    harmless = {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}, "colour": 1}
    for messages, prompt in [
        (rest, system["content"]),
        (as_blocks, [text("x-anthropic-billing-header: cc_version=2;"), cached]),
        ([{"role": "user", "content": [document]}, *rest[1:], {"role": "assistant", "content": ""}], [cached]),
    ]:
        assert agrees(ask(tiny, messages, system=prompt, metadata={"user_id": "u"}, extra_body=harmless), CHATS[4])


def test_each_way_to_stop_has_its_reason(tiny):
    assert summary(both_ways(tiny, max_tokens=2)) == ([("The capital",)], "max_tokens", None)
    stopped = both_ways(tiny, stop_sequences=["zzz", "nce is"])
    assert summary(stopped) == ([("The capital of Fra",)], "stop_sequence", "nce is")
    with Server(f"--session-len={len(CHATS[0]['prompt_ids']) + 2}") as server:
        assert summary(both_ways(server)) == ([("The capital",)], "model_context_window_exceeded", None)
        assert ask(server, max_tokens=2).stop_reason == "max_tokens"
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
            ask(server, ZURICH, tools=TOOLS)
        assert count(server, ZURICH, tools=TOOLS) == len(CHATS[5]["prompt_ids"])


def test_a_final_assistant_message_is_continued(tiny):
    message = both_ways(tiny, [*FRANCE, {"role": "assistant", "content": "The capital"}])
    assert message.content[0].text == PARIS.removeprefix("The capital")
    assert tokens(message)[0] == len(CHATS[0]["prompt_ids"]) + 2


def test_the_model_calls_tools_and_reads_their_results(tiny):
    first = both_ways(tiny, ZURICH, tools=TOOLS)
    assert summary(first) == ([("get_weather", {"city": "Zürich"})], "tool_use", None)
    for content in ["sunny", [text("sunny")]]:
        message = both_ways(tiny, after(first.content, content=content, is_error=False), tools=TOOLS)
        assert agrees(message, CHATS[7]) and message.usage.cache_read_input_tokens >= 32
    failed = count(tiny, after(first.content, content="sunny", is_error=True))
    assert failed == count(tiny, after(first.content, content="Error: sunny"))


def test_input_streams_as_it_is_written(tiny):
    message, events = streamed(tiny, TWO_CITIES, tools=TOOLS)
    pieces = [event.delta.partial_json for event in events if event.type == "content_block_delta"]
    assert "".join(pieces) == '{"city": "Paris"}{"city": "Rome"}' and len(pieces) > 4
    assert len({block.id for block in message.content}) == 2


def test_a_broken_call_is_never_a_reason_to_use_a_tool(tiny):
    for fields, reason in [
        ({"max_tokens": len(CHATS[5]["output_ids"]) - 5}, "max_tokens"),
        ({"stop_sequences": ["rich"]}, "schema_enforcement_failed"),
    ]:
        [raw] = ask(tiny, ZURICH, tools=TOOLS, **fields).content
        message, _ = streamed(tiny, ZURICH, tools=TOOLS, **fields)
        assert CHATS[5]["text"].startswith(raw.text) and (message.content[-1].text, message.stop_reason) == (
            raw.text,
            reason,
        )
        assert count(tiny, [*ZURICH, {"role": "assistant", "content": message.content}, *FRANCE])


def test_tool_choice_is_enforced(tiny):
    assert agrees(ask(tiny, tools=TOOLS, tool_choice={"type": "none"}), CHATS[0])
    assert len(both_ways(tiny, TWO_CITIES, tools=TOOLS, tool_choice={"type": "any"}).content) == 2
    one = {"type": "auto", "disable_parallel_tool_use": True}
    assert len(both_ways(tiny, TWO_CITIES, tools=TOOLS, tool_choice=one).content) == 1
    [call] = both_ways(tiny, ZURICH, tools=[*TOOLS, COIN], tool_choice={"type": "tool", "name": "flip"}).content
    assert call.name == "flip" and call.input["side"] in ["heads", "tails"]


def test_thinking_comes_when_it_is_asked_for(thinker):
    for fields in [{}, {"thinking": {"type": "disabled"}}]:
        assert summary(both_ways(thinker, **fields))[0] == [(PARIS,)]
    for fields in [{"thinking": THINK}, {"thinking": {"type": "adaptive"}}, {"output_config": {"effort": "high"}}]:
        message = both_ways(thinker, **fields)
        thought, said = message.content
        assert (thought.thinking, said.text) == ("That is Paris.", PARIS) and thought.signature
        assert 0 < message.usage.output_tokens_details.thinking_tokens < message.usage.output_tokens


def test_thinking_reaches_the_template_again_even_if_it_was_omitted(rethinker):
    shown = ask(rethinker, thinking=THINK).content[0]
    omitted = both_ways(rethinker, thinking={**THINK, "display": "omitted"}).content[0]
    assert omitted.thinking == ""
    unsigned = {"type": "thinking", "thinking": shown.thinking, "signature": ""}
    foreign = [{"type": "thinking", "thinking": "", "signature": "EqQB"}, {"type": "redacted_thinking", "data": "EqQB"}]
    call = {"type": "tool_use", "id": "c", "name": "get_weather", "input": {}}
    [with_thought] = {count(rethinker, after([block, call]), thinking=THINK) for block in [shown, omitted, unsigned]}
    assert (
        with_thought
        > count(rethinker, after([call]), thinking=THINK)
        == count(rethinker, after([*foreign, call]), thinking=THINK)
    )


def test_parse_gets_the_schema_after_any_thinking(tiny, thinker):
    for server in [tiny, thinker]:
        message = api(server).parse(model="tiny", messages=FRANCE, max_tokens=99, thinking=THINK, output_format=Place)
        assert type(message.parsed_output) is Place


def test_images_get_upstreams_answers_and_may_be_results():
    def image(name):
        data = base64.b64encode((CHECKPOINTS / f"images/{name}.png").read_bytes()).decode()
        return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}

    chat = expected("internvl2-awq")["chats"][5]
    messages = [{"role": "user", "content": [image("wide"), image("small"), text("Compare them.")]}]
    call = {"type": "tool_use", "id": "c", "name": "look", "input": {}}
    with Server(model="internvl2-awq") as server:
        assert agrees(both_ways(server, messages), chat) and count(server, messages) == len(chat["prompt_ids"])
        assert count(server, after([call], content=[image("wide")])) > count(server, after([call]))
        linked = {"type": "image", "source": {"type": "url", "url": f"{server.url}/icon.svg"}}
        with pytest.raises(anthropic.BadRequestError, match="--allowed-media-domains"):
            ask(server, [{"role": "user", "content": [linked]}])


def error_of(response):
    body = json.loads(response.text)
    assert (body["type"], sorted(body["error"])) == ("error", ["message", "type"])
    assert body["request_id"] == response.headers["request-id"]
    return response.status, body["error"]["type"]


def block(role="user", **fields):
    return {"messages": [{"role": role, "content": [fields]}]}


BAD = [
    ("messages", {"messages": []}),
    ("messages", {"messages": [{"role": "user", "content": []}]}),
    ("messages[0].role", {"messages": [{"role": "tool", "content": ""}]}),
    ("messages[0].content", {"messages": [{"role": "user"}]}),
    ("messages[0].content[0].type", block(type="tool_use")),
    ("messages[0].content[0].type", block("assistant", type="server_tool_use")),
    ("messages[0].content[0].input", block("assistant", type="tool_use", id="c", name="f", input="{")),
    ("messages[0].content[0].tool_use_id", block(type="tool_result")),
    ("messages[0].content[0].source.type", block(type="document", source={"type": "base64"})),
    ("system", {"system": 3}),
    ("max_tokens", {"max_tokens": "many"}),
    ("stop_sequences", {"stop_sequences": ["x"] * 65}),
    ("thinking.type", {"thinking": {"type": "deep"}}),
    ("tools[0].type", {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}),
    ("tools[0].input_schema", {"tools": [{"name": "f"}]}),
    ("tool_choice", {"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}),
    ("output_config.effort", {"output_config": {"effort": "heroic"}}),
    ("output_config.format.type", {"output_config": {"format": {"type": "xml"}}}),
    ("context_management.edits[0].type", {"context_management": {"edits": [{"type": "compact_20260112"}]}}),
    ("mcp_servers", {"mcp_servers": [{"type": "url"}]}),
    ("container", {"container": "c"}),
]


@pytest.mark.parametrize(("path", "stream"), [(ROUTE, False), (ROUTE, True), (COUNT, None)])
def test_a_bad_field_is_a_400_that_names_it(tiny, path, stream):
    for name, fields in BAD:
        response = tiny.call(path, {"messages": FRANCE, "stream": stream, **fields})
        assert error_of(response) == (400, "invalid_request_error") and f"`{name}`" in response.text, response.text


def test_no_damage_to_a_request_is_a_server_error(tiny):
    thought = {"type": "thinking", "thinking": "", "signature": "AA=="}
    call = {"type": "tool_use", "id": "c", "name": "flip", "input": {"side": "heads"}}
    document = {"type": "document", "title": "a", "source": {"type": "content", "content": [text("b")]}}
    sound = {
        "system": [text("a")],
        "messages": [*after([thought, call], content=[document]), {"role": "assistant", "content": "It"}],
        "tools": [COIN],
        "tool_choice": {"type": "auto"},
        "thinking": THINK,
        "output_config": {"effort": "low"},
        "stream": True,
    }
    chance = random.Random(0)
    bodies = [{**sound, name: damaged(sound[name], chance)} for name in chance.choices(list(sound), k=300)]
    assert {tiny.call(ROUTE, {**body, "max_tokens": 1}).status for body in bodies} == {200, 400}


def test_keys_limits_and_shutdown_speak_in_anthropics_shape():
    key, endless = {"x_api_key": "key"}, {"messages": FRANCE, "ignore_eos": True}
    with Server(ROOMY, "--api-keys=key", "--max-concurrent-requests=2", "--drain-timeout=0.2") as server:
        for keys in [{"api_key": "key"}, {"auth_token": "key"}]:
            assert api(server, **keys).create(model="tiny", messages=FRANCE, max_tokens=99).content[0].text == PARIS
        assert server.call(COUNT, {"messages": FRANCE}, Authorization="Bearer other", **key).status == 200
        for error, request, headers in [
            ((400, "invalid_request_error"), (ROUTE, b"{"), key),
            ((401, "authentication_error"), (ROUTE, {}), {"x_api_key": "wrong"}),
            ((401, "authentication_error"), (COUNT, {}), {}),
            ((403, "permission_error"), (ROUTE, {}), {**key, "Origin": "https://app.example"}),
            ((404, "not_found_error"), (ROUTE, {"model": "other"}), key),
            ((404, "not_found_error"), (f"{ROUTE}/batches", {}), key),
            ((405, "invalid_request_error"), (ROUTE,), key),
            ((413, "request_too_large"), (ROUTE, b""), {**key, "Content_Length": "9000000"}),
        ]:
            assert error_of(server.call(*request, **headers)) == error

        whole, leaving = [server.send(ROUTE, endless, **key) for _ in range(2)]
        server.await_metric("sequences_running", 2)
        assert error_of(server.call(ROUTE, endless, **key)) == (429, "rate_limit_error")
        leaving.close()
        server.await_metric("sequences_running", 1)
        stream = ask(server, stream=True, extra_body={"ignore_eos": True})
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(anthropic.APIStatusError, match="shut down before the answer was whole.*overloaded_error"):
            list(stream)
        response = whole.getresponse()
        response.text = response.read()
        assert error_of(response) == (503, "overloaded_error")
