"""The folders that each release quantized still open, and the conversions that it left unfinished still resume."""

import json
import shutil

import pytest
from conversions import UNFINISHED, answer, convert, make_source, perplexity, report_of
from observing import recorded
from running import BINARY


def each(file):
    pins = recorded(file)
    return pytest.mark.parametrize("release, name, pin", pins, ids=[f"{at.name}-{name}" for at, name, _ in pins])


def published(folder):
    """A file that is written again gets another inode or time, even if its bytes are the same."""
    files = [file for file in folder.iterdir() if file.is_file()]
    return {file.name: (file.stat().st_ino, file.stat().st_mtime_ns, hash(file.read_bytes())) for file in files}


def convert_again(tmp_path, release, pin, folder):
    before = published(folder)
    report = report_of(convert(BINARY, release, make_source(pin, tmp_path / "source"), pin["flags"], folder))
    assert before.items() <= published(folder).items(), "finished work was done again"
    return report


def restore_state(pin, folder):
    (folder / UNFINISHED).mkdir(parents=True)
    for name, text in pin["state"].items():
        (folder / UNFINISHED / name).write_text(text)
    return folder


def with_another_epsilon(source):
    config = json.loads((source / "config.json").read_bytes())
    config.get("llm_config", config).update(rms_norm_eps=3e-4, layer_norm_epsilon=3e-4)
    (source / "config.json").write_text(json.dumps(config))
    return source


@each("finished.json")
def test_a_finished_folder_gives_the_releases_answer(release, name, pin):
    folder = release / "folders" / name
    assert answer(BINARY, folder) == pin["answer"]
    assert perplexity(BINARY, folder, release) == pytest.approx(pin["perplexity"], rel=1e-3)


@each("finished.json")
def test_the_same_command_knows_a_finished_folder(tmp_path, release, name, pin):
    folder = shutil.copytree(release / "folders" / name, tmp_path / name)
    assert convert_again(tmp_path, release, pin, folder)["kl"] == pytest.approx(pin["kl"])


@each("halfway.json")
def test_a_conversion_resumes_after_its_last_whole_layer(tmp_path, release, name, pin):
    folder = shutil.copytree(release / "folders" / name, tmp_path / name)
    assert list(published(folder)) == ["model-00001-of-00003.safetensors"]
    report = convert_again(tmp_path, release, pin, folder)
    assert not (folder / UNFINISHED).exists()
    assert report["layer_errors"][0] == pytest.approx(pin["layer_errors"][0])
    # The second layer is rounded here, and processors differ. Misread activations would cost far more than this.
    assert report["layer_errors"][1] == pytest.approx(pin["layer_errors"][1], rel=0.25)
    assert report["perplexity_before"] == pytest.approx(pin["perplexity_before"], rel=0.02)
    assert report["kl"] < 2 * pin["kl"]
    assert answer(BINARY, folder) == pin["answer"]


@each("begun.json")
def test_a_fingerprint_is_known_for_its_own_conversion_alone(tmp_path, release, name, pin):
    folder = restore_state(pin, tmp_path / "out")
    source = make_source(pin, tmp_path / "source")
    other_source = with_another_epsilon(shutil.copytree(source, tmp_path / "other"))

    def is_refused(source, flags):
        return "holds an unfinished conversion" in convert(BINARY, release, source, flags, folder).stderr

    assert is_refused(source, f"{pin['flags']} --seed=99")
    assert is_refused(other_source, pin["flags"])
    result = convert(BINARY, release, source, pin["flags"], folder)
    if pin.get("needs_hub"):
        assert "HF_HUB_OFFLINE" in result.stderr, "it must get as far as asking for the text"
    else:
        assert result.returncode == 0 and not (folder / UNFINISHED).exists(), result.stderr
