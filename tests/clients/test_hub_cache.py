"""`pull`, `list` and `rm`, with the real huggingface_hub as the other user of the cache, and as its judge."""

import hashlib
import json
import os
import random
import subprocess
from functools import partial
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_url, scan_cache_dir, snapshot_download
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store
from local_hub import Hub
from running import BINARY, CHECKPOINTS, FRANCE, PARIS

TINY = {file.name: file.read_bytes() for file in (CHECKPOINTS / "qwen2-awq").iterdir()}
DENSE = {file.name: file.read_bytes() for file in (CHECKPOINTS / "qwen2-bin").iterdir()}
WEIGHTS = "model.safetensors"
GEMMA = TINY | {"config.json": b'{"architectures": ["Gemma2ForCausalLM"], "model_type": "gemma2"}'}
GGUF = {"README.md": b"Quantized.", "Q4_K_M/model.GGUF": b"GGUF"}


@pytest.fixture
def hub():
    with Hub() as hub:
        hub.push("acme/tiny", TINY)
        yield hub
        hub.shutdown()


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "hub"


@pytest.fixture
def halfbyte(tmp_path, hub):
    """Runs the binary, and returns its stdout. With `refusal`, it must fail with those words."""

    def run(*arguments, refusal=None, **variables):
        env = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": hub.url} | variables
        result = subprocess.run([BINARY, *arguments], capture_output=True, text=True, cwd=tmp_path, env=env, timeout=60)
        assert result.returncode == (1 if refusal else 0) and (refusal or "") in result.stderr, result.stderr
        return result.stdout

    return run


@pytest.fixture
def download(hub, cache, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    assert hf_hub_url("acme/tiny", WEIGHTS, endpoint=hub.url).startswith(hub.url)
    return partial(snapshot_download, endpoint=hub.url, cache_dir=cache, token=False)


def listed(halfbyte):
    return {model["id"]: model for model in json.loads(halfbyte("list", "--json"))["models"]}


def scanned(cache):
    scan = scan_cache_dir(cache)
    assert not scan.warnings
    return {repo.repo_id: repo for repo in scan.repos}


def contents(folder):
    """Each file's bytes and each link's target. No link is followed."""
    paths = [Path(parent, name) for parent, folders, files in os.walk(folder) for name in folders + files]
    read = {path: os.readlink(path) for path in paths if path.is_symlink()}
    return read | {path: path.read_bytes() for path in paths if path.is_file() and path not in read}


def size(folder):
    return sum(len(content) for content in contents(folder).values() if isinstance(content, bytes))


def assert_answers_offline(halfbyte, model):
    assert halfbyte("run", model, FRANCE[0]["content"], "--backend=cpu", HF_HUB_OFFLINE="1") == PARIS + "\n"


def assert_frees(halfbyte, cache, model):
    before = size(cache)
    said = halfbyte("rm", model)
    assert said == f"removed {model}, which freed {(before - size(cache)) / 1000:.1f} kB\n"


def test_pull_fetches_what_run_needs_and_no_more(halfbyte, hub, cache, download):
    hub.push("acme/tiny", TINY | GGUF | {"pytorch_model.bin": b"again"})
    folder = halfbyte("pull", "acme/tiny")
    assert hub.downloads() == set(TINY)
    assert folder == download("acme/tiny", local_files_only=True) + "\n"
    assert scanned(cache)["acme/tiny"].size_on_disk == sum(map(len, TINY.values()))
    assert_answers_offline(halfbyte, "acme/tiny")


def test_pull_refuses_an_unsupported_model_before_its_weights(halfbyte, hub):
    hub.push("acme/gemma", GEMMA)
    assert halfbyte("pull", "acme/gemma", refusal="Gemma2ForCausalLM") == ""
    assert WEIGHTS not in hub.downloads()


def test_pull_of_a_folder_downloads_nothing(halfbyte, hub):
    assert halfbyte("pull", CHECKPOINTS / "qwen2-awq") == f"{CHECKPOINTS / 'qwen2-awq'}\n"
    assert not hub.requests


def test_all_three_take_a_download_dir(halfbyte, hub, tmp_path):
    commit = hub.push("acme/tiny", TINY, "v1")
    assert halfbyte("pull", "acme/tiny", "--revision=v1", "--download-dir=other").endswith(f"{commit}\n")
    assert listed(halfbyte) == {}
    heading, row = halfbyte("ls", "--download-dir=other").splitlines()
    assert heading.split() == ["MODEL", "SIZE", "FORMAT", "STATUS", "MODIFIED", "REVISIONS"]
    assert row.split()[:5] == ["acme/tiny", f"{sum(map(len, TINY.values())) / 1000:.1f}", "kB", "awq", "whole"]
    assert row[heading.index("REVISIONS") :] == "v1"
    halfbyte("remove", "acme/tiny", "--download-dir=other")
    assert contents(tmp_path / "other") == {}


@pytest.mark.parametrize("config", [None, b'{"model_type": "llama"}', TINY["config.json"]])
def test_a_repository_of_gguf_says_what_to_use(halfbyte, hub, download, config):
    hub.push("acme/tiny-GGUF", GGUF | ({"config.json": config} if config else {}))
    halfbyte("pull", "acme/tiny-GGUF", refusal="has only GGUF weights, and halfbyte does not read GGUF; use")
    assert hub.downloads() <= {"config.json"}
    # `inspect` reads only the settings.
    halfbyte("inspect", "acme/tiny-GGUF", refusal=None if config == TINY["config.json"] else "--quantize int4")
    download("acme/tiny-GGUF")
    halfbyte("run", "acme/tiny-GGUF", "Hi", refusal="--quantize int4", HF_HUB_OFFLINE="1")
    halfbyte("rm", "acme/tiny-GGUF")
    assert listed(halfbyte) == {}


def test_list_says_what_can_run_with_no_request(halfbyte, hub, cache, download):
    cases = {
        "acme/tiny": (TINY, None, "awq", "whole", None),
        "acme/dense": (DENSE, None, "dense", "whole", None),
        "acme/no-shard": (DENSE, "*00002-of-*", "dense", "incomplete", "00002-of-00002"),
        "acme/no-weights": (TINY, WEIGHTS, "awq", "incomplete", "no weights"),
        "acme/no-tokenizer": (TINY, "tokenizer.json", "awq", "incomplete", "no tokenizer"),
        "acme/no-config": (TINY, "config.json", None, "incomplete", "config.json"),
        "acme/cut": (TINY | {WEIGHTS: TINY[WEIGHTS][:-1]}, None, "awq", "incomplete", WEIGHTS),
        "acme/gemma": (GEMMA, None, None, "unsupported", "Gemma2ForCausalLM"),
        "acme/voice": ({"voice.onnx": b"1"}, None, None, "unsupported", "config.json"),
        "acme/gguf": (GGUF, None, "gguf", "unsupported", "--quantize int4"),
    }
    for repo, (files, left_out, *_) in cases.items():
        hub.push(repo, files)
        download(repo, ignore_patterns=left_out)
    hub.requests.clear()
    before = contents(cache)
    models = listed(halfbyte)
    assert not hub.requests and contents(cache) == before
    assert list(models) == sorted(cases)
    for repo, theirs in scanned(cache).items():
        *_, format, status, cause = cases[repo]
        model = models[repo]
        assert (model["format"], model["status"]) == (format, status), model
        assert (model["bytes"], model["modified"]) == (theirs.size_on_disk, int(theirs.last_modified))
        problem = model["revisions"][0]["problem"]
        assert cause in problem if cause else problem is None


def test_junk_in_the_cache_is_passed_over_and_left_alone(halfbyte, cache):
    snapshot = Path(halfbyte("pull", "acme/tiny").strip())
    clean = listed(halfbyte)["acme/tiny"]
    root = cache / "models--acme--tiny"
    for folder in ["datasets--acme--tiny", "models--", "models--a--b--c", "models--a---b", "models--\x1b[2J--\udcff"]:
        (cache / folder).mkdir()
        (cache / folder / "file").write_text("mine")
    (cache / "models--acme--file").write_text("mine")
    (cache / "models--acme--gone").symlink_to("nowhere")
    (cache / "models--gpt2").mkdir()
    (root / "refs/garbled").write_bytes(b"\xff" * 40)
    (root / "refs/stale").write_text("0" * 40)
    (root / "refs/main").write_text(snapshot.name + "\r\n", newline="")
    os.mkfifo(root / "refs/pipe")
    (root / "snapshots/.DS_Store").touch()
    (snapshot / "loop").symlink_to(".")
    models = listed(halfbyte)
    assert list(models) == ["acme/tiny", "gpt2"] and models["gpt2"]["status"] == "incomplete"
    assert models["acme/tiny"] | {"modified": 0} == clean | {"modified": 0}

    others = {path: content for path, content in contents(cache).items() if root.name not in path.parts}
    halfbyte("rm", "acme/tiny", "gpt2")
    assert listed(halfbyte) == {} and contents(cache) == others


def test_rm_removes_one_model_with_its_locks_and_side_files(halfbyte, hub, cache):
    hub.push("acme/tiny-2", TINY)
    halfbyte("pull", "acme/tiny-2")
    before = contents(cache)
    halfbyte("pull", "acme/tiny")
    assert_frees(halfbyte, cache, "acme/tiny")
    assert contents(cache) == before and not list(cache.rglob("models--acme--tiny"))
    assert list(scanned(cache)) == ["acme/tiny-2"]


@pytest.mark.parametrize("seed", range(4))
def test_revisions_go_one_by_one_as_huggingface_hub_would_remove_them(halfbyte, hub, cache, download, seed):
    chance = random.Random(seed)
    commits = {}
    for ref in ["main", "v1", "v2", "refs/pr/1"]:
        padding = {name: TINY[name] + b" " * chance.randrange(3) for name in TINY if name.endswith(".json")}
        commits[ref] = hub.push("acme/tiny", TINY | padding, ref)
        if chance.random() < 0.5:
            download("acme/tiny", revision=ref)
        else:
            halfbyte("pull", f"acme/tiny@{ref}", HF_HUB_DISABLE_SYMLINKS=str(seed % 2))
    for ref in chance.sample(list(commits), len(commits)):
        theirs, ours = scanned(cache)["acme/tiny"], listed(halfbyte)["acme/tiny"]
        assert ours["bytes"] == theirs.size_on_disk
        assert {each["commit"]: each["refs"] for each in ours["revisions"]} == {commits[ref]: [ref] for ref in commits}
        assert_answers_offline(halfbyte, f"acme/tiny@{ref}")

        commit = commits.pop(ref)
        plan = scan_cache_dir(cache).delete_revisions(commit)
        assert_frees(halfbyte, cache, f"acme/tiny@{chance.choice([ref, commit, commit[:7]])}")
        assert scan_cache_dir(cache).size_on_disk == theirs.size_on_disk - plan.expected_freed_size
        gone = [commit, *(blob.name for blob in plan.blobs)]
        assert not [path for path in cache.rglob("*") if any(name in path.name for name in gone)]
    assert scanned(cache) == {}


def test_removing_a_tag_keeps_the_branch_at_the_same_commit(halfbyte, hub, cache):
    hub.push("acme/tiny", TINY, "main", "v1")
    halfbyte("pull", "acme/tiny")
    halfbyte("pull", "acme/tiny@v1")
    halfbyte("rm", "acme/tiny@v1")
    assert list(scanned(cache)["acme/tiny"].refs) == ["main"]
    assert_answers_offline(halfbyte, "acme/tiny")


def test_a_blob_that_models_share_goes_with_the_last_of_them(halfbyte, hub, cache, download):
    hub.push("acme/copy", TINY)
    etag = hashlib.sha256(TINY[WEIGHTS]).hexdigest()
    for name in ["tiny", "copy"]:
        download(f"acme/{name}")
        # This is what huggingface_hub does after a download over Xet, which the local hub does not speak.
        blob = cache / f"models--acme--{name}/blobs/{etag}"
        length = len(TINY[WEIGHTS])
        assert publish_blob_to_shared_store(blob_path=blob, xet_hash="ab" * 32, cache_dir=cache, expected_size=length)
    assert listed(halfbyte)["acme/tiny"]["bytes"] == scanned(cache)["acme/tiny"].size_on_disk
    assert_frees(halfbyte, cache, "acme/copy")
    assert_answers_offline(halfbyte, "acme/tiny")
    assert_frees(halfbyte, cache, "acme/tiny")
    assert TINY[WEIGHTS] not in contents(cache).values() and scan_cache_dir(cache).size_on_disk == 0


def test_rm_takes_only_an_id_that_is_listed(halfbyte, tmp_path):
    snapshot = halfbyte("pull", "acme/tiny").strip()
    (tmp_path / "my/model").mkdir(parents=True)
    (tmp_path / "my/model/config.json").write_text("{}")
    before = contents(tmp_path)
    refusals = {
        "never your own folders": ["my/model", tmp_path / "my", ".", "..", snapshot, "hub/models--acme--tiny"],
        "did you mean acme/tiny?": ["ACME/Tiny"],
        "is not in the cache": ["", "acme", "acme--tiny", "acme/tiny/", "acme/*", "acme/tiny/../../my", "../my"],
        "names no cached revision": [f"acme/tiny@{it}" for it in ["", "Main", "..", "../../../my", snapshot[-40:-34]]],
    }
    for refusal, names in refusals.items():
        for name in names:
            assert halfbyte("rm", name, refusal=refusal) == ""
    assert contents(tmp_path) == before


@pytest.mark.parametrize("revision", ["", "@v1"])
def test_rm_removes_nothing_through_a_link_at_any_level(halfbyte, hub, tmp_path, revision):
    commit = hub.push("acme/tiny", DENSE, "v1")
    blob = hashlib.sha256(DENSE["config.json"]).hexdigest()
    model = "models--acme--tiny"
    essential = [model, f"{model}/refs", f"{model}/blobs", f"{model}/snapshots"]
    parts = [f"snapshots/{commit}", f"blobs/{blob}", ".no_exist", ".halfbyte", ".halfbyte/verdicts/blobs"]
    for index, moved in enumerate([*essential, *(f"{model}/{part}" for part in parts), ".locks", f".locks/{model}"]):
        cache, outside = tmp_path / f"cache-{index}", tmp_path / f"outside-{index}"
        for ref in ["main", "v1"]:
            halfbyte("pull", f"acme/tiny@{ref}", HF_HUB_CACHE=str(cache))
        outside.mkdir()
        (cache / moved).symlink_to((cache / moved).rename(outside / "moved"))
        before = contents(outside)
        is_refused = bool(revision) and moved in essential
        halfbyte("rm", f"acme/tiny{revision}", refusal="is a link" if is_refused else None, HF_HUB_CACHE=str(cache))
        assert before and contents(outside) == before, moved
        assert os.path.lexists(cache / model / "snapshots" / commit) == is_refused, moved


# A HEAD comes between two files, when no blob is locked.
@pytest.mark.parametrize("program, method", [("halfbyte", "HEAD"), ("halfbyte", "GET"), ("huggingface_hub", "GET")])
def test_rm_leaves_a_running_download_alone(halfbyte, hub, download, program, method):
    refused = []

    def remove(asked, path):
        if asked == method and path.endswith(WEIGHTS):
            refused.extend(halfbyte("rm", name, refusal="being downloaded") for name in ["acme/tiny", "acme/tiny@main"])

    hub.on_request = remove
    if program == "halfbyte":
        halfbyte("pull", "acme/tiny")
    else:
        download("acme/tiny")
    assert len(refused) == 2
    assert_answers_offline(halfbyte, "acme/tiny")
    halfbyte("rm", "acme/tiny")
