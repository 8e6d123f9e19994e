"""What transformers' image processors, with the real models' settings, make of images of many sizes.

Every size is [width, height]. A case has the image's `size`, any settings of the request, and then:
- Qwen: `resized`, which is null if the image is refused.
- SmolVLM: `resizes`, in order, and `tiles` as [columns, rows]. That is [0, 0] if the image is not split.
- InternVL: `tiles` as [columns, rows], and whether a `thumbnail` follows them.

The table `pillow` is of Pillow's own resizing, with a `filter`, to `resized`. Byte `at` of the RGB input is
`(at * at % 257) % 256`, and `checksum` sums each resized byte times its place, counted from 1.
"""

import random
from typing import Any
from unittest.mock import patch

import numpy as np
import transformers  # type: ignore[import-not-found]
from numpy.typing import NDArray
from PIL import Image

from .chats import Json
from .folder import CHECKPOINTS, write_table

Size = tuple[int, int]

CASES = 150
# Of the sizes, every this-many is also tried with each setting of a request.
REQUEST_STRIDE = 5
INTERNVL_TILE = 448

TINY = [(1, 1), (2, 3), (13, 13), (14, 14), (27, 28), (28, 28), (55, 56), (56, 56), (255, 256), (256, 256)]
ROUNDING_TIES = [(42, 70), (70, 98), (126, 154), (1022, 770), (48, 80), (272, 304), (1040, 784)]
NEAR_TILES = [(448, 448), (511, 512), (512, 512), (513, 512), (1024, 512), (1025, 513), (2048, 2048), (2049, 1024)]
# Where InternVL's area rule changes its mind between grids of one shape, and shapes halfway between two grids.
GRID_TIES = [(633, 633), (634, 634), (950, 950), (951, 951), (1266, 633), (1268, 634), (1750, 1000), (2250, 1000)]
PHOTOS = [(640, 480), (1920, 1080), (4032, 3024), (3584, 3584), (3600, 3600), (4096, 4096), (4113, 4113), (8000, 6000)]
STRIPS = [(8000, 20), (200, 1), (201, 1), (4000, 20), (4001, 20), (5600, 28), (5601, 28), (3000, 1), (60000, 300)]

QWEN_REQUESTS = [
    {"max_pixels": 1003520},
    {"min_pixels": 200704},
    {"min_pixels": 50176, "max_pixels": 50176},
    {"min_pixels": 784, "max_pixels": 3136},
]
SMOLVLM_REQUESTS: list[Json] = [
    {"longest_edge": 512},
    {"longest_edge": 1024},
    {"longest_edge": 1536},
    {"do_image_splitting": False},
]

PILLOW_CASES = 120
PILLOW_FILTERS = ["lanczos", "bilinear", "bicubic"]
SINGLE_PIXELS = [((1, 1), (1, 1)), ((1, 1), (9, 7)), ((150, 97), (1, 1)), ((1, 150), (150, 1)), ((150, 1), (1, 150))]
KEPT_SIDES = [((40, 30), resized) for resized in [(40, 30), (40, 11), (40, 77), (13, 30), (101, 30)]]
# Pillow 13 resizes the height first if it shrinks, and by more than twice what the width shrinks by.
PASS_ORDER_TIES = [((60, 90), resized) for resized in [(50, 69), (50, 70), (50, 71), (70, 89), (70, 91)]]


def sizes() -> list[Size]:
    chosen = [*TINY, *ROUNDING_TIES, *NEAR_TILES, *GRID_TIES, *PHOTOS, *STRIPS]
    chosen += [(height, width) for width, height in chosen if width != height]
    generator = random.Random(0)

    def side() -> int:
        return int(2 ** generator.uniform(5, 12.5))

    return chosen + [(side(), side()) for _ in range(CASES - len(chosen))]


def cases(requests: list[Json]) -> list[tuple[Size, Json]]:
    plain: list[tuple[Size, Json]] = [(size, {}) for size in sizes()]
    return plain + [(size, request) for at, request in enumerate(requests) for size in sizes()[at::REQUEST_STRIDE]]


def blank(width: int, height: int) -> NDArray[np.uint8]:
    """An image that takes no memory."""
    return np.broadcast_to(np.uint8(0), (3, height, width))


def run(processor: Any, size: Size, **request: Any) -> tuple[list[Size], Any]:
    """The sizes that a processor resizes to, and its output. No pixel is computed."""
    resizes: list[Size] = []

    def resize(_: Any, image: Any, size: Any, *_resample: Any, **_options: Any) -> NDArray[np.uint8]:
        resizes.append((size.width, size.height))
        return blank(size.width, size.height)

    skipped = dict.fromkeys(["do_convert_rgb", "do_rescale", "do_normalize", "do_pad"], False)
    with patch("transformers.image_processing_backends.PilBackend.resize", resize):
        return resizes, processor(blank(*size), input_data_format="channels_first", **skipped, **request)


def qwen(patch_size: int, min_pixels: int, max_pixels: int) -> list[Json]:
    areas = {"shortest_edge": min_pixels, "longest_edge": max_pixels}
    processor = transformers.Qwen2VLImageProcessorPil(patch_size=patch_size, merge_size=2, size=areas)
    processor.patchify = lambda *_, **__: (np.zeros((1, 1)), 0, 0)

    def resized(size: Size, request: Json) -> Size | None:
        try:
            return run(processor, size, **request)[0][0]
        except ValueError as error:
            assert "aspect ratio" in str(error), error
            return None

    return [{"size": size, **request, "resized": resized(size, request)} for size, request in cases(QWEN_REQUESTS)]


def smolvlm(size: Size, request: Json) -> Json:
    processor = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": request.get("longest_edge", 2048)},
        max_image_size={"longest_edge": 512},
        do_image_splitting=request.get("do_image_splitting", True),
    )
    resizes, output = run(processor, size, return_row_col_info=True)
    return {"size": size, **request, "resizes": resizes, "tiles": [output["cols"][0][0], output["rows"][0][0]]}


def internvl(size: Size) -> Json:
    tile = {"height": INTERNVL_TILE, "width": INTERNVL_TILE}
    processor = transformers.GotOcr2ImageProcessorPil(size=tile, crop_to_patches=True, min_patches=1, max_patches=12)
    (canvas, *thumbnail), _ = run(processor, size)
    return {"size": size, "tiles": [side // INTERNVL_TILE for side in canvas], "thumbnail": bool(thumbnail)}


def pillow_case(size: Size, filter_name: str, resized: Size) -> Json:
    width, height = size
    image = Image.frombytes("RGB", size, bytes(at * at % 257 % 256 for at in range(3 * width * height)))
    levels = image.resize(resized, Image.Resampling[filter_name.upper()]).tobytes()
    checksum = sum(place * level for place, level in enumerate(levels, 1))
    return {"size": size, "filter": filter_name, "resized": resized, "checksum": checksum}


def pillow() -> list[Json]:
    generator = random.Random(0)

    def any_size() -> Size:
        return generator.randint(1, 150), generator.randint(1, 150)

    edges = [*SINGLE_PIXELS, *KEPT_SIDES, *PASS_ORDER_TIES]
    chosen = [(size, name, resized) for size, resized in edges for name in PILLOW_FILTERS]
    chosen += [(any_size(), generator.choice(PILLOW_FILTERS), any_size()) for _ in range(PILLOW_CASES - len(chosen))]
    return [pillow_case(*case) for case in chosen]


def write() -> None:
    tables = {
        "qwen2-vl": qwen(patch_size=14, min_pixels=3136, max_pixels=12845056),
        "qwen3-vl": qwen(patch_size=16, min_pixels=65536, max_pixels=16777216),
        "smolvlm": [smolvlm(size, request) for size, request in cases(SMOLVLM_REQUESTS)],
        "internvl": [internvl(size) for size in sizes()],
        "pillow": pillow(),
    }
    write_table(CHECKPOINTS / "expected/image_plans.json", {}, tables)
