"""pydantic-ai, over each of its three providers that we speak."""

import pytest
from errands import MODEL, QUESTION, assert_streamed, each_errand, whole_and_streamed
from pydantic_ai import Agent

each_provider = pytest.mark.parametrize("provider", ["openai", "openai-chat", "anthropic"])


async def run_streamed(agent, question):
    async with agent.run_stream(question) as result:
        return [piece async for piece in result.stream_text(delta=True, debounce_by=None)]


@each_provider
def test_a_chat_streams(run, provider):
    assert_streamed(run(run_streamed(Agent(f"{provider}:{MODEL}"), QUESTION)))


@each_provider
@each_errand
@whole_and_streamed
def test_a_tool_loop(run, provider, errand, stream):
    agent = Agent(f"{provider}:{MODEL}", instructions=errand.system, tools=[errand.tool])
    if stream:
        answer = "".join(run(run_streamed(agent, errand.question)))
    else:
        answer = run(agent.run(errand.question)).output
    assert answer == errand.answer
