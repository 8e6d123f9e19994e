"""The `halfbyte` command."""

import signal
import sys

from . import _launcher, _native


def main() -> None:
    # Python's own handler only sets a flag, which nothing would read until the command had ended.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    _launcher.register()
    sys.exit(_native.main(["halfbyte", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
