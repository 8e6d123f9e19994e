"""The perplexity of a folder as transformers itself loads it, in f32, over windows of 512 tokens.

transformers_perplexity.py FOLDER TEXT WINDOWS
"""

import math
import sys
from pathlib import Path

import torch  # type: ignore[import-not-found]
import transformers  # type: ignore[import-not-found]

WINDOW = 512


def perplexity(folder: str, text: str, windows: int) -> float:
    unpacked = transformers.CompressedTensorsConfig(run_compressed=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, torch_dtype=torch.float32, quantization_config=unpacked
    )
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(text, add_special_tokens=False, return_tensors="pt")
    with torch.inference_mode():
        batches = tokens.input_ids.split(WINDOW, dim=1)[:windows]
        return math.exp(sum(float(model(batch, labels=batch).loss) for batch in batches) / windows)


if __name__ == "__main__":
    print(perplexity(sys.argv[1], Path(sys.argv[2]).read_text(encoding="utf-8"), int(sys.argv[3])))
