"""Does in Python what `runtime/examples/batch.rs` does in Rust: wheel_bench.py MODEL THREADS TOKENS < prompts.txt"""

import sys
import time

import halfbyte

if __name__ == "__main__":
    folder, threads, tokens = sys.argv[1:]
    prompts = sys.stdin.read().splitlines()
    model = halfbyte.load(folder, backend="cpu", threads=int(threads))
    start = time.perf_counter()
    answers = model.chat(prompts, max_tokens=int(tokens), ignore_eos=True)
    print(sum(len(answer.token_ids) for answer in answers) / (time.perf_counter() - start))
