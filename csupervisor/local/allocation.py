"""`alloc`: a job that is held while a command runs outside it, and that runs the steps which it asks for.

Steps run here and not in the `run` that asks, so that a killed `run` loses nothing and one that belongs to
the job's user needs no privilege. See `client` for the other end.
"""

import asyncio
import errno
import json
import os
import shlex
import socket
import time
from contextlib import suppress

from ..config.hooks import Flag
from ..engine.console import Console
from ..engine.owed import RunningHook
from ..engine.step import time_limit_reached
from ..procs.ending import end, send
from ..procs.launch import Launch
from ..procs.lineage import Lineage
from ..procs.linux import peer
from ..procs.waiting import first, owned_tasks, race, readable
from ..rules.environment import job_env, outside_job, submitters_own
from ..rules.errors import Problem
from ..rules.events import Activity
from ..rules.lifecycle import Event, Phase
from ..rules.outcome import EXIT_FAILURE, NotStarted, Result, Status, natural
from ..store import schema
from . import plan
from .job import LocalJob
from .request import ALLOCATION_VARIABLE, JOB_OPTIONS, Request
from .steps import Cancellation, LocalStep

MAX_REQUEST_BYTES = 64 << 20
FDS_PER_STEP, OTHER_FDS = 12, 32  # for its connection, its streams and its hooks; and for the job


class Allocation:
    def __init__(self, job: LocalJob, request: Request, stop: Cancellation) -> None:
        self._job, self._request, self._stop = job, request, stop
        self._loop = asyncio.get_running_loop()
        self._steps: set[asyncio.Task[None]] = set()

    async def hold(self) -> Result:
        job, stop = self._job.job, self._stop
        job.tell(Event.ALLOCATE)
        await job.until(lambda: job.phase not in (Phase.ALLOCATING, Phase.CANCELLING))
        if Flag.CONTAIN in self._job.config.flags:
            await job.admit()
        if job.failure or stop.ending.done():
            return job.failure or stop.judge(None)
        name = f"csupervisor-{self._job.spec.id}-{os.urandom(8).hex()}"
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as listener:
            listener.bind(f"\0{name}")  # abstract, so no file can be left behind
            listener.listen(socket.SOMAXCONN)
            async with owned_tasks() as tasks:
                accepting = tasks.create_task(self._accept(listener, tasks))
                try:
                    return await self._run_command(name)
                finally:
                    accepting.cancel()
                    stop.cancel("the allocation ended", with_kill_wait=False)
                    await self._steps_end()

    def _steps_end(self) -> asyncio.Future[list[BaseException | None]]:
        return asyncio.gather(*self._steps, return_exceptions=True)

    async def _run_command(self, name: str) -> Result:
        job, request, stop, context = self._job, self._request, self._stop, self._job.context
        caller, user = plan.Caller(os.getpid()), job.spec.user
        job.began = time.monotonic()
        if request.time:
            time_is_up = time_limit_reached(caller.stop_signal, request.time).after(
                job.config.settings.kill_wait
            )
            self._loop.call_later(request.time, stop.end, time_is_up)
        env = submitters_own(job.spec, request.env) | outside_job(job_env(job.spec))
        launch = Launch(
            argv=request.argv,
            env=env | {ALLOCATION_VARIABLE: name},
            user=user,
            cwd=job.spec.work_dir,
            streams=caller.streams,
            mark=context.reaper.marks.new(in_job=False),
            inherited=request.inherited,
            session=caller.session(user),
            search=True,
        )
        activity = Activity(None, shlex.join(request.argv), user.name)
        lineage = Lineage(context.outside, launch)
        context.observer.began(activity)
        with RunningHook.noted(context, launch.mark):
            child = lineage.child = context.reaper.spawn(launch)
            stop.pass_on = lambda number: send(child.live, number)
            await first(child.ended, stop.ending)
            context.reaper.reap()  # if we were stopped, it may have finished meanwhile
            if stop.ending.done() and not (child.ended.done() and stop.ending.result().is_time_limit):
                ending = stop.ending.result()
                context.observer.notice(f"job {job.spec.id}: {ending}")
                # The callers of the steps are among its processes, and wait for their last lines.
                steps = self._steps_end()
                await end(lineage.pids, ending.signal, ending.grace, hurry=stop.hurry, before_kill=steps)
                result = stop.judge(None)
            else:
                result = natural(outcome := child.ended.result())
                activity.outcome = outcome
                if isinstance(outcome, NotStarted):
                    context.observer.notice(str(outcome))
        activity.end(result.reason or "ok", failed=result.status is not Status.Completed)
        context.observer.ended(activity)
        return result

    async def _accept(self, listener: socket.socket, tasks: asyncio.TaskGroup) -> None:
        """Serve as many steps at once as there are descriptors for. The rest wait for their turn."""
        most = max(1, (self._job.context.reaper.fd_limit - OTHER_FDS) // FDS_PER_STEP)
        while True:
            while len(self._steps) >= most:
                await first(*self._steps)
            try:
                connection, _ = await self._loop.sock_accept(listener)
            except OSError:  # wide steps have taken the descriptors
                await asyncio.sleep(0.1)
                continue
            if peer(connection)[1] in (0, os.geteuid(), self._job.spec.user.uid):
                self._steps.add(task := tasks.create_task(self._serve(connection)))
                task.add_done_callback(self._steps.discard)
            else:
                connection.close()

    async def _serve(self, connection: socket.socket) -> None:
        pid, fds = peer(connection)[0], list[int]()
        await readable(connection.fileno(), self._stop.ending)
        with suppress(OSError):  # the caller has gone, or the job has ended
            fds = socket.recv_fds(connection, 1, 3)[1]
        reader, writer = await asyncio.open_unix_connection(sock=connection, limit=MAX_REQUEST_BYTES)

        def reply(**fields: object) -> None:
            if not writer.is_closing():
                writer.write(json.dumps(fields).encode() + b"\n")

        def say(data: bytes) -> None:
            reply(stderr=os.fsdecode(data))

        status = EXIT_FAILURE
        try:
            line = await race(reader.readline(), self._stop.ending)
            if line is None or self._stop.ending.done():
                raise Problem(f"job {self._job.spec.id} has ended")
            request = self._check(schema.load(Request, json.loads(line)))
            if len(fds) != 3:
                raise Problem(f"the allocation cannot take this step's streams: {os.strerror(errno.EMFILE)}")
            stdin, stdout, stderr = fds
            console = Console(say, verbose=request.verbose, terminal=os.isatty(stderr))
            status = await self._play(request, plan.Caller(pid, (stdin, stdout, stderr)), console, reader)
        except Exception as error:  # whatever it was, the job's other steps go on
            expected = isinstance(error, Problem | ValueError | OSError)
            Console(say).notice(str(error) if expected else f"internal error: {error!r}")
        finally:
            for fd in fds:
                os.close(fd)
            reply(exit=status)
            writer.close()

    def _check(self, request: Request) -> Request:
        job = self._job
        held = self._request._replace(
            config=job.config.path, user=job.spec.user.name, job_id=job.spec.id, state_dir=job.state.path,
            account=job.spec.env["CRANE_JOB_ACCOUNT"], partition=job.spec.env["CRANE_JOB_PARTITION"],
            qos=job.spec.env["CRANE_JOB_QOS"],
        )  # fmt: skip
        job.gpus.check(request.gres)
        for option in JOB_OPTIONS:
            asked, own = getattr(request, option), getattr(held, option)
            if asked not in (None, "") and os.path.normpath(str(asked)) != os.path.normpath(str(own)):
                flag = "--" + option.replace("_", "-")
                advice = "give it to alloc, not to a step"
                given = flag if asked is True else f"{flag} {asked}"
                raise Problem(f"{given} differs from job {job.spec.id}'s; {advice}")
        return plan.within(request, self._request)

    async def _play(
        self, request: Request, caller: plan.Caller, console: Console, reader: asyncio.StreamReader
    ) -> int:
        stop = Cancellation(caller.stop_signal, self._job.config.settings.kill_wait)

        async def listen() -> None:
            with suppress(OSError):
                while number := await reader.read(1):
                    if not self._stop.ending.done():  # or it is the echo of our own signal to the command
                        stop.on_signal(number[0])
            stop.cancel("its caller is gone")

        async def follow_job() -> None:
            await first(self._stop.ending)
            stop.end(self._stop.ending.result())
            await first(self._stop.hurry)
            stop.hasten()

        async with owned_tasks() as tasks:
            tasks.create_task(listen())
            tasks.create_task(follow_job())
            result = await LocalStep(self._job, request, caller, console, stop).play(self._request)
        if result is self._job.job.failure:  # its details went to alloc's own stderr
            console.notice(f"job {self._job.spec.id} has failed; this step was not started")
        return result.exit_status
