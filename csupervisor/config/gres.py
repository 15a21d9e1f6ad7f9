"""A node's GPUs and other devices, from the `Nodes` section."""

import re
from collections.abc import Iterator
from itertools import islice, product
from math import prod
from typing import NamedTuple

from ..rules.errors import Problem
from .document import Document, Value

MAX_NAMES = 100_000  # in the whole section, for hosts; in one entry, for devices
VISIBLE_VARIABLES = {
    "nvidia": ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"),
    "hip": ("HIP_VISIBLE_DEVICES",),
    "ascend": ("ASCEND_RT_VISIBLE_DEVICES", "ASCEND_VISIBLE_DEVICES"),
}


class Device(NamedTuple):
    gres: str  # its name, such as `gpu`
    type: str
    files: tuple[str, ...]
    variables: tuple[str, ...]  # in which craned counts a job's devices

    @property
    def path(self) -> str:
        """The file by which the cluster knows it."""
        return self.files[0]


def entry_of(document: Document, host: str) -> Value | None:
    """Returns the entry that names this host, by its full name or its short one."""
    ours, room = {host, host.partition(".")[0]}, MAX_NAMES
    for entry in document.root.child("Nodes").items:
        names = expand(document, entry.child("name"), room)
        names += expand(document, entry.child("NodeHostname"), room)
        room -= len(names)
        if ours.intersection(names):
            return entry
    return None


def devices(document: Document, host: str) -> list[Device]:
    entry = entry_of(document, host)
    return list(islice(_devices_of(document, entry), MAX_NAMES)) if entry else []


def _devices_of(document: Document, entry: Value) -> Iterator[Device]:
    for gres in entry.child("gres").items:
        name, kind = gres.get("name"), gres.get("type")
        variables = VISIBLE_VARIABLES.get(gres.get("EnvInjector"), ())
        for path in expand(document, gres.child("DeviceFileRegex"), MAX_NAMES):
            yield Device(name, kind, (path,), variables)
        for item in gres.child("DeviceFileList").items:  # each is one device
            if files := expand(document, item, MAX_NAMES):
                yield Device(name, kind, tuple(files), variables)


def expand(document: Document, node: Value, room: int) -> list[str]:
    """Returns the names in a list such as `cn[01-03,07],login`."""
    text, names = node.text.replace(" ", ""), list[str]()
    place = f"{document.path}:{node.line}: '{node.text[:60]}'"
    span = r"[0-9]{1,9}(?:-[0-9]{1,9})?"
    if re.search(r"[\[\]\0]", re.sub(rf"\[{span}(?:,{span})*\]", "", text)):
        raise Problem(f"{place} is not a list such as cn[01-03,07]")
    for item in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", text):
        parts = re.split(r"[\[\]]", item)
        spans = [_spans(part) for part in parts[1::2]]
        if len(names) + prod(sum(len(numbers) for numbers, _ in group) for group in spans) > room:
            raise Problem(f"{place} takes Nodes past the limit of {MAX_NAMES} names")
        choices = [[part] for part in parts]
        choices[1::2] = [[f"{n:0{width}}" for numbers, width in group for n in numbers] for group in spans]
        names += map("".join, product(*choices))
    return names


def _spans(text: str) -> list[tuple[range, int]]:
    ends = (span.split("-") for span in text.split(","))
    return [(range(int(span[0]), max(map(int, span)) + 1), len(span[0])) for span in ends]
