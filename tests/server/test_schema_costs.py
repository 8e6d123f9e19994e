"""Schemas within every limit on size: those that explode are refused, and the rest are enforced."""

import json
from contextlib import suppress
from pathlib import Path

import pytest
from running import CHAT, FRANCE, PARIS, Server, chain, eventually, schema


def doubling(levels, **beside):
    """Each level has the next twice. With a keyword beside a reference, llguidance copies what it refers to."""

    def level(link):
        return {"type": "object", "properties": {key: link | beside for key in "ab"}, "additionalProperties": False}

    return chain(levels, level, {"type": "object", "additionalProperties": False})


def as_tool(parameters):
    return {"tools": [{"type": "function", "function": {"name": "f", "parameters": parameters, "strict": True}}]}


def ask(server, fields):
    return server.call(CHAT, {"messages": FRANCE, "max_tokens": 3, **fields})


def trials(server):
    """The last argument of each of the server's child processes, which is its budget."""
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            if int(stat.read_text().rpartition(")")[2].split()[1]) == server.process.pid:
                found.append(stat.with_name("cmdline").read_text().split("\0")[-2])
    return found


LONG_WORDS = {"enum": [letter * 100_000 for letter in "abcdefgh"]}
# Every two of its patterns are checked for an overlap. That takes hours, and little memory.
SLOW = {"type": "object", "patternProperties": {f"^k{at}$": True for at in range(3000)}}
EXPLODING = {
    "keywords beside references": schema(doubling(26, type="object")),
    "the same in a tool": as_tool(doubling(26, type="object")),
    "a product of alternatives": schema({"allOf": [LONG_WORDS, *[{"anyOf": [{"type": "string"}] * 4}] * 6]}),
    "an enum for each item": schema({"allOf": [{"prefixItems": [True] * 9000}, {"items": LONG_WORDS}]}),
    "pairs of patterns": schema(SLOW),
}


@pytest.mark.parametrize("name", EXPLODING)
def test_a_schema_that_explodes_is_refused_and_costs_the_server_nothing(name):
    with Server() as server:
        response = ask(server, EXPLODING[name])
        error = json.loads(response.text)["error"]
        assert (response.status, [error["param"]]) == (400, list(EXPLODING[name]))
        assert "compiling it takes over" in error["message"] and server.peak_megabytes() < 100


def test_a_slow_schema_holds_up_no_other_and_ends_with_its_client():
    with Server() as server:
        connections = [server.send(CHAT, {"messages": FRANCE, **schema(SLOW)}) for _ in range(6)]
        eventually(lambda: "1" in trials(server))
        assert server.answer(extra_body=schema({"const": 7})) == "7"
        for connection in connections:
            connection.close()
        eventually(lambda: sum(" 499 " in line for line in server.log) == 6)
        # A trial that went on would end by itself, but only after ten seconds of CPU.
        for _ in range(3):
            assert server.answer() == PARIS
        assert trials(server) == []


@pytest.mark.parametrize("wanted", [doubling(26), doubling(26, description="More."), doubling(8, type="object")])
def test_references_that_do_not_explode_are_enforced(tiny, wanted):
    def keys(value):
        return {*value, *(key for inner in value.values() for key in keys(inner))}

    wanted["$defs"]["d0"]["required"] = ["a"]
    [closing] = json.loads(tiny.call("/v1/encode", {"input": "}"}).text)["input_ids"]
    assert {"a"} <= keys(json.loads(tiny.answer(logit_bias={closing: 100}, extra_body=schema(wanted)))) <= {"a", "b"}


def test_sequences_share_a_large_grammar():
    words = [f"word number {at} " * 8 for at in range(5000)]
    with Server() as server:
        choices = server.chat(n=128, max_tokens=3, extra_body=schema({"enum": words})).choices
        assert all('"word number '.startswith(choice.message.content[:13]) for choice in choices)
        assert server.peak_megabytes() < 250


DEEP = [
    (200, chain(4990)),
    (200, chain(3300, lambda link: {"items": link})),
    (200, chain(2490, lambda link: {"anyOf": [link]})),
    (200, chain(2490, lambda link: {"allOf": [link]})),
    (200, {"properties": dict.fromkeys(map(str, range(256)), True)}),
    (200, {"required": list(map(str, range(9990)))}),
    (200, {"prefixItems": [True] * 9990}),
    (200, {"type": "array", "minItems": 10**9}),
    (400, {"type": "string", "pattern": "(" * 20_000 + ")" * 20_000}),
    (400, {"type": "string", "pattern": "a?" * 20_000}),
]


@pytest.mark.parametrize(("status", "deep"), DEEP, ids=range(len(DEEP)))
def test_the_deepest_schemas_compile_in_a_limited_address_space(status, deep):
    with Server(ulimit="-v 4000000") as server:
        response = ask(server, schema(deep) | {"max_tokens": 8})
        assert response.status == status and "10000 values" not in response.text
        assert server.answer() == PARIS
