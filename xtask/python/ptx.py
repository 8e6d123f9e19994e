"""Compiles shaders/cuda to shaders/ptx with NVRTC, then assembles the result for every card that it serves.

ptx.py write   replaces the PTX
ptx.py check   fails if the PTX is stale
"""

import ctypes
import os
import re
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

SOURCES = Path("shaders/cuda")
OUTPUT = Path("shaders/ptx")
NVIDIA = Path(sysconfig.get_path("purelib")) / "nvidia"
CARDS = (75, 80, 86, 89, 90, 100, 120)
K_BLOCK = 128

# A module's name, source and defines.
Variant = tuple[str, str, tuple[str, ...]]


@dataclass(frozen=True)
class Module:
    name: str
    source: str
    defines: tuple[str, ...]
    target: int
    cards: tuple[int, ...]

    @property
    def file(self) -> Path:
        return OUTPUT / f"{self.name}.sm{self.target}.ptx"


def tensor_core_variants() -> list[Variant]:
    variants: list[Variant] = [("matmul_f16", "matmul", ("WEIGHT_BITS=16", "K_BLOCK_GROUPS=0"))]
    for bits in (4, 8):
        for group in (32, 64, 128):
            defines = (f"WEIGHT_BITS={bits}", f"K_BLOCK_GROUPS={K_BLOCK // group}")
            variants.append((f"matmul_int{bits}_g{group}", "matmul", defines))
    variants += [(f"attention_{dim}", "attention", (f"DIM={dim}",)) for dim in (64, 96, 128)]
    return variants


def modules() -> list[Module]:
    """Kernels that use tensor cores are built for Turing and for Ampere. The rest are built for the oldest card."""
    variants = tensor_core_variants()
    return [
        *(Module(name, name, (), 75, CARDS) for name in ("pack", "rope", "rows", "sample")),
        *(Module(*variant, 75, CARDS[:1]) for variant in variants),
        *(Module(*variant, 80, CARDS[1:]) for variant in variants),
    ]


class Nvrtc:
    def __init__(self) -> None:
        folder = NVIDIA / "cuda_nvrtc/lib"
        # NVRTC opens its builtins by bare name, which finds them only if they are already loaded.
        ctypes.CDLL(str(folder / "libnvrtc-builtins.so.11.8"))
        self.library = ctypes.CDLL(str(folder / "libnvrtc.so.11.2"))

    def text(self, program: ctypes.c_void_p, what: str) -> str:
        size = ctypes.c_size_t()
        getattr(self.library, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(self.library, f"nvrtcGet{what}")(program, buffer)
        return buffer.value.decode()

    def compile(self, module: Module) -> str:
        source = SOURCES / f"{module.source}.cu"
        program = ctypes.c_void_p()
        self.library.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), source.name.encode(), 0, None, None)
        options = [f"-arch=compute_{module.target}", "-std=c++17", f"-I{SOURCES}", *(f"-D{d}" for d in module.defines)]
        array = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
        failed = self.library.nvrtcCompileProgram(program, len(options), array)
        # A warning is a failure too.
        if (log := self.text(program, "ProgramLog")) or failed:
            sys.exit(f"{module.name}:\n{log}")
        # NVRTC leaves each constexpr behind as a variable that nothing reads. If one were read, ptxas would say so.
        lines = (line.rstrip() for line in self.text(program, "PTX").splitlines() if not line.startswith(".global"))
        return "".join(f"{line}\n" for line in lines if line and "inline asm" not in line)


def assemble(module: Module, card: int) -> str:
    """What is wrong with the module on this card, or nothing."""
    command = [str(NVIDIA / "cuda_nvcc/bin/ptxas"), "-v", f"-arch=sm_{card}", "-o", os.devnull, str(module.file)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    local_bytes = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", result.stderr)
    clean = result.returncode == 0 and set(local_bytes) == {"0"} and "warning" not in result.stderr
    return "" if clean else f"{module.file} on sm_{card} fails, spills or uses local memory:\n{result.stderr}"


def main(write: bool) -> None:
    nvrtc = Nvrtc()
    wanted = {module.file: nvrtc.compile(module) for module in modules()}
    found = {file: file.read_text() for file in OUTPUT.glob("*.ptx")}
    stale = sorted(file for file in wanted.keys() | found.keys() if wanted.get(file) != found.get(file))
    if stale and not write:
        sys.exit(f"stale PTX; run `cargo xtask ptx`: {', '.join(map(str, stale))}")
    for file in stale:
        if file in wanted:
            file.write_text(wanted[file])
        else:
            file.unlink()

    jobs = [(module, card) for module in modules() for card in module.cards if not write or module.file in stale]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        if problems := "".join(pool.map(lambda job: assemble(*job), jobs)):
            sys.exit(problems)
    print(f"the PTX is current, and {len(jobs)} assemblies have no spills or local memory")


if __name__ == "__main__":
    if sys.argv[1:] not in (["write"], ["check"]):
        sys.exit(__doc__)
    main(write=sys.argv[1] == "write")
