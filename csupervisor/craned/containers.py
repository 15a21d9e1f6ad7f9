"""A container job under craned: the pod for its extern step, and a container for any other."""

from contextlib import AsyncExitStack

import cgroup

from ..containers.kind import Container
from ..containers.logs import ContainerLog
from ..containers.pod import Pod
from ..engine.context import Context
from ..engine.streams import Streams
from ..procs.scopes import CgroupScope
from ..rules.outcome import Code, Result, failure
from .wire.frame import Frame


def pod_of(frame: Frame, context: Context, job: CgroupScope | None) -> Pod | None:
    """Returns None for a job that has no pod, or can have none; its container steps then say why."""
    if not ((wanted := frame.containers) and wanted.site and context.ledger.state and job):
        return None
    return Pod(context, wanted.site, frame.spec, wanted.pod, job.group)


async def attach(stack: AsyncExitStack, frame: Frame, context: Context) -> tuple[Streams, Container | Result]:
    """Returns a container step's streams, and its kind of task or why it cannot run."""
    spec, wanted = frame.spec, frame.containers
    assert wanted and wanted.container
    log = ContainerLog(context, spec, frame.node.craned_id)
    streams = await stack.enter_async_context(log.streams(spec.tasks))
    if not (wanted.site and context.ledger.state):
        why = "the state directory cannot be used" if wanted.site else "they are not enabled in config.yaml"
        return streams, failure(Code.PREPARATION, f"containers cannot run: {why}")
    cpuset = cgroup.locate(frame.cpuset_cgroup or frame.step_cgroup, ["cpuset"])
    return streams, Container(wanted.site, wanted.container, log, cpuset)
