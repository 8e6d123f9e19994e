"""`quantize`: a dense model to an AWQ or int8 folder."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from . import _flags, _native, _texts
from ._jobs import Job
from ._options import Path, QuantizeOptions, check_names

if TYPE_CHECKING:
    from typing_extensions import Unpack


def quantize(model: Path, work_dir: Path, **options: Unpack[QuantizeOptions]) -> dict[str, Any]:
    """Writes a dense folder or hub model to `work_dir` as AWQ, and returns the report on what that cost.

    If it is interrupted, the same call goes on from the last finished layer.
    """
    check_names(options, QuantizeOptions.__annotations__)
    flags = {**options, "work_dir": _texts.path(work_dir, "work_dir")}
    progress = False if flags.pop("quiet", False) else None
    report: dict[str, Any] = json.loads(Job(_native.quantize(_flags.arguments(model, flags)), progress).result())
    return report
