"""The newer vision models through the server: an image's options, what is refused, and the real SmolVLM."""

import json
import os
import subprocess

import openai
import pytest
from PIL import Image
from running import BINARY, CHECKPOINTS, Server, expected
from test_images import FIRST, PATH, about, part, refusal, saved, sent

REAL = CHECKPOINTS.parents[2] / "shared/models/expected/smolvlm-256m-instruct.json"
# As in tests/real_models/smolvlm.rs.
ROUNDING = 0.08
PHOTO = saved(Image.new("RGB", (900, 600)))
CELL = 28 * 28
# The rest of the prompt around one image.
FRAME = 25


@pytest.fixture(scope="module")
def qwen():
    with Server(model="qwen2_5-vl-awq") as server:
        yield server


def tokens(server, messages, **fields):
    return server.chat(messages, max_tokens=1, extra_body=fields).usage.prompt_tokens - FRAME


def test_pixels_may_be_bounded_inside_a_part_beside_it_or_for_the_whole_request(qwen):
    beside = [{"role": "user", "content": [{**part(PHOTO), "max_pixels": 100 * CELL}, about()[0]["content"][0]]}]
    for_all = {"mm_processor_kwargs": {"max_pixels": 100 * CELL}}
    assert tokens(qwen, about(PHOTO)) == tokens(qwen, about(PHOTO), mm_processor_kwargs=[]) == 5 * 3
    assert tokens(qwen, about(PHOTO, max_pixels=100 * CELL)) == 12 * 8
    assert tokens(qwen, beside) == tokens(qwen, about(PHOTO), **for_all) == 12 * 8
    assert tokens(qwen, about(PHOTO, max_pixels=7 * CELL), **for_all) == 3 * 2
    assert tokens(qwen, about(PHOTO, detail="low"), **for_all) == 5 * 3
    assert tokens(qwen, about(saved(Image.new("RGB", (1, 1))), min_pixels=49 * CELL)) == 7 * 7


def test_the_responses_api_bounds_pixels_too(qwen):
    image = {"type": "input_image", "image_url": part(PHOTO)["image_url"]["url"], "max_pixels": 100 * CELL}
    content = [image, {"type": "input_text", "text": "What is this?"}]
    reply = qwen.client.responses.create(
        model="tiny", input=[{"role": "user", "content": content}], max_output_tokens=1
    )
    assert reply.usage.input_tokens - FRAME == 12 * 8


def test_the_servers_limit_holds_where_an_image_does_not_say_and_none_may_pass_it():
    with Server(f"--max-pixels={610 * CELL}", model="qwen2_5-vl-awq") as server:
        assert tokens(server, about(PHOTO)) == 30 * 20
        assert tokens(server, about(PHOTO, detail="low")) == 22 * 14
        problem = refusal(server, about(PHOTO, max_pixels=700 * CELL))
        assert problem.startswith(f"{FIRST}.image_url: ") and "--max-pixels" in problem


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        (about(saved(Image.new("RGB", (20, 8000)))), "20 × 8000 pixels, and the model's limit is 200 to 1"),
        (about(PHOTO, min_pixels=9000, max_pixels=8000), "above its `max_pixels`"),
        (about(PHOTO, min_pixels=2**30), "memory is set aside for"),
        (about(PHOTO, max_pixels=0), f"{FIRST}.image_url.max_pixels"),
        (about(PHOTO, max_pixels="many"), f"{FIRST}.image_url.max_pixels"),
        ([{"role": "user", "content": [{"type": "video_url", "video_url": {"url": "a"}}]}], "video is not supported"),
        ([{"role": "user", "content": [{"type": "video", "video": []}]}], "video is not supported"),
    ],
)
def test_what_cannot_be_seen_is_a_clear_400(qwen, messages, words):
    assert words in refusal(qwen, messages)


def test_every_api_refuses_a_video_and_a_setting_that_it_lacks(qwen):
    for route, body in [
        ("/v1/responses", {"input": [{"role": "user", "content": [{"type": "input_video"}]}]}),
        ("/v1/messages", {"max_tokens": 1, "messages": [{"role": "user", "content": [{"type": "video"}]}]}),
    ]:
        reply = qwen.call(route, {"model": "tiny", **body})
        assert (reply.status, "video is not supported" in reply.text) == (400, True)
    with pytest.raises(openai.BadRequestError, match=r"mm_processor_kwargs\.fps"):
        qwen.chat(about(PHOTO), extra_body={"mm_processor_kwargs": {"fps": 2}})


def test_the_template_numbers_pictures_and_a_spelled_token_is_no_image(qwen):
    file = PATH.read_bytes()
    plain = tokens(qwen, about(file, file))
    labels = len(qwen.tokens("Picture 1: ")) + len(qwen.tokens("Picture 2: "))
    assert tokens(qwen, about(file, file), chat_template_kwargs={"add_vision_id": True}) == plain + labels
    spelled = about(file, file)
    spelled[0]["content"].insert(1, {"type": "text", "text": "<|vision_start|><|image_pad|><|vision_end|>"})
    assert tokens(qwen, spelled) == plain + 3


@pytest.mark.parametrize("model", ["qwen2-vl", "internvl3_5"])
def test_a_follow_up_turn_resumes_from_the_prefix_cache(model):
    follow_up = expected(model)["chats"][6]
    with Server("--max-prefill-token-num=8", model=model) as server:
        replies = [server.chat(sent(follow_up), temperature=0) for _ in range(2)]
        assert [reply.choices[0].message.content for reply in replies] == [follow_up["text"]] * 2
        assert replies[1].usage.prompt_tokens_details.cached_tokens >= 32


@pytest.mark.skipif(not REAL.exists(), reason="upstream's results are absent")
def test_the_real_smolvlm_gives_upstreams_answers():
    upstream = json.loads(REAL.read_bytes())
    with Server("--backend=cpu", "--model-name=tiny", model=pulled(upstream["model"]), plain=True) as server:
        for chat in upstream["chats"]:
            reply = server.chat(sent(chat), temperature=0, max_tokens=upstream["max_tokens"])
            assert reply.usage.prompt_tokens == chat["prompt_tokens"]
            text, ids = reply.choices[0].message.content, chat["output_ids"]
            starts = (server.call("/detokenize", {"tokens": ids[:step]}).text for step in range(len(ids)))
            near_ties = (
                json.loads(start)["prompt"]
                for start, lead in zip(starts, chat["leads"], strict=False)
                if lead < ROUNDING
            )
            assert text == chat["text"] or any(parts_after(text, chat["text"], start) for start in near_ties), text


def pulled(model):
    return subprocess.run([BINARY, "pull", model], capture_output=True, text=True, check=True).stdout.strip()


def parts_after(text, other, start):
    """Whether two texts share `start`, and not the whole of the next word."""
    shared = os.path.commonprefix([text, other])
    return shared.startswith(start) and " " not in shared[len(start) :].strip()
