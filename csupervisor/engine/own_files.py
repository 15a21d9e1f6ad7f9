"""Keeping a job's private directories from hiding, or taking with them, the files that a step names."""

import asyncio
import os
from contextlib import suppress
from typing import Any

from ..procs import namespaces, passage
from ..procs.launch import File, Launch
from ..procs.mounts import acting_as
from ..procs.namespaces import Hidden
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
    planned = [streams.planned(task_id) for task_id in spec.tasks]
    inputs = {stdin.path for stdin, _, _ in planned if isinstance(stdin, File)}
    outputs = {file.path for stdio in planned for file in stdio[1:] if isinstance(file, File)}

    def work() -> bytes:
        return os.fsencode(
            "\0".join(_let_through(dirs, spec, inputs, set() if spec.from_inside else outputs))
        )

    try:
        answer = await call(context.reaper, work, Launch(inherited=context.inherited), SECONDS, cancel)
    except NoAnswer as error:
        refusal = failure(Code.PREPARATION, f"cannot enter the job's private directories: {error}")
        return None if cancel.done() else refusal, b""
    lost = list(filter(None, os.fsdecode(answer).split("\0")))
    for _, _, stderr in planned:
        if isinstance(stderr, File) and stderr.path in lost:  # a line about it would be lost too
            return failure(Code.PREPARATION, f"the output file {stderr.path} {FATE}"), b""
    named = (f"the work directory {path}" if path == spec.cwd else path for path in lost[:MOST_NOTICES])
    return None, b"".join(message(f"{what} {FATE}") for what in named)


def _let_through(dirs: PrivateDirs, spec: StepSpec, inputs: set[str], outputs: set[str]) -> list[str]:
    """Run in a child. Returns those of the work directory and the outputs that will go with the job.

    A step that was submitted from inside the job means what it sees there, so it is told of nothing.
    """
    user = spec.job.user
    # Any other hook is left alone: it may be on a mount that hangs, and has a timeout of its own for that.
    beneath = tuple(f"{directory}/" for directory in dirs.paths)
    programs = [script.path for script in (*spec.prologs, *spec.epilogs) if script.path.startswith(beneath)]
    programs += [os.path.join(spec.cwd, word) for word in spec.argv[:1] if "/" in word]
    with acting_as(user):
        paths = {spec.cwd, *programs, *spec.needs, *inputs, *outputs}
        ways = {path: passage.names_on_the_way(dirs, path) for path in paths}
        real = {path: os.path.realpath(path) for path in (spec.cwd, *outputs, *dirs.paths)}
    try:
        hidden = namespaces.join(dirs)
    except ProcessLookupError as error:
        raise Problem(f"its namespaces are gone: {error.strerror}") from error
    names = {name for way in ways.values() for name in way}
    for name in () if spec.from_inside else names:
        passage.forget_if_replaced(hidden, name)
    for path in outputs:
        for name in ways[path][-1:]:
            is_the_file = real[path] == os.path.join(real[name.directory], name.name)
            _make_on_node(hidden, user, name, is_file=is_the_file)
    for name in names:
        passage.let_through(hidden, user, name)
    written = [] if spec.from_inside else [spec.cwd, *sorted(outputs)]
    private = {real[directory] for directory in dirs.paths}
    return [
        path
        for path in written
        if real[path] in private or any(passage.is_the_jobs_own(hidden, n) for n in ways[path])
    ]


def _make_on_node(hidden: Hidden, user: User, name: passage.Name, *, is_file: bool) -> None:
    """Make an output file, or the directory above it that a task prolog might otherwise make in the job's."""
    if passage.is_the_jobs_own(hidden, name):
        return
    with acting_as(user), suppress(FileExistsError):
        if is_file:
            os.mknod(name.name, 0o644, dir_fd=hidden.covered[name.directory])
        else:
            os.mkdir(name.name, dir_fd=hidden.covered[name.directory])
