"""Run where nothing but halfbyte is installed, however it came there."""

import importlib.metadata
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import halfbyte
from halfbyte.vl import load_image
from support import CHECKPOINTS, COMMAND, FRANCE, PARIS, TINY, image

package = Path(halfbyte.__file__).parent
assert package.is_relative_to(sys.prefix)
assert (package / "py.typed").exists() and (package / "_native.pyi").exists()
assert importlib.metadata.requires("halfbyte") is None
assert importlib.metadata.version("halfbyte") == halfbyte.__version__
assert importlib.util.find_spec("PIL") is None

assert halfbyte.load(TINY).chat(FRANCE, temperature=0).text == PARIS
pipe = halfbyte.pipeline(CHECKPOINTS / "internvl2-awq")
assert pipe(("What is this?", load_image(image("wide")))).text == "A red ellipse."

assert subprocess.check_output([COMMAND, "run", TINY, FRANCE, "--temperature=0"], text=True).strip() == PARIS
report = json.loads(subprocess.check_output([COMMAND, "doctor", "--json"]))
assert {device["backend"] for device in report["devices"]} | set(report["unavailable"]) >= {"cpu", "cuda", "wgpu"}
print(f"halfbyte runs alone on Python {sys.version.split()[0]}")
