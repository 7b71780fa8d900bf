"""The `samebits` command. The extension module holds all of it, so this only undoes what Python does to a process."""

import os
import signal
import sys
from typing import NoReturn

from ._native import run_command


def main() -> NoReturn:
    # Python's handler only takes a note, which nothing would read.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # As Rust's start does: a closed stream's number would go to the next file, with all that is printed to it.
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if stream is None:
            os.open(os.devnull, os.O_RDWR)
    run_command(["samebits", *sys.argv[1:]])


if __name__ == "__main__":
    main()
