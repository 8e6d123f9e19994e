"""Anthropic's client, over Messages."""

from anthropic import Anthropic, beta_tool
from errands import CITY_SCHEMA, MODEL, QUESTION, assert_streamed, each_errand, whole_and_streamed

REQUIRED = {"model": MODEL, "max_tokens": 4096}


def text(message):
    return "".join(block.text for block in message.content if block.type == "text")


def test_a_chat_streams():
    with Anthropic().messages.stream(**REQUIRED, messages=[{"role": "user", "content": QUESTION}]) as events:
        assert_streamed(events.text_stream)


@each_errand
@whole_and_streamed
def test_a_tool_loop(errand, stream):
    def reply(messages):
        tools = [{"name": errand.tool.__name__, "input_schema": CITY_SCHEMA}]
        request = {**REQUIRED, "system": errand.system, "messages": messages, "tools": tools}
        if not stream:
            return Anthropic().messages.create(**request)
        with Anthropic().messages.stream(**request) as events:
            return events.get_final_message()

    question = {"role": "user", "content": errand.question}
    calling = reply([question])
    assert [block.thinking for block in calling.content if block.type == "thinking"] == errand.thoughts
    calls = [block for block in calling.content if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": c.id, "content": errand.run(c.name, c.input)} for c in calls]
    history = [question, {"role": "assistant", "content": calling.content}, {"role": "user", "content": results}]
    assert (calling.stop_reason, text(reply(history))) == ("tool_use", errand.answer)


@each_errand
@whole_and_streamed
def test_the_clients_own_tool_runner(errand, stream):
    question = {"role": "user", "content": errand.question}
    runner = Anthropic().beta.messages.tool_runner(
        **REQUIRED, system=errand.system, messages=[question], tools=[beta_tool(errand.tool)], stream=stream
    )
    assert text(runner.until_done()) == errand.answer
