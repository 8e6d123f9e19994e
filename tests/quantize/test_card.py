"""The model card, as huggingface_hub reads it."""

import hashlib
import http.server
import json
import shutil

import pytest
from converting import DENSE, INT8, SMALL, TEXT, attempt, command, contents, quantize, serving, succeed
from huggingface_hub import ModelCard

COMMIT = "c0ffee" * 6 + "c0de"
LICENCE = {"license": "other", "license_name": "tiny: research # only", "license_link": "LICENSE"}
SOURCE_CARD = """---
language:
- en
license: other  # see below
license_name: 'tiny: research # only'
license_link: >-
  LICENSE
base_model: someone/parent
---
# The dense model's own words

---
license: mit
---
"""
OURS = {"pipeline_tag": "text-generation", "tags": ["halfbyte", "compressed-tensors"]}


def card_of(folder):
    return ModelCard.load(folder / "README.md")


@pytest.fixture
def source(tmp_path):
    folder = shutil.copytree(DENSE, tmp_path / "alices-model")
    (folder / "README.md").write_text(SOURCE_CARD)
    (folder / "LICENSE").write_text(TEXT)
    return folder


def hub_with(files):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            listing = json.dumps({"sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}).encode()
            data = listing if self.path.startswith("/api/") else files[self.path.rsplit("/", 1)[1]]
            self.send_response(200)
            self.send_header("content-length", len(data))
            self.send_header("etag", f'"{hashlib.sha256(data).hexdigest()}"')
            self.send_header("x-repo-commit", COMMIT)
            self.end_headers()
            return data

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    return serving(Hub)


def test_a_hub_models_card_names_it_and_has_its_licence_and_the_report(tmp_path, source):
    arguments = command(output := tmp_path / "out", INT8, model="acme/tiny_1.5b")
    with hub_with(contents(source)) as address:
        environment = {"HF_ENDPOINT": address, "HF_HUB_CACHE": str(tmp_path / "cache")}
        report = succeed(arguments, **environment, HF_HUB_OFFLINE="0")
    card = card_of(output)
    assert card.data.to_dict() == LICENCE | OURS | {"base_model": "acme/tiny_1.5b", "base_model_relation": "quantized"}
    assert (output / "LICENSE").read_text() == TEXT
    figures = [f"{report['perplexity_before']:.3f}", f"{report['perplexity_after']:.3f}", f"{report['kl']:.4f}"]
    assert all(text in card.text for text in [*figures, f"{report['top1']:.1%}", report["format"], COMMIT])
    assert "own words" not in card.text and str(tmp_path) not in card.content
    assert "already holds" in attempt(arguments, **environment, HF_HUB_OFFLINE="1").stderr


def test_a_cached_model_without_its_card_converts_offline_with_a_notice(tmp_path):
    shutil.copytree(DENSE, tmp_path / "cache/models--acme--tiny/snapshots" / COMMIT)
    arguments = command(tmp_path / "out", INT8, model=f"acme/tiny@{COMMIT}")
    result = attempt(arguments, HF_HUB_CACHE=str(tmp_path / "cache"), HF_HUB_OFFLINE="1")
    assert "has no README.md, LICENSE; run once online" in result.stderr
    card = card_of(tmp_path / "out")
    assert (card.data.base_model, card.data.license) == ("acme/tiny", None)


def test_a_local_models_card_has_no_path_or_guess_and_a_files_name_stays_text(tmp_path, source):
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"_name_or_path": "alice/parent"}))
    (text := tmp_path / "a\n\n# b\r<img src=c>```.txt").write_text(TEXT)
    quantize(output := tmp_path / "out", "--calib-dataset", text, *SMALL, model=source)
    card = card_of(output)
    assert card.data.to_dict() == LICENCE | OURS | {"tags": ["halfbyte", "awq"]}
    assert "alice" not in card.content and str(tmp_path) not in card.content
    # CommonMark's indented code block.
    [block] = [block for block in card.text.split("\n\n") if "<img" in block]
    assert "a  # b <img src=c>```.txt" in block and all(line.startswith("    ") for line in block.splitlines())


@pytest.mark.parametrize(
    ("data", "licence", "notice"),
    [
        (("\ufeff\n" + SOURCE_CARD).replace("\n", "\r\n").encode("utf-16-le"), LICENCE, None),
        (b"---\nlicense: [mit, apache-2.0]\r---", {"license": ["mit", "apache-2.0"]}, None),
        (b"---\nlicense: mit\nlicense_link: /home/alice/LICENSE\n---\n", {"license": "mit"}, None),
        (b"---\nlicense_link: https://a.example/b#c\n---\n", {"license_link": "https://a.example/b#c"}, None),
        (b'---\nlicense: "a\\n---\\nbase_model: b"\n---\n', {"license": "a\n---\nbase_model: b"}, None),
        (b"# No front matter\n\nlicense: mit\n", {}, None),
        (b"---\n---\n", {}, None),
        (b"---\nlicense: [mit\n---\n", {}, "bad front matter"),
        (b"---\nlicense: " + b"[" * 999 + b"\n---\n", {}, "bad front matter"),
        (b"---\n" + b"#\n" * 40_000 + b"---\n", {}, "over the limit"),
        (b"caf\xe9 au lait", {}, "UTF-8"),
    ],
    ids=range(11),
)
def test_the_licence_is_carried_or_a_notice_says_why_not(tmp_path, source, data, licence, notice):
    (source / "README.md").write_bytes(data)
    result = attempt(command(tmp_path / "out", INT8, model=source))
    assert card_of(tmp_path / "out").data.to_dict() == licence | OURS
    assert all(word in result.stderr for word in ("README.md", notice)) if notice else "README" not in result.stderr


def test_a_card_is_written_again_and_follows_the_source_until_someone_edits_it(tmp_path, source):
    quantize(output := tmp_path / "out", INT8, model=source)
    whole = contents(output)
    (output / "README.md").unlink()
    quantize(output, INT8, model=source)
    assert contents(output) == whole
    (source / "README.md").write_text("---\nlicense: mit\n---\n")
    quantize(output, INT8, model=source)
    assert card_of(output).data.license == "mit"
    (output / "README.md").write_text("Mine.")
    assert "already holds" in attempt(command(output, INT8, model=source)).stderr
    assert (output / "README.md").read_text() == "Mine."
