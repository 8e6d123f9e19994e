"""lmdeploy's API. Expected answers are upstream's, and expected behaviour is from lmdeploy 0.16's source."""

import base64
import dataclasses
import functools
import http.server
import json
import threading

import halfbyte
import numpy as np
import pytest
from halfbyte import (
    ChatTemplateConfig,
    GenerationConfig,
    PytorchEngineConfig,
    RequestError,
    SpeculativeConfig,
    TurbomindEngineConfig,
    VisionConfig,
    pipeline,
)
from halfbyte.vl import load_image
from halfbyte.vl.constants import IMAGE_TOKEN
from PIL import Image
from safetensors.numpy import load_file
from support import CHECKPOINTS, FRANCE, PARIS, SHARED, TINY, expected, image, python

CHATS = expected()["chats"]
SEEN = expected("internvl2-awq")["chats"][2:]
SCRIPT = """
    import sys
    from PIL import Image
    path, pil_image = sys.argv[1], Image.open(sys.argv[2])

    from halfbyte import pipeline, TurbomindEngineConfig
    pipe = pipeline(path, backend_config=TurbomindEngineConfig(session_len=8192, cache_max_entry_count=0.5, model_format="awq"))
    pipe.vl_encoder.model.config.max_dynamic_patch = 4
    print(pipe(("What is this?", pil_image)).text)
"""  # noqa: E501


@pytest.mark.parametrize(
    "checkpoints", [CHECKPOINTS, pytest.param(SHARED / "checkpoints", marks=pytest.mark.real_model)]
)
def test_an_lmdeploy_script_runs_with_one_import_changed(checkpoints):
    upstream = json.loads((checkpoints / "expected/internvl2-awq.json").read_text(encoding="utf-8"))["chats"][2]
    assert (
        python(SCRIPT, checkpoints / "internvl2-awq", checkpoints / "images/wide.png").stdout == upstream["text"] + "\n"
    )


def test_a_response_has_upstreams_tokens_and_all_that_the_model_wrote(pipe):
    for chat in CHATS:
        response = pipe(chat["messages"], tools=chat.get("tools"))
        assert (response.text, response.token_ids, response.finish_reason) == (chat["text"], chat["output_ids"], "stop")
        assert response.input_token_len == len(chat["prompt_ids"])
        assert response.generate_token_len == len(chat["output_ids"])
    assert pipe(CHATS[0]["prompt"], do_preprocess=False).text == PARIS
    with pipeline(CHECKPOINTS / "qwen3-awq") as thinker:
        assert thinker(FRANCE).text == expected("qwen3-awq")["chats"][0]["text"]
        assert thinker(FRANCE, enable_thinking=False).text == PARIS


def test_a_list_keeps_its_order_has_a_config_each_and_shows_progress(pipe, capfd):
    configs = [GenerationConfig(), GenerationConfig(max_new_tokens=1), GenerationConfig(stop_words=[" is"])]
    responses = pipe(["Count to ten.", CHATS[0]["messages"], FRANCE], configs, use_tqdm=True)
    assert [(each.index, each.text, each.finish_reason) for each in responses] == [
        (0, CHATS[1]["text"], "stop"),
        (1, "The", "length"),
        (2, "The capital of France", "stop"),
    ]
    assert capfd.readouterr().err.endswith("] 3/3\n")


def test_streams_add_up_to_the_whole_responses(pipe):
    prompts = [chat["messages"] for chat in CHATS[:4]]
    config = GenerationConfig(logprobs=2)
    parts = list(pipe.stream_infer(prompts, gen_config=config))
    for whole in pipe(prompts, config):
        own = [part for part in parts if part.index == whole.index]
        assert [part.finish_reason for part in own] == [None] * whole.generate_token_len + ["stop"]
        assert functools.reduce(halfbyte.Response.extend, own) == whole


def test_a_session_carries_its_history(pipe):
    session = pipe.session()
    session.history.append(([{"role": "system", "content": "Be brief."}, *CHATS[0]["messages"]], "Paris."))
    assert "".join(part.text for part in pipe.chat("And of Italy?", session, stream_response=True)) == "Rome."
    assert session.history[-1] == ("And of Italy?", "Rome.")
    assert session.response.input_token_len == len(CHATS[4]["prompt_ids"])
    assert pipe.chat(FRANCE).history == [(FRANCE, PARIS)]


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits.astype(np.float64), axis=-1, keepdims=True)


def test_get_ppl_and_logprobs_are_those_of_upstreams_logits():
    ids = expected()["ids"]
    upstream = load_file(CHECKPOINTS / "expected/qwen2-awq.safetensors")
    assert expected()["rows"][:7] == list(range(7))
    losses = -log_softmax(upstream["logits"][:7])[range(7), ids[1:8]]
    with pipeline(TINY, backend="reference") as pipe:
        assert pipe.get_ppl([ids[:8], ids[:3]]) == pytest.approx([losses.mean(), losses[:2].mean()], rel=0.004)
        assert pipe.get_ppl(np.array(ids[:8])) == pytest.approx([losses.mean()], rel=0.004)
        first = pipe(FRANCE, GenerationConfig(logprobs=3)).logprobs[0]
    logprobs = log_softmax(upstream["chat.0.logits"].flatten())
    assert first == pytest.approx({token: logprobs[token] for token in np.argsort(-logprobs)[:3]}, abs=0.05)


def test_sampling_and_stopping_fields_are_honoured(pipe):
    def answer(**fields):
        return pipe(FRANCE, GenerationConfig(**{"max_new_tokens": 30, **fields}))

    wild = {"do_sample": True, "temperature": 20, "top_k": 0}
    assert (
        answer(**wild, random_seed=1).text == answer(**wild, random_seed=1).text != answer(**wild, random_seed=2).text
    )
    assert [answer(**{**wild, name: value}).text for name, value in [("top_k", 1), ("top_p", 0), ("min_p", 1)]] == [
        PARIS
    ] * 3
    assert answer(temperature=20).text == PARIS
    assert answer(stop_token_ids=[CHATS[0]["output_ids"][2]]).text == "The capital"
    assert answer(stop_words=[" of"], include_stop_str_in_output=True).text == "The capital of"
    assert "Paris" not in answer(bad_words=["Paris"]).text
    assert CHATS[0]["output_ids"][0] not in answer(bad_token_ids=CHATS[0]["output_ids"][:1]).token_ids
    assert answer(min_new_tokens=20).generate_token_len >= 20
    assert answer(ignore_eos=True, skip_special_tokens=False).text.startswith(PARIS + "<|im_end|>")
    forced = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": {"a": 1}}}}
    assert json.loads(answer(response_format=forced).text) == {"a": 1}


def test_every_form_of_a_prompt_with_images(seer):
    wide, tall, small = (Image.open(image(name)) for name in ("wide", "tall", "small"))
    data_url = "data:image/png;base64," + base64.b64encode(image("tall").read_bytes()).decode()
    text = {"type": "text", "text": "What is this?"}
    cases = [
        (("What is this?", wide), 0),
        (([tall], "What is this?"), 1),
        (("What is this?", data_url), 1),
        (("What is this?", load_image(str(image("small")))), 2),
        (("Compare them.", [wide, small]), 3),
        ((f"{IMAGE_TOKEN}\n{IMAGE_TOKEN}\nCompare them.", [wide, small]), 3),
        ([{"role": "user", "content": [{"type": "image_data", "image_data": {"data": wide}}, text]}], 0),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": str(image("small"))}}, text]}], 2),
    ]
    for response, (_, index) in zip(seer([prompt for prompt, _ in cases]), cases, strict=True):
        assert (response.text, response.input_token_len) == (SEEN[index]["text"], len(SEEN[index]["prompt_ids"]))
    with pytest.raises(RequestError, match="2 times, and 1 images"):
        seer((IMAGE_TOKEN * 2, wide))


def test_max_dynamic_patch_bounds_the_tiles(seer):
    def tiles(**options):
        # A tile is four tokens.
        return (seer(("What is this?", strip), **options).input_token_len - len(SEEN[2]["prompt_ids"])) // 4 + 1

    strip = Image.new("RGB", (56 * 12, 56))
    config = seer.vl_encoder.model.config
    assert (config.max_dynamic_patch, tiles()) == (6, 6 + 1)
    for most, with_thumbnail in [(4, 5), (1, 1), (12, 13)]:
        config.max_dynamic_patch = most
        assert tiles() == with_thumbnail
    assert tiles(mm_processor_kwargs={"max_dynamic_patch": 2}) == 3
    with pytest.raises(RequestError, match="config.use_thumbnail` is not supported"):
        config.use_thumbnail = False


def test_linked_images_come_only_from_allowed_hosts(seer, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=image("wide").parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as host:
        threading.Thread(target=host.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{host.server_port}/wide.png"
        assert load_image(url).tobytes() == Image.open(image("wide")).convert("RGB").tobytes()
        assert seer(("What is this?", url)).text == SEEN[0]["text"]
        with pytest.raises(RequestError, match="404"):
            load_image(url + ".gone")
        with pytest.raises(RequestError, match="not among the `allowed_media_domains`"):
            pipeline(CHECKPOINTS / "internvl2-awq", allowed_media_domains=["images.test"])(("What is this?", url))
        host.shutdown()


def test_bad_images_are_errors_that_name_them(seer, tmp_path):
    (tmp_path / "cut.png").write_bytes(image("wide").read_bytes()[:-200])
    for bad, error, message in [
        (tmp_path / "absent.png", halfbyte.FileError, "absent.png: cannot be read"),
        (tmp_path, halfbyte.FileError, "not a regular file"),
        (tmp_path / "cut.png", halfbyte.FileError, "cut.png: the image cannot be decoded"),
        (Image.open(tmp_path / "cut.png"), RequestError, "cannot be decoded"),
        (Image.new("RGB", (0, 5)), RequestError, "shows nothing"),
        (np.zeros((4, 4, 3)), RequestError, "not a ndarray"),
        ([image("small")] * 33, RequestError, "limit of 32"),
    ]:
        with pytest.raises(error, match=message):
            seer(("What is this?", bad))


def test_chat_template_configs(tmp_path):
    marks = {role: f"<|im_start|>{role}\n" for role in ("system", "user", "assistant")}
    ends = {"eosys": "<|im_end|>\n", "eoh": "<|im_end|>\n", "eoa": "<|im_end|>", "separator": "\n"}
    described = ChatTemplateConfig("mine", meta_instruction="Be brief.", **marks, **ends)
    (tmp_path / "template.json").write_text(described.to_json(), encoding="utf-8-sig", newline="\r\n")
    named = ChatTemplateConfig("qwen", meta_instruction="Be brief.")
    for config in [ChatTemplateConfig.from_json(tmp_path / "template.json"), named]:
        response = pipeline(TINY, chat_template_config=config)(CHATS[4]["messages"][1:])
        assert (response.text, response.input_token_len) == ("Rome.", len(CHATS[4]["prompt_ids"]))
    raw = ChatTemplateConfig("qwen", capability="completion", stop_words=[" is"])
    assert pipeline(TINY, chat_template_config=raw)(CHATS[0]["prompt"]).text == "The capital of France"
    with pytest.raises(RequestError, match="vicuna is not supported"):
        pipeline(TINY, chat_template_config=ChatTemplateConfig("vicuna"))


def test_engine_fields_are_honoured():
    config = PytorchEngineConfig(
        tp=2, session_len=40, quant_policy=8, adapters={"terse": str(CHECKPOINTS / "qwen2-lora")}
    )
    with pipeline(TINY, config, backend="cpu") as pipe:
        assert pipe(FRANCE, adapter_name="terse").text == expected("qwen2-lora")["chats"][0]["text"]
        assert pipe(FRANCE, GenerationConfig(ignore_eos=True)).generate_token_len == 40 - len(CHATS[0]["prompt_ids"])
    with pytest.raises(halfbyte.FileError, match="`model_format` says `gptq`, but the tensors are `awq`"):
        pipeline(TINY, TurbomindEngineConfig(model_format="gptq"))
    with pytest.raises(halfbyte.FileError, match="absent"):
        pipeline(TINY, speculative_config=SpeculativeConfig("draft_model", "/absent"))


def other_than(default):
    return not default if isinstance(default, bool) else 2


HONOURED = {
    TurbomindEngineConfig: "rope_scaling_factor",
    PytorchEngineConfig: "adapters",
    GenerationConfig: "max_new_tokens do_sample ignore_eos random_seed stop_words bad_words stop_token_ids "
    "bad_token_ids min_new_tokens skip_special_tokens logprobs include_stop_str_in_output",
}
BOTH_ENGINES = (
    "model_format tp session_len max_batch_size max_prefill_token_num cache_max_entry_count download_dir hf_overrides"
)


@pytest.mark.parametrize("kind", [*HONOURED, VisionConfig])
def test_every_other_field_is_refused_by_name_or_says_once_that_it_changes_nothing(kind, caplog):
    honoured = HONOURED.get(kind, "").split() + (BOTH_ENGINES.split() if "Engine" in kind.__name__ else [])
    for field in [field for field in dataclasses.fields(kind) if field.name not in honoured]:
        config = kind(**{field.name: other_than(field.default)})
        place = {GenerationConfig: None, VisionConfig: "vision_config"}.get(kind, "backend_config")
        caplog.clear()
        try:
            with pipeline(TINY, backend="cpu", **{place: config} if place else {}) as pipe:
                assert [pipe(FRANCE, None if place else config).text for _ in range(2)] == [PARIS] * 2
            [said] = caplog.messages
            assert "changes nothing" in said
        except RequestError as error:
            said = str(error)
            assert "is not supported" in said
        assert f"`{field.name.strip('_')}" in said


def test_other_mistakes_are_named(pipe):
    for error, message, mistake in [
        (TypeError, "'top_p'", lambda: pipe(FRANCE, top_p=0.5)),
        (TypeError, "'model_name'", lambda: pipeline(TINY, model_name="a")),
        (RequestError, "halfbyte's GenerationConfig", lambda: pipe(FRANCE, {"top_k": 1})),
        (RequestError, "2 prompts, and 1 in `gen_config`", lambda: pipe(["a", "b"], [GenerationConfig()])),
        (RequestError, "give `gen_config` by name", lambda: pipe.stream_infer(FRANCE, GenerationConfig())),
        (RequestError, "not one token", lambda: pipe(FRANCE, GenerationConfig(bad_words=["two words"]))),
        (RequestError, "at least 2", lambda: pipe.get_ppl([1])),
        (RequestError, "token id 9999 is outside", lambda: pipe.get_ppl([1, 9999])),
        (AttributeError, "takes only text", lambda: pipe.vl_encoder),
    ]:
        with pytest.raises(error, match=message):
            mistake()
