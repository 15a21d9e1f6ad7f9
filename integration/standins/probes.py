"""Lines for hooks and tasks that let a test watch them and hold them still."""

import fcntl
import os
from dataclasses import dataclass
from pathlib import Path

from . import cgroups
from .waiting import until

SCRATCH = Path("/var/tmp/standins")  # which a private /tmp does not hide
PROBE = "/etc/crane/probe"
PROBE_SOURCE = f"""#!/bin/bash
fds=(/proc/$PPID/fd/*)
[ /dev/stdin -ef /dev/null ] && stdin=null || stdin=other
printf '%s\\0' "$PPID" "$PWD" "${{fds[*]##*/}}" $stdin >{SCRATCH}/probe.$$
/bin/cat /proc/self/{{status,cgroup,oom_score_adj}} {SCRATCH}/nul /proc/$PPID/environ >>{SCRATCH}/probe.$$
echo "$1 $$" >>{SCRATCH}/probes
"""


@dataclass
class Sighting:
    """The state of a script at the line `/etc/crane/probe NAME`, which must not be its last."""

    name: str
    pid: int
    cwd: str
    fds: set[int]  # less the one that bash reads the script from
    stdin_is_null: bool
    status: dict[str, str]  # /proc/PID/status, of a child: bash changes its own signals
    membership: str
    oom_score_adj: int
    env: dict[str, str]  # as executed, less what an outer bash adds

    def cgroup(self, controller="memory"):
        return cgroups.parse_membership(self.membership, controller)

    def numbers(self, key):
        return set(map(int, self.status[key].split()))


class Probes:
    def install(self):
        Path(PROBE).write_text(PROBE_SOURCE)
        Path(PROBE).chmod(0o755)
        (SCRATCH / "nul").write_bytes(b"\0")
        (SCRATCH / "probes").touch()
        (SCRATCH / "probes").chmod(0o666)

    def _log(self):
        return [line.split() for line in (SCRATCH / "probes").read_text().splitlines()]

    @property
    def names(self):
        """In the order seen."""
        return [name for name, _ in self._log()]

    def all(self, name):
        return [_read(name, pid) for seen, pid in self._log() if seen == name]

    def __getitem__(self, name):
        """Waits for the first sighting of that name."""
        return until(lambda: self.all(name), f"probe {name}")[0]


def _read(name, probe_pid):
    pid, cwd, fds, stdin, text, *env = os.fsdecode((SCRATCH / f"probe.{probe_pid}").read_bytes()).split("\0")
    *lines, oom_score_adj = text.splitlines()
    variables = dict(entry.split("=", 1) for entry in env if entry)
    return Sighting(
        name=name,
        pid=int(pid),
        cwd=cwd,
        fds=set(map(int, fds.split())) - {255},
        stdin_is_null=stdin == "null",
        status={k: v.strip() for k, _, v in (line.partition(":") for line in lines) if not k.isdigit()},
        membership="\n".join(line for line in lines if line[0].isdigit()),
        oom_score_adj=int(oom_score_adj),
        env={key: value for key, value in variables.items() if key not in ("PWD", "SHLVL", "_")},
    )


class Gate:
    """Formats as a shell command that waits, without polling, until `open` is called."""

    def __init__(self, name):
        self.path = SCRATCH / f"gate.{name}"
        self._lock = self.path.open("w")
        self.path.chmod(0o666)
        fcntl.flock(self._lock, fcntl.LOCK_EX)

    def __str__(self):
        return f"{{ echo $$ >>{self.path}; /usr/bin/flock -s {self.path} /bin/true; }}"

    @property
    def arrivals(self):
        """The pid of each shell that has come this far."""
        return list(map(int, self.path.read_text().split()))

    def reached(self, count=1):
        """Waits for so many arrivals, and returns the pid of the last."""
        until(lambda: len(self.arrivals) >= count, f"{count} at {self.path.name}")
        return self.arrivals[count - 1]

    def open(self):
        self._lock.close()
