"""ssh logins that Crane's PAM module hands to a job.

The module has craned move the login into the job, and then asks for its variables. craned gives each call 5 s,
and holds the job's lock meanwhile. So a login that must wait for the Prolog is answered at once, but stopped first.
"""

import signal

from cgroup import CgroupError, Limits

from ...engine.job import Job
from ...procs.ending import send
from ...procs.scopes import CgroupScope
from ...rules.lifecycle import UNDECIDED, Phase
from ..setup import Worker


def adopt(worker: Worker, job: Job, scope: CgroupScope, limits: Limits, pid: int) -> None:
    """Raises CgroupError if it cannot come in."""
    if job.phase not in {*UNDECIDED, Phase.RUNNING} - {Phase.CANCELLING}:
        raise CgroupError("the job is not running on this node")
    scope.create(limits, leaf=True, shared=True)
    scope.adopt(pid)
    if job.phase is not Phase.RUNNING:
        send({pid}, signal.SIGSTOP)
        worker.tasks.create_task(_let_in_after_prolog(worker, job, scope, pid))


async def _let_in_after_prolog(worker: Worker, job: Job, scope: CgroupScope, pid: int) -> None:
    """If that fails the login is given no variables, for which the module turns it away."""
    if refusal := await job.admit():
        worker.log.notice(f"the login of pid {pid} is turned away: {refusal.reason}")
    send(scope.pids() & {pid}, signal.SIGCONT)
