"""The keywords of `load` and `quantize` are the command line's flags, and share their code."""

import re
from collections.abc import Iterator, Mapping

from . import _json, _texts

# A flag, with any value that advice gives it. One that follows a command's name stays as it is.
_FLAG = r"""(?:^|(?<=[ (]))(?<!`run )(?<!`serve )--([a-z][a-z-]*)(?: (cpu|wgpu|int[48]|\d+)\b)?"""
# The way that the parser quotes a flag: '--threads <N>'.
_QUOTED_FLAG = r"'(--[a-z-]+)(?: <[^']*)?'"
# What follows it has the same name in Python.
_RUST_TYPE = r"(?<=`)(?:LoadOptions|Model)::"


def arguments(model: object, keywords: Mapping[str, object]) -> list[str]:
    flags = [_texts.path(word, name) for name, value in keywords.items() for word in _words(name, value)]
    return [*flags, "--", _texts.path(model, "model")]


def _words(name: str, value: object) -> Iterator[str]:
    flag = "--" + name.strip("_").replace("_", "-")
    match value:
        case None | False:
            pass
        case True:
            yield flag
        case Mapping() if name == "adapters":
            yield from (f"{flag}={adapter}={folder}" for adapter, folder in value.items())
        case Mapping():
            yield f"{flag}={_json.encode(value, name)}"
        case list() | tuple():
            yield from (f"{flag}={item}" for item in value)
        case _:
            yield f"{flag}={value}"


def in_keywords(message: str, path: str = "") -> str:
    """A message of the native half's, with its flags spelled as keywords. A path in it stays as it is."""
    before, path, rest = message.partition(f"{path}: ") if path else ("", "", message)
    return _respell(before) + path + _respell(rest)


def _respell(text: str) -> str:
    text = re.sub(_RUST_TYPE, "", text)
    text = re.sub(_QUOTED_FLAG, r"\1", text)
    return re.sub(_FLAG, _keyword, text)


def _keyword(flag: re.Match[str]) -> str:
    name = flag[1].replace("-", "_")
    value = flag[2]
    if value is None:
        return f"`{name}`"
    return f"`{name}={value}`" if value.isdigit() else f'`{name}="{value}"`'
