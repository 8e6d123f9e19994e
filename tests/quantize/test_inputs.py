"""Calibration text from files and from a mirror of the hub, and all that is refused."""

import gzip
import http.server
import json
import shutil
import threading

import pyarrow
import pyarrow.parquet
import pytest
from converting import DENSE, SMALL, TEXT, command, contents, quantize, refused, succeed, weights
from running import CHECKPOINTS

PARAGRAPHS = [paragraph.strip() for paragraph in TEXT.split("\n\n")]
PLAIN = [{"text": paragraph} for paragraph in PARAGRAPHS]
CHATS = [{"messages": [{"role": "user", "content": "Go on."}, {"role": "assistant", "content": x}]} for x in PARAGRAPHS]


def lines(records):
    return "".join(f"{json.dumps(record)}\n" for record in records)


def calibrated_on(folder, name, data):
    (file := folder / name).write_bytes(data)
    quantize(output := folder / f"from-{name}", "--calib-dataset", file, *SMALL)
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
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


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
