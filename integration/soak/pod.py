"""A job with a pod under the stand-in craned. Its steps of one task run in containers."""

import os

from . import scripts
from .craned import CranedTrial
from .witness import FIFO

# The node's bash, and the witness.
MOUNTS = {path: path for path in ("/usr", "/lib", "/lib64", str(FIFO.parent)) if os.path.exists(path)}


class PodTrial(CranedTrial):
    def __init__(self, plan, scene, runtime):
        super().__init__(plan, scene)
        self.runtime = runtime
        self._extern = runtime.pod(self.job)
        self._extern.step_spec.env["SOAK_STEP"] = "1"

    def _extern_frame(self):
        return self._extern

    def _frame(self, step):
        if len(step.tasks) > 1 or step.kind == "forbidden-output":
            return super()._frame(step)
        self.counts["Containers/steps"] += 1
        self.container_steps.add(step.number)
        meta = {"command": "/usr/bin/bash", "mounts": MOUNTS}
        return self.runtime.container(self.job, scripts.tasks(self.plan, step), self._spec(step), **meta)

    def settle(self):
        super().settle()
        self.counts["Containers/pods"] += 1
        self.leftovers += self.runtime.leftovers()
