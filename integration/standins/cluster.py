"""Several nodes, each with the port of craned through which a step's supervisors introduce themselves.

Each node is a private node of its own within this one, with its own stand-ins, on a bridge that only they share.
`Cluster` drives them over socket pairs; run as a program, this file is one of them.
"""

import os
import socket
import subprocess
import sys
import traceback
from contextlib import ExitStack, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

import grpc

from . import cgroups
from .job import MIB, resources
from .messages import Server, pb, unary
from .node import CONFIG, Node
from .waiting import PATIENCE, until

ROOT = Path(__file__).parents[2]
BRIDGE = "cluster"
# A private node starts from the machine's files, and on v2 from a cgroup that it may divide.
NEST = """
umount --lazy /etc /home /tmp /var /run
cd "$PWD"  # the repository may lie under one of those
if [ -n "$PRIVATE_NODE_DELEGATED" ]; then echo $$ >"/sys/fs/cgroup/$0/cgroup.procs"; fi
exec "$@"
"""


def address(name):
    return f"10.77.0.{name.removeprefix('node')}"


def _run(command, **options):
    env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
    subprocess.run(["sh", "-ec", command], check=True, env=env, **options)


class Remote:
    """Has the methods of `Member`."""

    def __init__(self, name, names):
        self.name = name
        self._calls, their_calls = Pipe()
        if cgroups.V2:
            (cgroups.MOUNT / name).mkdir()
        with their_calls, open("/proc/self/ns/net") as network:
            fds = [their_calls.fileno(), network.fileno()]
            member = [sys.executable, "-m", __name__, *map(str, fds), name, *names]
            self._process = subprocess.Popen(
                ["unshare", "--mount", "sh", "-ec", NEST, name, "integration/private-node.sh", *member],
                cwd=ROOT,
                env=os.environ | {"PRIVATE_NODE_DELEGATED": "1" * cgroups.V2, "PRIVATE_NODE_SHARE": ""},
                stdin=subprocess.DEVNULL,
                pass_fds=fds,
            )

    def __getattr__(self, method):
        def call(*arguments, **options):
            self._calls.send((method, arguments, options))
            error, value = self._calls.recv()
            if error:
                raise RuntimeError(f"on {self.name}: {error}")
            return value

        return call

    def close(self):
        self._calls.close()
        self._process.wait(PATIENCE)
        if cgroups.V2:
            for path in cgroups.subtree("", self.name):
                path.rmdir()


class Cluster:
    def __init__(self, count):
        self.names = [f"node{number}" for number in range(1, count + 1)]

    def __enter__(self):
        with ExitStack() as stack:
            _run(f"ip link add name {BRIDGE} up type bridge")
            stack.callback(_run, f"ip link delete {BRIDGE}")
            self.nodes = [Remote(name, self.names) for name in self.names]
            for node in self.nodes:
                stack.callback(node.close)
            for node in self.nodes:
                node.plug_in()
                _run(f"ip link set dev {node.name} master {BRIDGE} up")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()


class Member:
    """One node, with one job of one step at a time."""

    def __init__(self, network, name, names):
        self._network, self._name, self._names = network, name, names
        self._stack, self._step, self._strangers = ExitStack(), None, []
        self._config = ""
        socket.sethostname(name)
        hosts = Path("/etc/hosts")
        kept = [line for line in hosts.read_text().splitlines() if "node1" not in line]
        hosts.write_text("\n".join([*kept, *(f"{address(name)} {name}" for name in names), ""]))
        _run("mount -t tmpfs tmpfs /dev/shm")
        self._port, self._cards, self._refusals = Server(), {}, 0

    def plug_in(self):
        _run(
            f"ip link add name eth0 type veth peer name {self._name} netns /proc/self/fd/{self._network}\n"
            f"ip address add {address(self._name)}/24 dev eth0; ip link set eth0 up",
            pass_fds=[self._network],
        )
        methods = {"ReceivePmixPort": unary(self._deliver, pb.PmixDelivery)}
        self._port._listen(f"{address(self._name)}:10010", "Craned", methods)

    def install(self, path, program):
        Path(path).write_bytes(program)
        Path(path).chmod(0o755)

    def hang(self, path):
        """Whoever opens it waits for ever, as for a file server that is down."""
        os.mkfifo(path, 0o644)

    def rename_hosts(self, config):
        """For the next job, node1 resolves only as host1, and so on; and config.yaml has that text too."""
        hosts, self._config = Path("/etc/hosts"), config
        self._stack.callback(hosts.write_text, before := hosts.read_text())
        hosts.write_text(before.replace(" node", " host"))

    def _deliver(self, call, context):
        """craned leaves its own node out, and refuses what is for a step that it does not have."""
        if self._refusals:
            self._refusals -= 1
            context.abort(grpc.StatusCode.UNAVAILABLE, "restarting")
        cards = {entry.craned_id: entry.port for entry in call.pmix_ports if entry.craned_id != self._name}
        self._cards |= cards
        if (step := self._step) and step.name == f"{call.job_id}.{call.step_id}" and not step.exited_at:
            ports = [{"craned_id": name, "port": card} for name, card in cards.items()]
            with suppress(grpc.RpcError, ValueError):
                return step.call("ReceivePmixPort", pb.PmixPorts(pmix_ports=ports), pb.Ok)
        return pb.Ok(ok=False)

    def refuse(self, count):
        """So many calls to craned's port fail. Returns how many were still to."""
        left, self._refusals = self._refusals, count
        return left

    def cards(self):
        """What has come to craned's port, by sender."""
        return self._cards

    def start(self, job_id, command, node_of, env):
        """Up to Starting. `node_of` has each task's index in the node list."""
        self._node = node = Node(keep_template=True)
        self._stack.enter_context(node)
        CONFIG.write_text(CONFIG.read_text() + self._config)
        self._job = job = node.job(job_id, res=resources(memory=1024 * MIB), init={"craned_id": self._name})
        frame = job.start().crun(
            command,
            tasks=[task for task, index in enumerate(node_of) if self._names[index] == self._name],
            meta={} if "CRANE_MPI_TYPE" in env else {"mpi": "pmix"},
            nodelist=self._names,
            task_node_list=node_of,
        )
        frame.step_spec.env.update(env)
        self._step, self._crun = job.start_step(frame), node.crun(frame)

    def step(self, method, *arguments, **options):
        """Calls a method of the step's `Supervisor`."""
        return getattr(self._step, method)(*arguments, **options)

    def wait_for_output(self, text):
        tasks = self._step.frame.step_spec.task_res_map
        until(lambda: all(text in self._crun.stdout.get(task, b"") for task in tasks), repr(text))

    def knock(self, host, port, data):
        """Connects as no supervisor, sends `data` and stays."""
        self._strangers.append(socket.create_connection((host, port), PATIENCE))
        self._strangers[-1].sendall(data)

    def answers(self):
        return [stranger.recv(100) for stranger in self._strangers]

    def finish(self):
        """Ends the job. Returns what craned and crun were told, and what is left on the node."""
        step, crun = self._step, self._crun
        result = None if step.killed else step.finish()
        self._job.end()
        if step.killed:
            self._node.cfored.violations.clear()
        return {
            "result": result,
            "reason": step.reports[-1].reason,
            "stdout": {task: output.decode() for task, output in crun.stdout.items()},
            "stderr": crun.stderr.decode(),
            "exits": {task: code for task, (code, _) in crun.exits.items()},
            "left": self._node.leftovers() + os.listdir("/dev/shm"),
        }

    def wipe(self):
        """Returns the step's log."""
        log = self._step.log.read_text(errors="replace") if self._step and self._step.log.exists() else ""
        self._step, self._config, self._cards = None, "", {}
        while self._strangers:
            self._strangers.pop().close()
        self._stack.close()
        _run("find /dev/shm -mindepth 1 -delete")  # this node's own
        return log


def _main(calls, network, name, *names):
    calls, member = Connection(int(calls)), Member(int(network), name, names)
    with suppress(EOFError):
        while True:
            method, arguments, options = calls.recv()
            try:
                calls.send((None, getattr(member, method)(*arguments, **options)))
            except Exception:
                calls.send((traceback.format_exc(), None))


if __name__ == "__main__":
    _main(*sys.argv[1:])
