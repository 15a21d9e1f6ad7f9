"""Showing a directory to a user namespace through bindfs, where the runtime has no id-mapped mounts.

bindfs runs as the user and in the step's cgroup, so it reaches what they can and ends with the step. Its own
mount lasts only until it has been bound like any other source.
"""

import os
from contextlib import suppress
from functools import partial

from ..procs.launch import Launch
from ..procs.mounts import acting_as, detach
from ..procs.reaper import Reaper
from ..rules.spec import User
from . import mounts
from .children import in_child, run


async def bind(
    reaper: Reaper, program: str, launch: Launch, source: str, stage: str, target: str, owner: tuple[int, int]
) -> None:
    """Show `source` at `target`, with every file as `owner`'s. `stage` is a directory that does not exist yet."""
    user, doing = launch.user, f"mount {source} with bindfs"
    assert user
    await in_child(reaper, doing, partial(_make_stage, user, stage))
    options = ["-o", "allow_other", f"--force-user={owner[0]}", f"--force-group={owner[1]}"]
    options += ["--chown-ignore", "--chgrp-ignore"]
    await run(reaper, doing, [program, *options, source, f"{stage}/mount"], launch)
    await in_child(reaper, doing, partial(_move, user, stage, target))


def _make_stage(user: User, stage: str) -> None:
    """Only the user may enter it, since the mount within must let in every uid."""
    os.makedirs(stage, 0o700)
    os.mkdir(f"{stage}/mount")
    for path in (f"{stage}/mount", stage):
        os.chown(path, user.uid, user.gid)


def _move(user: User, stage: str, target: str) -> None:
    with acting_as(user):
        fd = os.open(f"{stage}/mount", os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
    mounts.bind(fd, target)
    remove_stage(stage)


def remove_stage(stage: str) -> None:
    """Remove as much of a stage as exists. What the user has put there stays."""
    for undo, path in ((detach, f"{stage}/mount"), (os.rmdir, f"{stage}/mount"), (os.rmdir, stage)):
        with suppress(OSError):
            undo(path)
