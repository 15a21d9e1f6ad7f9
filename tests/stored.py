"""State directories that earlier releases really wrote, which are kept with placeholders."""

import shutil
from pathlib import Path

BOOTS = {"same-boot": Path("/proc/sys/kernel/random/boot_id").read_text().strip(), "rebooted": "0" * 8}


def install(source, state, values):
    shutil.copytree(source, state)
    for path in [state, *state.rglob("*")]:
        path.chmod(0o700 if path.is_dir() else 0o600)
        for placeholder, value in values.items() if path.is_file() else ():
            path.write_bytes(path.read_bytes().replace(placeholder.encode(), str(value).encode()))


def figures(metrics):
    """Each sample of `csupervisor metrics`, by its name and labels."""
    samples = (line.rsplit(" ", 1) for line in metrics.splitlines() if not line.startswith("#"))
    return {name.removeprefix("csupervisor_"): float(value) for name, value in samples}
