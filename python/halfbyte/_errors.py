"""The exceptions. Each message names the place, the cause and, where there is one, the fix."""

from collections.abc import Sequence
from typing import Any


class Error(Exception):
    """Any failure of halfbyte's."""

    __module__ = "halfbyte"

    answers: Sequence[Any] = ()
    """If a list of prompts failed: the answer to each that was finished by then, and `None` for the others."""


class RequestError(Error, ValueError):
    """A prompt or an argument cannot be served as given. The model stays usable."""

    __module__ = "halfbyte"


class FileError(Error, OSError):
    """A file is missing, damaged, or asks for something that halfbyte does not implement."""

    __module__ = "halfbyte"


class DownloadError(Error, OSError):
    """A model could not be fetched from the hub."""

    __module__ = "halfbyte"


class OutOfMemoryError(Error, MemoryError):
    """The work does not fit in memory."""

    __module__ = "halfbyte"


class BackendError(Error, RuntimeError):
    """The backend is unavailable, or failed."""

    __module__ = "halfbyte"


class ClosedError(Error, RuntimeError):
    """The model was closed, or belongs to the process that this one was forked from."""

    __module__ = "halfbyte"


BY_KIND: dict[str, type[Error]] = {
    "request": RequestError,
    "file": FileError,
    "download": DownloadError,
    "memory": OutOfMemoryError,
    "backend": BackendError,
}


def closed() -> ClosedError:
    return ClosedError("the model is closed; load it again")


def forked() -> ClosedError:
    return ClosedError(
        "the model was loaded before this process was forked, and a fork copies none of its threads; "
        "load it in this process, or share one model between threads"
    )
