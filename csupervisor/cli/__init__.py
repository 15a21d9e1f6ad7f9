"""Picks a front door and imports only that one."""

import gc
import os
import sys


def main() -> None:
    gc.disable()  # until the imports are done; see procs.loop
    isolate()
    words = sys.argv[1:]
    if words and words[0].partition("=")[0] in ("--input-fd", "--output-fd", "-i", "-o"):
        from ..craned.start.front import main as door
    elif words and words[0] in ("--companion", "--companion-unanswered"):
        from ..craned.companion import main as door
    else:
        if words[:1] in (["run"], ["alloc"]):
            import_asyncio_without_tls()
        from .commands import main as door
    # Nothing is buffered by now, and tearing the interpreter down costs as much as starting it.
    os._exit(door(words))


def isolate() -> None:
    """Python's variables and the locale are for the tasks. If either would reach us, start again without."""
    obeyed = not sys.flags.ignore_environment and any(name.startswith("PYTHON") for name in os.environ)
    if obeyed or sys.getfilesystemencoding() != "utf-8":
        from ..procs.environ import environment_of

        argv = [sys.executable, "-E", "-Xutf8", *sys.orig_argv[1:]]
        os.execve(sys.executable, argv, environment_of("self"))


def import_asyncio_without_tls() -> None:
    """A local job dials nobody, and loading OpenSSL costs half as much as starting the interpreter."""
    if "ssl" not in sys.modules:
        sys.modules["ssl"] = None  # type: ignore[assignment]
        import asyncio  # noqa: F401

        del sys.modules["ssl"]
