"""On v2 a login's cgroup hands down no controllers, so `run` asks systemd for a scope."""

import os
import pwd
import subprocess
import sys
import tempfile
import time
from pathlib import Path, PurePath

import pytest

CSUPERVISOR = Path(sys.executable).with_name("csupervisor")
CGROUPS = Path("/sys/fs/cgroup")
DEADLINE = 120

pytestmark = pytest.mark.skipif(
    not (
        os.geteuid() == 0
        and os.path.isdir("/run/systemd/system")
        and (CGROUPS / "cgroup.controllers").exists()
    ),
    reason="needs root, and systemd as process 1 on cgroup v2",
)

SHOW_CGROUP_AND_LIMIT = """
path=$(cut -d: -f3 /proc/self/cgroup)
echo "$path"
cat "/sys/fs/cgroup${path%/step_*}/memory.max"
"""


def systemctl(*arguments):
    return subprocess.run(["systemctl", "--quiet", *arguments], timeout=DEADLINE).returncode == 0


def identity(account):
    return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}


@pytest.fixture(params=["root", "nobody"])
def account(request):
    """An account whose service manager runs, as it does after a login."""
    account = pwd.getpwnam(request.param)
    manager = f"user@{account.pw_uid}.service"
    if account.pw_uid == 0 or systemctl("is-active", manager):
        yield account
        return
    if subprocess.run(["test", "-x", CSUPERVISOR], **identity(account)).returncode:
        pytest.skip(f"{account.pw_name} cannot reach {CSUPERVISOR}")
    assert systemctl("start", manager)
    yield account
    systemctl("stop", manager)


def run_as(account, *arguments):
    with tempfile.TemporaryDirectory() as home:
        os.chown(home, account.pw_uid, account.pw_gid)
        Path(home, "config.yaml").write_text("JobLifecycleHook:\n")
        return subprocess.run(
            [CSUPERVISOR, "run", "-C", "config.yaml", "--state-dir", f"{home}/state", *arguments],
            **identity(account),
            cwd=home,
            env={"PATH": os.defpath, "HOME": home},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=DEADLINE,
        )


def test_a_job_is_limited_in_a_delegated_scope_that_ends_with_it(account):
    done = run_as(account, "--mem", "100M", "--", "sh", "-c", SHOW_CGROUP_AND_LIMIT)
    assert (done.returncode, done.stderr) == (0, "")
    path, limit = done.stdout.split()
    assert int(limit) == 100 << 20

    scope = PurePath(path.partition("/crane/job_")[0])
    assert scope.match("csupervisor-*.scope")
    assert (f"user@{account.pw_uid}.service" in scope.parts) == (account.pw_uid != 0)
    deadline = time.monotonic() + DEADLINE
    while (CGROUPS / scope.relative_to("/")).exists():
        assert time.monotonic() < deadline, f"{scope} is still there"
        time.sleep(0.1)


def test_a_job_that_overruns_its_memory_is_killed_without_its_supervisor(account):
    done = run_as(account, "--mem", "50M", "--", "dd", "if=/dev/zero", "of=/dev/null", "bs=200M", "count=1")
    assert done.returncode == 137
    assert "out of memory" in done.stderr
