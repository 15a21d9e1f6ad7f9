"""The login host and the compute nodes: running programs on them, and finding what was left there."""

import json
import os
import pwd
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from ..standins import CSUPERVISOR, PATIENCE, cgroups, processes, until

LOGS = Path("/var/log/cluster")
ROOTS_HOME = "/var/crane"  # Crane's commands keep certificates there, and /root is the machine's own.
NETWORK = "192.0.2"  # On the private loopback device. craned waits for an address outside 127/8.
DEADLINE = 6 * PATIENCE  # for whatever takes the cluster's own time, such as a job
# A program on a node starts in the node's own cgroups.
JOIN = """for file in /sys/fs/cgroup/*/tasks /sys/fs/cgroup/init.scope/cgroup.procs; do
  [ ! -e "$file" ] || echo 0 >"$file"
done; exec "$@" """


class Host:
    """The private node itself, where the controller runs and users log in."""

    name, address = "login1", f"{NETWORK}.100"

    def __init__(self, prefix):
        self.path = f"{prefix}/bin:{prefix}/sbin:/usr/sbin:/usr/bin:/sbin:/bin"
        self.daemons = {}

    def _enter(self):
        return []

    def popen(self, *argv, user="root", env=(), **options):
        home = ROOTS_HOME if user == "root" else pwd.getpwnam(user).pw_dir
        become = ["setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups"]
        env = {"PATH": self.path, "HOME": home, "USER": user, "LANG": "C.UTF-8"} | dict(env)
        argv = [*self._enter(), *become, "env", "-C", home, *map(str, argv)]
        return subprocess.Popen(argv, **{"stdin": subprocess.DEVNULL, "env": env} | options)

    def run(self, *argv, check=True, **options):
        process = self.popen(*argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)
        stdout, stderr = process.communicate(timeout=DEADLINE)
        assert not (check and process.returncode), f"{argv} exited {process.returncode}: {stdout}{stderr}"
        return subprocess.CompletedProcess(argv, process.returncode, stdout, stderr)

    def start(self, *argv, **options):
        """Starts a daemon, which must then live until `stop`."""
        with (LOGS / f"{self.name}.{Path(argv[0]).name}").open("ab") as log:
            self.bystander(*argv, stdout=log, stderr=log, **options)

    def bystander(self, *argv, **options):
        """As `start`, for a caller that keeps the log."""
        self.daemons[Path(argv[0]).name] = process = self.popen(*argv, start_new_session=True, **options)
        return process

    def stop(self, name, number=signal.SIGTERM):
        daemon = self.daemons.pop(name)
        daemon.send_signal(number)
        daemon.wait(DEADLINE)

    def dead_daemons(self):
        ended = {name: daemon.poll() for name, daemon in self.daemons.items()}
        return [f"{name} on {self.name} exited {code}" for name, code in ended.items() if code is not None]


class Node(Host):
    def __init__(self, prefix, number):
        super().__init__(prefix)
        self.name, self.address = f"node{number}", f"{NETWORK}.{number}"

    def boot(self):
        argv = ["unshare", "--mount", "--uts", "--ipc", Path(__file__).with_name("machine.sh"), self.name]
        self.daemons["init"] = init = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert init.stdout.readline() == b"ready\n"
        self.root = Path(f"/proc/{init.pid}/root")

    def _enter(self):
        namespaces = ["--mount", "--uts", "--ipc", "--cgroup"]
        return ["nsenter", f"--target={self.daemons['init'].pid}", *namespaces, "sh", "-c", JOIN, "sh"]

    def _cgroups(self):
        """In every hierarchy, the deepest first."""
        tops = [cgroups.MOUNT / self.name] if cgroups.V2 else cgroups.MOUNT.glob(f"*/{self.name}")
        return [
            Path(path) for top in {top.resolve() for top in tops} for path, *_ in os.walk(top, topdown=False)
        ]

    def thaw(self):
        for path in self._cgroups():
            with suppress(FileNotFoundError), (path / "freezer.state").open("r+") as state:
                state.write("THAWED")

    def remove_cgroups(self):
        def removed():
            for path in self._cgroups():
                with suppress(OSError):  # its last process is still exiting
                    path.rmdir()
            return not self._cgroups()

        until(removed, f"the cgroups of {self.name} to go")

    def pids(self, title):
        """Of this node's processes with that title."""

        def is_here(pid):
            with suppress(OSError):
                return os.path.samefile(f"/proc/{pid}/ns/uts", self.root.with_name("ns") / "uts")

        return sorted(
            pid for pid in processes.pids() if processes.title(pid).startswith(title) and is_here(pid)
        )

    def pids_running(self, program):
        return [pid for pid in self.pids("") if program in processes.title(pid)]

    def worker(self, step):
        return until(lambda: self.pids(f"csupervisor: [{step}] worker"), f"the worker of {step}")[0]

    def front(self, step):
        return until(lambda: self.pids(f"csupervisor: [{step}] /"), f"the front of {step}")[0]

    def history(self):
        """What `csupervisor show` says of each job."""
        return json.loads(self.run(CSUPERVISOR, "show", "--list", "--json", "--limit", 1000).stdout)

    def shown(self, job):
        return json.loads(self.run(CSUPERVISOR, "show", "--json", job.id).stdout)

    def leftovers(self):
        ours = [path for path in self._cgroups() if path.name.startswith(("job_", "worker_", "epilog_"))]
        patterns = ["tmp/crane/*", "run/csupervisor/job_*", "var/crane/craned/scripts/*", "dev/shm/*"]
        patterns += ["var/lib/csupervisor/owed/*", "var/lib/csupervisor/drains/*"]
        files = [path.relative_to(self.root) for pattern in patterns for path in self.root.glob(pattern)]
        return [f"cgroup {path}" for path in ours] + [f"file /{path} on {self.name}" for path in files]

    def logs(self):
        return sorted(self.root.glob("var/crane/supervisor/*.log"))

    def logged(self):
        """All that the node's supervisors have logged."""
        return "".join(path.read_text(errors="replace") for path in self.logs())
