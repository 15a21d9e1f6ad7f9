"""Linux control groups, v1 and v2 behind one interface. This package knows nothing of jobs."""

from .base import Cgroup, LimitHits, Limits, Usage
from .files import CgroupError, online_cores
from .mounts import current, locate, reopen, version

__all__ = ["Cgroup", "CgroupError", "LimitHits", "Limits", "Usage"]
__all__ += ["current", "locate", "online_cores", "reopen", "version"]
