"""The same command checks a finished folder against its source, and mends it without the loss of anyone's work."""

import hashlib
import json
import os
import shutil

import pytest
from converting import DENSE, INDEX, INT8, REPORT, SMALL, attempt, command, contents, quantize, refused, weights
from running import CHECKPOINTS
from safetensors.numpy import load_file, save_file

# No two layers fit, so each has a shard, as in the release.
SHARDED = [INT8, "--max-shard-size=1kB"]
SHARDS = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
RELEASED = CHECKPOINTS.parent / "release/900f554/folders"


def garble(file):
    data = bytearray(file.read_bytes())
    data[-3] ^= 1
    file.write_bytes(data)


def cut(file):
    os.truncate(file, file.stat().st_size // 2)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    quantize(folder := tmp_path_factory.mktemp("finished") / "out", *SHARDED)
    return folder


@pytest.fixture
def output(tmp_path, finished):
    return shutil.copytree(finished, tmp_path / "out")


@pytest.fixture
def source(tmp_path):
    return shutil.copytree(DENSE, tmp_path / "source")


def mend(output, *flags, model=DENSE):
    """Returns the notices."""
    result = attempt(command(output, *(flags or SHARDED), model=model))
    assert result.returncode == 0, result.stderr
    return result.stderr


def test_the_report_has_the_checksum_of_every_other_file(finished):
    files = contents(finished)
    report = json.loads(files.pop(REPORT))
    assert report["sha256"] == {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}


@pytest.mark.parametrize("damage", [os.remove, cut, garble])
@pytest.mark.parametrize("name", [SHARDS[0], SHARDS[2], INDEX, "config.json", "tokenizer.json"])
def test_a_damaged_file_is_written_again_and_no_other_shard_is(finished, output, name, damage):
    damage(output / name)
    # A garbled file cannot be told from an edited one.
    kept = {f"{name}.1.bak": (output / name).read_bytes()} if damage is garble else {}
    untouched = (output / SHARDS[1]).stat().st_ino
    notices = mend(output)
    assert name in notices and "already holds" not in notices
    assert contents(output) == contents(finished) | kept
    assert (output / SHARDS[1]).stat().st_ino == untouched


def test_a_calibrated_layer_is_mended_to_the_same_bytes(tmp_path):
    quantize(tmp_path, *SMALL)
    whole = contents(tmp_path)
    os.remove(tmp_path / "model.safetensors")
    mend(tmp_path, *SMALL)
    assert contents(tmp_path) == whole


def test_files_that_change_appear_and_go_in_the_source_do_so_in_the_output(tmp_path, source, output):
    (source / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (source / "generation_config.json").write_text("{}")
    (source / "special_tokens_map.json").unlink()
    mend(output, model=source)
    quantize(tmp_path / "anew", *SHARDED, model=source)
    assert contents(output) == contents(tmp_path / "anew")
    assert (output / "chat_template.jinja").read_text() == "{{ messages[0].content }}"
    assert not (output / "special_tokens_map.json").exists()
    assert "already holds" in mend(output, model=source)


def test_nothing_that_someone_else_wrote_is_lost(source, output):
    theirs = {"README.md": b"mine", "chat_template.jinja": b"mine", "config.json.1.bak": b"mine"}
    edited = {"config.json": b"edited", "special_tokens_map.json": b"edited too"}
    for name, data in (theirs | edited).items():
        (output / name).write_bytes(data)
    (source / "special_tokens_map.json").unlink()
    os.remove(output / SHARDS[0])
    assert "kept as config.json.2.bak" in mend(output, model=source)
    kept = {"config.json.2.bak": b"edited", "special_tokens_map.json.1.bak": b"edited too"}
    assert (theirs | kept).items() <= contents(output).items()


def test_other_weights_or_settings_are_refused_and_the_folder_is_left_alone(finished, source, output):
    refused(command(output, *SHARDED, "--seed=1"), "other settings")
    refused(command(output, INT8), "other settings")
    tensors = load_file(source / "model.safetensors")
    tensors["model.embed_tokens.weight"][-1, -1] += 1
    save_file(tensors, source / "model.safetensors")
    refused(command(output, *SHARDED, model=source), "other weights")
    assert contents(output) == contents(finished)


def test_without_its_report_a_folder_is_not_known_to_be_ours(output):
    cut(output / REPORT)
    before = contents(output)
    refused(command(output, *SHARDED), "already holds other files")
    assert contents(output) == before


@pytest.mark.parametrize("damage", [cut, os.remove])
def test_a_folder_of_the_release_is_mended_without_checksums(tmp_path, damage):
    output = shutil.copytree(RELEASED / "int8", tmp_path / "out")
    damage(output / SHARDS[0])
    assert SHARDS[0] in mend(output, INT8, model=CHECKPOINTS / "llama3-bf16")
    assert contents(output) | {REPORT: None} == contents(RELEASED / "int8") | {REPORT: None}


def test_a_resume_checks_the_layers_that_were_finished(tmp_path):
    source = shutil.copytree(CHECKPOINTS / "llama3-bf16", tmp_path / "source")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 128}))
    output = shutil.copytree(RELEASED / "int8-halfway", tmp_path / "out")
    cut(output / SHARDS[0])
    assert SHARDS[0] in mend(output, INT8, model=source)
    assert weights(output) == weights(RELEASED / "int8")


def test_a_shard_with_no_checksum_must_still_have_its_tensors(tmp_path):
    output = shutil.copytree(RELEASED / "int8", tmp_path / "out")
    assert "no checksums" in mend(output, INT8, model=CHECKPOINTS / "llama3-bf16")
    for name in SHARDS[1:]:
        (output / name).write_bytes((output / name).read_bytes().replace(b"norm.weight", b"nxrm.weight", 1))
    mend(output, INT8, model=CHECKPOINTS / "llama3-bf16")
    for name in [*SHARDS, INDEX]:
        assert (output / name).read_bytes() == (RELEASED / "int8" / name).read_bytes()
