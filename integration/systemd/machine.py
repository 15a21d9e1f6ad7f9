"""A throw-away guest as a compute node, with the README's set-up and with craned as a unit of systemd's."""

import os
import subprocess
from pathlib import Path

from ..standins import CSUPERVISOR, HOME, V2, Job, cgroups
from ..standins.cfored import Cfored
from ..standins.cranectld import Cranectld
from ..standins.craned import Craned
from ..standins.node import CONFIG
from ..standins.probes import SCRATCH

IS_GUEST = os.path.isdir("/run/guest") and os.path.isdir("/run/systemd/system")
PROLOG, EPILOG = f"{CSUPERVISOR}-prolog", f"{CSUPERVISOR}-epilog"
UNIT_CGROUP = cgroups.MOUNT / ("" if V2 else "systemd") / "system.slice/craned.service"
# The stand-in lives in the test's process. So the unit holds a placeholder, and whatever craned would start.
UNIT = "[Service]\nExecStart=/bin/sleep infinity\n"
IN_THE_UNIT = f'#!/bin/sh\necho $$ >{UNIT_CGROUP}/cgroup.procs && exec {CSUPERVISOR} "$@"\n'


def systemctl(*arguments):
    return subprocess.check_output(["systemctl", *arguments], text=True).strip()


class Machine:
    def __init__(self, epilog="", state="/var/lib/csupervisor", *, companions=True):
        if not os.path.isdir(HOME):
            subprocess.run(["useradd", "--non-unique", "--uid", "1000", "-m", "alice"], check=True)
        if V2:
            (cgroups.MOUNT / "cgroup.subtree_control").write_text("+cpu +cpuset +io +memory")
        SCRATCH.mkdir(exist_ok=True)
        hooks = f"JobLifecycleHook: {{Prolog: {PROLOG}, Epilog: {EPILOG}}}\n" if companions else ""
        _write(CONFIG, f"ControlMachine: localhost\n{hooks}")
        _write(CONFIG.parent / "epilog.d/50", f"#!/bin/bash\n#CHOOK --timeout 0\n{epilog}\n")
        Path("/etc/systemd/system/craned.service").write_text(UNIT)
        systemctl("start", "craned")
        self.craned = Craned(_write(CONFIG.parent / "in-the-unit", IN_THE_UNIT))
        self.craned.env["CSUPERVISOR_STATE_DIR"] = str(state)
        self.cranectld = Cranectld(self.craned)
        self.craned.start()
        self.cranectld.start()

    def job(self, id, *arguments):
        return Job(self.craned, Cfored(), id, *arguments)

    def close(self):
        for supervisor in self.craned.supervisors:
            print(supervisor.log.read_text())
        self.craned.stop()
        self.cranectld.stop()


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return str(path)
