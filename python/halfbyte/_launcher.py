"""How the native half starts the `halfbyte` command, which tries each new schema in a child process."""

import os
import sys

from . import _native

# The child must find this very package, whatever its working folder and its environment hold.
_PROGRAM = "import sys; sys.path.append(sys.argv.pop(1)); from halfbyte.__main__ import main; main()"


def register() -> None:
    # A frozen program's `sys.executable` is that program, which must not be started again.
    python = "" if getattr(sys, "frozen", False) else sys.executable or ""
    _native.set_launcher(python, ["-I", "-S", "-c", _PROGRAM, os.path.dirname(os.path.dirname(__file__))])
