"""After the handshake: settle the process, then load and run the supervisor of the right kind."""

import resource
import sys
from contextlib import suppress
from types import ModuleType
from typing import TYPE_CHECKING

from ..procs import linux

if TYPE_CHECKING:
    from .handshake import Start

OWN_MEMORY = 50 << 20
OPEN_FILES = 640000  # what CraneSched gives its tasks


def boot(start: "Start") -> int:
    linux.set_title(f"csupervisor: [{start.job_id}.{start.step_id}]")
    start.notes += linux.shield_from_oom_killer()
    _make_room(start)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, OPEN_FILES), max(hard, OPEN_FILES)))
    except (ValueError, OSError):
        start.notes.append(f"cannot raise the limit of open files to {OPEN_FILES}; it stays {soft}")

    try:
        return _supervise(start)
    except Exception:  # a broken installation, most likely; our stderr leads nowhere
        import traceback

        from .log import Log
        from .wire.settings import LogSettings

        log = Log(LogSettings(start.log_path))
        for line in traceback.format_exc().splitlines():
            log.write("critical", line)
        return 1


def _make_room(start: "Start") -> None:
    """craned gives our own cgroup the step's memory limit, however small. The tasks' limits are elsewhere."""
    v1, v2 = (f"/sys/fs/cgroup/{at}{start.step_cgroup}/system/memory." for at in ("memory/", ""))
    for path in (f"{v1}memsw.limit_in_bytes", f"{v1}limit_in_bytes", f"{v2}max", f"{v2}high"):
        with suppress(OSError, ValueError), open(path, "r+b", buffering=0) as file:
            if int(file.read()) < OWN_MEMORY:
                file.write(b"%d" % OWN_MEMORY)


def _supervise(start: "Start") -> int:
    from ..procs.loop import run

    _import_hyperframe()

    if start.step_id == 0:
        from .extern import ExternSupervisor

        return run(ExternSupervisor.serve(start))
    from .ordinary import StepSupervisor

    return run(StepSupervisor.serve(start))


def _import_hyperframe() -> None:
    """grpclib needs it. It imports importlib.metadata, a tenth of a step's time, and then does not use it."""
    name = "importlib.metadata"
    if name not in sys.modules:
        stand_in = sys.modules[name] = ModuleType(name)
        vars(stand_in).update(PackageNotFoundError=ImportError, version=None)
        with suppress(Exception):  # a release that does use it is imported again, in the ordinary way
            import hyperframe  # noqa: F401
        del sys.modules[name]
