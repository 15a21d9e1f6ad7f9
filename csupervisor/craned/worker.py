"""A worker, from `SupervisorReady` to its exit: the process that does a step's work, from outside the job."""

import asyncio
import os
import traceback
from typing import Any

from ..engine.context import open_state
from ..procs import helper, linux, marks, systemd
from ..procs.reaper import Reaper
from ..procs.waiting import owned_tasks
from ..rules.errors import Problem
from ..rules.spec import EXTERN
from . import home
from .extern.supervisor import ExternSupervisor
from .log import Log
from .setup import Worker
from .step import StepSupervisor
from .supervisor import Handshake
from .wire import rpc
from .wire.ctld import Cranectld


async def supervise(handshake: Handshake) -> None:
    frame, spec, log = handshake.frame, handshake.frame.spec, Log(handshake.frame.node.log)

    def log_stray_error(_: object, details: dict[str, Any]) -> None:
        log.write("error", f"internal error: {details['message']}: {details.get('exception')!r}")

    asyncio.get_running_loop().set_exception_handler(log_stray_error)
    linux.set_title(f"{frame.title} worker")
    log.write("info", f"supervising step {frame.name} of uid {spec.job.user.uid}")
    for note in (*handshake.notes, *home.enter_as_worker(len(spec.tasks))):
        log.notice(note)
    owner, state = marks.new_owner(), None
    try:
        state = open_state(None, os.environ, owner)
    except Problem as problem:
        log.notice(f"{problem}; this step keeps no record")
    reaper = Reaper(owner.id)
    systemd.leave_at_sigterm(reaper)
    try:
        async with owned_tasks() as tasks:
            ctld = Cranectld(reaper, state, log, tasks, frame.node)
            worker = Worker(reaper, log, state, ctld, handshake.inherited, tasks)
            supervisor = (ExternSupervisor if spec.id == EXTERN else StepSupervisor)(handshake, worker)
            if not isinstance(handshake.listener, OSError):
                await rpc.serve(handshake.listener, supervisor.methods(), supervisor.left_alone)
            await supervisor.work()
            await ctld.delivered()
            # A process that is exiting cannot be moved, and would keep our cgroup busy.
            await helper.dismiss()
            home.leave_as_worker()
            handshake.spare.release()
    except Exception:  # we exit as if killed, and the front sets recovery going
        for line in traceback.format_exc().splitlines():
            log.write("critical", line)
