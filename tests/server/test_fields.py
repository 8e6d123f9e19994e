"""The fields that vLLM's and lmdeploy's clients send, unknown ones, and the tokenizer's routes."""

import json

import pytest
from running import CHAT, FRANCE, PARIS, TEXT, Server, expected
from scripted import scripted

CHATS = expected()["chats"]


def test_stop_token_ids_end_the_answer_even_past_end_tokens(tiny):
    third = CHATS[0]["output_ids"][2]
    for more in [{}, {"ignore_eos": True}]:
        choice = tiny.chat(extra_body={"stop_token_ids": [third], **more}).choices[0]
        assert (choice.message.content, choice.finish_reason) == ("The capital", "stop")


def test_do_sample_overrules_the_default_and_the_temperature(tiny):
    assert tiny.answer(temperature=100, seed=1, max_tokens=20, extra_body={"do_sample": False}) == PARIS
    unsure = {"max_tokens": 30, "seed": 1, "extra_body": {"ignore_eos": True}}
    greedy, at_one = (tiny.complete("zq", temperature=each, **unsure).choices[0].text for each in [0, 1])
    unsure["extra_body"]["do_sample"] = True
    assert tiny.complete("zq", **unsure).choices[0].text == at_one != greedy


def test_max_tokens_of_minus_one_runs_to_the_end_of_the_context():
    with Server("--session-len=64") as server:
        assert server.complete("a", max_tokens=-1, extra_body={"ignore_eos": True}).usage.total_tokens == 64
        assert server.answer(max_tokens=-1) == PARIS


def test_special_tokens_get_spaces_between_them_only_if_asked(tmp_path):
    with Server(model=scripted(tmp_path, ["<a>", "<b>", "Hm.", "<c>"], special=["<a>", "<b>", "<c>"])) as server:
        shown, spaced = {"skip_special_tokens": False}, {"spaces_between_special_tokens": True}
        answers = [server.answer(extra_body=fields) for fields in [shown, {**shown, **spaced}, spaced]]
        assert answers == ["<a><b>Hm.<c>", "<a> <b>Hm.<c>", "Hm."]


def test_the_last_message_can_be_continued_or_left_closed(tiny, thinker):
    begun = [*FRANCE, {"role": "assistant", "content": "The capital"}]
    going_on = {"continue_final_message": True}
    assert tiny.prompt(messages=begun, **going_on) == CHATS[0]["prompt"] + "The capital"
    assert tiny.prompt(messages=begun, add_generation_prompt=False) == CHATS[0]["prompt"] + "The capital<|im_end|>\n"
    assert tiny.answer(begun, extra_body=going_on) == " of France is Paris."
    thought = [*FRANCE, {"role": "assistant", "content": "<think>\nThat is"}]
    message = thinker.chat(thought, extra_body=going_on).choices[0].message
    assert (message.reasoning_content, message.content) == (" Paris.", PARIS)


def test_a_later_system_message_reaches_a_model_whose_template_takes_only_a_first_one(tiny):
    turns = [("system", "A."), ("developer", "B."), ("user", "C."), ("system", "D.")]
    messages = [{"role": role, "content": content} for role, content in turns]
    assert "<|im_start|>system\nD." in tiny.prompt(messages=messages)
    with Server(model="mistral-window") as server:
        assert "[INST] A.\n\nB.\n\nC.\n\nD. [/INST]" in server.prompt(messages=messages)


THINKING_TEMPLATE = """{{ raise_exception('no') if reasoning_effort | default('low') not in ['low', 'xhigh'] }}
{{- enable_thinking }},{{ thinking }},{{ reasoning_effort }},{% for m in messages %}{{ m.reasoning_content }}
{{- m.reasoning }}{{ m.thinking }}{% endfor %}"""


def test_thinking_reaches_the_template_under_every_spelling(tmp_path):
    wishes = [
        ({}, ",,"),
        *[({"reasoning_effort": effort}, "True,True,low") for effort in ["minimal", "low", "medium"]],
        *[({"reasoning_effort": effort}, "True,True,xhigh") for effort in ["high", "xhigh", "max"]],
        ({"reasoning_effort": "none"}, "False,False,"),
        ({"reasoning": {"effort": "high"}}, "True,True,xhigh"),
        ({"reasoning": {"enabled": False}}, "False,False,"),
        ({"thinking": {"type": "disabled"}}, "False,False,"),
        ({"think": True}, "True,True,"),
        ({"enable_thinking": True, "chat_template_kwargs": {"thinking": False}}, "False,False,"),
    ]
    thoughts = [{key: "Hm"} for key in ["reasoning_content", "reasoning", "thinking"]]
    with Server(model=scripted(tmp_path, [], template=THINKING_TEMPLATE)) as server:
        for fields, variables in wishes:
            assert server.prompt(messages=FRANCE, **fields) == variables + ",", fields
        for thought in [*thoughts, {"content": [{"type": "thinking", "thinking": "Hm"}]}]:
            assert server.prompt(messages=[{"role": "assistant", **thought}]) == ",,,HmHmHm"


def test_an_unknown_field_is_ignored_and_logged_once_escaped_and_only_so_often():
    odd = {"temprature": 9, "a\n\x1b[2Jb" + "c" * 999: 1, "stream_options": {"colour": 1}, "user": "known"}
    with Server("--log-level=error") as server:
        for _ in range(2):
            assert server.answer(extra_body=odd) == PARIS
        assert server.call(TEXT, {"prompt": "a", **{f"field{index}": 1 for index in range(500)}}).status == 200
    notes = [line.removeprefix("note: ignoring the unknown field ") for line in server.log if "unknown field" in line]
    assert sorted(notes[:3]) == ['"a\\n\\u{1b}[2Jb' + "c" * 57 + '"\n', '"stream_options.colour"\n', '"temprature"\n']
    assert len(notes) == 64 and "no more will be named" in notes[-1]


def test_a_field_that_we_cannot_honour_passes_only_if_it_asks_for_nothing(tiny):
    assert tiny.answer(extra_body={"use_beam_search": False, "bad_words": [], "guided_json": None}) == PARIS
    error = json.loads(tiny.call(CHAT, {"messages": FRANCE, "bad_words": ["Paris"]}).text)["error"]
    assert (error["param"], error["code"]) == ("bad_words", "unsupported_parameter")


@pytest.mark.parametrize("model", ["qwen2-awq", "llama3-bf16", "mistral-window"])
def test_tokenize_and_detokenize_agree_with_upstream(model):
    with Server("--session-len=512", "--api-keys=key", model=model) as server:

        def post(route, **fields):
            return json.loads(server.call(route, fields, Authorization="Bearer key").text)

        for chat in expected(model)["chats"]:
            ids = chat["prompt_ids"]
            answer = post("/tokenize", messages=chat["messages"], tools=chat.get("tools"))
            assert answer == {"count": len(ids), "max_model_len": 512, "tokens": ids, "token_strs": None}
            assert post("/tokenize", prompt=chat["prompt"], add_special_tokens=False)["tokens"] == ids
            assert post("/detokenize", tokens=chat["output_ids"]) == {"prompt": chat["text"]}
        with_bos = post("/tokenize", prompt="a", return_token_strs=True)
        assert with_bos["tokens"] == post("/v1/encode", input="a")["input_ids"] and "a" in with_bos["token_strs"][-1]
        assert post("/detokenize", tokens=[10**6])["error"]["param"] == "tokens"
        assert server.call("/tokenize", {"prompt": "a"}).status == 401
