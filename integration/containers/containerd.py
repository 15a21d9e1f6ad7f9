"""containerd, as fetch.sh unpacked it, with all of its files in one directory under /run."""

import json
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from grpc_tools import protoc

from ..standins import HOME, PATIENCE, until
from . import image

UNPACKED = Path(sys.prefix, "containerd")
STABLE = UNPACKED / "stable"
PLUGINS = STABLE / "usr/lib/cni"
PORTMAP = """#!/bin/sh
[ "$CNI_COMMAND" = DEL ] && rm {home}/refuse 2>/dev/null && exit 1
exec {plugins}/portmap
"""
CONFIG = """
version = 2
root = "{home}/root"
state = "{home}/state"
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.nri.v1.nri"]
[grpc]
address = "{home}/containerd.sock"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{image}"
restrict_oom_score_adj = true  # or no pod starts where root lacks CAP_SYS_RESOURCE
disable_apparmor = true
disable_hugetlb_controller = true
stream_server_address = "127.0.0.1"
enable_cdi = true
cdi_spec_dirs = ["{home}/cdi"]
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "{plugins}"
conf_dir = "{home}/cni"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]
SystemdCgroup = {systemd}
"""


def _compile():
    with tempfile.NamedTemporaryFile() as output:
        if protoc.main(["protoc", f"-I{Path(__file__).parent}", f"-o{output.name}", "containers.proto"]):
            raise RuntimeError("cannot compile containers.proto")
        (source,) = descriptor_pb2.FileDescriptorSet.FromString(output.read()).file
    file = descriptor_pool.DescriptorPool().AddSerializedFile(source.SerializeToString())
    return SimpleNamespace(
        **{n: message_factory.GetMessageClass(d) for n, d in file.message_types_by_name.items()}
    )


pb = _compile()


def installed(release="stable"):
    return STABLE.is_dir() and (UNPACKED / release).is_dir() and shutil.which("busybox") is not None


def log_of(step, stream=None):
    """The lines that `ccon logs` would show."""
    path = Path(step.frame.step_spec.cwd, f"{step.frame.job_id}.out", f"{step.frame.step_id}.node1.log")
    records = [line.split(" ", 3) for line in path.read_text().splitlines()] if path.exists() else []
    assert all(len(record) == 4 and record[1] in ("stdout", "stderr") for record in records), records
    return [text for _, source, _, text in records if stream in (None, source)]


class Containerd:
    def __init__(self, release="stable", *, systemd=False):
        self.home = Path(tempfile.mkdtemp(prefix="containerd-", dir="/run"))
        self.socket = self.home / "containerd.sock"
        self.process = None
        self._systemd, own = systemd, UNPACKED / release
        self._path = f"{own}/usr/bin:{own}/conda/bin:{STABLE}/usr/sbin:/usr/sbin:/usr/bin:/sbin:/bin"
        self._env = {"PATH": f"{self.home}/bin:{self._path}"}

    def __enter__(self):
        return self.open()

    def open(self, node=None):
        self.home.chmod(0o711)  # root of a user namespace has to reach its own files
        for directory in ("bin", "cni", "cdi"):
            (self.home / directory).mkdir(parents=True)
        for name in ("loopback", "bridge", "host-local"):
            (self.home / "bin" / name).symlink_to(PLUGINS / name)
        (portmap := self.home / "bin/portmap").write_text(PORTMAP.format(home=self.home, plugins=PLUGINS))
        portmap.chmod(0o755)
        settings = {
            "image": image.BOX,
            "plugins": self.home / "bin",
            "systemd": json.dumps(self._systemd),
        }
        (self.home / "config.toml").write_text(CONFIG.format(home=self.home, **settings))
        addresses = {"type": "host-local", "subnet": "10.88.0.0/16", "dataDir": f"{self.home}/addresses"}
        bridge = {"type": "bridge", "bridge": "pods", "isGateway": True, "ipam": addresses}
        ports = {"type": "portmap", "capabilities": {"portMappings": True}}
        network = {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge, ports]}
        (self.home / "cni/pods.conflist").write_text(json.dumps(network))
        self.start(node)
        self.load(image.archive())
        return self

    def __exit__(self, *_):
        self.reset()
        self.stop()
        shutil.rmtree(self.home, ignore_errors=True)

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    def version(self, program="containerd"):
        words = subprocess.check_output([program, "--version"], env=self._env, text=True).split()
        return tuple(map(int, words[2].lstrip("v").split(".")[:2]))

    def start(self, node=None):
        """An open `node` must be told, and ends it on closing."""
        argv = ["containerd", "--config", self.home / "config.toml"]
        with (self.home / "log").open("a") as log:
            settings = {"env": self._env, "stdout": log, "stderr": log}
            if node:
                self.process = node.bystander(*argv, **settings)
            else:
                self.process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, **settings)
        until(self._answers, "containerd to answer")

    def stop(self):
        if self.running:
            self.process.kill()
            self.process.wait()

    def reset(self):
        """Makes it run, with no pod, whatever a test did to it."""
        if not self.running:
            self.start()
        for pod in self.pods():
            for method in ("StopPodSandbox", "RemovePodSandbox"):
                self._call(method, pb.Id(id=pod.id), pb.Id)

    @contextmanager
    def before_runc(self, command, script):
        """Runs a shell script whenever runc is about to get that command."""
        lines = ["#!/bin/bash", f"PATH={self._path}", f'[[ " $* " != *" {command} "* ]] || {script}']
        (runc := self.home / "bin/runc").write_text("\n".join([*lines, 'exec runc "$@"']))
        runc.chmod(0o755)
        try:
            yield
        finally:
            runc.unlink()

    @contextmanager
    def refusing_a_stop(self):
        """Of a pod with a network of its own, once."""
        (once := self.home / "refuse").touch()
        yield
        assert not once.exists()

    def load(self, archive):
        argv = ["ctr", "--address", self.socket, "--namespace", "k8s.io", "images", "import", "-"]
        subprocess.run(argv, env=self._env, input=archive, stdout=subprocess.DEVNULL, check=True)

    def _call(self, method, request, reply):
        with grpc.insecure_channel(
            f"unix://{self.socket}", [("grpc.use_local_subchannel_pool", 1)]
        ) as channel:
            call = channel.unary_unary(f"/runtime.v1.RuntimeService/{method}")
            return reply.FromString(call(request.SerializeToString(), timeout=PATIENCE))

    def _answers(self):
        assert self.running, (self.home / "log").read_text()
        try:
            return self.pods() is not None
        except grpc.RpcError:
            return False

    def pods(self):
        return list(self._call("ListPodSandbox", pb.Id(), pb.Pods).items)

    def containers(self):
        return list(self._call("ListContainers", pb.Id(), pb.Containers).items)

    def leftovers(self):
        """Once every job has ended: its pods, containers and mounts."""
        found = [f"pod {pod.metadata.name}" for pod in self.pods()]
        found += [f"container {container.id}" for container in self.containers()]
        points = (line.split()[4] for line in Path("/proc/self/mountinfo").read_text().splitlines())
        ours = ("/run/csupervisor/", "/var/crane/", f"{self.home}/")
        found += [f"mount {point}" for point in points if point.startswith(ours)]
        for directory in ("/run/csupervisor/containers", "/var/lib/csupervisor/containers"):
            found += [f"file {path}" for path in Path(directory).glob("*")]
        return found

    # Frames

    def _extend(self, frame, config, **step):
        endpoint = f"unix://{self.socket}"
        if config is not None:
            config = {"runtime_endpoint": endpoint, "image_endpoint": endpoint} | dict(config)
        frame.MergeFromString(pb.Init(container_config=config, step_spec=step).SerializeToString())
        return frame

    def pod(self, job, config=(), **meta):
        """The frame of an extern step. By default the pod is on the node's network, and runs as the job's user."""
        job.pod = {"namespace": {"network": "NODE"}, "run_as_user": job.uid, "run_as_group": job.uid} | meta
        job.container_config = config
        return self._extend(job.daemon(type="Container"), config, pod_meta=job.pod)

    def start_pod(self, job, config=(), **meta):
        return job.start(self.pod(job, config, **meta))

    def container(self, job, script, spec=(), **meta):
        """The frame of a step that runs a shell script. `spec` holds fields of the stand-ins' pb.Step."""
        frame = job.batch("", **{"type": "Container", "env": {}, "cwd": HOME} | dict(spec))
        for name in ("batch_meta", "io_meta", "sh_script"):
            frame.step_spec.ClearField(name)
        meta = {"image": {"image": image.BOX}, "command": "/bin/sh", "args": ["-c", script]} | meta
        return self._extend(frame, job.container_config, pod_meta=job.pod, container_meta=meta)
