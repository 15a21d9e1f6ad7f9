"""`systemctl poweroff` under jobs, and the next boot. This runs on the host, and boots guests of its own."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

GUEST = Path(__file__).parent.with_name("guest.sh")

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


def boot(version, which, out):
    argv = [GUEST, f"systemd-{version}", sys.executable, "-m", "integration.systemd.boots", which]
    done = subprocess.run(argv, env=os.environ | {"OUT": str(out)}, stdout=subprocess.PIPE, errors="replace")
    print(done.stdout)
    assert done.returncode == 0
    return done.stdout


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_nothing_holds_the_shutdown_up_and_what_is_owed_runs_at_boot_with_no_drain(version, tmp_path):
    console = boot(version, "first", tmp_path)
    assert "Sending SIGTERM to remaining processes" in console
    # systemd kills a process that outlasts its TERM, after 90 s.
    killed = re.findall(r"(?:Sending SIGKILL to PID|Killing process) ([0-9]+)", console)
    ours = json.loads((tmp_path / "first.json").read_text())
    assert ours and not set(ours) & set(map(int, killed))
    assert (tmp_path / "epilogs").read_text().split() == ["1"]
    boot(version, "second", tmp_path)
    assert sorted((tmp_path / "epilogs").read_text().split()) == ["1", "1", "2"]
    assert json.loads((tmp_path / "second.json").read_text()) == [0, []]
