"""A worker, from `SupervisorReady` to its exit: the process that does a step's work, from outside the job."""

import asyncio
import os
import traceback
from typing import Any

from ..engine.context import open_state
from ..procs import linux, marks, shutdown
from ..procs.reaper import Reaper
from ..rules.errors import Problem
from . import home
from .extern.supervisor import ExternSupervisor
from .log import Log
from .parts import Node
from .step import StepSupervisor
from .supervisor import Start
from .wire import rpc
from .wire.ctld import Cranectld
from .wire.reporter import Reporter


async def supervise(start: Start) -> None:
    frame, spec, log = start.frame, start.frame.spec, Log(start.frame.node.log)

    def log_stray_error(_: object, details: dict[str, Any]) -> None:
        log.write("error", f"internal error: {details['message']}: {details.get('exception')!r}")

    asyncio.get_running_loop().set_exception_handler(log_stray_error)
    linux.set_title(f"{frame.title} worker")
    log.write("info", f"supervising step {frame.name} of uid {spec.job.user.uid}")
    for note in (*start.notes, *home.enter_as_worker(len(spec.tasks))):
        log.notice(note)
    owner, state = marks.new_owner(), None
    try:
        state = open_state(None, os.environ, owner)
    except Problem as problem:
        log.notice(f"{problem}; this step keeps no record")
    reaper = Reaper(owner.id)
    shutdown.leave_at_sigterm(reaper)
    ctld = Cranectld(reaper, state, log, frame.node.craned_id, lambda: frame.node.tls)
    supervisor = (StepSupervisor if spec.id else ExternSupervisor)(
        start,
        Node(reaper, log, state, ctld, start.inherited),
        Reporter(frame.craned_socket, spec.job.id, spec.id, log),
    )
    try:
        if start.listener:
            await rpc.serve(start.listener, supervisor.methods(), supervisor.left_alone)
        await supervisor.work()
    except Exception:  # we exit as if killed, and the front sets recovery going
        for line in traceback.format_exc().splitlines():
            log.write("critical", line)
        return
    await ctld.delivered()
    home.leave_as_worker()
    start.spare.release()
