"""Scores a multiple-choice task through the server with lm-eval, and compares with `halfbyte eval`'s logits.

lm_eval_check.py MODEL PORT BINARY
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from lm_eval import simple_evaluate
from safetensors.numpy import load_file
from transformers import AutoTokenizer

QUESTIONS = [
    ("The capital of France is", ["Paris", "a small fish", "Rome"]),
    ("Water freezes at zero degrees", ["Celsius", "of separation", "north of Zürich"]),
    ("One, two, three, four,", ["five, six", "banana bread", "minus eleven"]),
    ("At night, the sky is full of", ["stars", "spreadsheets", "warm soup"]),
]

model, port, binary = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(model)

with tempfile.TemporaryDirectory() as folder:
    data, saved = Path(folder, "task.jsonl"), Path(folder, "logits.safetensors")
    data.write_text("\n".join(json.dumps({"text": text, "choices": choices, "gold": 0}) for text, choices in QUESTIONS))
    task = {
        "task": "small",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": str(data), "cache_dir": folder},
        "test_split": "train",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    server = {"model": model, "base_url": f"http://127.0.0.1:{port}/v1/completions", "tokenizer_backend": "huggingface"}
    results = simple_evaluate("local-completions", server, tasks=[task], batch_size=4, bootstrap_iters=0)

    differences = []
    for sample in results["samples"]["small"]:
        for (text, choice), (theirs, _) in zip(sample["arguments"], sample["filtered_resps"], strict=True):
            ids, known = tokenizer.encode(text + choice), len(tokenizer.encode(text))
            command = [binary, "eval", model, "--backend=cpu", "--ids", ",".join(map(str, ids)), "--save-logits", saved]
            subprocess.run(command, check=True, capture_output=True)
            logits = load_file(saved)["logits"].astype(np.float64)
            logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
            differences.append(abs(theirs - sum(logprobs[at - 1, ids[at]] for at in range(known, len(ids)))))

accuracy = results["results"]["small"]["acc,none"]
print(f"accuracy {accuracy}; {len(differences)} log-likelihoods differ by at most {max(differences):.1e}")
assert len(differences) == 12 and max(differences) < 1e-5 and accuracy == 1
