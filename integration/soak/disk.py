"""A small state disk of one scene's own, which fills up or turns read-only."""

import array
import fcntl
import os
import subprocess
from contextlib import contextmanager, suppress

from . import STATE, search
from .plan import FULL

SET_FLAGS, IMMUTABLE = 0x40086602, 0x10


@contextmanager
def small_disk(scene):
    def spoil():
        scene.witness.note("spoiling", "disk")
        scene.troubled = _fill() if scene.plan.has(FULL) else _make_read_only()

    STATE.mkdir(0o700, exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=512k,mode=700", "state", STATE], check=True)
    try:
        yield spoil
        if not (scene.plan.has(FULL) or scene.stuck) and search.owed():
            _recover_on_the_mended_disk(scene)
    finally:
        subprocess.run(["umount", "--lazy", STATE], check=True)


def _fill():
    with suppress(OSError), open(STATE / "ballast", "wb", buffering=0) as ballast:
        while True:
            ballast.write(bytes(1 << 20))
    return True


def _make_read_only():
    """The kernel refuses a remount while a file is open for writing, as a live supervisor's locks are."""
    return _remount("ro") or _set_flags(IMMUTABLE)


def _remount(mode):
    return not subprocess.run(["mount", "-o", f"remount,{mode}", STATE], stderr=subprocess.DEVNULL).returncode


def _set_flags(flags):
    """On all that the disk holds. False if tmpfs has no flags, as before Linux 6.0."""
    for _, _, names, directory in os.fwalk(STATE):
        try:
            fcntl.ioctl(directory, SET_FLAGS, array.array("l", [flags]))
        except OSError:
            return False
        for name in names:
            with suppress(OSError), open(os.open(name, os.O_RDONLY, dir_fd=directory)) as file:
                fcntl.ioctl(file, SET_FLAGS, array.array("l", [flags]))
    return True


def _recover_on_the_mended_disk(scene):
    """What could not be struck out may run again now, so the lines that follow are no evidence."""
    _remount("rw")
    _set_flags(0)
    scene.minutes.adjourn()
    if (done := scene.node.command("recover")).returncode:
        scene.leftovers.append(f"on the mended disk, recover exited {done.returncode}: {done.stderr.strip()}")
    # The file of a drain that could not be struck out stays until the next boot.
    scene.leftovers += [found for found in search.owed() if f"{STATE}/drains/" not in found]
