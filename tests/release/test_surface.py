"""Every flag, route, field and metric of each release is still there. More may have been added."""

import os

import pytest
from observing import ON_WEBGPU, command_facts, parses, recorded, refused_fields, response_facts, serving
from running import BINARY


def each(name):
    pins = recorded(name)
    ids = [f"{release.name}-{index}-{key.partition(' ')[0]}" for index, (release, key, _) in enumerate(pins)]
    return pytest.mark.parametrize("release, words, pinned", pins, ids=ids)


@each("flags.json")
def test_flags_are_still_taken(release, words, pinned):
    assert not parses(BINARY, words, "--no-such-flag")
    lost = [usage for usage in pinned if not parses(BINARY, words, usage)]
    assert not lost, f"`halfbyte {words}` no longer takes {lost}"


@each("commands.json")
def test_commands_keep_their_exit_codes_and_json_fields(release, words, pinned):
    if ON_WEBGPU in words and "HALFBYTE_LAVAPIPE" not in os.environ:
        pytest.skip("needs lavapipe, which `cargo xtask test` provides")
    lost = set(pinned) - command_facts(BINARY, words, release)
    assert not lost, f"`halfbyte {words}` no longer gives {sorted(lost)}"


@each("http.json")
def test_routes_keep_their_fields_and_metrics(release, words, pinned):
    lost = []
    with serving(BINARY, words) as port:
        for request in pinned:
            missing = sorted(set(request["facts"]) - response_facts(port, request))
            lost += [f"{request['route']} no longer gives {fact}" for fact in missing]
            lost += [f"{request['route']} no longer takes {field}" for field in refused_fields(port, request)]
    assert not lost, "\n".join(lost)
