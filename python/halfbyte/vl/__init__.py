"""Images, as in `lmdeploy.vl`."""

import importlib.util
import os
from typing import Any

from .. import _images, _native
from .._jobs import Job

__all__ = ["load_image"]


def load_image(image_url: str | os.PathLike[str]) -> Any:
    """Reads an image from a path, a `data:` URL, or an `http:` or `https:` one.

    Returns an RGB image of Pillow's. Where Pillow is not installed, it is a named tuple of `width`, `height` and `rgb`,
    which prompts take too.
    """
    width, rgb = Job(_native.decode_image(_images.source(image_url))).result()
    pixels = _images.Pixels(width, len(rgb) // (3 * width), rgb)
    if importlib.util.find_spec("PIL") is None:
        return pixels
    from PIL import Image

    return Image.frombytes("RGB", (pixels.width, pixels.height), pixels.rgb)
