"""ssh logins that Crane's PAM module hands to a job.

The module has craned move the login into the job, and then asks for its variables. craned gives each call 5 s,
and holds the job's lock meanwhile. So a login that must wait for the Prolog is answered at once, but stopped first.
"""

import signal
from functools import partial

from cgroup import CgroupError

from ...engine import private
from ...engine.job import Job
from ...procs import private_base
from ...procs.ending import send
from ...procs.launch import Launch
from ...procs.offload import NoAnswer, call
from ...procs.scopes import CgroupScope
from ...rules.lifecycle import UNDECIDED, Phase
from ...rules.spec import StepSpec
from ..setup import Worker


def adopt(worker: Worker, job: Job, scope: CgroupScope, step: StepSpec, pid: int) -> None:
    """Raises CgroupError if it cannot come in."""
    if job.phase not in {*UNDECIDED, Phase.RUNNING} - {Phase.CANCELLING}:
        raise CgroupError("the job is not running on this node")
    scope.create(step.limits, leaf=True, shared=True)
    scope.adopt(pid)
    if job.phase is not Phase.RUNNING or job.provision.confinement.private:
        send({pid}, signal.SIGSTOP)
        worker.tasks.create_task(_let_in(worker, job, scope, step.job.user.uid, pid))


async def _let_in(worker: Worker, job: Job, scope: CgroupScope, uid: int, pid: int) -> None:
    """If the Prolog fails, the login is killed: craned would take a refusal of its variables for an empty set."""
    if refusal := await job.admit():
        worker.log.notice(f"the login of pid {pid} is turned away: {refusal.reason}")
    elif dirs := job.provision.confinement.private:
        try:
            await call(
                worker.reaper, partial(private_base.let_user_in, dirs.root, uid), Launch(), private.SECONDS
            )
        except NoAnswer as error:
            worker.log.notice(f"the login of pid {pid} cannot reach {dirs.root}: {error}")
    send(scope.pids() & {pid}, signal.SIGKILL if refusal else signal.SIGCONT)
