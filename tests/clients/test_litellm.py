"""LiteLLM, over chat completions, Responses and Messages."""

import json

import litellm
import pytest
from errands import MODEL, QUESTION, TOO_LONG, assert_streamed, each_errand, whole_and_streamed

# pydantic warns of LiteLLM's own types, whatever the server sends.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::pydantic.PydanticDeprecationWarning")
each_provider = pytest.mark.parametrize("provider", ["openai", "openai/responses", "anthropic"])


def reply(provider, messages, stream, **fields):
    answer = litellm.completion(f"{provider}/{MODEL}", messages, stream=stream, **fields)
    return litellm.stream_chunk_builder(list(answer)).choices[0].message if stream else answer.choices[0].message


@each_provider
def test_a_chat_streams(provider):
    chunks = litellm.completion(f"{provider}/{MODEL}", [{"role": "user", "content": QUESTION}], stream=True)
    assert_streamed(chunk.choices[0].delta.content for chunk in chunks)


@each_provider
@each_errand
@whole_and_streamed
def test_a_tool_loop(provider, errand, stream):
    def result(call):
        content = errand.run(call.function.name, json.loads(call.function.arguments))
        return {"role": "tool", "tool_call_id": call.id, "content": content}

    tools = [{"type": "function", "function": errand.function}]
    calling = reply(provider, errand.messages, stream, tools=tools)
    history = [*errand.messages, calling, *map(result, calling.tool_calls)]
    assert reply(provider, history, stream, tools=tools).content == errand.answer


@each_provider
@whole_and_streamed
def test_a_full_context_is_recognised(provider, stream):
    with pytest.raises(litellm.ContextWindowExceededError):
        reply(provider, [{"role": "user", "content": TOO_LONG}], stream)
