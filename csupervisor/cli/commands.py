"""Picks a command of the local door, and imports only what it needs."""

import os
import signal
import sys
from argparse import Namespace
from collections.abc import Mapping

from ..local.request import ALLOCATION_VARIABLE
from ..local.terminal import fill_closed_streams
from ..procs.linux import original_environment
from ..procs.stderr import to_stderr
from ..rules.errors import Problem
from ..rules.text import message
from . import arguments


def main(words: list[str]) -> int:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # nothing is owed yet, and no traceback is wanted
    fill_closed_streams()
    parsed = arguments.parse(words)
    runs_job = parsed.command in ("run", "alloc")
    try:
        status = (_job if runs_job else _other)(parsed, original_environment())
        if sys.stdout:
            sys.stdout.flush()
        return status
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except (Problem, OSError) as problem:
        to_stderr(message(str(problem)))
        return 125 if runs_job else 1


def _job(parsed: Namespace, env: Mapping[str, str]) -> int:
    request = arguments.request(parsed, env)
    if parsed.command == "run" and (name := env.get(ALLOCATION_VARIABLE)):
        from ..local.client import run_step

        return run_step(name, request)
    sys.modules.setdefault("ssl", None)  # type: ignore[arg-type]  # asyncio then does without OpenSSL
    from ..local.play import play_job
    from ..procs.loop import run

    return run(play_job(request, hold=parsed.command == "alloc"))


def _other(parsed: Namespace, env: Mapping[str, str]) -> int:
    if parsed.command == "check":
        from ..admin.check import check

        return check(parsed, env)
    from ..engine.context import open_state

    os.umask(0o022)
    state = open_state(parsed.state_dir, env)
    if parsed.command == "recover":
        from ..local.play import recover_jobs
        from ..procs.loop import run

        return run(recover_jobs(state))
    if parsed.command == "show":
        from ..admin.show import show

        return show(parsed, state)
    from ..admin.node import node

    return node(parsed, state)
