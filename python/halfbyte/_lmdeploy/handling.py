"""What is done about the arguments that halfbyte has no use for."""

from collections.abc import Mapping
from dataclasses import MISSING, fields
from typing import Any

from .. import _console
from .._errors import RequestError


def changed(config: Any) -> dict[str, Any]:
    """The fields of a dataclass that do not have their defaults."""
    given = ((field, getattr(config, field.name)) for field in fields(config))
    return {field.name: value for field, value in given if field.default is MISSING or value != field.default}


def check_type(name: str, value: object, *classes: type) -> None:
    if value is not None and not isinstance(value, classes):
        wanted = " or ".join(each.__name__ for each in classes)
        kind = type(value)
        raise RequestError(f"`{name}` must be halfbyte's {wanted}, not a {kind.__module__}.{kind.__name__}")


def refuse(name: str, why: str) -> RequestError:
    return RequestError(f"`{name}` is not supported: {why}")


class Notices:
    """What one pipeline has told its user."""

    def __init__(self) -> None:
        self._told: set[str] = set()

    def no_effect(self, name: str, why: str) -> None:
        if name not in self._told:
            self._told.add(name)
            _console.notice(f"`{name}` changes nothing: {why}")

    def sift(self, given: Mapping[str, Any], refused: Mapping[str, str], idle: Mapping[str, str]) -> dict[str, Any]:
        """Returns the arguments that are in neither table. A table's key is names with spaces between."""
        for names, why in refused.items():
            for name in given.keys() & names.split():
                raise refuse(name, why)
        left = dict(given)
        for names, why in idle.items():
            for name in names.split():
                if name in left:
                    del left[name]
                    self.no_effect(name, why)
        return left
