"""Calling a container runtime."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.message import DecodeError
from grpclib.const import Cardinality, Status
from grpclib.encoding.proto import ProtoCodec
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError

from ..procs.channel import Channel
from ..rules.errors import Problem

POD_READY = 0
CONTAINER_EXITED = 2
SYSTEMD_DRIVER = 0
SERVICES = {
    "Runtime": "runtime.v1.RuntimeService",
    "Image": "runtime.v1.ImageService",
    "Snapshots": "containerd.services.snapshots.v1.Snapshots",  # CRI has no way to a container's files
    "Containers": "containerd.services.containers.v1.Containers",  # nor to its resource limits
}
METHODS = {  # service, request, reply
    "Version": ("Runtime", "Empty", "Version"),
    "Status": ("Runtime", "Status", "Info"),
    "RuntimeConfig": ("Runtime", "Empty", "RuntimeConfig"),
    "RunPodSandbox": ("Runtime", "RunPod", "Id"),
    "PodSandboxStatus": ("Runtime", "Id", "PodStatus"),
    "ListPodSandbox": ("Runtime", "ListPods", "Listed"),
    "StopPodSandbox": ("Runtime", "Id", "Empty"),
    "RemovePodSandbox": ("Runtime", "Id", "Empty"),
    "CreateContainer": ("Runtime", "CreateContainer", "Id"),
    "StartContainer": ("Runtime", "Id", "Empty"),
    "ContainerStatus": ("Runtime", "Id", "ContainerStatus"),
    "ListContainers": ("Runtime", "ListContainers", "Listed"),
    "RemoveContainer": ("Runtime", "Id", "Empty"),
    "ImageStatus": ("Image", "Image", "Image"),
    "PullImage": ("Image", "Pull", "Id"),
    "Mounts": ("Snapshots", "Snapshot", "Mounts"),
    "Get": ("Containers", "Id", "Record"),
    "Update": ("Containers", "Record", "Empty"),
}

_FILES = descriptor_pb2.FileDescriptorSet.FromString(Path(__file__).with_name("cri.desc").read_bytes())
_MESSAGES = message_factory.GetMessages(_FILES.file)


def message(name: str) -> Any:
    return _MESSAGES[f"cri.{name}"]


class CriError(Problem):
    """`status` is None if the runtime gave no answer, so that it may have acted all the same."""

    def __init__(self, text: str, status: Status | None = None) -> None:
        super().__init__(text)
        self.status, self.not_found = status, status is Status.NOT_FOUND


class Runtime(NamedTuple):
    endpoint: str
    image_endpoint: str
    timeout: float  # for a call, except a pull, which only the step's time limit bounds

    async def call(self, method: str, /, **fields: object) -> Any:
        """Each call has a connection of its own, so a restart of the runtime spoils no later one."""
        service, request, reply = METHODS[method]
        endpoint = (service == "Image" and self.image_endpoint) or self.endpoint
        channel = Channel(path=endpoint.removeprefix("unix://"), codec=ProtoCodec())
        try:
            async with channel.request(
                f"/{SERVICES[service]}/{method}",
                Cardinality.UNARY_UNARY,
                message(request),
                message(reply),
                timeout=None if method == "PullImage" else self.timeout,
                metadata={"containerd-namespace": "k8s.io"},  # where it keeps all of CRI's
            ) as stream:
                await stream.send_message(message(request)(**fields), end=True)
                return await stream.recv_message() or message(reply)()
        except GRPCError as error:
            raise CriError(f"the container runtime refused {method}: {error.message}", error.status) from None
        except TimeoutError:
            raise CriError(f"the container runtime did not answer {method} in {self.timeout:g} s") from None
        except (OSError, StreamTerminatedError, ProtocolError, DecodeError) as error:
            raise CriError(f"cannot reach the container runtime at {endpoint}: {error}") from None
        finally:
            channel.close()

    async def require_containerd(self) -> None:
        """CRI alone cannot hold a container to its step's cgroup and limits, or keep its log where ccon looks."""
        found = await self.call("Version")
        if found.runtime_name != "containerd":
            raise Problem(
                f"the container runtime is {found.runtime_name} {found.runtime_version}, and csupervisor needs"
                " containerd; the site can name containerd's socket in RuntimeEndpoint and ImageEndpoint,"
                " or set CSUPERVISOR_FALLBACK to leave containers to CraneSched's own supervisor"
            )

    async def uses_systemd(self) -> bool:
        """Returns whether its cgroup driver is systemd. Before 2.0, containerd says so only in its configuration."""
        try:
            return bool((await self.call("RuntimeConfig")).linux.cgroup_driver == SYSTEMD_DRIVER)
        except CriError as error:
            if error.status is not Status.UNIMPLEMENTED:
                raise
        config = verbose((await self.call("Status", verbose=True)).info, "config").get("containerd", {})
        default = config.get("runtimes", {}).get(config.get("defaultRuntimeName"), {})
        return bool((default.get("options") or {}).get("SystemdCgroup"))


def verbose(info: Mapping[str, str], key: str) -> Any:
    """Returns one of the JSON documents that come with a verbose status."""
    try:
        return json.loads(info.get(key, "{}"))
    except ValueError as error:
        raise CriError(f"the container runtime's '{key}' is not JSON: {error}") from None
