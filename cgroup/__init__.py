"""Linux control groups, v1 and v2 behind one interface. This package knows nothing of jobs."""

from .base import Cgroup, Limits, Usage
from .files import CgroupError
from .mounts import current, locate, reopen, version

__all__ = ["Cgroup", "CgroupError", "Limits", "Usage", "current", "locate", "reopen", "version"]
