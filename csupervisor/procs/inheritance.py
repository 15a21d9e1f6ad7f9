"""What a task or hook inherits, and from whom. docs/hooks.md has the same as a table.

- From craned, or the caller of `run`: the umask (022 in place of 0), resource limits and nice. That is `Inherited`.
- From the caller of `run` alone: CPU affinity. Under craned it is every CPU of the cpuset.
- From the job: user, groups, cgroup, cores, directory, variables and streams. That is the rest of a `Launch`.
- From the site's `Limits`: resource limits in place of those above. That is the user's `Confinement`.
- From nobody: signal handling, other descriptors and the OOM score.
"""

import _signal  # `signal` wraps each call in enum lookups, which cost more than the calls here
import os
import resource
from collections.abc import Sequence
from contextlib import suppress

from ..rules.settings import UNLIMITED, Rlimit
from ..rules.spec import Inherited
from .linux import write_file
from .marks import RLIMIT_LOCKS

ALL_SIGNALS = _signal.valid_signals() - {_signal.SIGKILL, _signal.SIGSTOP}
RESOURCES = [number for number in range(16) if number != RLIMIT_LOCKS]


def take() -> Inherited:
    """Call it before this process changes any of them. It leaves us a umask of our own."""
    limits = tuple(Rlimit(number, *resource.getrlimit(number)) for number in RESOURCES)
    return Inherited(os.umask(0o022) or 0o022, limits, tuple(os.sched_getaffinity(0)), os.nice(0))


def reset_signals(ignored: Sequence[int]) -> None:
    """In a new process, drop the handling that is ours alone. All signals are blocked until this returns."""
    _signal.set_wakeup_fd(-1)
    for number in ALL_SIGNALS:
        if _signal.getsignal(number) != _signal.SIG_DFL:
            _signal.signal(number, _signal.SIG_DFL)
    for number in ignored:
        _signal.signal(number, _signal.SIG_IGN)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())


def set_oom_score(score: int) -> None:
    with suppress(OSError):  # lowering it takes a privilege, and then there is no immunity to shed
        write_file("/proc/self/oom_score_adj", b"%d" % score)


def allow(limit: Rlimit) -> None:
    """Raise the hard limit as far as this one of the site's needs, while we still have the right."""
    soft, hard = resource.getrlimit(limit.resource)
    if hard != UNLIMITED and not 0 <= limit.hard <= hard:
        resource.prlimit(0, limit.resource, (soft, limit.hard))  # unlike setrlimit, it keeps EPERM


def why_not(limit: Rlimit) -> str:
    """Returns why `allow` has failed."""
    if limit.resource == resource.RLIMIT_NOFILE:
        with open("/proc/sys/fs/nr_open") as file:
            most = int(file.read())
        if not 0 <= limit.hard <= most:
            return f"the kernel allows {most}, by fs.nr_open"
    return f"the hard limit here is {resource.getrlimit(limit.resource)[1]}, and more needs CAP_SYS_RESOURCE"


def apply(inherited: Inherited, *, pinned: bool, site: Sequence[Rlimit] = ()) -> None:
    """Set them as the user, so that the kernel refuses whatever would be a gain. `site` is left for the caller."""
    with suppress(OSError, ValueError, OverflowError):
        if inherited.cpus and not pinned:
            os.sched_setaffinity(0, inherited.cpus)
    with suppress(OSError, OverflowError):
        if inherited.nice is not None:
            os.setpriority(os.PRIO_PROCESS, 0, inherited.nice)
    for number, soft, hard in limits_beside(inherited, site):
        with suppress(OSError, ValueError, OverflowError):
            resource.setrlimit(number, (soft, hard))


def limits_beside(inherited: Inherited, site: Sequence[Rlimit]) -> list[Rlimit]:
    """Returns the inherited limits that neither the site nor the mark takes the place of."""
    taken = {RLIMIT_LOCKS, *(limit.resource for limit in site)}
    return [limit for limit in inherited.limits if limit.resource not in taken]
