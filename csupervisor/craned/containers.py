"""A container job under craned: the pod for its extern step, and a container for any other."""

from contextlib import AsyncExitStack

import cgroup

from ..containers.claims import Claims
from ..containers.kind import Container
from ..containers.logs import Log
from ..containers.pod import Pod
from ..engine.kinds import Kind
from ..engine.step import Step
from ..engine.streams import Streams
from ..rules.outcome import Code, failure
from .parts import Node, Parts


def pod_of(node: Node, parts: Parts) -> Pod | None:
    """None for a job that has no pod, or can have none; its container steps then say why."""
    wanted, spec = parts.frame.containers, parts.frame.spec
    if not (wanted and wanted.site and node.state and parts.job):
        return None
    claims = Claims(node.state, node.reaper, node.log)
    return Pod(claims, wanted.site, spec.job, wanted.pod, parts.job.group, spec.limits)


async def attach(stack: AsyncExitStack, node: Node, parts: Parts, step: Step) -> tuple[Streams, Kind | None]:
    frame, wanted = parts.frame, parts.frame.containers
    assert wanted and wanted.container
    log = Log(parts.context, step.spec, frame.node.craned_id)
    streams = await stack.enter_async_context(log.streams(step.spec.tasks))
    if not (wanted.site and node.state):
        why = (
            "the node's state directory cannot be used"
            if wanted.site
            else "they are not enabled in config.yaml"
        )
        refusal = failure(Code.PREPARATION, f"containers cannot run: {why}")
        step.spec = step.spec._replace(refusal=step.spec.refusal or refusal)
        return streams, None
    cpuset = cgroup.locate(frame.cpuset_cgroup or frame.step_cgroup, ["cpuset"])
    claims = Claims(node.state, node.reaper, node.log)
    return streams, Container(claims, wanted.site, step.spec, wanted.container, log, cpuset)
