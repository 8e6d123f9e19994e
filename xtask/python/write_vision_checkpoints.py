"""Trains the tiny Qwen2-VL and InternVL3 checkpoints, and records what transformers makes of them and of image sizes.

write_vision_checkpoints.py [qwen2-vl] [internvl3] [internvl3_5] [image_plans] [follow_ups]

With no name it writes them all, into tests/checkpoints. `internvl3` also writes `internvl3-hf`, from the same weights.
`follow_ups` records a second turn with an image for the other vision checkpoints.
It needs torch==2.13.0, torchvision==0.28.0, transformers==5.27.1 and pillow==13.0.0.
"""

import sys

import torch  # type: ignore[import-not-found]
from vision_checkpoints import expected, follow_ups, image_plans, training
from vision_checkpoints.folder import Folder
from vision_checkpoints.internvl import InternVl3, InternVl3Native, InternVl35
from vision_checkpoints.qwen2_vl import Qwen2Vl

# The folders of one entry hold the same weights.
MODELS: dict[str, list[Folder]] = {
    "qwen2-vl": [Qwen2Vl()],
    "internvl3": [InternVl3(), InternVl3Native()],
    "internvl3_5": [InternVl35()],
}


def write_model(folders: list[Folder]) -> None:
    for folder in folders:
        folder.write_settings()
    weights = training.train(folders)
    for folder in folders:
        folder.write_weights(weights)
        expected.write(folder)


def main(names: list[str]) -> None:
    torch.set_num_threads(1)
    for name in names or [*MODELS, "image_plans", "follow_ups"]:
        if name == "image_plans":
            image_plans.write()
        elif name == "follow_ups":
            follow_ups.write()
        else:
            write_model(MODELS[name])


if __name__ == "__main__":
    main(sys.argv[1:])
