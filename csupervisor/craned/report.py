"""The report at the end of a batch job's output."""

import time
from collections.abc import Sequence

from ..engine.context import Context
from ..engine.step import NEVER_SECONDS, Step
from ..engine.streams import append_as
from ..procs.waiting import race
from ..rules.outcome import Result
from ..rules.report import Used, report
from . import admission
from .wire.frame import Frame

ASK_SECONDS = 5


async def write_report(
    context: Context, frame: Frame, step: Step, result: Result, limit: float | None, nodes: Sequence[str]
) -> None:
    """Call it when the job's other steps have ended, so that it comes last and counts them."""
    job = frame.spec.job
    if not (path := frame.batch_stdout):
        return
    question = admission.Message(frame.spec.id, wants_use=True)
    answer = await race(admission.send(job.id, question), timeout=ASK_SECONDS) or admission.Answer()
    asked = answer.asked._replace(seconds=limit if limit and limit < NEVER_SECONDS else 0)
    node = frame.node.craned_id if len(nodes) > 1 else ""
    words = report(job.id, result, time.monotonic() - step.began, asked, answer.used or Used(), node=node)
    await append_as(context, job.user, path, b"\n" + words)
