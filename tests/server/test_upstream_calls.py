"""The tool calls that Qwen3.5 and Granite write are read as upstream reads them."""

import json

import pytest
from running import Server, expected


@pytest.mark.parametrize("name", ["qwen3_5-awq", "qwen3_5-moe-w4a16", "granite-moe"])
def test_upstreams_tool_calls_are_parsed(name):
    chats = [chat for chat in expected(name)["chats"] if chat.get("calls")]
    assert chats
    with Server(model=name) as server:
        for chat in chats:
            variables = {"chat_template_kwargs": chat.get("chat_template_kwargs", {})}
            answer = server.chat(chat["messages"], tools=chat["tools"], temperature=0, extra_body=variables)
            functions = [call.function for call in answer.choices[0].message.tool_calls]
            assert [{"name": each.name, "arguments": json.loads(each.arguments)} for each in functions] == chat["calls"]
