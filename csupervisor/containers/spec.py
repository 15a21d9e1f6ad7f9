"""What a door asks for: the site's settings, a job's pod and a step's container."""

from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

from .cri import Runtime


class Mode(IntEnum):
    """Whose namespace a container gets."""

    POD = 0
    CONTAINER = 1
    NODE = 2


class SubidRule(NamedTuple):
    """Each of `id_count` ids from `id` on has `subid_size` subordinate ids, from `subid_start` on."""

    id: int
    id_count: int
    subid_start: int
    subid_size: int


class Subids(NamedTuple):
    managed: bool = False
    uids: tuple[SubidRule, ...] = ()
    gids: tuple[SubidRule, ...] = ()


class Bindfs(NamedTuple):
    program: str
    base: str


class Dns(NamedTuple):
    domain: str
    servers: tuple[str, ...]
    searches: tuple[str, ...]
    options: tuple[str, ...]


class Site(NamedTuple):
    runtime: Runtime
    node: str
    dns: Dns
    subids: Subids
    bindfs: Bindfs | None


class Port(NamedTuple):
    protocol: int  # TCP, UDP, SCTP
    container_port: int
    host_port: int
    host_ip: str


class PodSpec(NamedTuple):
    labels: Mapping[str, str]
    annotations: Mapping[str, str]
    network: int
    pid: int
    ipc: int
    userns: bool
    uid: int  # within the containers
    gid: int
    ports: tuple[Port, ...]
    dns_servers: tuple[str, ...]


class Image(NamedTuple):
    name: str
    pull_policy: str = ""
    username: str = ""
    password: str = ""

    def __repr__(self) -> str:
        return f"Image({self.name!r})"


class ContainerSpec(NamedTuple):
    image: Image
    command: str
    args: tuple[str, ...]
    workdir: str
    env: Mapping[str, str]
    tty: bool
    stdin: bool
    stdin_once: bool
    mounts: Mapping[str, str]  # the path in the container, by the path on the node
    cdi_devices: tuple[str, ...]
