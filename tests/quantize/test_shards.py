"""The layers are merged into shards of a usual size, in place, and a kill does not undo that work."""

import json
import os
import shutil
import subprocess

import pytest
from converting import (
    ENVIRONMENT,
    INDEX,
    INT8,
    REPORT,
    SMALL,
    UNFINISHED,
    attempt,
    command,
    contents,
    deepened,
    loads,
    quantize,
    refused,
    tensors,
    weights,
)
from huggingface_hub.serialization import split_state_dict_into_shards_factory
from safetensors.numpy import load_file

LAYERS = 12
WHOLE = "model.safetensors"
SEVERAL = [INT8, "--max-shard-size=1MB"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return deepened(tmp_path_factory.mktemp("deep") / "model", LAYERS)


def described(folder):
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in tensors(folder).items()}


@pytest.mark.parametrize("flags", [["--calib-samples=0"], [INT8]])
def test_shards_are_cut_where_huggingface_hub_cuts_and_hold_the_same_tensors(tmp_path, model, flags):
    quantize(apart := tmp_path / "apart", *flags, "--max-shard-size=1", model=model)
    parts = {name: load_file(apart / name) for name in sorted(weights(apart))}
    sizes = {name: sum(array.nbytes for array in held.values()) for name, held in parts.items()}
    assert len(parts) == LAYERS + 1
    total, five_layers = sum(sizes.values()), sum(list(sizes.values())[:5])
    for limit in (None, total, total - 1, five_layers, five_layers - 1):
        quantize(output := tmp_path / str(limit), *flags, *[f"--max-shard-size={limit}"] * bool(limit), model=model)
        theirs = split_state_dict_into_shards_factory(
            sizes,
            get_storage_size=int,
            filename_pattern="model{suffix}.safetensors",
            **({"max_shard_size": limit} if limit else {}),
        )
        weight_map = {tensor: file for name, file in theirs.tensor_to_filename.items() for tensor in parts[name]}
        assert {tensor: file for file in weights(output) for tensor in load_file(output / file)} == weight_map
        index = json.loads(contents(output).get(INDEX, "null"))
        assert index == ({"metadata": {"total_size": total}, "weight_map": weight_map} if theirs.is_sharded else None)
        assert described(output) == described(apart) and loads(output)
    assert list(weights(tmp_path / "None")) == [WHOLE]


def part(folder, number):
    return folder / f"model-{number:05}-of-{LAYERS + 1:05}.safetensors"


def kill_while_merging(output, flags, model, moved):
    """Tries until a kill falls within the merge, and before its last part is touched."""
    for _ in range(20):
        shutil.rmtree(output, ignore_errors=True)
        arguments = command(output, *flags, model=model)
        process = subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=ENVIRONMENT)
        for is_there in (True, False):
            while process.poll() is None and part(output, moved).exists() != is_there:
                pass
        process.kill()
        process.wait()
        if any((output / UNFINISHED).glob("*.safetensors")) and part(output, LAYERS).exists():
            return
    pytest.fail("no kill fell within the merge")


def disk_use(folder):
    return sum(file.stat().st_blocks * 512 for file in folder.rglob("*.safetensors"))


@pytest.mark.parametrize("flags", [SMALL, SEVERAL])
def test_a_killed_merge_never_loads_takes_no_second_copy_and_is_finished(tmp_path, model, flags):
    quantize(whole := tmp_path / "whole", *flags, model=model)
    for moved in (1, 4, 7):
        kill_while_merging(output := tmp_path / "out", flags, model, moved)
        assert not loads(output) and disk_use(output) < 1.3 * disk_use(whole)
        result = attempt(command(output, *flags, model=model))
        assert f"after layer {LAYERS} of {LAYERS}" in result.stderr and "damaged" not in result.stderr
        assert contents(output) == contents(whole)


@pytest.mark.parametrize("pattern", ["*.safetensors", f"{UNFINISHED}/*.safetensors"])
def test_what_is_lost_during_a_merge_is_written_again(tmp_path, model, pattern):
    quantize(whole := tmp_path / "whole", INT8, model=model)
    kill_while_merging(output := tmp_path / "out", [INT8], model, 1)
    os.truncate(max(output.glob(pattern)), 100)
    assert "lost or damaged" in attempt(command(output, INT8, model=model)).stderr
    assert contents(whole).items() <= contents(output).items()


def test_a_lost_shard_is_written_again_and_no_other_is(tmp_path, model):
    quantize(tmp_path, *SEVERAL, model=model)
    whole, shards = contents(tmp_path), sorted(tmp_path.glob("*.safetensors"))
    assert 2 < len(shards) < LAYERS
    for lost in (shards[1], shards[-1]):
        others = {shard: shard.stat().st_mtime_ns for shard in shards if shard != lost}
        lost.unlink()
        quantize(tmp_path, *SEVERAL, model=model)
        assert contents(tmp_path) == whole and others == {shard: shard.stat().st_mtime_ns for shard in others}


def test_a_folder_in_a_later_format_is_left_alone(tmp_path, model):
    report = quantize(finished := tmp_path / "finished", INT8, model=model)
    assert report["version"] == 2
    (finished / REPORT).write_text(json.dumps(report | {"version": 3}))
    kill_while_merging(unfinished := tmp_path / "unfinished", [INT8], model, 1)
    (unfinished / UNFINISHED / "version.json").write_text("3")
    before = contents(tmp_path)
    for output in (finished, unfinished):
        refused(command(output, INT8, model=model), "newer halfbyte")
    assert contents(tmp_path) == before
