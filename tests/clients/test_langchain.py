"""LangChain, over chat completions, Responses and Messages."""

import pytest
from errands import MODEL, QUESTION, TOO_LONG, assert_streamed, each_errand, whole_and_streamed
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI

MODELS = {
    "chat": lambda: ChatOpenAI(model=MODEL),
    "responses": lambda: ChatOpenAI(model=MODEL, use_responses_api=True),
    "messages": lambda: ChatAnthropic(model=MODEL),
}


@pytest.fixture(params=MODELS)
def model(request):
    return MODELS[request.param]()


def test_a_chat_streams(model):
    assert_streamed(chunk.text for chunk in model.stream(QUESTION))


@each_errand
@whole_and_streamed
def test_a_tool_loop(model, errand, stream):
    agent = create_agent(model, tools=[errand.tool], system_prompt=errand.system)
    if stream:
        chunks = agent.stream({"messages": errand.question}, stream_mode="messages")
        answer = "".join(chunk.text for chunk, _ in chunks if chunk.type == "AIMessageChunk")
    else:
        answer = agent.invoke({"messages": errand.question})["messages"][-1].text
    assert answer == errand.answer


@whole_and_streamed
def test_a_full_context_is_recognised(model, stream):
    with pytest.raises(ContextOverflowError):
        list(model.stream(TOO_LONG)) if stream else model.invoke(TOO_LONG)
