"""A step under craned whose task is a container."""

from contextlib import AsyncExitStack

import cgroup

from ..containers.kind import Container
from ..containers.logs import ContainerLog
from ..engine.context import Context
from ..engine.streams import Streams
from ..rules.outcome import Code, Result, failure
from .wire.frame import Frame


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
