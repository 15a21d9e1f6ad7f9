"""Brings a plan's trouble about, and clears it away afterwards."""

import os
import socket
import subprocess
import threading
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path

from ..hung_mount import HungMount
from ..standins import V2
from ..standins.cgroups import MOUNT as CGROUPS
from . import scripts
from .disk import small_disk
from .plan import CHANGES, CRANED, DISKS, HOARD, HUNG, REMOVED, STALL


def stage(scene):
    """A context that lasts for the scene. It gives what is to be called at the trouble's moment, if anything is."""
    if scene.plan.has(*CHANGES):
        return nullcontext(lambda: _change(scene))
    stages = {HOARD: _limited_unit, STALL: _users_mount}
    stages |= dict.fromkeys(HUNG, _hung_mount) | dict.fromkeys(DISKS, small_disk)
    return stages[scene.plan.trouble.kind](scene) if scene.plan.trouble else nullcontext()


@cache
def has_fuse():
    try:
        with HungMount(scripts.MOUNT):
            return True
    except OSError:
        return False


def _change(scene):
    job, script = scene.job, scene.plan.troubled_script
    path = job.path(script)
    scene.troubled = True
    job.witness.note("changing", script.name)
    if scene.plan.has(REMOVED):
        path.unlink()
    else:
        # A child that the soak is forking must not have the new file open for writing when it is run.
        job.write(script, draft := path.with_name(".draft"), edition=2)
        subprocess.run(["install", draft, new := path.with_name(".new")], check=True)
        new.rename(path)
    job.witness.note("changed", script.name)


@contextmanager
def _hung_mount(scene):
    with HungMount(scripts.MOUNT) as mount:
        mount.hang()
        scene.troubled = True
        yield


@contextmanager
def _users_mount(scene):
    """It answers until the task asks for its device. Only root may open /dev/fuse here."""

    def hand_over():
        with suppress(OSError), listener.accept()[0] as task:
            mount.hang(killable=False)
            try:
                socket.send_fds(task, [b"."], [mount.device])
            finally:
                mount.leave()
            scene.troubled = True

    with HungMount(scripts.MOUNT) as mount, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(scripts.MOUNT_SOCKET)
        os.chmod(scripts.MOUNT_SOCKET, 0o666)
        listener.listen()
        (thread := threading.Thread(target=hand_over, daemon=True)).start()
        try:
            yield
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            thread.join()


@contextmanager
def _limited_unit(scene):
    """As the TasksMax of craned's unit, or of the login from which `run` is called.

    On v2 a job has left craned's unit, so under craned the limit is on the job's own cgroup.
    """
    node, job = scene.node, scene.job
    unit = Path(CGROUPS, "" if V2 else "pids", "soak.service")
    unit.mkdir(exist_ok=True)
    (unit / "pids.max").write_text(str(scripts.UNIT_PIDS))
    body = f'echo $$ >{unit}/cgroup.procs && exec {scene.program} "$@"'
    inside = node.script("in-the-unit", body, header="#!/bin/sh\n")
    if V2 and scene.plan.door == CRANED:
        job.job.pids_max = scripts.UNIT_PIDS
    elif V2:
        job.place = ["--cgroup-root", str(unit)]
    elif scene.plan.door == CRANED:
        node.end_template()  # it is craned's child, and in the unit like any other
        node.craned.program = inside
    else:
        job.program = inside
    try:
        yield
    finally:
        scene.troubled = any(line.detail == "refused" for line in job.witness.lines("hoard"))
        if node.craned.program == inside:
            node.end_template()
        with suppress(OSError):
            unit.rmdir()
