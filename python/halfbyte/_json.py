"""Arguments cross to the native half as JSON."""

import json
from collections.abc import Mapping
from typing import Any

from ._errors import RequestError


def encode(value: object, name: str) -> str:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=_plain)
        # A lone surrogate is legal in a str, and not in UTF-8.
        text.encode()
    except (TypeError, ValueError, RecursionError) as cause:
        raise RequestError(f"`{name}` cannot be used: {cause}") from None
    return text


def encode_fields(fields: Mapping[str, object]) -> str:
    """An object of the fields that are not `None`. An error names its field."""
    members = (f'"{name}":{encode(value, name)}' for name, value in fields.items() if value is not None)
    return "{" + ",".join(members) + "}"


def _plain(value: Any) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    # NumPy's and PyTorch's numbers and arrays.
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")
