"""What `test_poweroff.py` runs in its guests: `python -m integration.systemd.boots first|second`.

The state directory is in /out, which is all that outlasts a boot.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

from ..standins import CSUPERVISOR, processes, until
from ..standins.chains import Chain
from .machine import EPILOG, Machine, systemctl

OUT = Path("/out")
NOTE = f"echo $CRANE_JOB_ID >>{OUT}/epilogs"


def first():
    """Powers off while job 1 is in its Epilog and job 2 is running."""
    machine = Machine(f"{NOTE}; sleep infinity", OUT / "state")
    running = machine.job(2).start()
    running.launch(running.batch("touch /tmp/running; sleep infinity"))
    until(Path("/tmp/running").exists, "the task")
    ending = machine.job(1).start()
    assert ending.run(ending.batch("true")) == ("Completed", 0)
    ending.extern.shut_down()
    Chain.epilog(ending, EPILOG)
    until((OUT / "epilogs").exists, "the Epilog")
    ours = [pid for pid in processes.pids() if processes.title(pid).startswith("csupervisor: ")]
    (OUT / "first.json").write_text(json.dumps(ours))
    Path("/run/guest/status").write_text("0")
    systemctl("log-target", "console")
    systemctl("poweroff")
    time.sleep(3600)


def second():
    """Recovers, as csupervisor-recover.service does."""
    machine = Machine(NOTE, OUT / "state")
    recover = subprocess.run([CSUPERVISOR, "recover"], env=machine.craned.env)
    (OUT / "second.json").write_text(json.dumps([recover.returncode, machine.cranectld.drains]))
    machine.close()


if __name__ == "__main__":
    {"first": first, "second": second}[sys.argv[1]]()
