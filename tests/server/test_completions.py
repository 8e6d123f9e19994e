"""Text completions, log-probabilities and `/v1/encode`."""

import json
from itertools import pairwise

import numpy as np
import pytest
from running import CHECKPOINTS, PARIS, Server, expected
from safetensors.numpy import load_file

FRANCE, COUNT = expected()["chats"][:2]


def test_every_form_of_prompt_is_answered_in_order(tiny):
    def texts(prompt, **fields):
        return [choice.text for choice in tiny.complete(prompt, max_tokens=60, **fields).choices]

    for form in ["prompt", "prompt_ids"]:
        assert texts(FRANCE[form]) == [PARIS]
        assert texts([FRANCE[form], COUNT[form]], n=2) == [PARIS, PARIS, COUNT["text"], COUNT["text"]]
    assert texts(FRANCE["prompt"], echo=True) == [FRANCE["prompt"] + PARIS]
    assert "".join(chunk.choices[0].text for chunk in tiny.complete(FRANCE["prompt"], stream=True)) == PARIS
    assert tiny.complete(COUNT["prompt"]).usage.completion_tokens == 16


def test_a_prompts_logprobs_are_upstreams():
    upstream = expected("qwen2-f16")
    logits = load_file(CHECKPOINTS / "expected/qwen2-f16.safetensors")["logits"].astype(np.float64)
    wanted, ids = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True), upstream["ids"]
    with Server("--max-batch-size=3", model="qwen2-f16") as server:
        # The second finds the first's pages, and must not skip them.
        first, found = (server.complete(ids, echo=True, logprobs=2, max_tokens=0).choices[0].logprobs for _ in range(2))
    assert first == found and len(found.tokens) == len(ids) and found.token_logprobs[0] is None
    for row, position in enumerate(upstream["rows"]):
        if position + 1 < len(ids):
            assert abs(found.token_logprobs[position + 1] - wanted[row, ids[position + 1]]) < 0.05
            assert abs(max(found.top_logprobs[position + 1].values()) - wanted[row].max()) < 0.05


def test_offsets_point_at_their_tokens(tiny):
    [choice] = tiny.complete(FRANCE["prompt"], echo=True, logprobs=0).choices
    assert "".join(choice.logprobs.tokens) == choice.text
    for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert choice.text.startswith(token, offset)


def test_best_of_keeps_the_likeliest(tiny):
    hot = {"temperature": 5, "seed": 1, "logprobs": 0, "extra_body": {"ignore_eos": True}}
    ranked = sorted(tiny.complete("A", n=6, **hot).choices, key=lambda choice: -sum(choice.logprobs.token_logprobs))
    best = tiny.complete("A", n=2, best_of=6, **hot).choices
    assert [(choice.index, choice.text) for choice in best] == [(0, ranked[0].text), (1, ranked[1].text)]


def test_encode_has_lmdeploys_shape():
    with Server(model="llama3-bf16") as server:

        def encode(**fields):
            return json.loads(server.call("/v1/encode", fields).text)

        chat = expected("llama3-bf16")["chats"][0]
        ids, question = chat["prompt_ids"], chat["messages"][0]["content"]
        assert encode(input=question, do_preprocess=True) == {"input_ids": ids, "length": len(ids)}
        assert encode(input=[chat["prompt"], ""], add_bos=False) == {"input_ids": [ids, []], "length": [len(ids), 0]}
        assert encode(input="")["input_ids"] == ids[:1]


@pytest.fixture(scope="module")
def mistral():
    """Its tokenizer is SentencePiece-style: decoding drops the first space of a text."""
    with Server(model="mistral-window") as server:
        yield server


ASKED = expected("mistral-window")["chats"][0]
# transformers decodes the prompt's and the answer's ids together to these two joined.
QUESTION, CONTINUATION = "[INST] What is the capital of France? [/INST]", " " + PARIS


@pytest.mark.parametrize("prompt", [QUESTION, ASKED["prompt_ids"]], ids=["text", "ids"])
def test_a_completion_keeps_its_first_space(mistral, prompt):
    for echo, text in [(False, CONTINUATION), (True, QUESTION + CONTINUATION)]:
        assert [choice.text for choice in mistral.complete(prompt, echo=echo, n=2).choices] == [text, text]
        assert "".join(chunk.choices[0].text for chunk in mistral.complete(prompt, echo=echo, stream=True)) == text
    assert mistral.complete(prompt, stop=" The").choices[0].text == ""
    assert mistral.complete(prompt, stop=["] The", " is"]).choices[0].text == " The capital of France"


def test_a_chats_answer_has_no_first_space(mistral):
    assert mistral.answer() == ASKED["text"]


@pytest.mark.parametrize("prompt", [QUESTION, ASKED["prompt_ids"]], ids=["text", "ids"])
def test_offsets_skip_what_the_text_leaves_out(mistral, prompt):
    # The prompt starts with BOS and a space, and neither is in its text.
    for echo, hidden in [(False, []), (True, ["<s>", " "])]:
        [choice] = mistral.complete(prompt, echo=echo, logprobs=0).choices
        tokens, offsets = choice.logprobs.tokens, choice.logprobs.text_offset
        shown = [choice.text[start:end] for start, end in pairwise([*offsets, None])]
        assert tokens == hidden + shown[len(hidden) :] and offsets[len(hidden)] == 0
        chunks = mistral.complete(prompt, echo=echo, logprobs=0, stream=True)
        assert [offset for chunk in chunks for offset in chunk.choices[0].logprobs.text_offset] == offsets


def test_a_completion_finishes_its_prompts_last_character(mistral):
    # The tokens of bytes follow three special ones.
    *begun, last = (3 + byte for byte in "a你".encode())

    def complete(**fields):
        return mistral.complete(begun, logit_bias={last: 100}, logprobs=0, **{"max_tokens": 1} | fields).choices[0]

    assert (complete().text, complete().logprobs.text_offset) == ("你", [0])
    assert complete(echo=True).text == "a你"
    assert complete(echo=True, max_tokens=0).text == "a\ufffd\ufffd"
