"""Whatever is put in any place of a good call, it is answered or refused in our own words."""

import dataclasses
import random

import halfbyte
import halfbyte.vl
import pytest
from halfbyte import ChatTemplateConfig, GenerationConfig, PytorchEngineConfig
from support import CHECKPOINTS, TINY, image

LOOP = []
LOOP.append(LOOP)
ODD = [
    None,
    True,
    0,
    -1,
    2**70,
    1.5,
    float("inf"),
    "",
    "a",
    "\0",
    "\ud800",
    b"a",
    [],
    [1],
    [{}],
    {},
    {1: 2},
    LOOP,
    int,
    {1},
]
CALL = {"id": "1", "function": {"name": "f", "arguments": {"a": 1}}}
PICTURE = {"type": "image_url", "image_url": {"url": str(image("small")), "max_dynamic_patch": 1, "detail": "high"}}
MESSAGES = [
    {"role": "user", "content": [PICTURE, {"type": "text", "text": "a"}], "name": "b"},
    {"role": "assistant", "content": "a", "reasoning_content": "b", "tool_calls": [CALL]},
    {"role": "tool", "content": "a", "tool_call_id": "1"},
]
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
GENERATION = {"do_sample": True, "top_k": 5, "stop_words": ["a"], "bad_words": ["a"], "logprobs": 1, "n": 1}


def damaged(value, chance):
    """`value`, with one of its parts at any depth replaced."""
    if not (isinstance(value, dict | list | tuple) and value):
        return chance.choice(ODD)
    copy = dict(value) if isinstance(value, dict) else list(value)
    key = chance.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    copy[key] = damaged(copy[key], chance) if chance.random() < 0.75 else chance.choice(ODD)
    return type(value)(copy)


def survives(call, arguments, count):
    call(**arguments)
    chance = random.Random(0)
    for _ in range(count):
        bad = damaged(arguments, chance)
        try:
            call(**bad)
        except halfbyte.Error as error:
            assert "bug" not in str(error), bad


def test_chat():
    with halfbyte.load(CHECKPOINTS / "qwen3_5-awq", backend="cpu") as model:
        options = {
            "tools": TOOLS,
            "stop": ["a"],
            "seed": 1,
            "top_k": 1,
            "schema": {"type": "null"},
            "tool_choice": "auto",
        }
        options |= {"images": [image("small")], "chat_template_kwargs": {"a": 1}, "stop_token_ids": [1]}
        survives(lambda **given: model.chat(max_tokens=1, **given), {"prompt": [MESSAGES, "a"], **options}, 1500)
        survives(lambda **given: model.generate(max_tokens=1, **given), {"prompt": ["a"], "min_p": 0.1}, 100)


def test_embed():
    with halfbyte.load(CHECKPOINTS / "qwen3-embedding", backend="cpu") as model:
        survives(model.embed, {"text": ["a"], "prompt_name": "query", "dimensions": 2}, 200)


def test_pipeline_calls():
    with halfbyte.pipeline(CHECKPOINTS / "qwen3_5-awq", backend="cpu") as pipe:

        def call(config, **given):
            fields = config if isinstance(config, dict) and config.keys() == GENERATION.keys() else {}
            pipe(gen_config=GenerationConfig(max_new_tokens=1, **fields), **given)

        prompts = [MESSAGES, ("a", [image("small")]), "a"]
        survives(call, {"prompts": prompts, "config": GENERATION, "mm_processor_kwargs": {"max_pixels": 9999}}, 1500)
        survives(pipe.get_ppl, {"input_ids": [[1, 2], [3, 4]]}, 100)


@pytest.mark.parametrize("odd", ODD, ids=map(str, range(len(ODD))))
def test_loading(odd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    loads = [lambda: halfbyte.load(odd), lambda: halfbyte.quantize(TINY, odd), lambda: halfbyte.vl.load_image(odd)]
    for name in halfbyte._options.LoadOptions.__annotations__:
        loads.append(lambda name=name: halfbyte.load(TINY, **{"backend": "cpu", name: odd}))
    for place, kind in [("backend_config", PytorchEngineConfig), ("chat_template_config", ChatTemplateConfig)]:
        for field in dataclasses.fields(kind):
            config = dataclasses.replace(kind() if kind is PytorchEngineConfig else kind("hf"), **{field.name: odd})
            loads.append(
                lambda given={place: config}: halfbyte.pipeline(TINY, backend="cpu", **given)(
                    "a", GenerationConfig(max_new_tokens=1)
                )
            )
    for load in loads:
        try:
            load()
        except halfbyte.Error as error:
            assert "bug" not in str(error)
