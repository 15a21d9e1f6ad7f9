"""One private cluster: starting it, using it, checking what it leaves, and wiping it."""

import itertools
import json
import os
import shutil
import signal
import socket
import warnings
from contextlib import suppress
from operator import itemgetter
from pathlib import Path

from ..standins import HOME, processes, until
from ..standins.probes import SCRATCH, Probes
from .jobs import UNDER_WAY, Interactive, Job, accounted, poll
from .machines import LOGS, Host, Node
from .services import DOMAIN, start_vault
from .site import ETC

VAR = Path("/var/crane")
MEMORY = ("--mem", "200M")


class Cluster:
    """Only one may be open at a time, since the daemons' paths and ports are fixed."""

    def __init__(self, prefix, site, controller_files=None):
        """`controller_files` is a copy of cranectld's directory from an earlier cluster, to go on from."""
        self.site, self._controller_files = site, controller_files
        self.login, self.nodes = Host(prefix), [Node(prefix, number + 1) for number in range(site.nodes)]
        self.seen = Probes()
        self.resumed = set()  # Nodes that were drained, and are no longer.
        self.disputed = set()  # Jobs whose supervisor was killed, so that cacct may know them otherwise.
        self._names = (f"interactive{number}" for number in itertools.count())
        self._earlier = processes.pids()

    def __getitem__(self, name):
        return next(node for node in self.nodes if node.name == name)

    # Starting and stopping

    def start(self):
        self.seen.install()
        self.site.write(self.nodes)
        hosts = [f"{m.address} {m.name} {m.name}.{DOMAIN}" for m in (self.login, *self.nodes)]
        Path("/etc/hosts").write_text("\n".join([*hosts, "127.0.0.1 localhost\n"]))
        socket.sethostname(self.login.name)
        (VAR / "cfored").mkdir()
        if self._controller_files:
            shutil.copytree(self._controller_files, VAR / "cranectld")
        if self.site.tls:
            start_vault(self.login)
        self.start_cranectld()
        self.login.start("cfored")
        for node in self.nodes:
            node.boot()
            if self.site.runtime:
                self.site.runtime.open(node)
            node.start("craned", env=self.site.env)
        self.wait_for_nodes()
        until((VAR / "cfored/cfored.sock").exists, "cfored")
        return self

    def start_cranectld(self):
        self.login.start("cranectld")
        self._wait_for(lambda: self.login.run("cinfo", check=False).returncode == 0, "cranectld")

    def restart_craned(self, node):
        node.stop("craned")
        self._wait_for(lambda: self.states()[node.name].down, f"{node.name} to be down")
        self.start_craned_again(node)

    def start_craned_again(self, node):
        node.start("craned", env=self.site.env)
        poll(lambda: node.dead_daemons() or not self.states()[node.name].down, f"{node.name} to be up")
        if node.dead_daemons():
            # craned has a race of its own as it collects running steps' answers. A second crash fails the test.
            warnings.warn(f"{node.dead_daemons()} as it started", stacklevel=2)
            node.start("craned", env=self.site.env)
        self.wait_for_nodes()

    def wait_for_nodes(self):
        self._wait_for(lambda: not any(state.down for state in self.states().values()), "every craned")

    def _wait_for(self, condition, what):
        poll(lambda: self._dead_daemons() or condition(), what)
        assert self._dead_daemons() == []

    def _dead_daemons(self):
        return [line for machine in (self.login, *self.nodes) for line in machine.dead_daemons()]

    def destroy(self):
        def none_left():
            # The pid namespace is private, so whatever is new in it descends from what this object started.
            for pid in (pids := processes.pids() - self._earlier):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            for node in self.nodes:
                node.thaw()
            return not pids

        until(none_left, "the cluster's processes to die")
        for machine in (self.login, *self.nodes):
            for daemon in machine.daemons.values():
                daemon.communicate()
        for node in self.nodes:
            node.remove_cgroups()

    # What users and administrators do

    def cbatch(self, body, *options, **popen):
        script = Path(HOME, "job.sh")
        script.write_text(f"#!/bin/bash\n{body}\n")
        done = self.login.run("cbatch", "--json", *MEMORY, *options, script, user="alice", **popen)
        reply = json.loads(done.stdout)
        return Job(self.login, reply.get("job_id") or reply["job_id_list"][0])

    def crun(self, *arguments, **popen):
        return self._interactive("crun", *arguments, **popen)

    def calloc(self, *options):
        return self._interactive("calloc", *options, terminal=True)

    def _interactive(self, command, *arguments, **popen):
        argv = [command, "--job-name", name := next(self._names), "--quiet", *MEMORY, *arguments]
        return Interactive(self.login, name, argv, **popen)

    def cattach(self, step):
        return Interactive(self.login, None, ["cattach", "--quiet", step])

    def ccon(self, *arguments):
        done = self.login.run("ccon", "--json", *MEMORY, "run", "--detach", *arguments, user="alice")
        return Job(self.login, json.loads(done.stdout)["data"]["Payload"]["JobId"])

    def script(self, name, body):
        """Writes a program for jobs, and returns its path."""
        (path := Path(HOME, name)).write_text(f"#!/bin/bash\n{body}\n")
        path.chmod(0o755)
        return path

    def states(self):
        """What cinfo says of each node."""
        found = {}
        for partition in json.loads(self.login.run("cinfo", "--json", "--list-reasons").stdout)["partitions"]:
            for group in partition["craned_lists"]:
                found |= dict.fromkeys(_expand(group["craned_list_regex"]), NodeState(group))
        return found

    def drains(self):
        """The reason of each drained node."""
        return {name: state.reason for name, state in self.states().items() if state.drained}

    def resume(self, name):
        self.resumed.add(name)
        self.login.run("ccontrol", "update", f"nodeName={name}", "state=resume", "reason=mended")

    # What is checked after each test

    def settle(self):
        """Waits for every job to end, and the nodes to clear up. Returns what is left or wrong."""
        self._wait_for(
            lambda: all(job["status"] not in UNDER_WAY for job in accounted(self.login)), "every job"
        )
        with suppress(TimeoutError):
            until(lambda: not self._leftovers(), every=0.1)
        return self._dead_daemons() + self._leftovers() + (self._disagreements() if self.site.is_ours else [])

    def _leftovers(self):
        daemons = {daemon.pid for machine in (self.login, *self.nodes) for daemon in machine.daemons.values()}
        templates = {pid for node in self.nodes for pid in node.pids("csupervisor: template")[:1]}
        strangers = processes.pids() - self._earlier - daemons - templates
        found = [f"process {pid}: {processes.describe(pid)}" for pid in sorted(strangers)]
        return found + [line for node in self.nodes for line in node.leftovers()]

    def _disagreements(self):
        found, drains, jobs = [], self.drains(), accounted(self.login)
        for node in self.nodes:
            history = node.history()
            latest = {
                shown["job_id"]: shown["status"] for shown in sorted(history, key=itemgetter("started"))
            }
            for job in jobs:
                here, shown = node.name in _expand(job["craned_list"]), latest.get(job["job_id"])
                if here and job["job_id"] not in self.disputed and shown not in (job["status"], "Unknown"):
                    found.append(
                        f"job {job['job_id']} is {job['status']} in cacct, and {shown} on {node.name}"
                    )
            drained = any(shown["drained"] for shown in history) and node.name not in self.resumed
            if drained != (node.name in drains):
                found.append(f"cinfo has the drains {drains}, but on {node.name} show says drained={drained}")
        return found

    def print_logs(self):
        logs = sorted(path for path in LOGS.iterdir() if path.suffix != ".mongod" and path.stat().st_size)
        logs += [path for node in self.nodes if "init" in node.daemons for path in node.logs()]
        for path in logs + sorted(Path(HOME).glob("Crane-*.out")):
            print(f"--- {path}\n{path.read_text(errors='replace')[-8000:]}")


class NodeState:
    def __init__(self, group):
        self.down = group["resource_state"] == "CRANE_DOWN"
        self.drained = group["control_state"] == "CRANE_DRAIN"
        self.reason = group["reason"]


def _expand(names):
    """Of a list of these clusters' nodes, such as `node[1-3]` or `node[1,3]`."""
    ranges = [part.partition("-") for part in names.replace("node", "").strip("[]").split(",") if part]
    return [f"node{number}" for low, _, high in ranges for number in range(int(low), int(high or low) + 1)]


def wipe():
    """Removes the files of the last cluster."""
    for directory in (ETC, VAR, SCRATCH, Path(HOME)):
        directory.mkdir(exist_ok=True)
        for path in directory.iterdir():
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    SCRATCH.chmod(0o777)
    for log in LOGS.glob("*"):
        log.write_bytes(b"")
