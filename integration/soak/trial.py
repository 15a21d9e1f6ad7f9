"""One job on one node: what playing it takes through either door, and the evidence that it leaves."""

import os
import re
import signal
import stat
import sys
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path

from ..standins import ALICE, HOME, PATIENCE, SLOWDOWN, processes, until
from ..standins.node import RUN
from . import scripts
from .plan import CRANED, CRASHES, TASK_EPILOGS, TASK_PROLOGS
from .witness import Witness

STATE = Path("/var/lib/soak")  # Unlike the rest of the node, it lasts from job to job.
FIFO = Path("/var/crane/witness")
CANARY = Path("/var/crane/canary")
CANARY_TEXT = "only root may write here\n"
LONGEST_JOB = 3 * PATIENCE


class Trial:
    """A door's subclass has `play`, `strike`, `settle` for what comes after the job, and `collect` for its logs."""

    def __init__(self, plan, node):
        self.plan, self.node = plan, node
        self.name = f"soak-{plan.seed}-{scripts.UGLY}"
        self.struck = None  # the kind of the fault, if it found its victim
        self.results = {}  # by step; 0 is the job's own
        self.drains, self.texts, self.leftovers, self.exposed = [], {}, [], []
        self.stuck = None
        self.lost_a_front = False  # to the OOM killer
        self.counts = Counter()  # for the figures, of what only the door knows
        self._earlier = processes.pids()
        node.craned.env["CSUPERVISOR_STATE_DIR"] = str(STATE)
        self.witness = Witness(FIFO)
        os.mkfifo(f"{FIFO}.silent")
        os.chmod(f"{FIFO}.silent", 0o666)
        self.paths = {
            s.name: node.script(s.name, scripts.hook(s, plan.hostility, FIFO)) for s in plan.scripts
        }
        CANARY.write_text(CANARY_TEXT)
        CANARY.chmod(0o600)
        for step in plan.steps:
            if step.kind == "forbidden-output":
                self.plant(Path(self.output(step).replace("%t", "0")))

    @property
    def crashed(self):
        return self.struck in CRASHES or self.lost_a_front

    def listed(self, hook):
        return [self.paths[script.name] for script in self.plan.of(hook)]

    def output(self, step):
        """Without %t, crun would open the file and the supervisor would not."""
        return f"{HOME}/out-{step.number}.%t"

    def plant(self, path):
        """A link of the user's to a file of root's."""
        path.unlink(missing_ok=True)
        path.symlink_to(CANARY)
        os.lchown(path, ALICE, ALICE)

    def run(self):
        striker = threading.Thread(target=self._strike_when_due, daemon=True)
        striker.start()
        try:
            self.play()
        except TimeoutError as error:
            self.stuck = str(error)
        finally:
            self.witness.note("over", "job")
            striker.join()
        try:
            if not self.stuck:
                self.settle()
                self._search()
        except TimeoutError as error:
            self.stuck = str(error)
        self.collect()
        self.witness.close()

    def _strike_when_due(self):
        if not (fault := self.plan.fault):
            return
        witness = self.witness

        def over():
            return witness.find("over", "job")

        witness.wait(lambda: witness.find(fault.event, fault.name, fault.step) or over())
        if not witness.wait(over, fault.delay * (scripts.STRETCH**2 if fault.name in ("job", "step") else 1)):
            self.strike(fault)

    def mark_struck(self):
        self.struck = self.plan.fault.kind
        self.witness.note("fault", self.struck)

    def wait_for_supervisors(self):
        """A worker, or a recovery, outlives the job for as long as the Epilog and the drain take."""
        python = os.path.realpath(sys.executable)

        def running():
            for pid in processes.pids() - self._earlier - {self.node.template_pid}:
                with suppress(OSError):
                    if (
                        processes.title(pid).startswith("csupervisor")
                        or os.readlink(f"/proc/{pid}/exe") == python
                    ):
                        return True
            return False

        until(lambda: not running(), "the last supervisor to exit", LONGEST_JOB)

    def _is_outside_the_job(self, hook):
        if hook == "Prolog":
            return self.plan.flags not in ("Contain", "RunInJob")
        if hook == "Epilog":  # craned itself finds a daemon that was not carried out
            return self.plan.flags != "RunInJob" or self.plan.door == CRANED
        return hook not in TASK_PROLOGS + TASK_EPILOGS

    def _search(self):
        self.witness.note("search", "job")
        self.witness.wait(lambda: self.witness.find("search", "job"))
        for line in self.witness.lines:
            if line.event == "daemon" and self._is_outside_the_job(line.name.partition(".")[0]):
                with suppress(ProcessLookupError):
                    os.kill(int(line.detail), signal.SIGKILL)
        self.leftovers += self.node.leftovers(within=2 * SLOWDOWN)
        sockets = Path("/proc/net/unix").read_text(errors="replace")
        self.leftovers += [f"socket {name}" for name in re.findall(r"@csupervisor\S*", sockets)]
        self.leftovers += self.owed()
        self.look_for_exposure()

    def owed(self):
        kinds = ("owed", "drains", "containers")
        return [f"file {path}" for name in kinds for path in STATE.glob(f"{name}/*")]

    def look_for_exposure(self):
        if CANARY.read_text() != CANARY_TEXT or (CANARY.stat().st_uid, CANARY.stat().st_mode) != (
            0,
            0o100600,
        ):
            self.exposed.append("a file of root's was changed through a user's link")
        for path in Path(HOME).glob("out-*"):
            if path.lstat().st_uid != ALICE:
                self.exposed.append(f"{path} was not made as the user")
        ours = [STATE, *STATE.glob("*"), *STATE.glob("owed/*"), *Path("/var/crane").glob("supervisor/*")]
        ours += [RUN, *RUN.glob("*")]
        for path in (*ours, Path("/tmp/crane"), Path("/var/crane/craned/scripts")):
            with suppress(FileNotFoundError):
                found = path.lstat()
                if found.st_uid or found.st_mode & 0o022:
                    self.exposed.append(f"{path} is {stat.filemode(found.st_mode)}, of uid {found.st_uid}")
