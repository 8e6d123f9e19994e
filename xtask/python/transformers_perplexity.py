"""The perplexity of each folder as transformers itself loads it, in f32. The last line is a list of them.

transformers_perplexity.py TEXT WINDOW WINDOWS FOLDER...
"""

import json
import math
import sys
from pathlib import Path
from typing import Any

import torch  # type: ignore[import-not-found]
import transformers  # type: ignore[import-not-found]
from transformers import conversion_mapping


def register_granites_experts() -> None:
    """transformers joins Qwen's experts if they are saved apart, and Granite's only once it is told to."""
    names = conversion_mapping.get_checkpoint_conversion_mapping("granitemoe")
    joins = [
        transformers.WeightConverter(
            [name.removeprefix("mlp") for name in join.source_patterns],
            join.target_patterns[0].removeprefix("mlp"),
            join.operations,
        )
        for join in conversion_mapping.get_checkpoint_conversion_mapping("qwen2_moe")
    ]
    conversion_mapping.register_checkpoint_conversion_mapping("granitemoe", names + joins, overwrite=True)


def load(folder: Path) -> Any:
    config = json.loads((folder / "config.json").read_text())
    loader = (
        transformers.AutoModelForImageTextToText if "vision_config" in config else transformers.AutoModelForCausalLM
    )
    model, found = loader.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    if any(found.values()):
        sys.exit(f"transformers does not read all of {folder}: {found}")
    return model


def perplexity(folder: Path, text: str, window: int, windows: int) -> float:
    model = load(folder)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(text, add_special_tokens=False, return_tensors="pt")
    with torch.no_grad():
        batches = tokens.input_ids.split(window, dim=1)[:windows]
        losses = (torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:]) for ids in batches)
        return math.exp(sum(map(float, losses)) / windows)


if __name__ == "__main__":
    text, window, windows, *folders = sys.argv[1:]
    transformers.logging.disable_progress_bar()
    register_granites_experts()
    content = Path(text).read_text(encoding="utf-8")
    print(json.dumps([perplexity(Path(folder), content, int(window), int(windows)) for folder in folders]))
