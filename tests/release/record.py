"""Pins a release: `python tests/release/record.py BINARY NAME` writes what BINARY does to `tests/release/NAME`."""

import json
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import observing
import questions
from conversions import UNFINISHED, answer, convert, make_source, perplexity, report_of
from observing import HERE, Json, essential, output

FLAG = re.compile(r"^ +(?:(-\w), )?(--[\w-]+)( <.*?>)?(.*?)(?=^ +(?:-\w, )?--[\w-]+(?: <|  |$)|\Z)", re.M | re.S)
# Enough for two calibration windows and one held-out window.
TEXT_BYTES = 500


def listed(help_text: str, label: str) -> list[str]:
    found = re.search(rf"\[{label}: (.*?)\]", " ".join(help_text.split()))
    return found[1].split(", ") if found else []


def usages(binary: str, command: str) -> Iterator[str]:
    for short, long, takes_value, help_text in FLAG.findall(output(binary, [command.split()[0], "-h"])):
        hidden = questions.HIDDEN_USAGES.get(long, [])
        values = listed(help_text, "possible values") or ["2" if takes_value else ""]
        values = hidden if long == "--allow-origins" else values + hidden
        yield from (f"{long} {value}".strip() for value in values)
        yield from (f"{name} {values[0]}".strip() for name in [short, *listed(help_text, "alias(?:es)?")] if name)


def flags(binary: str) -> dict[str, list[str]]:
    pinned = {}
    for command in ["", *questions.COMMANDS]:
        hidden = questions.HIDDEN_FLAGS[command].split(", ") if command in questions.HIDDEN_FLAGS else []
        spelled = [*(usages(binary, command) if command else []), *hidden]
        one_of_each = {usage.split()[0]: usage for usage in spelled}
        for name, usage in one_of_each.items():
            if "-" in name[2:]:
                spelled.append(usage.replace(name, "--" + name[2:].replace("-", "_")))
        refused = [usage for usage in spelled if not observing.parses(binary, command, usage)]
        assert not refused, f"`{command}` does not take {refused}"
        pinned[command] = sorted(set(spelled))
    return pinned


def exchanges(binary: str, words: str, requests: list[Json]) -> list[Json]:
    with observing.serving(binary, words) as port:
        for request in requests:
            assert not observing.refused_fields(port, request)
            request["facts"] = essential(observing.response_facts(port, request))
    return requests


def interrupt(binary: str, release: Path, source: Path, pin: Json, folder: Path, obstacle: str) -> None:
    """Stops a conversion at an exact point: a folder is in the way of the state file `obstacle`."""
    blocked = folder / UNFINISHED / obstacle
    blocked.mkdir(parents=True)
    assert convert(binary, release, source, pin["flags"], folder).returncode == 1
    blocked.rmdir()


def finished(binary: str, release: Path, name: str, source: Path, pin: Json) -> Json:
    folder = release / "folders" / name
    report = report_of(convert(binary, release, source, pin["flags"], folder))
    return {"kl": report["kl"], "answer": answer(binary, folder), "perplexity": perplexity(binary, folder, release)}


def halfway(binary: str, release: Path, name: str, source: Path, pin: Json) -> Json:
    """Stores the state after one layer, and returns the results of a conversion that nothing stopped."""
    interrupt(binary, release, source, pin, release / "folders" / name, "dense.2")
    whole = source.with_name("whole")
    report = report_of(convert(binary, release, source, pin["flags"], whole))
    figures = {field: report[field] for field in ("kl", "layer_errors", "perplexity_before")}
    return figures | {"answer": answer(binary, whole)}


def begun(binary: str, release: Path, name: str, source: Path, pin: Json) -> Json:
    folder = source.with_name(name)
    interrupt(binary, release, source, pin, folder, "tokens.json")
    return {"state": {file.name: file.read_text() for file in sorted((folder / UNFINISHED).iterdir())}}


def conversions(binary: str, release: Path, pins: dict[str, Json], record: Callable[..., Json]) -> dict[str, Json]:
    results = {}
    for name, pin in pins.items():
        with tempfile.TemporaryDirectory() as scratch:
            source = make_source(pin, Path(scratch, "source"))
            results[name] = pin | record(binary, release, name, source, pin)
    return results


def save(file: Path, pins: dict[str, Json]) -> None:
    """One line for each entry, or for each item of an entry that is a list."""

    def lines(value: Json) -> str:
        if not isinstance(value, list):
            return json.dumps(value)
        return "[\n" + ",\n".join(f"  {json.dumps(item)}" for item in value) + "\n]"

    file.write_text("{\n" + ",\n".join(f"{json.dumps(key)}: {lines(value)}" for key, value in pins.items()) + "\n}\n")


def main(binary: str, name: str) -> None:
    release = HERE / name
    (release / "folders").mkdir(parents=True)
    (release / "text.txt").write_text(" ".join((HERE.parents[1] / "LICENSE").read_text().split())[:TEXT_BYTES])
    save(release / "flags.json", flags(binary))
    runs = {words: essential(observing.command_facts(binary, words, release)) for words in questions.RUNS}
    save(release / "commands.json", runs)
    servers = {words: exchanges(binary, words, requests) for words, requests in questions.SERVERS.items()}
    save(release / "http.json", servers)
    save(release / "finished.json", conversions(binary, release, questions.FINISHED, finished))
    save(release / "halfway.json", conversions(binary, release, questions.HALFWAY, halfway))
    save(release / "begun.json", conversions(binary, release, questions.BEGUN, begun))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
