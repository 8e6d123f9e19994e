"""A conversion that is killed, or runs out of disk, leaves no model and resumes to the same bytes."""

import random
import subprocess
import time

import pytest
from converting import ENVIRONMENT, SMALL, attempt, command, contents, deepened, loads, quantize, refused

SCHEMES = [SMALL, ["--w-bits=8"]]
LAYERS = 6


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Deep enough that most moments fall between two layers."""
    return deepened(tmp_path_factory.mktemp("deep") / "model", LAYERS)


@pytest.mark.parametrize("flags", SCHEMES)
def test_killed_at_random_moments(tmp_path, model, flags):
    source, start = contents(model), time.monotonic()
    quantize(tmp_path / "whole", *flags, model=model)
    seconds, whole, moments, resumes = time.monotonic() - start, contents(tmp_path / "whole"), random.Random(0), 0
    for round_ in range(4):
        arguments = command(output := tmp_path / str(round_), *flags, model=model)
        for kill in range(3):
            process = subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, env=ENVIRONMENT)
            # On any machine, some kills must fall among the layers.
            while kill == 1 and process.poll() is None and len(list(output.glob("*.safetensors"))) < 2:
                time.sleep(0.001)
            time.sleep(moments.uniform(0, seconds * (0.1 if kill == 1 else 0.7)))
            process.kill()
            resumes += b"resuming after layer" in process.communicate()[1]
            assert not loads(output) or whole.items() <= contents(output).items()
        last = attempt(arguments)
        resumes += "resuming after layer" in last.stderr
        assert last.returncode == 0 and contents(output) == whole, last.stderr
    assert resumes > 0 and contents(model) == source


# A disk of this many KiB that only this shell sees. It is then given room, and copied out before it vanishes.
SMALL_DISK = """
disk=$1 size=$2; shift 2
mount -t tmpfs -o size="$size"k none "$disk" || exit 9
"$@" && exit 8
cp -r "$disk/out" "$disk-stopped"
mount -o remount,size=64m "$disk" && "$@" && cp -r "$disk/out" "$disk-resumed"
"""
# Where a user may not mount, a limit on each file's size fails the same writes.
SMALL_FILES = """
disk=$1 size=$2; shift 2
(trap '' XFSZ; ulimit -f $((size / 8)); "$@") && exit 8
cp -r "$disk/out" "$disk-stopped"
"$@" && cp -r "$disk/out" "$disk-resumed"
"""


@pytest.mark.parametrize("flags", SCHEMES)
def test_a_disk_that_fills_at_any_point(tmp_path, model, flags):
    quantize(tmp_path / "whole", *flags, model=model)
    may_mount = attempt(["sh", "-c", "unshare -Urm mount -t tmpfs none $0", tmp_path]).returncode == 0
    shell = ["unshare", "-Urm", "sh", "-c", SMALL_DISK] if may_mount else ["sh", "-c", SMALL_FILES]
    for size in (4, 300, 1400, 2100):
        (disk := tmp_path / str(size)).mkdir()
        result = attempt([*shell, "sh", disk, str(size), *command(disk / "out", *flags, model=model)])
        assert result.returncode == 0 and "make room, and the same command will resume" in result.stderr, result.stderr
        assert not loads(f"{disk}-stopped")
        assert contents(tmp_path / f"{size}-resumed") == contents(tmp_path / "whole")


def test_a_folder_in_use_or_begun_with_other_settings_is_left_alone(tmp_path, model):
    arguments = command(tmp_path, "--calib-samples=4000", model=model)
    process = subprocess.Popen(arguments, stderr=subprocess.DEVNULL, env=ENVIRONMENT)
    try:
        while process.poll() is None and not list(tmp_path.glob("*/job.json")):
            time.sleep(0.01)
        refused(arguments, "another conversion")
    finally:
        process.kill()
        process.wait()
    refused(command(tmp_path, "--w-bits=8", model=model), "unfinished conversion", "other settings")
