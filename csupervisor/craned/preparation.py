"""What a step under craned needs before it can be executed: its kind of task, its streams and its script."""

import os
from collections.abc import Callable
from contextlib import AsyncExitStack

from ..engine.context import Context
from ..engine.kinds import TaskKind
from ..engine.owed import File, owe
from ..engine.streams import Stdio, Streams, input_file, output_file
from ..mpi.kind import Mpi
from ..mpi.unasked import Unasked
from ..procs.launch import write_all
from ..rules.errors import Problem
from ..rules.outcome import Code, Result, failure
from ..rules.patterns import expand
from ..rules.settings import Settings
from ..rules.spec import StepSpec
from . import containers, files
from .crun import Crun
from .wire.frame import BATCH_OUTPUT, Frame, Io, StepKind
from .wire.relay import CranedRelay

NO_FALLBACK = failure(Code.MPI, "--mpi pmix is left to CSUPERVISOR_FALLBACK, which could not be run")


class Preparation:
    def __init__(
        self,
        frame: Frame,
        settings: Settings,
        crun: Crun | None,
        drain_if_sick: Callable[[str, Exception], None],
    ) -> None:
        self._frame, self._settings, self._crun, self._drain_if_sick = frame, settings, crun, drain_if_sick
        self.relay: CranedRelay | None = None  # for an MPI step

    async def prepare(
        self, stack: AsyncExitStack, context: Context, refusal: Result | None
    ) -> tuple[StepSpec, Streams, TaskKind]:
        """Returns what is to be run. After a fault that is a refusal, with streams on which to tell of it."""
        frame, spec, env, kind = self._frame, self._frame.spec, self._frame.spec.env, TaskKind()
        if frame.kind is StepKind.CONTAINER:
            streams, container = await containers.attach(stack, frame, context)
            if isinstance(container, TaskKind):
                return spec._replace(refusal=refusal), streams, container
            return spec._replace(refusal=refusal or container), streams, kind
        # MPI is its business on every node, or no one's.
        if frame.layout and not (os.environ.get("CSUPERVISOR_FALLBACK") and self._settings == Settings()):
            self.relay = CranedRelay(context.reaper, frame)
            kind = Mpi(frame.mpi, frame.layout, self.relay)
        elif frame.mpi:
            refusal = refusal or NO_FALLBACK
        elif frame.kind is StepKind.CRUN:
            kind = Unasked(os.fsdecode(frame.script[:4096]).split(), frame.io.total_tasks)
        try:
            streams = self._streams(spec, frame.io)
        except Problem as problem:
            streams = self._streams(spec, frame.io._replace(input="", output="", error="", append=True))
            refusal = refusal or failure(Code.PREPARATION, str(problem))
        try:
            if spec.argv and not refusal:
                await stack.enter_async_context(owe(context, self._write_script()))
            if self._crun and frame.io.x11 and not refusal:
                env = {**env, **await self._crun.set_up_x11(stack, context, spec, frame.io.x11)}
        except Problem as problem:
            refusal = failure(Code.PREPARATION, str(problem))
        return spec._replace(refusal=refusal, env=env), streams, kind

    def _streams(self, spec: StepSpec, io: Io) -> Streams:
        def stdio(task_id: int) -> Stdio:
            stdout = output_file(expand(io.output or BATCH_OUTPUT, spec, task_id), append=io.append)
            stderr = output_file(expand(io.error, spec, task_id), append=io.append) if io.error else stdout
            return input_file(expand(io.input, spec, task_id)) if io.input else None, stdout, stderr

        if self._crun:
            return self._crun.streams(spec, io)
        return Streams({task_id: stdio(task_id) for task_id in spec.tasks if spec.argv})

    def _write_script(self) -> File:
        user, path = self._frame.spec.job.user, self._frame.script_path
        try:
            files.own_directory(os.path.dirname(path))
            with open(files.create(path, 0o700), "wb", buffering=0) as script:
                write_all(script.fileno(), self._frame.script)
                os.fchown(script.fileno(), user.uid, user.gid)
        except (OSError, ValueError) as error:
            files.remove(path)
            self._drain_if_sick(reason := f"cannot write the script {path}: {error}", error)
            raise Problem(reason) from error
        return File.just_made(path, touchable=True)
