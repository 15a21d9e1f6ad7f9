"""Giving a container the resource limits of an ordinary task, in place of the runtime's own.

CRI has no field for them. But containerd reads a container's OCI configuration only when it starts it, so they
are written into that between the creation and the start, and hold from the first instruction.
"""

import json
import resource

from ..procs.launch import Launch
from ..procs.offload import call
from ..procs.reaper import Reaper
from .children import WAIT_SECONDS, in_words
from .cri import Runtime

# All but LOCKS, which is our mark on a process and limits nothing.
NAMES = (
    *("AS", "CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "MSGQUEUE", "NICE"),
    *("NOFILE", "NPROC", "RSS", "RTPRIO", "RTTIME", "SIGPENDING", "STACK"),
)

Rlimits = dict[str, list[int]]  # the soft limit and the hard one, by a name such as RLIMIT_CORE


async def of_ordinary_task(reaper: Reaper, task: Launch) -> Rlimits:
    """Ask a process that is launched as the task would be, since the kernel may refuse some of what is wanted."""
    launch = Launch(user=task.user, inherited=task.inherited)
    answer = await in_words("read a task's resource limits", call(reaper, _own, launch, WAIT_SECONDS))
    return dict(json.loads(answer))


def _own() -> bytes:
    names = (f"RLIMIT_{name}" for name in NAMES)
    return json.dumps({name: resource.getrlimit(getattr(resource, name)) for name in names}).encode()


async def impose(runtime: Runtime, container_id: str, limits: Rlimits) -> None:
    """Call it before the container is started."""
    record = (await runtime.call("Get", id=container_id)).container
    oci = json.loads(record.spec.json)
    oci["process"]["rlimits"] = [
        {"type": name, "soft": soft % 2**64, "hard": hard % 2**64}  # Python gives -1 for no limit
        for name, (soft, hard) in limits.items()
    ]
    record.spec.json = json.dumps(oci).encode()
    await runtime.call("Update", container=record, update_mask={"paths": ["spec"]})
