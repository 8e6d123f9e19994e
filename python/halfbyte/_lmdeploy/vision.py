"""lmdeploy's settings for images."""

from dataclasses import dataclass
from typing import Any

from .._loaded import Loaded
from .handling import Notices, refuse


@dataclass
class VisionConfig:
    """Neither field changes anything here."""

    max_batch_size: int = 1
    thread_safe: bool = False


IDLE = {"max_batch_size": "tiles are encoded one at a time", "thread_safe": "threads can always share a pipeline"}


class TilingConfig:
    """`pipe.vl_encoder.model.config`, where scripts bound InternVL's tiles after loading."""

    max_dynamic_patch: int | None
    _can_tile: bool
    _notices: Notices

    def __init__(self, model: Loaded, notices: Notices) -> None:
        vars(self).update(
            max_dynamic_patch=model.native.max_dynamic_patch, _can_tile=model.native.can_tile, _notices=notices
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "max_dynamic_patch":
            raise refuse(f"vl_encoder.model.config.{name}", "only `max_dynamic_patch` can be set after loading")
        if not self._can_tile:
            self._notices.no_effect(name, "the model does not cut images into tiles")
        vars(self)[name] = value
