"""A real containerd with a busybox image, and craned's frames for container jobs.

with Containerd() as runtime, Node() as node:
    job = runtime.start_pod(node.job())
    step = job.launch(runtime.container(job, "echo hello"))
    assert step.finish() == ("Completed", 0)
    assert log_of(step) == ["hello"]
"""

from .containerd import Containerd, installed, log_of
from .fixtures import with_containerd
from .image import BOX, Registry

__all__ = ["BOX", "Containerd", "Registry", "installed", "log_of", "with_containerd"]
