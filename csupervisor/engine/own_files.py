"""Keeping a job's private directories from hiding, or taking with them, the files that a step names."""

import asyncio
import os
from collections.abc import Collection
from functools import partial
from typing import Any

from ..procs import namespaces
from ..procs.launch import File, Launch
from ..procs.offload import NoAnswer, call
from ..rules.errors import Problem
from ..rules.outcome import Code, Result, failure
from ..rules.settings import PrivateDirs
from ..rules.spec import StepSpec, User
from ..rules.text import message
from .context import Context
from .private import SECONDS
from .streams import Streams

MOST_NOTICES = 5
FATE = "is private to this job; what is written there is deleted when the job ends"


async def let_files_through(
    context: Context, spec: StepSpec, streams: Streams, cancel: asyncio.Future[Any]
) -> tuple[Result | None, bytes]:
    """Returns why the step cannot run, if so, and lines for its user about what will go with the job."""
    if not (dirs := spec.job.user.confinement.private):
        return None, b""
    files = {one for task_id in spec.tasks for one in streams.planned(task_id) if isinstance(one, File)}
    outputs = set() if spec.from_inside else {file.path for file in files if file.flags & os.O_CREAT}
    programs = [script.path for script in (*spec.prologs, *spec.epilogs)]
    programs += [os.path.join(spec.cwd, word) for word in spec.argv[:1] if "/" in word]
    needed = [spec.cwd, *programs, *spec.needs, *(file.path for file in files)]
    work = partial(_let_through, dirs, spec.job.user, needed, outputs)
    try:
        answer = await call(context.reaper, work, Launch(inherited=context.inherited), SECONDS, cancel)
    except NoAnswer as error:
        refusal = failure(Code.PREPARATION, f"cannot enter the job's private directories: {error}")
        return None if cancel.done() else refusal, b""
    lost = list(filter(None, os.fsdecode(answer).split("\0")))
    if os.path.normpath(spec.cwd) in dirs.paths and not spec.from_inside:
        lost.insert(0, f"the work directory {spec.cwd}")
    return None, b"".join(message(f"{path} {FATE}") for path in lost[:MOST_NOTICES])


def _let_through(dirs: PrivateDirs, user: User, needed: Collection[str], outputs: set[str]) -> bytes:
    """Run in a child. Returns those of the `outputs` that will go with the job.

    One that is directly in a private directory is made on the node.
    """
    entries = namespaces.entries_on_the_way(dirs, user, needed)
    files = set(map(os.path.realpath, outputs))
    made = {(place, name) for place, name in entries if os.path.join(os.path.realpath(place), name) in files}
    try:
        covered, lost = namespaces.join(dirs), set[str]()
    except ProcessLookupError as error:
        raise Problem(f"its namespaces are gone: {error.strerror}") from error
    for entry, paths in entries.items():
        if not namespaces.let_through(covered, user, *entry, create=entry in made):
            lost |= paths & outputs
    return os.fsencode("\0".join(sorted(lost)))
