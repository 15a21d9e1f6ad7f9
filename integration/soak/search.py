"""Looking the node over: for what its jobs have left, and for what a user could have got at."""

import os
import re
import signal
import stat
from contextlib import suppress
from pathlib import Path

from ..standins import ALICE, HOME, SLOWDOWN, V2, cgroups
from ..standins.node import RUN
from . import STATE
from .plan import CRANED, READ_ONLY, TASK_EPILOGS, TASK_PROLOGS
from .trial import CANARY, OTHER_STATE

CANARY_TEXT = "only root may write here\n"


def lay_canary():
    CANARY.write_text(CANARY_TEXT)
    CANARY.chmod(0o600)


def look(scene):
    witness = scene.witness
    witness.note("search", "job")
    witness.wait(lambda: witness.find("search", "job"))
    for line in witness.lines("daemon"):
        if _is_outside_the_job(scene.plan, line.hook):
            with suppress(ProcessLookupError):
                os.kill(int(line.detail), signal.SIGKILL)
    if (
        scene.plan.settings.pids and not V2
    ):  # first, since the stand-in clears such a cgroup away as craned's leak
        scene.leftovers += [f"cgroup {path}" for path in cgroups.directory("", "pids").glob("job_*")]
    scene.leftovers += scene.node.leftovers(within=2 * SLOWDOWN)
    if base := scene.plan.settings.private_base:
        scene.leftovers += [f"directory {path}" for path in Path(base).glob("*")]
    sockets = Path("/proc/net/unix").read_text(errors="replace")
    scene.leftovers += [f"socket {name}" for name in re.findall(r"@csupervisor\S*", sockets)]
    if not (scene.plan.has(READ_ONLY) and scene.troubled):  # that disk is looked at once it is mended
        scene.leftovers += owed()
    scene.leftovers += owed(OTHER_STATE)
    scene.exposed += exposure()


def _is_outside_the_job(plan, hook):
    if hook == "Prolog":
        return plan.flags not in ("Contain", "RunInJob")
    if hook == "Epilog":  # craned itself finds a daemon that was not carried out
        return plan.flags != "RunInJob" or plan.door == CRANED
    return hook not in TASK_PROLOGS + TASK_EPILOGS


def owed(state=STATE):
    kinds = ("owed", "drains", "containers", "removals")
    return [f"file {path}" for kind in kinds for path in state.glob(f"{kind}/*")]


def exposure():
    canary = CANARY.stat()
    if CANARY.read_text() != CANARY_TEXT or (canary.st_uid, canary.st_mode) != (0, 0o100600):
        yield "a file of root's was changed through a user's link"
    for path in Path(HOME).glob("out-*"):
        if path.lstat().st_uid != ALICE:
            yield f"{path} was not made as the user"
    ours = [STATE, *STATE.glob("*"), *STATE.glob("owed/*"), *Path("/var/crane").glob("supervisor/*")]
    ours += [RUN, *RUN.glob("*")]
    for path in (*ours, Path("/tmp/crane"), Path("/var/crane/craned/scripts")):
        with suppress(FileNotFoundError):
            found = path.lstat()
            if found.st_uid or found.st_mode & 0o022:
                yield f"{path} is {stat.filemode(found.st_mode)}, of uid {found.st_uid}"
