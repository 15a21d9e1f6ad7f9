"""The hardware and the versions that a report names."""

import os
import platform
import re
import subprocess
from pathlib import Path

from integration.standins import V2

VERSIONS = """
import importlib.metadata as metadata, platform
found = {package.name.lower(): package.version for package in metadata.distributions()}
names = ("csupervisor", "grpclib", "protobuf", "python-prctl", "pip")
print(f"Python {platform.python_version()}", *(f"{name} {found.get(name, 'absent')}" for name in names), sep=", ")
"""


def describe(python: str) -> dict[str, str]:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    cpus = f"{len(os.sched_getaffinity(0))} CPUs ({model[1] if model else platform.machine()})"
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / (1 << 30)
    system = platform.freedesktop_os_release()["PRETTY_NAME"]
    return {
        "Hardware": f"{cpus}, {memory:.1f} GiB; load average {os.getloadavg()[0]:.2f} at the start",
        "System": f"{system}, Linux {platform.release()}, cgroup {'v2' if V2 else 'v1'}",
        "Ours": versions(python),
    }


def versions(python: str | Path) -> str:
    return subprocess.check_output([python, "-I", "-c", VERSIONS], text=True).strip()


def file_system(path: Path) -> str:
    argv = ["findmnt", "--noheadings", "--first-only", "--output", "FSTYPE,SOURCE", "--target", path]
    return " on ".join(subprocess.check_output(argv, text=True).split())
