"""What models really write, and what clients really send back."""

import json

import openai
import pytest
from running import CHAT, Server, schema
from scripted import scripted
from test_chat import both_ways, summary

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY}}]
ROME = ("get_weather", '{"city": "Rome"}')
CALL = '\n{"name": "get_weather", "arguments": {"city": "Rome"}}\n'
LIST = CALL.replace('{"city": "Rome"}', '["Rome"]')
CUT = '\n{"name": "get_weather", "arguments": {"city": "Ro'
OPEN, CLOSE = "<tool_call>", "</tool_call>"
WITH_TOOLS = {"tools": TOOLS}
JSON_MODE = {"response_format": {"type": "json_object"}}

# The script, the request's fields, and then the content, the reasoning, the calls and the finish reason.
REPLIES = {
    "well formed": ([OPEN, CALL, CLOSE], WITH_TOOLS, (None, None, [ROME], "tool_calls")),
    "parameters key": (
        [OPEN, CALL.replace("arguments", "parameters"), CLOSE],
        WITH_TOOLS,
        (None, None, [ROME], "tool_calls"),
    ),
    "call in unclosed thinking": (
        ["<think>", "Ask it.", OPEN, CALL, CLOSE],
        WITH_TOOLS,
        (None, "Ask it.", [ROME], "tool_calls"),
    ),
    "call only thought of": (
        ["<think>", "Not ", OPEN, CALL, CLOSE, "</think>", "No."],
        WITH_TOOLS,
        ("No.", f"Not {OPEN}{CALL}{CLOSE}", [], "stop"),
    ),
    "arguments no object": ([OPEN, LIST, CLOSE], WITH_TOOLS, (OPEN + LIST + CLOSE, None, [], "stop")),
    "call cut short": ([OPEN, CUT, "me"], {**WITH_TOOLS, "max_tokens": 2}, (OPEN + CUT, None, [], "length")),
    "closing tag spelled out": (
        ["<think>", "Cut at ", "</th", "ink>", " and go on.", "</think>", "\n\n", '{"ok": true}'],
        JSON_MODE,
        ('{"ok": true}', "Cut at </think> and go on.", [], "stop"),
    ),
    "opening tag spelled out": (["<th", "ink>", "Hm.", "</think>"], {}, ("<think>Hm.</think>", None, [], "stop")),
    "stop string in thinking": (
        ["<think>", "One END two.", "</think>", "\n\n", "Three END four."],
        {"stop": ["END", "\n"]},
        ("Three ", "One END two.", [], "stop"),
    ),
    "stop at the closing tag": (["<think>", "Hm.", "</think>", "No."], {"stop": "</think>"}, (None, "Hm.", [], "stop")),
    "stop string in required JSON": (
        ['{"a": "', "END", '"}'],
        {**JSON_MODE, "stop": "END"},
        ('{"a": "', None, [], "length"),
    ),
    "stop string in a forced call": (
        [OPEN, CALL, CLOSE],
        {**WITH_TOOLS, "tool_choice": "required", "stop": "Rome"},
        (OPEN + CUT[:-2], None, [], "length"),
    ),
}


@pytest.mark.parametrize("name", REPLIES)
def test_a_reply_is_read_as_the_model_meant_it(tmp_path, name):
    pieces, fields, wanted = REPLIES[name]
    with Server(model=scripted(tmp_path, pieces)) as server:
        assert summary(both_ways(server, "Weather in Rome?", **fields)) == wanted


def test_thinking_between_special_tokens_is_told_apart_and_counted(tmp_path):
    folder = scripted(tmp_path, ["[THINK]", "Hm", "m.", "[/THINK]", "Yes."], special=["[THINK]", "[/THINK]"])
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        (folder / name).write_text((folder / name).read_text(encoding="utf-8").replace("think>", "unused>"), "utf-8")
    with Server(model=folder) as server:
        answer = server.chat()
        message = answer.choices[0].message
        assert (message.reasoning_content, message.reasoning, message.content) == ("Hmm.", "Hmm.", "Yes.")
        assert (answer.usage.completion_tokens, answer.usage.completion_tokens_details.reasoning_tokens) == (5, 4)


def test_a_call_streams_whole_unless_the_request_or_a_flag_opts_in(tmp_path):
    def arguments(server, **fields):
        chunks = server.chat(tools=TOOLS, stream=True, extra_body=fields)
        return [call.function.arguments for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]

    folder = scripted(tmp_path, [OPEN, CUT, 'me"}}\n', CLOSE])
    whole, in_pieces = [ROME[1]], ["", '{"city": "Ro', 'me"}']
    with Server(model=folder) as server:
        assert (arguments(server), arguments(server, stream_tool_calls=True)) == (whole, in_pieces)
    with Server("--stream-tool-calls", model=folder) as server:
        assert (arguments(server), arguments(server, stream_tool_calls=False)) == (in_pieces, whole)
        assert summary(both_ways(server, "Hi", tools=TOOLS))[2] == [ROME]


@pytest.mark.parametrize("arguments", ['{"city": ', '["Rome"]', '{"n": 1e400}', "", "null"])
def test_any_arguments_in_the_history_let_the_conversation_go_on(tiny, arguments):
    call = {"type": "function", "function": {"name": "get_weather", "arguments": arguments}}
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [call]}]
    prompt = tiny.prompt(messages=[*messages, {"role": "tool", "content": "?"}], tools=TOOLS)
    assert f'"arguments": {json.dumps({"INVALID_JSON": arguments} if arguments else {})}' in prompt


def test_json_that_fails_one_of_never_stops_as_if_it_were_good(tmp_path):
    either = {
        "type": "object",
        "properties": {"phone": {"type": "integer"}, "fax": {"type": "integer"}},
        "oneOf": [{"required": ["phone"]}, {"required": ["fax"]}],
        "additionalProperties": False,
    }
    with Server(model=scripted(tmp_path, ['{"phone": 1', ', "fax": 2', "}"])) as server:
        closing = {server.tokens("}")[0]: 1}
        assert json.loads(server.answer(logit_bias=closing, **schema(either))) == {"phone": 1}


def test_json_that_fails_what_no_grammar_enforces_is_an_error_even_in_mid_stream(tmp_path):
    distinct = schema({"type": "array", "items": {"type": "integer"}, "uniqueItems": True})
    with Server(model=scripted(tmp_path, ["[1, 1]"])) as server:
        with pytest.raises(openai.BadRequestError, match="fails the schema in `response_format`"):
            server.chat(**distinct)
        with pytest.raises(openai.APIError, match="fails the schema"):
            list(server.chat(stream=True, **distinct))


def test_a_look_ahead_in_a_tool_that_is_not_strict_is_passed_over(tiny):
    parameters = {"type": "object", "properties": {"to": {"type": "string", "pattern": "^(?!x)[a-z]+$"}}}
    tools = [{"type": "function", "function": {"name": "mail", "parameters": parameters}}]
    assert tiny.call(CHAT, {"messages": "Hi", "max_tokens": 4, "tools": tools, "tool_choice": "required"}).status == 200
