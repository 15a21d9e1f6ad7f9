"""A job's devices, as hooks are told of them."""

import re
from collections.abc import Iterable, Mapping, Sequence

GPU = "gpu"

Devices = Mapping[str, Sequence[str]]  # the first file of each device, by the name of its gres


def natural_order(paths: Iterable[str]) -> list[str]:
    """nvidia2 comes before nvidia10."""
    return sorted(set(paths), key=lambda path: (re.sub("[0-9]+", lambda run: run[0].zfill(20), path), path))


def device_files(devices: Devices) -> str:
    return ",".join(natural_order(path for paths in devices.values() for path in paths))


def gpu_numbers(devices: Devices) -> str:
    """Returns the numbers that end the GPUs' names. They are not the indexes of CUDA or nvidia-smi."""
    endings = (re.search("[0-9]+$", path) for path in devices.get(GPU, ()))
    return ",".join(natural_order(ending[0].lstrip("0") or "0" for ending in endings if ending))
