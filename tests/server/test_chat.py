"""Chats, tools and schemas, through OpenAI's own client."""

import json
import os
from typing import Literal

import pytest
from pydantic import BaseModel, Field
from running import FRANCE, PARIS, Server, expected

CHATS = expected()["chats"]
TOOLS, ZURICH, TWO_CITIES = CHATS[5]["tools"], CHATS[5]["messages"], CHATS[6]["messages"]
COIN = {
    "type": "function",
    "function": {
        "name": "flip",
        "strict": True,
        "parameters": {
            "properties": {"side": {"enum": ["heads", "tails"]}},
            "required": ["side"],
            "additionalProperties": False,
        },
    },
}


class Place(BaseModel):
    city: Literal["Paris", "Rome"]
    rank: int = Field(ge=1, le=9)


class Verdict(BaseModel):
    sure: bool
    places: list[Place] = Field(min_length=1, max_length=2)


def both_ways(server, messages, **fields):
    """The choice, once streaming has given the same."""
    whole = server.chat(messages, **fields).choices[0]
    with server.client.chat.completions.stream(model="tiny", messages=messages, **fields) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices[0]
    assert summary(streamed) == summary(whole)
    return whole


def summary(choice):
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]
    reasoning = getattr(choice.message, "reasoning_content", None)
    return choice.message.content or None, reasoning, calls, choice.finish_reason


def cities(choice):
    return [json.loads(call.function.arguments)["city"] for call in choice.message.tool_calls]


@pytest.mark.parametrize("chat", [*CHATS[:5], CHATS[7]])
def test_chats_get_upstreams_answers_and_counts(tiny, chat):
    tools = {"tools": chat["tools"]} if "tools" in chat else {}
    assert summary(both_ways(tiny, chat["messages"], **tools)) == (chat["text"], None, [], "stop")
    *chunks, last = tiny.chat(chat["messages"], stream=True, stream_options={"include_usage": True}, **tools)
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (
        len(chat["prompt_ids"]),
        len(chat["output_ids"]),
    )
    assert last.choices == [] and len({chunk.id for chunk in chunks}) == 1


def test_every_form_of_message_gives_the_same_prompt(tiny):
    system, *rest = CHATS[4]["messages"]
    as_parts = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in rest]
    assert tiny.answer([{**system, "role": "developer"}, *as_parts]) == "Rome."
    harmless = {"user": "u", "store": True, "metadata": {"a": "b"}, "stop": None, "tools": None, "n": None}
    assert tiny.answer(FRANCE[0]["content"], extra_body={"session_id": 3, "top_k": -1}, **harmless) == PARIS


def test_limits_and_stop_strings_end_the_answer(tiny):
    assert summary(both_ways(tiny, FRANCE, stop=["nce is", "zzz"]))[::3] == ("The capital of Fra", "stop")
    assert tiny.answer(stop="nce i", extra_body={"include_stop_str_in_output": True}) == "The capital of France i"
    assert summary(tiny.chat(max_completion_tokens=2).choices[0])[::3] == ("The capital", "length")
    assert tiny.chat(max_tokens=30, extra_body={"min_new_tokens": 20}).usage.completion_tokens >= 20
    raw = {"ignore_eos": True, "skip_special_tokens": False}
    assert tiny.answer(max_tokens=len(CHATS[0]["output_ids"]) + 1, extra_body=raw) == f"{PARIS}<|im_end|>"


def test_choices_differ_repeat_under_a_seed_and_count_the_prompt_once(tiny):
    hot = {"temperature": 9, "max_tokens": 8, "seed": -5, "extra_body": {"ignore_eos": True}}
    many = tiny.chat(n=4, **hot)
    texts, streamed = [choice.message.content for choice in many.choices], [""] * 4
    for chunk in tiny.chat(n=4, stream=True, **hot):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert len(set(texts)) == 4 and streamed == texts and tiny.answer(**hot) == texts[0]
    assert (many.usage.prompt_tokens, many.usage.completion_tokens) == (len(CHATS[0]["prompt_ids"]), 32)


def test_logprobs_spell_the_answer_streamed_and_not(tiny):
    messages, text = CHATS[2]["messages"], CHATS[2]["text"]
    whole = tiny.chat(messages, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    chunks = [chunk.choices[0].logprobs for chunk in tiny.chat(messages, logprobs=True, top_logprobs=3, stream=True)]
    assert [entry for logprobs in chunks if logprobs for entry in logprobs.content] == whole
    assert bytes(byte for entry in whole for byte in entry.bytes).decode() == text
    assert all(len(entry.top_logprobs) == 3 and entry.top_logprobs[0].logprob == entry.logprob for entry in whole)


def test_the_model_calls_tools_and_reads_their_results(tiny):
    choice = both_ways(tiny, ZURICH, tools=TOOLS)
    assert summary(choice) == (None, None, [("get_weather", '{"city": "Zürich"}')], "tool_calls")
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "sunny"}
    assert tiny.answer([*ZURICH, choice.message, result], tools=TOOLS) == "It is sunny in Zürich."
    assert cities(both_ways(tiny, TWO_CITIES, tools=TOOLS)) == ["Paris", "Rome"]


def test_tool_choice_is_enforced(tiny):
    assert tiny.answer(tools=TOOLS, tool_choice="none") == PARIS
    assert cities(both_ways(tiny, TWO_CITIES, tools=TOOLS, tool_choice="required")) == ["Paris", "Rome"]
    assert cities(both_ways(tiny, TWO_CITIES, tools=TOOLS, parallel_tool_calls=False)) == ["Paris"]
    flip = {"type": "function", "function": {"name": "flip"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [flip]}}
    for choice in [flip, allowed]:
        forced = both_ways(tiny, ZURICH, tools=[*TOOLS, COIN], tool_choice=choice, parallel_tool_calls=False)
        [(name, arguments)] = summary(forced)[2]
        assert name == "flip" and json.loads(arguments) in [{"side": "heads"}, {"side": "tails"}]


@pytest.mark.parametrize("seed", range(5))
def test_parse_gets_the_schema_from_a_model_that_never_saw_json(tiny, seed):
    parse = tiny.client.chat.completions.parse
    choices = parse(model="tiny", messages=FRANCE, response_format=Verdict, temperature=5, seed=seed, n=2).choices
    assert [type(choice.message.parsed) for choice in choices] == [Verdict, Verdict]


def test_json_mode_begins_an_object(tiny):
    assert tiny.answer(response_format={"type": "json_object"}, max_tokens=9).startswith("{")


def test_thinking_is_separate_can_be_turned_off_and_precedes_a_schema(thinker):
    assert summary(both_ways(thinker, FRANCE)) == (PARIS, "That is Paris.", [], "stop")
    for off in [
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"enable_thinking": False},
        {"reasoning_effort": "none"},
    ]:
        assert summary(both_ways(thinker, FRANCE, extra_body=off)) == (PARIS, None, [], "stop")
    assert cities(both_ways(thinker, ZURICH, tools=TOOLS)) == ["Zürich"]
    message = (
        thinker.client.chat.completions.parse(model="tiny", messages=FRANCE, response_format=Place).choices[0].message
    )
    assert (message.reasoning_content, type(message.parsed)) == ("That is Paris.", Place)


@pytest.mark.parametrize("backend", ["cpu", "wgpu", "cuda"])
def test_every_backend_chats_calls_and_obeys_masks_and_bias(backend):
    driver = {"LD_LIBRARY_PATH": os.environ["HALFBYTE_STAND_IN_DRIVER"]} if backend == "cuda" else {}
    with Server("--cache-max-entry-count=16", "--max-prefill-token-num=256", backend=backend, **driver) as server:
        assert server.client.models.retrieve("tiny").backend == backend
        assert both_ways(server, FRANCE).message.content == PARIS
        assert cities(server.chat(ZURICH, tools=TOOLS).choices[0]) == ["Zürich"]
        # Nothing could be further from what the model wants to say.
        only = {"type": "json_schema", "json_schema": {"name": "only", "schema": {"const": "~^"}}}
        assert server.answer(response_format=only) == '"~^"'
        [tilde] = json.loads(server.call("/v1/encode", {"input": "~"}).text)["input_ids"]
        assert server.answer(logit_bias={tilde: 100}, max_tokens=3) == "~~~"
