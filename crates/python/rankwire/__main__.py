"""The `rankwire` command."""

import signal
import sys

from ._native import run_command


def main() -> int:
    """Runs the command, and returns its exit status."""
    # Python's handler would only run once the command had ended.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # -P, so that a folder named rankwire in the working directory is not taken for the package.
    return run_command([sys.executable, "-P", "-m", "rankwire"], ["rankwire", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
