"""A source whose config says that its head is tied."""

import json
import shutil

import pytest
from converting import DENSE, SMALL, quantize, succeed
from running import BINARY, FRANCE, PARIS
from safetensors.numpy import load_file, save_file

TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def converted(tmp_path, edit, flags):
    shutil.copytree(DENSE, source := tmp_path / "source")
    tensors = load_file(source / "model.safetensors")
    tensors[HEAD] = tensors[TABLE].copy()
    edit(tensors)
    save_file(tensors, source / "model.safetensors")
    quantize(output := tmp_path / "out", *flags, model=source)
    assert succeed([BINARY, "run", output, FRANCE[0]["content"], "--json", "--max-tokens=20"])["text"] == PARIS
    ours = {key: array for file in output.glob("*.safetensors") for key, array in load_file(file).items()}
    return tensors, ours, json.loads((output / "config.json").read_text())["tie_word_embeddings"]


@pytest.mark.parametrize("flags", [SMALL, ["--w-bits=8"]])
def test_a_head_that_differs_in_one_number_is_kept_and_untied(tmp_path, flags):
    def edit(tensors):
        tensors[HEAD][301, 7] += 0.01

    theirs, ours, is_tied = converted(tmp_path, edit, flags)
    assert not is_tied and all((ours[name] == theirs[name]).all() for name in (TABLE, HEAD))


@pytest.mark.parametrize("edit, kept", [(lambda _: None, TABLE), (lambda tensors: tensors.pop(TABLE), HEAD)])
def test_a_true_tie_keeps_one_copy(tmp_path, edit, kept):
    _, ours, is_tied = converted(tmp_path, edit, ["--w-bits=8"])
    assert is_tied and {TABLE, HEAD} & ours.keys() == {kept}
