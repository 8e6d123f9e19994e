"""Each family's syntax of tool calls: it is found, read, enforced, and written back into the next prompt."""

import json

import pytest
from running import CHAT, Server
from scripted import scripted
from test_chat import both_ways, summary

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"enum": ["Rome", "42"]}, "nights": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "nights"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "book", "parameters": PARAMETERS}}]
ARGUMENTS = '{"city": "42", "nights": 3}'
CALL = f'{{"name": "book", "arguments": {ARGUMENTS}}}'
WITH_PARAMETERS = CALL.replace("arguments", "parameters")
LISTS_TOOLS = "{{ tools | tojson if tools }}"
NINE = "{{ raise_exception('bad id') if (call.id | length) != 9 }}"


def template(tools="", call=""):
    return (
        tools + "{% for turn in messages %}<|im_start|>{{ turn.role }}:{{ turn.content }}"
        "{% for call in turn.tool_calls or [] %}{% set f = call.function %}" + call + "{% endfor %}"
        "<|im_end|>{% endfor %}{{ '<|im_start|>assistant:' if add_generation_prompt }}"
    )


def as_json(key):
    return '{"name": "{{ f.name }}", "' + key + '": {{ f.arguments | tojson }}}'


XML = (
    "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments | items %}"
    "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)
XML_BODY = "\n<function=book>\n<parameter=city>\n42\n</parameter>\n<parameter=nights>\n3\n</parameter>\n</function>\n"
INTERNLM = ["<|action_start|>", "<|plugin|>", "<|action_end|>"]

# The syntax, its template, its special tokens, a call in pieces, and more that the next prompt must have.
FAMILIES = [
    ("hermes", template(LISTS_TOOLS + "Use <tool_call>."), [], ["<tool_call>", f"\n{CALL}\n", "</tool_call>"], []),
    ("qwen3_xml", template(LISTS_TOOLS, XML), [], ["<tool_call>", XML_BODY, "</tool_call>"], []),
    ("llama3_json", template(LISTS_TOOLS, as_json("parameters")), [], [WITH_PARAMETERS], []),
    (
        "mistral",
        template(LISTS_TOOLS, f"{NINE}[TOOL_CALLS][{as_json('arguments')}]"),
        ["[TOOL_CALLS]"],
        ["[TOOL_CALLS]", f"[{CALL}]"],
        [],
    ),
    (
        "mistral",
        template(LISTS_TOOLS, NINE + "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
        ["[TOOL_CALLS]", "[ARGS]"],
        ["[TOOL_CALLS]", "book", "[ARGS]", ARGUMENTS],
        [],
    ),
    (
        "internlm",
        template(),
        INTERNLM,
        [*INTERNLM[:2], f"\n{WITH_PARAMETERS}", INTERNLM[2]],
        ['system name=<|plugin|>:[{"name": "book"', "environment name=<|plugin|>:Booked."],
    ),
    *[
        ("granite", template(LISTS_TOOLS, call), ["<|tool_call|>"], ["<|tool_call|>", f"[{CALL}]"], [])
        for call in ["", f"<|tool_call|>[{as_json('arguments')}]"]
    ],
    (
        "phi4_mini_json",
        template(),
        ["<|tool|>", "<|/tool|>", "<|tool_call|>", "<|/tool_call|>"],
        ["<|tool_call|>", f"[{CALL}]", "<|/tool_call|>"],
        ['<|tool|>[{"name": "book"', "]<|/tool|><|im_end|>"],
    ),
]


def forced(server, **fields):
    return server.chat("Hi", tools=TOOLS, parallel_tool_calls=False, **fields).choices[0]


def check_forced_calls(server):
    # At this heat, thinking would never end.
    wild = {"temperature": 10, "logit_bias": {server.tokens("<think>")[-1]: -100}}
    for seed in range(4):
        [(name, arguments)] = summary(forced(server, tool_choice="required", seed=seed, **wild))[2]
        assert name == "book" and json.loads(arguments)["city"] in ["Rome", "42"]
        assert json.loads(arguments)["nights"] in range(1, 10)


def next_prompt(server, message):
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Booked."}
    messages = [{"role": "user", "content": "Hi"}, message.to_dict(), result, {"role": "user", "content": "Thanks."}]
    return server.prompt(messages=messages, tools=TOOLS, tool_choice="required")


@pytest.mark.parametrize(
    ("name", "jinja", "special", "pieces", "in_prompt"), FAMILIES, ids=[row[0] for row in FAMILIES]
)
def test_a_familys_calls_go_out_and_come_back(tmp_path, name, jinja, special, pieces, in_prompt):
    with Server(model=scripted(tmp_path, pieces, special, jinja)) as server:
        assert server.client.models.retrieve("tiny").tool_call_parser == name
        choice = both_ways(server, "Hi", tools=TOOLS)
        assert summary(choice) == (None, None, [("book", ARGUMENTS)], "tool_calls")
        # The grammar allows the family's own spelling, whether or not a call is required.
        for fields in [{}, {"tool_choice": "required"}, {"response_format": {"type": "json_object"}}]:
            assert summary(forced(server, **fields)) == summary(choice)
        check_forced_calls(server)
        prompt = next_prompt(server, choice.message)
        assert all(text in prompt for text in ["".join(pieces), "Booked.", '"maximum": 9', *in_prompt]), prompt


def test_json_that_starts_like_a_bare_call_is_still_an_answer(tmp_path):
    folder = scripted(tmp_path, ['{"name": "Ada"}'], template=template(LISTS_TOOLS, as_json("parameters")))
    with Server(model=folder) as server:
        for fields in [{}, {"response_format": {"type": "json_object"}}]:
            assert server.answer("Hi", tools=TOOLS, **fields) == '{"name": "Ada"}'


def test_a_forced_xml_call_has_free_strings_and_referenced_objects(tmp_path):
    body = "\n<function=note>\n<parameter=text>\na < b\n</parameter>\n"
    body += '<parameter=to>\n{"id": 1}\n</parameter>\n</function>\n'
    parameters = {
        "properties": {"text": {"type": "string"}, "left_out": {"type": "boolean"}, "to": {"$ref": "#/$defs/Who"}},
        "$defs": {"Who": {"type": "object", "properties": {"id": {"type": "integer"}, "then": {"$ref": "#"}}}},
    }
    closed = {"properties": {}, "additionalProperties": False}
    schemas = {"note": parameters, "anything": {}, "nothing": closed}
    tools = [{"type": "function", "function": {"name": name, "parameters": each}} for name, each in schemas.items()]
    with Server(
        model=scripted(tmp_path, ["<tool_call>", body, "</tool_call>"], [], template(LISTS_TOOLS, XML))
    ) as server:
        for strict in [False, True]:
            tools[0]["function"]["strict"] = strict
            choice = server.chat("Hi", tools=tools, tool_choice="required").choices[0]
            assert summary(choice)[2] == [("note", '{"text": "a < b", "to": {"id": 1}}')]


def test_a_model_with_no_syntax_can_be_forced_to_call_and_reads_the_result():
    # Its template takes no tools, calls or results, and insists that turns alternate.
    with Server(model="mistral-window") as server:
        refusal = server.call(CHAT, {"messages": "Hi", "tools": TOOLS})
        assert refusal.status == 400 and "require a call or start the server with --tool-call-parser" in refusal.text
        check_forced_calls(server)
        message = forced(server, tool_choice="required").message
        prompt = next_prompt(server, message)
        assert all(text in prompt for text in ['"maximum": 9', '{"name": "book", "arguments": {', "Booked.\n\nThanks."])


def test_the_flag_overrules_the_template_and_an_unknown_name_gets_a_notice(tmp_path):
    folder = scripted(tmp_path, [WITH_PARAMETERS])
    with Server("--tool-call-parser=Llama3-JSON", model=folder) as server:
        assert summary(server.chat("Hi", tools=TOOLS).choices[0])[2] == [("book", ARGUMENTS)]
        assert "tools:   llama3_json, as asked" in "".join(server.log)
    with Server("--tool-call-parser=pythonic", model=folder) as server:
        assert server.answer("Hi", tools=TOOLS) == WITH_PARAMETERS
        assert all(text in "".join(server.log) for text in ["pythonic changes nothing", "tools:   hermes"])
