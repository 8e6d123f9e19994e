"""What the tests of the installed wheel share."""

import json
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CHECKPOINTS = ROOT / "tests/checkpoints"
SHARED = ROOT.parent / "shared"
TINY = CHECKPOINTS / "qwen2-awq"
COMMAND = Path(sysconfig.get_path("scripts"), "halfbyte")
FRANCE = "What is the capital of France?"
PARIS = "The capital of France is Paris."
# On a context this long, an endless answer takes many minutes.
ROOMY = 200_000


def expected(name="qwen2-awq"):
    return json.loads((CHECKPOINTS / f"expected/{name}.json").read_text(encoding="utf-8"))


def image(name):
    return CHECKPOINTS / f"images/{name}.png"


def python(script, *arguments, **options):
    """Runs a script in a process of its own, which must succeed."""
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr
    return done
