"""What `halfbyte quantize` loses on real models, and whether transformers reads what it writes.

quantizer_quality.py BINARY SHARED TRANSFORMERS_PYTHON
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from quantizer_bench import Bench, report
from unpack_checkpoint import unpack

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# No setting of the quantizer was chosen on these.
UNTUNED = ["HuggingFaceTB/SmolLM2-360M-Instruct", SMOLVLM, GRANITE]
# By transformers, over 40 windows.
DENSE = 20.552
AUTOAWQ = 23.344
MAX_GAP = 0.005
# One for each kind of layer and tower that transformers has a class for.
FAMILIES = [
    "gemma3-w4a16",
    "granite-moe",
    "mistral-window",
    "phi3-awq",
    "qwen2_5-vl-awq",
    "qwen3-awq",
    "qwen3-moe-awq",
    "qwen3-vl-w4a16",
    "qwen3_5-awq",
    "qwen3_5-moe-w4a16",
    "smolvlm",
]
QUESTIONS = [
    "My sourdough never rises. What could be wrong?",
    "Write a polite email that asks my landlord to mend the heating.",
    "Explain inflation to a ten-year-old.",
    "Plan three days in Lisbon on a small budget.",
    "A train covers 180 km in 2.5 hours. How long does it need for 450 km? Show your steps.",
    "I am nervous about a job interview tomorrow. Any advice?",
    "What are the pros and cons of electric bicycles?",
    "Tell me a short story about a cat who learns to sail.",
    "How do vaccines work?",
    "Help me to choose between learning the piano and the guitar.",
    "Suggest a weekly plan for someone who has just started running.",
    "Why did my houseplant's leaves turn yellow?",
]


class Quality(Bench):
    @property
    def wikitext(self) -> Path:
        return self.shared / "text/wikitext-2-test.txt"

    def halfbyte(self, *arguments: str | Path) -> Any:
        command = [self.binary, *map(str, arguments), "--backend=cpu", "--json"]
        return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)

    def score(self, field: str, model: str | Path, text: Path, windows: int, *flags: str) -> float:
        return float(self.halfbyte("eval", model, "--text", text, f"--windows={windows}", *flags)[field])

    def read_upstream(self, python: str, name: str, folders: list[Path], text: Path, window: int) -> None:
        """Compares logarithms, since a tiny checkpoint's perplexity on real text is huge."""
        script = Path(__file__).with_name("transformers_perplexity.py")
        output = subprocess.check_output([python, script, text, str(window), "2", *folders])
        theirs = json.loads(output.splitlines()[-1])
        ours = [self.score("perplexity", folder, text, 2, f"--window={window}") for folder in folders]
        gaps = [abs(math.log(one) / math.log(other) - 1) for one, other in zip(ours, theirs, strict=True)]
        worst = gaps.index(max(gaps))
        cells = [f"{ours[worst]:.5g}", f"transformers {theirs[worst]:.5g}", f"losses {gaps[worst]:.2%} apart"]
        report(f"{name}, read upstream", cells[0], cells[1], cells[2], gaps[worst] <= MAX_GAP)

    def beside_autoawq(self, name: str, max_share: float) -> None:
        ours = self.score("perplexity", self.output, self.wikitext, 40)
        share = (ours - DENSE) / (AUTOAWQ - DENSE)
        beside = f"AutoAWQ {AUTOAWQ}, dense {DENSE}"
        report(f"SmolLM2-135M, {name}", f"{ours:.3f}", beside, f"{share:.0%} of its loss", share <= max_share)

    def write_chats(self) -> Path:
        """Another model's answers, in SmolLM2's chat format."""
        flags = ["--quantize=int8", "--temperature=0", "--max-tokens=260", "--system=You are helpful."]
        turns = []
        for question in QUESTIONS:
            answer = self.halfbyte("run", GRANITE, question, *flags)["text"]
            turns.append(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{answer}<|im_end|>\n")
        (chats := self.scratch / "chats.txt").write_text("".join(turns), encoding="utf-8")
        return chats

    def smollm2(self, python: str) -> None:
        run = self.quantize(SMOLLM2, "")
        self.beside_autoawq(f"default flags, in {run.seconds:.0f} s", 0.5)
        for name, text, windows in [("chat", self.write_chats(), 5), ("code", Path(argparse.__file__), 16)]:
            models = [self.output, self.shared / "models/smollm2-135m-awq"]
            ours, theirs = (self.score("kl", model, text, windows, f"--against={SMOLLM2}") for model in models)
            cells = [f"{ours:.4f}", f"AutoAWQ {theirs:.4f}", f"{ours / theirs:.0%} of it"]
            report(f"SmolLM2-135M, default flags, KL on {name}", cells[0], cells[1], cells[2], ours < theirs)
        self.read_upstream(python, "SmolLM2-135M, AWQ", [self.output], self.wikitext, 512)

        run = self.quantize(SMOLLM2, self.on_wikitext(16, 512))
        self.beside_autoawq(f"16 × 512 tokens of `valid`, in {run.seconds:.0f} s", 0.75)
        self.quantize(SMOLLM2, "--w-bits 8")
        ours = self.score("perplexity", self.output, self.wikitext, 40)
        report("SmolLM2-135M, int8", f"{ours:.3f}", f"dense {DENSE}", f"{ours / DENSE - 1:+.2%}", ours < 1.005 * DENSE)

    def beside_plain_rounding(self, python: str, model: str) -> None:
        """`--quantize int4` has zero points and groups of 64, so no plain rounding of ours loses less."""
        name = model.partition("/")[2]
        run = self.quantize(model, "")
        dense = self.score("perplexity", model, self.wikitext, 12)
        plain = self.score("perplexity", model, self.wikitext, 12, "--quantize=int4")
        ours = self.score("perplexity", self.output, self.wikitext, 12)
        measure = f"{name}, default flags, in {run.seconds:.0f} s"
        share = (ours - dense) / (plain - dense)
        report(measure, f"{ours:.3f}", f"plain {plain:.3f}, dense {dense:.3f}", f"{share:.0%} of its loss", share < 1)
        if model in (SMOLVLM, GRANITE):
            self.read_upstream(python, name, [self.output], self.wikitext, 512)

    def families(self, python: str) -> None:
        text = Path("LICENSE")
        formats = {"int4": f"--calib-dataset {text} --calib-samples 16 --calib-seqlen 96", "int8": "--w-bits 8"}
        for family in FAMILIES:
            unpack(Path("tests/checkpoints") / family, self.scratch / family)
        for name, flags in formats.items():
            folders = []
            for family in FAMILIES:
                self.quantize(self.scratch / family, flags)
                folders.append(self.output.rename(self.scratch / f"{family}-{name}"))
            self.read_upstream(python, f"The worst of {len(FAMILIES)} tiny checkpoints in {name}", folders, text, 96)


if __name__ == "__main__":
    binary, shared, python = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        quality = Quality(binary, Path(shared), Path(scratch))
        quality.families(python)
        quality.smollm2(python)
        for model in UNTUNED:
            quality.beside_plain_rounding(python, model)
