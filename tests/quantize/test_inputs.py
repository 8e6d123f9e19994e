"""Calibration text from files and from a mirror of the hub, and all that is refused."""

import gzip
import http.server
import json
import shutil

import pyarrow
import pyarrow.parquet
import pytest
from converting import DENSE, SMALL, TEXT, command, contents, quantize, refused, serving, succeed, weights
from running import CHECKPOINTS

PARAGRAPHS = [paragraph.strip() for paragraph in TEXT.split("\n\n")]
PLAIN = [{"text": paragraph} for paragraph in PARAGRAPHS]
CHATS = [{"messages": [{"role": "user", "content": "Go on."}, {"role": "assistant", "content": x}]} for x in PARAGRAPHS]


def lines(records):
    return "".join(f"{json.dumps(record)}\n" for record in records)


def calibrated_on(folder, name, data, model=DENSE):
    (file := folder / name).write_bytes(data)
    quantize(output := folder / f"from-{name}", "--calib-dataset", file, *SMALL, model=model)
    return weights(output)


def test_a_text_gives_the_same_weights_however_it_was_saved(tmp_path):
    windows = "\ufeff" + TEXT.replace("\n", "\r\n")
    clean = calibrated_on(tmp_path, "a.txt", TEXT.encode())
    assert calibrated_on(tmp_path, "b.TXT", windows.encode()) == clean
    assert calibrated_on(tmp_path, "c", windows.encode("utf-16-le")) == clean


def test_records_give_the_same_weights_in_every_spelling_and_chats_are_templated(tmp_path):
    clean = calibrated_on(tmp_path, "a.jsonl", lines(PLAIN).encode())
    assert (
        calibrated_on(tmp_path, "b.JSONL", ("\ufeff" + lines(PARAGRAPHS).replace("\n", "\r\n\r\n")).encode()) == clean
    )
    assert calibrated_on(tmp_path, "c.json", json.dumps(PLAIN, indent=1).encode()) == clean
    chats = calibrated_on(tmp_path, "d.jsonl", lines(CHATS).encode())
    assert chats != clean and chats == calibrated_on(tmp_path, "e.jsonl", lines(x["messages"] for x in CHATS).encode())


def turns(**said):
    return [{"from": speaker, "value": text} for speaker, text in said.items()]


def messages(**said):
    return [{"role": role, "content": text} for role, text in said.items()]


SHAREGPT = [{"id": "a", "conversations": turns(human="Go on.", gpt=x), "system": ""} for x in PARAGRAPHS]
COMPLETIONS = [{"prompt": "Go on.", "completion": x} for x in PARAGRAPHS]
TRL = [{"prompt": messages(user="Go on."), "completion": messages(assistant=x)} for x in PARAGRAPHS]
MIXED = [forms[index % 4] for index, forms in enumerate(zip(SHAREGPT, COMPLETIONS, TRL, CHATS, strict=True))]


def test_sharegpt_and_completion_records_give_the_weights_of_the_same_messages(tmp_path):
    clean = calibrated_on(tmp_path, "messages.jsonl", lines(CHATS).encode())
    spellings = [{"conversations": turns(User="Go on.", assistant=x), "system": None} for x in PARAGRAPHS]
    roles = [{"conversations": chat["messages"]} for chat in CHATS]
    for index, records in enumerate([SHAREGPT, COMPLETIONS, TRL, spellings, roles, [{"conversations": []}, *MIXED]]):
        assert calibrated_on(tmp_path, f"{index}.jsonl", lines(records).encode()) == clean, index
    windows = "\ufeff" + json.dumps(MIXED, indent=2).replace("\n", "\r\n")
    assert calibrated_on(tmp_path, "list.JSON", windows.encode("utf-16-le")) == clean


def test_they_do_in_the_containers_of_the_hub_too(tmp_path, mirror, monkeypatch):
    on_the_hub = [("gsm8k", parquet(records)) for records in (CHATS, SHAREGPT, COMPLETIONS, TRL)]
    on_the_hub += [("c4", gzip.compress(lines(MIXED).encode()))]
    on_the_hub += [("pileval", pyarrow.compress(lines(MIXED).encode(), "zstd", asbytes=True))]
    for index, (name, data) in enumerate(on_the_hub):
        monkeypatch.setitem(FILES, "/datasets/{}/resolve/main/{}".format(*DATASETS[name][:2]), data)
        arguments = command(output := tmp_path / f"hub-{index}", "--calib-dataset", name, *SMALL)
        succeed(arguments, HF_ENDPOINT=mirror, HF_HUB_OFFLINE="0")
        assert weights(output) == weights(tmp_path / "hub-0"), index


def test_sharegpts_system_prompts_and_tool_turns_are_those_of_messages(tmp_path):
    model = shutil.copytree(DENSE, tmp_path / "model")
    (model / "chat_template.jinja").write_text("{% for message in messages %}{{ message | tojson }}{% endfor %}")
    call = {"name": "look_up", "arguments": {"word": "licence"}}
    calling = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]}
    chats = [
        [*messages(system="Be brief.", user="Go on."), calling, *messages(tool="4", assistant=x)] for x in PARAGRAPHS
    ]
    said = [turns(human="Go on.", function_call=json.dumps(call), observation="4", gpt=x) for x in PARAGRAPHS]
    forms = [
        [{"messages": chat} for chat in chats],
        [{"conversations": x, "system": "Be brief."} for x in said],
        [{"conversations": turns(system="Be brief.") + x, "system": "Unused."} for x in said],
    ]
    found = [calibrated_on(tmp_path, f"{i}.jsonl", lines(form).encode(), model) for i, form in enumerate(forms)]
    assert found[0] == found[1] == found[2]


def test_a_list_beyond_the_limit_on_bytes_is_read_from_its_start(tmp_path):
    padded = [record | {"id": " " * 200_000} for record in SHAREGPT * 2]
    whole_records = (8 << 20) // 200_500
    data = json.dumps(padded).encode()
    assert len(data) > 8 << 20
    start = calibrated_on(tmp_path, "start.jsonl", lines((CHATS * 2)[:whole_records]).encode())
    assert calibrated_on(tmp_path, "all.json", data) == start


def parquet(records):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), sink, row_group_size=20)
    return sink.getvalue().to_pybytes()


QUESTIONS = [{"question": x, "answer": "4"} for x in PARAGRAPHS]
INSTRUCTIONS = [{"input": "", "output": x, "instruction": "Go on."} for x in PARAGRAPHS]
# Each with the records that it stands for. What follows the compressed ones would be an error, if it were read.
DATASETS = {
    "wikitext2": ("Salesforce/wikitext", "wikitext-2-raw-v1/train-00000-of-00001.parquet", parquet(PLAIN), PLAIN),
    "c4": (
        "allenai/c4",
        "en/c4-train.00000-of-01024.json.gz",
        gzip.compress(lines(PLAIN * 9).encode()) + b"?" * 99,
        PLAIN,
    ),
    "pileval": (
        "mit-han-lab/pile-val-backup",
        "val.jsonl.zst",
        pyarrow.compress(lines(PLAIN).encode(), "zstd", asbytes=True),
        PLAIN,
    ),
    "gsm8k": ("openai/gsm8k", "main/train-00000-of-00001.parquet", parquet(QUESTIONS), PLAIN),
    "neuralmagic_calibration": ("neuralmagic/calibration", "llm.parquet", parquet(CHATS), CHATS),
    "open-platypus": (
        "garage-bAInd/Open-Platypus",
        "data/train-00000-of-00001-4fe2df04669d1669.parquet",
        parquet(INSTRUCTIONS),
        CHATS,
    ),
    "openwebtext": ("Skylion007/openwebtext", "plain_text/train-00000-of-00080.parquet", parquet(PLAIN), PLAIN),
}
FILES = {f"/datasets/{repository}/resolve/main/{path}": data for repository, path, data, _ in DATASETS.values()}


class Mirror(http.server.BaseHTTPRequestHandler):
    """The hub's layout. Under /plain it ignores ranges."""

    def do_HEAD(self):
        data, start = FILES.get(self.path.removeprefix("/plain")), 0
        if not self.path.startswith("/plain") and "range" in self.headers:
            start = int(self.headers["range"].removeprefix("bytes=").removesuffix("-"))
        self.send_response(404 if data is None else 206 if start else 200)
        self.send_header("content-length", len(body := (data or b"")[start:]))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def mirror():
    with serving(Mirror) as address:
        yield address


def test_each_data_set_gives_the_weights_of_any_other_with_the_same_records(tmp_path, mirror):
    found = {}
    for index, (name, (*_, records)) in enumerate(DATASETS.items()):
        arguments = command(tmp_path / name, "--calib-dataset", name, *SMALL)
        report = succeed(arguments, HF_ENDPOINT=mirror + "/plain" * (index % 2), HF_HUB_OFFLINE="0")
        assert report["held_out"] == f"more of {name}"
        assert found.setdefault(id(records), weights(tmp_path / name)) == weights(tmp_path / name), name
    assert found[id(PLAIN)] != found[id(CHATS)]


def test_a_data_set_that_is_not_there_leaves_nothing(tmp_path, mirror):
    arguments = command(tmp_path / "out", "--calib-dataset=c4")
    refused(arguments, "allenai/c4", "404", "works offline", HF_ENDPOINT=f"{mirror}/gone", HF_HUB_OFFLINE="0")
    refused(arguments, "HF_HUB_OFFLINE", HF_HUB_OFFLINE="1")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.txt", b"", ["has 0 tokens", "need 512"]),
        ("a.txt", b"Too short.", ["--calib-samples"]),
        ("a.txt", b"caf\xe9" * 999, ["UTF-8"]),
        ("a.txt", bytes(9999), ["not text"]),
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', ["line 3"]),
        ("a.jsonl", b'{"text": "a"}\n{"title": "b"}\n', ["record 2", "`text`"]),
        ("a.json", b'[{"text": "a"}, {"title": "b"}]', ["item 2", "`conversations`"]),
        ("a.jsonl", b'{"conversations": [{"from": "narrator", "value": "a"}]}', ["record 1", "`narrator`", "human"]),
        ("a.jsonl", b'{"conversations": [{"from": "human"}]}', ["record 1", "`value`"]),
        ("a.jsonl", b'{"prompt": "a"}', ["record 1", "`completion`"]),
        ("a.jsonl", b'{"prompt": [1, 2], "completion": "a"}', ["record 1", "`role`"]),
        ("a.jsonl", b"[" * 9999, ["recursion limit"]),
    ],
)
def test_a_bad_calibration_file_is_named_and_leaves_nothing(tmp_path, name, data, words):
    (tmp_path / name).write_bytes(data)
    refused(command(tmp_path / "out", "--calib-dataset", tmp_path / name, *SMALL), name, *words)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("model", "flags", "code", "words"),
    [
        ("qwen2-awq", [], 1, ["qwen2-awq", "already quantized"]),
        ("qwen2-w8a16", [], 1, ["already quantized, as compressed-tensors"]),
        ("qwen2-yarn-f32", ["--w-group-size=128"], 1, ["width of 160", "--w-group-size 32"]),
        ("qwen2-f16", ["--max-memory=20MB"], 1, ["needs up to", "--max-memory is 20 MB"]),
        ("qwen2-f16", ["--calib-dataset=ptb"], 1, ["ptb", "wikitext2, c4"]),
        ("qwen2-f16", ["--w-bits=3"], 2, ["4, 8"]),
        ("qwen2-f16", ["--w-bits=4", "--weight_only_precision=int8"], 2, ["disagree"]),
        ("qwen2-f16", ["--smoothquant=0.5"], 2, ["--smoothquant"]),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(tmp_path, model, flags, code, words):
    refused(command(tmp_path / "out", *flags, model=CHECKPOINTS / model), *words, code=code)
    assert not (tmp_path / "out").exists()


def test_no_folder_with_other_files_is_written_to(tmp_path):
    model = shutil.copytree(DENSE, tmp_path / "model")
    (tmp_path / "link").symlink_to(model)
    quantize(tmp_path / "done", "--w-bits=8")
    before = contents(tmp_path)
    for output in (model, tmp_path / "link/new/deeper"):
        refused(command(output, model=model), "never written to")
    refused(command(tmp_path), "already holds other files")
    refused(command(tmp_path / "done"), "already holds other files")
    refused(command(model / "config.json"), "is a file")
    quantize(tmp_path / "done", "--w-bits=8")
    assert contents(tmp_path) == before
