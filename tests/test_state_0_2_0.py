"""All that `run` of release 0.2.0 (9f1b21e) stored still opens, and what it owed is run.

`state-0.2.0` is of a drained node. Two jobs had ended, and job 42 was killed in its one task, an MPI rank.
"""

import json
import os
import pwd
from pathlib import Path

import pytest

from .stored import BOOTS, figures, install

OWED = ["TaskEpilog 42 /scratch", "TaskEpilog 42 /scratch", "CrunEpilog", "Epilog 42", "CranectldEpilog 42"]


@pytest.fixture(params=BOOTS)
def scratch(request, site):
    """Installs the state directory, and returns the rank's scratch directory."""
    scratch = site.write("csupervisor.42.1.dd8d6039c0e17e14/segment", "").parent
    values = {"@SITE@": site.directory, "@SCRATCH@": scratch, "@BOOT@": BOOTS[request.param]}
    values |= {'"@UID@"': os.geteuid(), '"@GID@"': os.getegid(), '"@GROUPS@"': json.dumps(os.getgroups())}
    values |= {'"name": "root"': f'"name": "{pwd.getpwuid(os.geteuid()).pw_name}"'}
    install(Path(__file__).with_name("state-0.2.0"), site.state, values)
    site.script("note ${CRANE_SCRIPT_CONTEXT-CrunEpilog} $CRANE_JOB_ID $SCRATCH", "epilog.sh")
    return scratch


def test_its_drain_history_and_counters_open(site, scratch):
    assert (site.node()["state"], site.node()["reason"]) == ("DRAIN", "new disk")
    listed = site.call("show", "--list", "--json")
    jobs = [(job["job_id"], job["status"], job["exit_code"]) for job in listed.json()]
    assert jobs == [(4000000001, "Completed", 0), (41, "Failed", 3), (42, "Failed", None)]
    assert [hook["verdict"] for hook in site.show(41)["hooks"]] == ["ok"] * 6
    metrics = site.call("metrics")
    counted = {'jobs_total{status="Completed"}': 1, 'jobs_total{status="Failed"}': 1, "damaged_files": 0}
    assert figures(metrics.stdout).items() >= (counted | {"owed_epilogs": 4}).items()
    assert (listed.stderr, metrics.stderr, site.notes) == ("", "", [])


@pytest.mark.parametrize("by", ["recover", "the next job"])
def test_what_it_owed_is_run_once_and_its_numbers_go_on(site, scratch, by):
    if by == "recover":
        assert (site.call("recover").status, site.notes) == (0, OWED)
    site.call("node", "resume")
    assert (site.run("note $CRANE_JOB_ID").status, site.notes[:-1]) == (0, OWED)
    assert int(site.notes[-1]) > 4000000001  # another test's job may have the very next
    assert (scratch.exists(), list(site.state.glob("owed/*"))) == (False, [])
    assert [job["status"] for job in site.show("--list")] == ["Completed", "Failed", "Failed", "Completed"]
    epilog = f'hook_runs_total{{hook="Epilog",script="{site.directory}/epilog.sh"}}'
    counted = {'jobs_total{status="Completed"}': 2, 'jobs_total{status="Failed"}': 2, epilog: 3}
    assert figures(site.call("metrics").stdout).items() >= counted.items()
