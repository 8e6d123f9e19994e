"""Arguments that must be text."""

import os
from typing import Any

from ._errors import RequestError


def path(given: Any, name: str) -> str:
    """A path, or any other word for the native half."""
    try:
        return os.fsdecode(os.fsencode(given))
    except (TypeError, ValueError) as cause:
        raise RequestError(f"`{name}` cannot be used: {cause}") from None


def strings(given: Any, name: str) -> list[str]:
    """One string stands for a list of it, and `None` for an empty one."""
    listed = [] if given is None else [given] if isinstance(given, str) else given
    if not (isinstance(listed, list | tuple | set) and all(isinstance(each, str) for each in listed)):
        raise RequestError(f"`{name}` must be a list of strings, not {given!r:.60}")
    return list(listed)
