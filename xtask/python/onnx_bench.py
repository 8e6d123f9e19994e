"""Prints ONNX Runtime GenAI's tokens a second for one piece of work, after a short one to warm up.

onnx_bench.py MODEL THREADS WORK

WORK is JSON. It has `sequences`, `prompt_tokens` and `new_tokens`, and is greedy unless it has `search` options.
With no new tokens the rate is the prompt's.
"""

import json
import sys
import time
from typing import Any

import numpy as np
import onnxruntime_genai as genai  # type: ignore[import-not-found]

WARM_UP_TOKENS = 8


def rate(model: Any, sequences: int, prompt_tokens: int, new_tokens: int, search: dict[str, Any]) -> float:
    length = prompt_tokens + new_tokens + 2
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(**search, batch_size=sequences, min_length=length, max_length=length)
    generator = genai.Generator(model, parameters)
    prompts = np.random.default_rng(0).integers(100, 20_000, (sequences, prompt_tokens), np.int32)

    start = time.perf_counter()
    generator.append_tokens(prompts)
    generator.generate_next_token()
    first_token = time.perf_counter()
    if not new_tokens:
        return prompts.size / (first_token - start)
    for _ in range(new_tokens):
        generator.generate_next_token()
    return sequences * new_tokens / (time.perf_counter() - first_token)


def main(folder: str, threads: int, work: dict[str, Any]) -> None:
    config = genai.Config(folder)
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = genai.Model(config)
    search = work.get("search", {"do_sample": False, "repetition_penalty": 1.0})
    rate(model, work["sequences"], WARM_UP_TOKENS, WARM_UP_TOKENS, search)
    print(rate(model, work["sequences"], work["prompt_tokens"], work["new_tokens"], search))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3]))
