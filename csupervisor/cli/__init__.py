"""Picks a front door and imports only that one."""

import gc
import os
import sys


def main() -> None:
    gc.disable()  # until the imports are done; see procs.loop
    words = sys.argv[1:]
    if words and words[0].partition("=")[0] in ("--input-fd", "--output-fd", "-i", "-o"):
        from ..craned.handshake import main as door
    else:
        from .commands import main as door
    # Nothing is buffered by now, and tearing the interpreter down costs as much as starting it.
    os._exit(door(words))
