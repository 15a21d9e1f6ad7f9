"""`run` is killed just before each of its changes to files, cgroups and processes in turn."""

import signal
import sys
from itertools import count

import pytest

from .local import local_site

pytestmark = pytest.mark.native

OWES = {
    "CranectldProlog": ["Epilog", "CranectldEpilog"],
    "Prolog": ["Epilog", "CranectldEpilog"],
    "TaskProlog": ["TaskEpilog", "CrunEpilog", "Epilog", "CranectldEpilog"],
}

TRAP = """
import os, sys
supervisor, left = os.getpid(), int(os.environ["DIE_AT"])
def audit(event, arguments):
    global left
    if event in ("os.mkdir", "os.rmdir", "os.rename", "os.remove", "os.fork") and os.getpid() == supervisor:
        left -= "/cgroup/cpu" not in str(arguments)  # two of v1's hierarchies stand for all four
        if not left:
            os.write(2, f"killed before {event} {arguments}\\n".encode())
            os.kill(supervisor, 9)
del sys.argv[0]
sys.addaudithook(audit)
from csupervisor.cli import main
main()
"""


def survives_a_kill_at(point):
    """False once the job ends before that point."""
    with local_site() as site:
        site.hooks(**{hook: f"note {hook}" for hook in [*OWES, *OWES["TaskProlog"]]})
        site.wrapper = [sys.executable, "-c", TRAP]
        done = site.run("linger orphan & seen orphan", "--cgroup-root", site.tree.path, env={"DIE_AT": point})
        site.wrapper = []
        if done.status != -signal.SIGKILL:
            assert done.status == 0
            return False
        assert site.call("recover").status == 0
        for prolog, epilogs in OWES.items():
            assert prolog not in site.notes or set(epilogs) <= set(site.notes), done.stderr
        cgroups = set(site.tree.below()) - {"crane"}  # which is no one job's
        left = [*site.survivors(), *cgroups, *site.state.glob("owed/*")]
        assert left == [], done.stderr
    return True


def test_wherever_the_supervisor_dies_recovery_pays_what_is_owed_and_leaves_nothing():
    end = next(point for point in count(1) if not survives_a_kill_at(point))
    assert end > 30
