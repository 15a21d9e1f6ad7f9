"""A site's files: config.yaml for each machine, and its hook scripts."""

import os
import stat
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from ..containers import Containerd
from ..standins import CSUPERVISOR, PROBE
from .machines import Host
from .services import DATABASE, TLS, VAULT

ETC = Path("/etc/crane")
COMPANIONS, RUN_IN_JOB = MODES = ("companions", "RunInJob")
CORES = 2  # No more than any machine has, or craned could not limit a job.
GPUS = Path("/run/cluster-gpus")
GPU_NUMBERS = [(1, 7), (1, 8)]  # those of /dev/full and /dev/random, which the tests' jobs do not need


@dataclass
class Site:
    supervisor: str
    nodes: int = 1
    mode: str = COMPANIONS
    prolog: str | None = None  # These two are the bodies of prolog.d/50 and epilog.d/50; see `probed`.
    epilog: str | None = None
    scripts: dict = field(default_factory=dict)  # More bodies, by their paths under /etc/crane.
    hooks: dict = field(default_factory=dict)  # Further bodies by the name of their key, such as TaskProlog.
    settings: dict = field(default_factory=dict)  # Other keys of JobLifecycleHook.
    node: dict = field(default_factory=dict)  # More keys of each node's entry.
    config: dict = field(default_factory=dict)  # More top-level keys.
    env: dict = field(default_factory=dict)  # More variables for each craned.
    tls: bool = False
    runtime: Containerd | None = None  # for a cluster of one node

    @property
    def is_ours(self):
        return self.supervisor == CSUPERVISOR

    def write(self, machines):
        for hook, body in (("Prolog", self.prolog), ("Epilog", self.epilog)):
            (ETC / f"{hook.lower()}.d").mkdir()
            if body is not None:
                probed(f"{hook.lower()}.d/50", hook, body)
        for path, body in self.scripts.items():
            probed(path, path, body)
        (ETC / "database.yaml").write_text(yaml.dump(DATABASE | ({"Vault": VAULT} if self.tls else {})))
        config = self._config()
        (ETC / "config.yaml").write_text(yaml.dump(config))
        for machine in machines:
            (ETC / f"{machine.name}.yaml").write_text(yaml.dump(config | {"CranedListen": machine.address}))

    def _config(self):
        names = f"node[1-{self.nodes}]" if self.nodes > 1 else "node1"
        config = {
            "ClusterName": "test",
            "ControlMachine": "login1",
            "DbConfigPath": f"{ETC}/database.yaml",
            "CraneBaseDir": "/var/crane/",
            "CraneCtldListenAddr": Host.address,
            "CraneCtldListenPort": "10011",
            "CraneCtldForInternalListenPort": "10013",
            "CraneCtldForeground": True,
            "CraneCtldDebugLevel": "debug",
            "CranedForeground": True,
            "CranedDebugLevel": "debug",
            "CranedCforedSockPath": "cfored/cfored.sock",  # One cfored serves all, since its port is fixed.
            "Craned": {"ThreadPoolSize": 64},  # With the default of 2, craned can crash in a burst.
            "Nodes": [{"name": names, "cpu": CORES, "memory": "2G"} | self.node],
            "Partitions": [{"name": "CPU", "nodes": names, "priority": 1}],
            "DefaultPartition": "CPU",
            "Supervisor": {"Path": self.supervisor, "LogDir": "supervisor", "DebugLevel": "debug"},
            "JobLifecycleHook": self._lifecycle(),
        }
        return config | ({"TLS": TLS} if self.tls else {}) | self.config

    def _lifecycle(self):
        keys = {hook: probed(hook, hook, body) for hook, body in self.hooks.items()}
        for hook in ("Prolog", "Epilog"):
            if self.mode == COMPANIONS and self.is_ours:
                keys[hook] = f"{CSUPERVISOR}-{hook.lower()}"
            elif any((directory := ETC / f"{hook.lower()}.d").iterdir()):
                keys[hook] = f"{directory}/*"
        return keys | ({"PrologFlags": "RunInJob"} if self.mode == RUN_IN_JOB else {}) | self.settings


def probed(path, name, body):
    """Writes a bash script that is `seen` as NAME@HOST, and then runs `body`, which may begin with #CHOOK lines."""
    rules = [line for line in body.splitlines() if line.startswith("#CHOOK")]
    rest = [line for line in body.splitlines() if line not in rules]
    (script := ETC / path).write_text(
        "\n".join(["#!/bin/bash", *rules, f"{PROBE} {name}@$HOSTNAME", *rest, "exit\n"])
    )
    script.chmod(0o755)
    return str(script)


def gpus(count):
    """Makes device files, and returns the keys of a node that has them."""
    GPUS.mkdir(exist_ok=True)
    paths = [GPUS / f"nvidia{number}" for number in range(count)]
    for path, device in zip(paths, GPU_NUMBERS, strict=False):
        path.unlink(missing_ok=True)
        os.mknod(path, stat.S_IFCHR, os.makedev(*device))
        path.chmod(0o666)
    gres = {"name": "gpu", "type": "a100", "EnvInjector": "nvidia", "DeviceFileList": list(map(str, paths))}
    return {"gres": [gres]}
