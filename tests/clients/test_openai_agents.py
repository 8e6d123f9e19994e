"""OpenAI's Agents SDK, over Responses, which is its default, and over chat completions."""

import pytest
from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool
from errands import MODEL, QUESTION, assert_streamed, each_errand, whole_and_streamed


@pytest.fixture(params=["responses", "chat"])
def config(request):
    return None if request.param == "responses" else RunConfig(model_provider=OpenAIProvider(use_responses=False))


async def run_streamed(agent, question, config):
    """The pieces of text, and the final output."""
    result = Runner.run_streamed(agent, question, run_config=config)
    events = [event.data async for event in result.stream_events() if event.type == "raw_response_event"]
    return [event.delta for event in events if event.type == "response.output_text.delta"], result.final_output


def test_a_chat_streams(run, config):
    pieces, _ = run(run_streamed(Agent(name="agent", model=MODEL), QUESTION, config))
    assert_streamed(pieces)


@each_errand
@whole_and_streamed
def test_a_tool_loop(run, config, errand, stream):
    agent = Agent(name="agent", model=MODEL, instructions=errand.system, tools=[function_tool(errand.tool)])
    if stream:
        _, answer = run(run_streamed(agent, errand.question, config))
    else:
        answer = run(Runner.run(agent, errand.question, run_config=config)).final_output
    assert answer == errand.answer
