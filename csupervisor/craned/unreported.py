"""Reports in place of craned's, for two deaths of a supervisor that would leave their job in the queue for good.

craned passes on no failure of an extern step that has yet to say Running. And a craned that has been restarted
does not watch the supervisors that it found, which are not its children.
"""

from ..procs import linux
from ..procs.waiting import first
from ..rules.outcome import Code, Result, Status, failure
from .peers import extern_front
from .wire.ctld import Cranectld
from .wire.reporter import Reporter

CRANED_SECONDS = 5  # one that is down will find the step gone when it starts
NEVER_ANNOUNCED = failure(Code.PROLOG, "the job lost its extern step on this node before it could start")


def craned_of(front: int) -> str:
    """Returns the identity of the process that has spawned a front, or nothing if the front has gone."""
    try:
        return linux.process_identity(int(linux.stat_fields(front)[1]))
    except OSError:
        return ""


async def fail_unannounced_job(ctld: Cranectld, job_id: int) -> None:
    if not await extern_front(job_id):  # or that is the job's next run
        await ctld.fail_job(job_id, NEVER_ANNOUNCED)


async def report_if_unwatched(craned: str, reporter: Reporter, result: Result) -> None:
    """Report the end of a step whose front has died, if the `craned` that spawned it has gone."""
    if craned and not linux.is_alive(craned):
        await first(reporter.send(Status.Completing, result), timeout=CRANED_SECONDS)
