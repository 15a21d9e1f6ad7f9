"""The three uses of prctl, through python-prctl and through libc."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from .harness import until

HIDE = "import sys; sys.modules['prctl'] = None"


@pytest.fixture(params=["python-prctl", "libc"])
def binding(request, site):
    if request.param == "libc":
        site.wrapper = [
            sys.executable,
            "-c",
            f"{HIDE}; del sys.argv[0]; from csupervisor.cli import main; main()",
        ]
    elif not importlib.util.find_spec("prctl"):
        pytest.skip("python-prctl is not installed")
    return request.param


def test_orphans_come_to_the_supervisor(site, binding):
    job = site.start_job("(linger orphan &); mark task; await gate")
    site.process("task")
    assert psutil.Process(site.process("orphan").pid).ppid() == job.pid
    assert ("/_prctl." in Path(f"/proc/{job.pid}/maps").read_text()) == (binding == "python-prctl")
    site.open_gate("gate")
    assert (job.wait().status, site.survivors()) == (0, [])


def test_a_task_dies_with_its_supervisor(site, binding):
    job = site.start_job("linger task")
    task = site.process("task")
    job.kill()
    until(lambda: not task.alive, "the task to die")
    assert site.call("recover").status == 0


def test_the_title_replaces_the_command_line(site, binding):
    program = """
from csupervisor.procs.linux import set_title
set_title("csupervisor: [7.1]")
print(open("/proc/self/cmdline").read().strip("\\0"))
"""
    program = HIDE * (binding == "libc") + program
    shown = subprocess.check_output([sys.executable, "-c", program], env=site.env, text=True)
    assert shown == "csupervisor: [7.1]\n"
