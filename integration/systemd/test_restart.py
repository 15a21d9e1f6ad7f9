"""`systemctl restart craned` under a running job."""

from contextlib import closing

import pytest

from ..standins import processes
from ..standins.chains import Chain
from ..standins.probes import Gate
from .machine import EPILOG, IS_GUEST, UNIT_CGROUP, Machine, systemctl

pytestmark = pytest.mark.skipif(not IS_GUEST, reason="needs a guest with systemd")


def test_the_restart_has_nothing_to_wait_for_and_the_job_lives(tmp_path):
    with closing(Machine(epilog=f"touch {tmp_path}/epilog")) as machine:
        job, running = machine.job(41).start(), Gate("restart")
        step = job.launch(job.batch(f"{running}; exit 3"))
        task = running.reached()
        in_the_unit = (UNIT_CGROUP / "cgroup.procs").read_text().split()
        assert in_the_unit == [systemctl("show", "--value", "--property", "MainPID", "craned")]
        systemctl("restart", "craned")
        assert (sorted(machine.craned.restart()), processes.alive(task)) == (["41.0", "41.1"], True)
        running.open()
        assert step.finish() == ("Failed", 3)
        job.extern.shut_down()
        assert Chain.epilog(job, EPILOG).succeeded() and (tmp_path / "epilog").exists()
        job.end()
