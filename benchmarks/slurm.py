"""A one-node Slurm cluster inside the private node."""

import os
import re
import shutil
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from integration.standins import PATIENCE, V2, until

from .hooks import Failure, Hook, Hooks
from .processes import ENVIRONMENT, settle

PROGRAMS = ("munged", "slurmctld", "slurmd", "srun", "salloc", "scancel", "sinfo", "squeue")
SLICE = Path("/sys/fs/cgroup/system.slice")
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
DebugFlags=NO_CONF_HASH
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
    def __init__(self, hooks: Hooks, directory: Path) -> None:
        self._hooks = hooks
        self._home = directory / "slurm"
        self.env = ENVIRONMENT | {"SLURM_CONF": str(self._home / "slurm.conf")}
        self._conf = ""
        self._daemons = {}

    @contextmanager
    def cluster(self):
        home = self._home
        for directory in (home, home / "state", home / "spool"):
            directory.mkdir()
        (home / "munge.key").touch(0o600)
        (home / "munge.key").write_bytes(os.urandom(128))
        node = self._ask("slurmd", "-C").splitlines()[0]
        self._conf = SLURM_CONF.format(home=home, node=node)
        (home / "slurm.conf").write_text(self._conf)
        (home / "cgroup.conf").write_text(CGROUP_CONF)
        files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed")]
        with ExitStack() as stack:
            # Slurm resolves with AI_ADDRCONFIG, for which 127.0.0.1 does not count as having IPv4.
            self._ask("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
            stack.callback(self._ask, "ip", "address", "del", "127.0.0.2/8", "dev", "lo")
            stack.callback(_remove_cgroups)
            if V2:  # slurmd takes systemd's layout for granted
                SLICE.mkdir()
                (SLICE / "cgroup.subtree_control").write_text("+cpu +cpuset +memory")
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
        with (self._home / f"{argv[0]}.log").open("ab") as log:
            process = subprocess.Popen(argv, env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self._daemons[argv[0]] = process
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
        return subprocess.run(argv, env=self.env, text=True, timeout=PATIENCE, **streams).stdout.strip()

    def _wait(self, condition, what: str) -> None:
        def holds():
            for name, process in self._daemons.items():
                if process.poll() is not None:
                    raise Failure(f"{name} exited with {process.returncode}\n{self._last_words(name)}")
            return condition()

        try:
            until(holds, what)
        except (TimeoutError, subprocess.TimeoutExpired) as error:
            raise Failure("\n".join([str(error), *map(self._last_words, self._daemons)])) from error

    def _last_words(self, daemon: str) -> str:
        return "\n".join((self._home / f"{daemon}.log").read_text().splitlines()[-5:])

    @contextmanager
    def configured(self, tasks: int = 1, **hooks: Hook):
        """For one job, in which these hooks must run once per task and no other at all.

        They go in slurm.conf: a script given as `srun --task-epilog` costs Slurm a second per task.
        """
        lines = "".join(f"{key}={hook.path}\n" for key, hook in hooks.items())
        (self._home / "slurm.conf").write_text(self._conf + lines)
        # `scontrol reconfigure` would return before slurmd has heard of it.
        self._daemons["slurmd"].send_signal(signal.SIGHUP)
        settle()
        with ExitStack() as stack:
            for hook in vars(self._hooks).values():
                stack.enter_context(hook.expected(tasks if hook in hooks.values() else 0))
            stack.callback(self._empty_the_queue)
            yield

    def _empty_the_queue(self) -> None:
        """Slurm releases a job after srun has gone, and would queue the next one meanwhile."""
        self._ask("scancel", "--quiet", "--partition=all")
        self._wait(lambda: not self._ask("squeue", "-h"), "Slurm's queue to empty")

    @contextmanager
    def allocation(self):
        """Yields the command for a step in it, with both task hooks."""
        with self.configured(TaskProlog=self._hooks.task_prolog, TaskEpilog=self._hooks.task_epilog):
            answer = self._ask("salloc", "--no-shell")
            if not (granted := re.search(r"Granted job allocation (\d+)", answer)):
                raise Failure(answer)
            settle()
            yield ["srun", "--jobid", granted[1]]


def _remove_cgroups() -> None:
    for top in Path("/sys/fs/cgroup").glob(SLICE.name if V2 else "*/slurm*"):
        for path, _, _ in os.walk(top, topdown=False):
            with suppress(OSError):
                os.rmdir(path)
