"""One job: what playing it takes through either door, and the evidence that it leaves."""

import os
from collections import Counter
from pathlib import Path

from ..standins import ALICE, BOB, HOME, PATIENCE
from ..standins.node import CONFIG
from . import scripts
from .plan import ADDED, CRANED, CRASHES, DISKS, HUNG, HUNG_DIRECTORY, NODE_HOOKS, PROLOGS
from .witness import Witness

OTHER_STATE = Path("/var/crane/other-state")  # of some neighbours
CANARY = Path("/var/crane/canary")
LONGEST_JOB = 3 * PATIENCE


class Trial:
    """A door's subclass has `play`, `strike`, `drains` for the node's, and `collect` for its logs."""

    config = CONFIG
    may_be_hastened = False  # by a second cancel, which cuts the grace short
    job_id = None  # if it is known before the job starts

    def __init__(self, plan, scene):
        self.plan, self.scene, self.node = plan, scene, scene.node
        self.name = f"soak-{plan.seed}-{plan.number}-{scripts.UGLY}"
        self.uid = {"alice": ALICE, "bob": BOB}[plan.user]
        self.struck = None  # the kind of the fault, if it found its victim
        self.results = {}  # by step; 0 is the job's own
        self.texts, self.leftovers = {}, []
        self.stuck = None
        self.container_steps = set()  # by number
        self.lost_a_front = False  # to the OOM killer
        self.counts = Counter()  # for the figures, of what only the door knows
        self.witness = Witness(scene.minutes, plan.number)
        for script in plan.scripts:
            if script.kind in HUNG and self._is_in_a_directory(script):
                link = self.path(script)
                link.parent.mkdir(exist_ok=True)
                link.symlink_to(f"{scripts.MOUNT}/{link.name}")
            elif script.kind not in HUNG and not (plan.has(ADDED) and script == plan.troubled_script):
                self.write(script, self.path(script))
        for step in plan.steps:
            if step.kind == "forbidden-output":
                self.plant(Path(self.output(step).replace("%t", "0")))

    @property
    def crashed(self):
        return self.struck in CRASHES or self.lost_a_front

    @property
    def launched(self):
        """cranectld places no neighbour on a node that is drained."""
        return bool(self.witness.find("launch", "job"))

    @property
    def may_be_refused(self):
        """Whether the node had a reason to turn it away. Only a neighbour comes to one that is drained."""
        on_a_bad_disk = self.scene.plan.has(*DISKS) and self.scene.troubled and not self.plan.own_state
        if on_a_bad_disk and self.plan.door != CRANED:
            return True
        return bool(self.plan.number and self.scene.drains and not self.plan.own_state)

    def _is_in_a_directory(self, script):
        return self.plan.companions and script.hook in NODE_HOOKS

    def path(self, script):
        name = f"{self.plan.number}-{script.name}"
        if not self._is_in_a_directory(script):
            return Path(scripts.MOUNT if script.kind in HUNG else self.config.parent, name)
        directory = self.config.parent / f"{script.hook.lower()}.d"
        return directory if script.kind == HUNG_DIRECTORY else directory / name

    def write(self, script, path, edition=1):
        only_job = self.job_id if self._is_in_a_directory(script) else None
        self.node.script(path, scripts.hook(self.plan, script, edition=edition, only_job=only_job))

    def listed(self, hook):
        """What the config says for a hook."""
        if self.plan.companions and hook in NODE_HOOKS:
            return [f"{self.scene.program}-{hook.lower()}"]
        return [str(self.path(script)) for script in self.plan.of(hook)]

    @property
    def timeouts(self):
        """By "Prolog" or "Epilog", if the config has one."""
        if not self.plan.has(*HUNG):
            return {}
        return {"Prolog" if self.plan.troubled_script.hook in PROLOGS else "Epilog": scripts.HUNG_TIMEOUT}

    @property
    def section(self):
        """What the config says under `Csupervisor`."""
        settings, section = self.plan.settings, {}
        if settings.private_base:
            section |= {
                "PrivateDirs": ", ".join(scripts.PRIVATE_DIRS.values()),
                "PrivateBase": settings.private_base,
            }
        if settings.kill_wait is not None:
            section["KillWait"] = settings.kill_wait * scripts.STRETCH
        if limits := {name: most for name in ("nofile", "pids") if (most := getattr(settings, name))}:
            section["Limits"] = limits
        return section | ({"JobReport": True} if settings.job_report else {})

    def output(self, step):
        """Without %t, crun would open the file and the supervisor would not."""
        if self.plan.number:
            return f"{self.node.scratch}/out-{self.plan.number}.%t"
        return f"{HOME}/out-{step.number}.%t"

    def plant(self, path):
        """A link of the user's to a file of root's."""
        path.unlink(missing_ok=True)
        path.symlink_to(CANARY)
        os.lchown(path, ALICE, ALICE)

    def mark_struck(self):
        self.struck = self.plan.fault.kind
        self.witness.note("fault", self.struck)

    def see_out(self):
        """Until the job has had its epilogs. Its neighbours may still be running."""

    def settle(self):
        """Once no supervisor is left on the node."""
