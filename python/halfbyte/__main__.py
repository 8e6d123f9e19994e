"""The `halfbyte` command."""

import os
import signal
import sys

from . import _native

# `serve` tries each new schema in a child process. That must find this very package, whatever its working folder holds.
_LAUNCH = "import sys; sys.path.append(sys.argv.pop(1)); from halfbyte.__main__ import main; main()"


def main() -> None:
    # Python's own handler only sets a flag, which nothing would read until the command had ended.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    launcher = ["-I", "-S", "-c", _LAUNCH, os.path.dirname(os.path.dirname(__file__))]
    sys.exit(_native.main(["halfbyte", *sys.argv[1:]], sys.executable, launcher))


if __name__ == "__main__":
    main()
