"""`load`, and a model's methods. Expected answers are upstream's."""

import asyncio
import json
import random
import shutil
from typing import Literal

import halfbyte
import numpy as np
import pydantic
import pytest
from halfbyte import RequestError
from local_hub import Hub
from PIL import Image
from safetensors.numpy import load_file
from support import CHECKPOINTS, FRANCE, PARIS, TINY, expected, image, python

CHATS = [chat for chat in expected()["chats"] if "tools" not in chat]
WEATHER = next(chat["tools"] for chat in expected()["chats"] if "tools" in chat)


class City(pydantic.BaseModel):
    name: Literal["Paris", "Rome"]
    is_capital: bool


@pytest.mark.parametrize("chat", CHATS)
def test_every_way_to_ask_gives_upstreams_answer(model, chat):
    async def asynchronously():
        deltas = [delta.text async for delta in model.stream_chat(chat["messages"], temperature=0)]
        whole = await model.achat(chat["messages"], temperature=0)
        return ["".join(deltas), whole.text, (await model.agenerate(chat["prompt"], temperature=0)).text]

    answer = model.chat(chat["messages"], temperature=0)
    assert (str(answer), answer.finish_reason) == (chat["text"], "stop")
    assert (answer.token_ids, answer.prompt_tokens) == (chat["output_ids"], len(chat["prompt_ids"]))
    stream = model.stream_chat(chat["messages"], temperature=0)
    assert "".join(map(str, stream)) == chat["text"]
    assert (stream.answer.token_ids, stream.answer.finish_reason) == (chat["output_ids"], "stop")
    assert model.generate(chat["prompt"], temperature=0).text == chat["text"]
    assert "".join(map(str, model.stream_generate(chat["prompt"], temperature=0))) == chat["text"]
    assert asyncio.run(asynchronously()) == [chat["text"]] * 3


def test_a_list_longer_than_the_batch_keeps_its_order(model):
    chats = random.Random(0).choices(CHATS, k=300)
    answers = model.chat([chat["messages"] for chat in chats], temperature=0)
    assert [answer.text for answer in answers] == [chat["text"] for chat in chats]
    assert model.chat([]) == []
    assert [answer.text for answer in model.chat([FRANCE], temperature=0)] == [PARIS]


def test_a_bad_prompt_at_the_end_of_a_list_is_found_before_the_others_are_answered(model):
    with pytest.raises(RequestError, match=r"prompt 200: the prompt has .* raise `session_len`") as caught:
        model.chat([FRANCE] * 200 + ["a " * 300_000], ignore_eos=True)
    assert caught.value.answers == [None] * 201


def test_limits_and_stops(model):
    cut = model.chat(FRANCE, temperature=0, max_tokens=np.int64(2))
    assert (cut.token_ids, cut.finish_reason) == (CHATS[0]["output_ids"][:2], "length")
    assert model.chat(FRANCE, temperature=0, stop=" is").text == "The capital of France"
    assert model.chat(FRANCE, temperature=0, ignore_eos=True, stop=["<|im_end|>"], max_tokens=50).text == PARIS
    first, again, other = (model.generate("a", temperature=5, seed=seed, max_tokens=20).text for seed in (1, 1, 2))
    assert first == again != other


def test_a_tool_loop_with_a_function(model):
    def get_weather(city: str = ""):
        return "sunny"

    for tools in [WEATHER, [get_weather]]:
        messages = [{"role": "user", "content": "Weather in Zürich?"}]
        answer = model.chat(messages, tools=tools, temperature=0)
        [call] = answer.tool_calls
        assert (call.name, call.arguments, answer.finish_reason) == ("get_weather", {"city": "Zürich"}, "tool_calls")
        messages += [
            answer.message,
            {"role": "tool", "tool_call_id": call.id, "content": get_weather(**call.arguments)},
        ]
        assert model.chat(messages, tools=tools, temperature=0).text == "It is sunny in Zürich."
    stream = model.stream_chat("Weather in Paris and Rome?", tools=WEATHER, temperature=0)
    assert [call.arguments["city"] for delta in stream for call in delta.tool_calls] == ["Paris", "Rome"]


def test_a_forced_call_has_the_types_of_its_functions_parameters(model):
    def book(seat: Literal["aisle", "window"], meal: bool | None, bags: dict[str, None] = None):
        """Books a flight."""

    for tool, name in [(book, "book"), (City, "City")]:
        [call] = model.chat(FRANCE, tools=[*WEATHER, tool], tool_choice=name, temperature=0, max_tokens=500).tool_calls
        assert call.name == name
        pydantic.validate_call(book)(**call.arguments) if tool is book else City(**call.arguments)


def test_a_schema_is_enforced_and_parsed(model):
    answers = model.chat([FRANCE, "Count to ten."], schema=City, temperature=0)
    assert [type(answer.parsed) for answer in answers] == [City, City]
    assert model.chat(FRANCE, schema={"enum": [[1, 2]]}).parsed == [1, 2]
    with pytest.raises(RequestError, match="cut short.*`max_tokens`"):
        _ = model.chat(FRANCE, schema=City, max_tokens=2).parsed


def test_a_schema_that_explodes_is_refused_and_costs_this_process_nothing():
    script = """
        import halfbyte, pytest, sys
        model = halfbyte.load(sys.argv[1], backend="cpu")
        words = {"enum": [letter * 100_000 for letter in "abcdefgh"]}
        schema = {"allOf": [{"prefixItems": [True] * 9000}, {"items": words}]}
        pytest.raises(halfbyte.RequestError, model.chat, "a", schema=schema).match("compiling it takes over")
        print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """
    assert int(python(script, TINY).stdout) < 150_000


def test_a_program_that_cannot_start_python_is_told_to_trust_its_schemas():
    script = """
        import halfbyte, pytest, sys
        sys.frozen = True
        pytest.raises(halfbyte.BackendError, halfbyte.load(sys.argv[1]).chat, "a", schema={}).match("trust_schemas")
        print(halfbyte.load(sys.argv[1], trust_schemas=True).chat("a", schema={"const": 7}).parsed)
    """
    assert python(script, TINY).stdout == "7\n"


def test_thinking_is_told_apart_and_can_be_switched_off():
    with halfbyte.load(CHECKPOINTS / "qwen3-awq") as model:
        answer = model.chat(FRANCE, temperature=0)
        assert (answer.reasoning, answer.text) == ("That is Paris.", PARIS)
        answer = model.chat(FRANCE, temperature=0, thinking=False)
        assert (answer.reasoning, answer.text) == ("", PARIS)


def test_embeddings_are_those_of_sentence_transformers():
    cases = expected("qwen3-embedding")["embeddings"]
    upstream = load_file(CHECKPOINTS / "expected/qwen3-embedding.safetensors")["embeddings"]
    with halfbyte.load(CHECKPOINTS / "qwen3-embedding", backend="reference") as model:
        queries = [model.embed(case["text"], prompt_name="query") for case in cases[:3]]
        documents = asyncio.run(model.aembed([case["text"] for case in cases[3:]]))
        assert np.linalg.norm(np.array(queries + documents) - upstream, axis=1).max() < 0.004
        assert len(model.embed("a", dimensions=8)) == 8
        with pytest.raises(RequestError, match="text 1: .* raise `session_len`"):
            model.embed(["a", "a " * model.session_len])


def test_an_image_is_the_same_in_every_form(tmp_path):
    upright = Image.open(image("wide"))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    veiled = upright.convert("RGBA")
    veiled.putalpha(Image.linear_gradient("L").resize(upright.size).point(lambda level: 255 * (level > 99)))
    veiled.save(tmp_path / "veiled.png")
    Image.fromarray(np.asarray(upright.convert("L")).astype(np.uint16) * 257).save(tmp_path / "deep.png")
    upright.quantize().save(tmp_path / "palette.gif", transparency=0)

    with halfbyte.load(CHECKPOINTS / "internvl2-awq") as model:
        for form in [upright, image("wide"), str(image("wide")), image("wide").read_bytes()]:
            assert model.chat("What is this?", images=[form], temperature=0).text == "A red ellipse."
    with halfbyte.pipeline(CHECKPOINTS / "internvl2-awq", backend="cpu") as pipe:
        config = halfbyte.GenerationConfig(max_new_tokens=1, logprobs=5)
        for file in tmp_path.iterdir():
            from_file, from_pillow = pipe([("What is this?", file), ("What is this?", Image.open(file))], config)
            assert from_file.logprobs == from_pillow.logprobs, file


def test_keywords_reach_the_loader():
    adapters = {"terse": CHECKPOINTS / "qwen2-lora"}
    with halfbyte.load(TINY, backend="cpu", tp=2, session_len=100, kv_cache="int8", adapters=adapters) as model:
        assert (model.backend, model.session_len) == ("cpu", 100)
        assert model.chat(FRANCE, temperature=0, adapter="terse").text == expected("qwen2-lora")["chats"][0]["text"]


def test_a_load_says_what_runs_the_model_unless_it_is_quiet(capfd):
    model = halfbyte.load(TINY, backend="cpu")
    said = capfd.readouterr()
    assert said.out == "" and "backend cpu" in said.err and model.kernels[0] in said.err
    halfbyte.load(TINY, backend="cpu", quiet=True)
    assert capfd.readouterr() == ("", "")


def test_a_hub_model_is_downloaded_at_its_revision(tmp_path, monkeypatch):
    hub = Hub()
    hub.push("tiny/qwen", {file.name: file.read_bytes() for file in TINY.iterdir()}, "v2")
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("no_proxy", "*")
    assert halfbyte.load("tiny/qwen", revision="v2", download_dir=tmp_path).chat(FRANCE, temperature=0).text == PARIS
    assert (tmp_path / "models--tiny--qwen").is_dir()
    with pytest.raises(halfbyte.DownloadError, match="tiny/absent"):
        halfbyte.load("tiny/absent", download_dir=tmp_path)


def test_quantize_writes_a_folder_that_gives_upstreams_answer(tmp_path):
    report = halfbyte.quantize(
        CHECKPOINTS / "qwen2-f16", tmp_path / "out", calib_samples=4, calib_seqlen=64, w_group_size=32
    )
    assert report == json.loads((tmp_path / "out/quantization_report.json").read_text())
    assert json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["group_size"] == 32
    assert halfbyte.load(tmp_path / "out", backend="cpu").chat(FRANCE, temperature=0).text == PARIS


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"sesion_len": 5}, TypeError, "'sesion_len'; there are .*session_len"),
        ({"backend": "tpu"}, RequestError, r"'tpu' for `backend` \[possible values: auto"),
        ({"threads": -1}, RequestError, "'-1' for `threads`"),
        ({"threads": 5000}, RequestError, "lower `threads`"),
        ({"tp": True}, RequestError, "`tp`"),
        ({"backend": "cuda"}, halfbyte.BackendError, 'cannot use CUDA.*`backend="cpu"`'),
        ({"session_len": 10**12}, MemoryError, "lower `session_len`"),
        ({"adapters": {"a": "nowhere"}}, halfbyte.FileError, "nowhere: no such folder"),
    ],
)
def test_a_bad_load_is_an_exception_in_pythons_words(keywords, error, message, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(error, match=message):
        halfbyte.load(TINY, **keywords)


def test_a_damaged_folder_is_an_error_that_names_the_file_as_it_is_spelled(tmp_path):
    folder = shutil.copytree(TINY, tmp_path / "-my model --tp 2")
    (folder / "model.safetensors").write_bytes(b"\xff" * 100)
    with pytest.raises(OSError, match=f"{folder}/model.safetensors"):
        halfbyte.load(folder)


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (None, {}, "a prompt must be a string or a list"),
        ([[]], {}, "at least one message"),
        ([{"role": "king", "content": "a"}], {}, r"messages\[0\].role.*`king`"),
        ([{"role": "user"}], {}, r"messages\[0\].content` must be"),
        ([{"role": "user", "content": [{"type": "video_url"}]}], {}, "not 'video_url'"),
        ("\ud800", {}, "surrogates"),
        (FRANCE, {"temperature": -1}, "`temperature` is -1"),
        (FRANCE, {"temperature": float("nan")}, "`temperature` cannot be used"),
        (FRANCE, {"max_tokens": "5"}, "`max_tokens` cannot be used"),
        (FRANCE, {"seed": 2**64}, "`seed` cannot be used"),
        (FRANCE, {"images": [image("wide")]}, "takes only text"),
        (FRANCE, {"schema": int}, "`schema` must be a pydantic class"),
        (FRANCE, {"schema": {"type": "nothing"}}, "`schema`"),
        (FRANCE, {"schema": nested(200)}, "nested over 128"),
        (FRANCE, {"tools": [{"function": {}}]}, r"`tools\[0\]`"),
        (FRANCE, {"tools": WEATHER, "tool_choice": "other"}, "`tool_choice`"),
        (FRANCE, {"adapter": "absent"}, "`adapter` is `absent`"),
    ],
)
def test_a_bad_request_is_a_value_error_and_the_model_goes_on(model, prompt, options, message):
    with pytest.raises(RequestError, match=message):
        model.chat(prompt, **options)
    assert model.chat(FRANCE, temperature=0).text == PARIS


def test_users_programs_get_precise_types(tmp_path):
    program = """
        import halfbyte, pydantic
        from typing_extensions import assert_type

        class City(pydantic.BaseModel):
            name: str

        model = halfbyte.load("model", tp=2)
        assert_type(model.chat("a", schema=City).parsed, City)
        assert_type(model.chat([{"role": "user", "content": "a"}]).text, str)
        assert_type(model.chat(["a", "b"], temperature=0)[0].text, str)
        assert_type(model.embed(["a"]), list[list[float]])
        assert_type(halfbyte.pipeline("model")("a"), halfbyte.Response)
        assert_type(halfbyte.pipeline("model")(["a"]), list[halfbyte.Response])
        model.chat("a", temprature=0)  # type: ignore[call-overload]
    """
    check = "import mypy.api, sys, textwrap; print(mypy.api.run(['--strict', '-c', textwrap.dedent(sys.argv[1])])[0])"
    assert python(check, program, cwd=tmp_path).stdout.startswith("Success")
