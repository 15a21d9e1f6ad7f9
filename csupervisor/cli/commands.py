"""Picks a command of the local door, or of the administrators', and imports only that one."""

import signal
import sys
from argparse import Namespace
from collections.abc import Mapping

from ..engine.context import open_state
from ..local.request import ALLOCATION_VARIABLE
from ..local.terminal import fill_closed_streams
from ..procs.linux import original_environment
from ..procs.loop import run
from ..procs.reaper import Reaper
from ..procs.stderr import to_stderr
from ..rules.errors import Problem
from ..rules.text import message
from ..store.state import State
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
    from ..local.play import play_job

    return run(play_job(request, hold=parsed.command == "alloc"))


def _other(parsed: Namespace, env: Mapping[str, str]) -> int:
    if parsed.command == "check":
        from ..admin.check import check

        return check(parsed, env)
    if parsed.command == "stat":
        from ..admin.stat import stat

        return run(stat(parsed, env))
    state = open_state(parsed.state_dir, env)
    if parsed.command == "show":
        from ..admin.show import show

        return show(parsed, state)
    if parsed.command == "metrics":
        from ..admin.metrics import metrics

        return metrics(state)
    if parsed.command == "node":
        return run(_node(parsed, state, env))
    from ..admin.recover import recover
    from ..craned.recover import ClusterNode

    return run(recover(state, ClusterNode))


async def _node(parsed: Namespace, state: State, env: Mapping[str, str]) -> int:
    from ..admin.cluster_node import Remote
    from ..admin.node import node

    def connect(name: str) -> Remote:
        from ..craned.wire.nodes import RemoteNode  # only a cluster's node pays for gRPC

        return RemoteNode(Reaper(state.owner.id), name)

    return await node(parsed, state, env, connect)
