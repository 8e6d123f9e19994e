"""OpenAI's client, over chat completions and over Responses."""

import json

from errands import MODEL, QUESTION, assert_streamed, each_errand, whole_and_streamed
from openai import OpenAI


def test_a_chat_streams():
    chunks = OpenAI().chat.completions.create(
        model=MODEL, messages=[{"role": "user", "content": QUESTION}], stream=True
    )
    assert_streamed(chunk.choices[0].delta.content for chunk in chunks)


def test_a_response_streams():
    events = OpenAI().responses.create(model=MODEL, input=QUESTION, stream=True)
    assert_streamed(event.delta for event in events if event.type == "response.output_text.delta")


@each_errand
@whole_and_streamed
def test_a_tool_loop_over_chat(errand, stream):
    def reply(messages):
        request = {"model": MODEL, "messages": messages, "tools": [{"type": "function", "function": errand.function}]}
        if not stream:
            return OpenAI().chat.completions.create(**request).choices[0].message
        with OpenAI().chat.completions.stream(**request) as events:
            return events.get_final_completion().choices[0].message

    def result(call):
        content = errand.run(call.function.name, json.loads(call.function.arguments))
        return {"role": "tool", "tool_call_id": call.id, "content": content}

    calling = reply(errand.messages)
    assert reply([*errand.messages, calling, *map(result, calling.tool_calls)]).content == errand.answer


def respond(errand, stream, **fields):
    request = {"model": MODEL, "instructions": errand.system, "tools": [{"type": "function", **errand.function}]}
    if not stream:
        return OpenAI().responses.create(**request, **fields)
    with OpenAI().responses.stream(**request, **fields) as events:
        return events.get_final_response()


def outputs(errand, response):
    calls = [item for item in response.output if item.type == "function_call"]
    return [
        {"type": "function_call_output", "call_id": c.call_id, "output": errand.run(c.name, json.loads(c.arguments))}
        for c in calls
    ]


@each_errand
@whole_and_streamed
def test_a_tool_loop_over_responses(errand, stream):
    question = {"role": "user", "content": errand.question}
    calling = respond(errand, stream, input=[question])
    assert [item.content[0].text for item in calling.output if item.type == "reasoning"] == errand.thoughts
    history = [question, *calling.output, *outputs(errand, calling)]
    assert respond(errand, stream, input=history).output_text == errand.answer


@each_errand
@whole_and_streamed
def test_a_tool_loop_from_a_previous_response(errand, stream):
    calling = respond(errand, stream, input=errand.question)
    answering = respond(errand, stream, input=outputs(errand, calling), previous_response_id=calling.id)
    assert answering.output_text == errand.answer
