"""The forms that an image can be given in."""

import os
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from . import _texts
from ._errors import RequestError

# One of the cases of `Source`, in `python/src/images.rs`.
Source = Mapping[str, object]


class Pixels(NamedTuple):
    """A decoded image, for a program that has no Pillow."""

    width: int
    height: int
    rgb: bytes


def is_decoded(value: object) -> bool:
    # Whoever has an image of Pillow's has imported it.
    pillow = sys.modules.get("PIL.Image")
    return isinstance(value, Pixels) or (pillow is not None and isinstance(value, pillow.Image))


def is_url(value: object) -> bool:
    return isinstance(value, str) and value[:8].lower().startswith(("http://", "https://", "data:"))


def one_or_many(images: object) -> list[Any]:
    if images is None:
        return []
    return list(images) if isinstance(images, list | tuple) and not is_decoded(images) else [images]


def without_pillow(image: Any) -> Any:
    """An image of Pillow's as its `Pixels`, which many prompts can share. Any other stays as it is."""
    return _pixels_of_pillow(image) if is_decoded(image) and not isinstance(image, Pixels) else image


def source(image: Any) -> Source:
    image = without_pillow(image)
    if isinstance(image, Pixels):
        return image._asdict()
    if isinstance(image, bytes | bytearray):
        return {"file": bytes(image)}
    if is_url(image):
        return {"data_url" if image[0] in "dD" else "url": image}
    if isinstance(image, str | os.PathLike):
        return {"path": _texts.path(image, "image").removeprefix("file://")}
    raise RequestError(f"an image must be Pillow's, a path, a URL or a file's bytes, not a {type(image).__name__}")


def _pixels_of_pillow(image: Any) -> Pixels:
    """As with a file, the model sees it upright, and on white where it is transparent."""
    from PIL import Image, ImageOps

    try:
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):
            # `convert` would clip 16 bits to 8, not scale them.
            image = image.convert("I").point(lambda level: level / 257 + 0.5)
        if "A" in image.getbands() or "transparency" in image.info:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return Pixels(image.width, image.height, image.convert("RGB").tobytes())
    except (OSError, ValueError) as cause:
        raise RequestError(f"the image cannot be decoded: {cause}; save it again") from cause
