"""A one-node Slurm cluster inside the private node, and the measures that are taken from its srun."""

import os
import re
import shutil
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from integration.standins import PATIENCE, V2, until

from .hooks import Failure, Hooks
from .processes import ENVIRONMENT, idle_figures, others, timed

PROGRAMS = ("munged", "slurmctld", "slurmd", "srun", "salloc", "scancel", "sinfo", "squeue")
# Defaults throughout, but for the paths and for containment in cgroups, which csupervisor pays for too.
SLURM_CONF = """\
ClusterName=bench
SlurmctldHost=node1(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={home}/munge.socket
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerNode=1024
{node} NodeAddr=127.0.0.1
PartitionName=all Nodes=node1 Default=YES State=UP
"""
CGROUP_CONF = f"""\
CgroupPlugin=cgroup/{"v2" if V2 else "v1"}
IgnoreSystemd=yes
ConstrainCores=yes
ConstrainRAMSpace=yes
"""


def installed() -> bool:
    return all(shutil.which(program, path=ENVIRONMENT["PATH"]) for program in PROGRAMS)


class Slurm:
    def __init__(self, hooks: Hooks, tasks: int, idle_seconds: float, directory: Path) -> None:
        self._hooks, self._tasks, self._idle_seconds = hooks, tasks, idle_seconds
        self._home = directory / "slurm"
        self._env = ENVIRONMENT | {"SLURM_CONF": str(self._home / "slurm.conf")}
        self._task_hooks = ["--task-prolog", hooks.task_prolog.path, "--task-epilog", hooks.task_epilog.path]

    # The cluster

    @contextmanager
    def cluster(self):
        home = self._home
        for directory in (home, home / "state", home / "spool"):
            directory.mkdir()
        (home / "munge.key").touch(0o600)
        (home / "munge.key").write_bytes(os.urandom(128))
        node = self._ask("slurmd", "-C").splitlines()[0]
        (home / "slurm.conf").write_text(SLURM_CONF.format(home=home, node=node))
        (home / "cgroup.conf").write_text(CGROUP_CONF)
        files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed")]
        with ExitStack() as stack:
            stack.callback(_remove_cgroups)
            stack.enter_context(self._daemon("munged", "-F", f"--socket={home}/munge.socket", *files))
            self._wait((home / "munge.socket").exists, "munged")
            stack.enter_context(self._daemon("slurmctld", "-D"))
            stack.enter_context(self._daemon("slurmd", "-D"))
            self._wait(lambda: self._ask("sinfo", "-ho", "%t") == "idle", "Slurm's node")
            yield self

    def version(self) -> str:
        return self._ask("srun", "--version").split()[-1]

    @contextmanager
    def _daemon(self, *argv):
        with (self._home / "log").open("ab") as log:
            process = subprocess.Popen(argv, env=self._env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            yield
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(PATIENCE)
            process.kill()
            process.wait()

    def _ask(self, *argv) -> str:
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.run(argv, env=self._env, text=True, timeout=PATIENCE, **streams).stdout.strip()

    def _wait(self, condition, what: str):
        try:
            return until(condition, what)
        except (TimeoutError, subprocess.TimeoutExpired) as error:
            raise Failure(f"{error}: {(self._home / 'log').read_text()[-1000:]}") from error

    @contextmanager
    def _emptied(self):
        """Slurm releases a job after srun has gone, and would queue the next one meanwhile."""
        try:
            yield
        finally:
            self._ask("scancel", "--quiet", "--partition=all")
            self._wait(lambda: not self._ask("squeue", "-h"), "Slurm's queue to empty")

    @contextmanager
    def _allocation(self):
        """Yields the command for a step in it, whose task hooks must each run once."""
        with self._hooks.task_prolog.expected(), self._hooks.task_epilog.expected(), self._emptied():
            answer = self._ask("salloc", "--no-shell")
            if not (granted := re.search(r"Granted job allocation (\d+)", answer)):
                raise Failure(answer)
            yield ["srun", "--jobid", granted[1], *self._task_hooks]

    # The measures

    def step(self):
        with self._allocation() as srun:
            return {"step": timed([*srun, "true"], self._env)}

    def run(self):
        with self._emptied():
            return {"run": timed(["srun", "true"], self._env)}

    def wide(self):
        epilog = self._hooks.slow_task_epilog
        srun = ["srun", "--overcommit", "-n", str(self._tasks), "--task-epilog", epilog.path]
        with self._emptied(), epilog.expected(self._tasks):
            return {"wide": timed([*srun, "true"], self._env)}

    def idle(self):
        with self._allocation() as srun:
            earlier = others()
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
            with subprocess.Popen([*srun, "cat"], env=self._env, **pipes):
                self._wait(lambda: _named("cat", others() - earlier), "the task to start")
                return idle_figures({"step": _named("slurmstepd", others() - earlier)}, self._idle_seconds)


def _named(name: str, pids: set[int]) -> set[int]:
    found = set()
    for pid in pids:
        with suppress(OSError):
            if Path(f"/proc/{pid}/comm").read_text().strip() == name:
                found.add(pid)
    return found


def _remove_cgroups() -> None:
    for top in Path("/sys/fs/cgroup").glob("system.slice/*slurmstepd.scope" if V2 else "*/slurm*"):
        for path, _, _ in os.walk(top, topdown=False):
            with suppress(OSError):
                os.rmdir(path)
