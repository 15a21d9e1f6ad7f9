"""The supervisor of a job's extern (daemon) step: it turns craned's calls into the job's events, and back.

craned kills the front about 2 s after `ShutdownSupervisor`, and then empties the job's cgroup. So the front
is let go in time whatever the job is doing, and the worker sees the Epilog through from outside.
"""

import asyncio
import os
import socket
import time
from contextlib import ExitStack, suppress
from typing import Any

from cgroup import CgroupError

from ...engine.context import Context
from ...engine.job import Job
from ...engine.owed import File
from ...engine.scripts import HookList
from ...engine.watch import Sight
from ...procs.waiting import first, resolve
from ...rules.directives import changed
from ...rules.errors import Problem
from ...rules.hooks import NODE_HOOKS, Hook
from ...rules.lifecycle import WORDS, Event, Phase
from ...rules.outcome import SUCCESS, Code, Result, Status, failure
from ...rules.report import Asked
from ...rules.settings import Settings
from ...rules.spec import JOB_SOCKET, PRIMARY, Provision, User
from ...store.ledger import Ledger, Unannounced
from ...store.records import Recorder
from .. import admission, files, sockets, unreported
from ..orders import Order, orders_in, refusal_in, warnings_in
from ..peers import Peers, end_orphaned_steps, pass_on, warn_steps
from ..recover import remove_leftovers
from ..setup import Worker, look_user_up
from ..supervisor import ErrCode, Handshake, Reply, Supervisor, env_reply
from ..wire.settings import requeue_seconds
from . import logins
from .companions import Companions
from .door import ExternDoor
from .site import Site, read_site

# Each counts from ShutdownSupervisor, so that on a busy node the delays do not add up.
PROLOG_GRACE_SECONDS, EPILOG_INSIDE_SECONDS, SWEEP_SECONDS = 0.3, 1.0, 1.4
DRAIN_SECONDS = 0.4
IDLE_SECONDS = 600  # gRPC closes a connection that is merely idle only after longer than this


class ExternSupervisor(Supervisor):
    def __init__(self, handshake: Handshake, worker: Worker) -> None:
        super().__init__(handshake, worker)
        self._shutdown: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._presence, self._shut_down_at = handshake.presence, 0.0
        self._job: Job | None = None  # these two once the config and the user are known
        self._door: ExternDoor | None = None
        self._failure: Result | None = None  # of the Prolog
        self._orders: list[Order] = []
        self._refused_elsewhere: Result | None = None
        self._companions, self._site = Companions(worker, self.frame.spec.job.id), Site()

    def sight(self) -> Sight:
        seen = super().sight()._replace(state=WORDS[Phase.NEW])
        if not (self._job and self._door):
            return seen
        ended = sum(self._door.steps_cpu_seconds.values())
        return self._job.sight()._replace(cgroup=seen.cgroup, front=seen.front, ended_cpu_seconds=ended)

    @property
    def status(self) -> Status:
        """It is Running once `_announce` has found the job in a phase that calls for that."""
        return Status.Running if self.reporter.last else Status.Configuring

    async def work(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            life = tasks.create_task(self._live())
            await first(self._shutdown, self.lost)
            if not self.lost.done():
                await self._clear_the_cgroup(life)
            if self._job:
                self._job.start_outside()
            await self.report(self._failure or SUCCESS)
            if self._door and not (self._shutdown.done() or self.socket.is_there()):
                self._door.given_up = True  # no call for the Epilog will come, even if the job's cgroup stays
            unheard = self.only_the_front_died
            self.leave(unfinished=not life.done() or bool(self._door and self._door.pod))
            if self.lost.done():
                await end_orphaned_steps(self.frame.spec.job.id)
        context, recorder = life.result()
        self.watch.close()
        if unheard and context.ledger.has(Unannounced()):
            await unreported.fail_unannounced_job(self.worker.ctld, context.job_id)
        context.ledger.close()  # after the socket has gone, or other jobs would take this one for upstream's
        # What the whole node shares is seen to only now: on a busy one it would outlast craned's patience.
        recorder.file_away()
        remove_leftovers(self.worker.state, None, os.path.dirname(self.frame.script_path))
        if self._door and self._door.pod:
            await self._door.pod.see_removed()

    async def _live(self) -> tuple[Context, Recorder]:
        with ExitStack() as stack:
            listener = self._listen_to_steps(path := JOB_SOCKET.format(self.frame.spec.job.id))
            stack.callback((job_socket := File.just_made(path)).remove)
            refusal = self.no_socket or await self._follow_the_config(stack, listener)
            # A user who is unknown is no fault yet, since a Prolog may add them.
            self.frame, account, _ = await look_user_up(self.worker, self.frame, None)
            context, recorder = self.open_ledger(job_socket, presence=self._presence)
            with context.ledger.if_possible():
                context.ledger.put(Unannounced())
            recorder.save()
            job = self._own(context, recorder, account, refusal)
            async with job.life(), asyncio.TaskGroup() as tasks:
                if not isinstance(listener, OSError):
                    server = await asyncio.start_unix_server(admission.handler(self._answer), sock=listener)
                    stack.callback(server.close)
                self._companions.serve(self._answer)
                job.tell(Event.ALLOCATE)
                announcing = tasks.create_task(self._announce(job, context.ledger))
                await first(self._shutdown, self.lost)
                announcing.cancel()
                if self._shutdown.done():  # the cluster has heard enough
                    context.ledger.drop(Unannounced())
                if self.lost.done():
                    job.start_outside()
                job.tell(self.lost.result() if self.lost.done() else Event.RELEASE)
            if self._door and not self._door.given_up:
                await self._companions.outlast_epilog_call(self.cgroups.job)
        return context, recorder

    def _listen_to_steps(self, path: str) -> socket.socket | OSError:
        try:
            files.own_directory(sockets.RUN_DIRECTORY, 0o700)
            files.clear(path)
            return files.listen(path)
        except OSError as error:  # steps then have their proof from `check_status`
            self.log.notice(f"cannot listen to the job's steps: {error}")
            return error

    async def _follow_the_config(self, stack: ExitStack, listener: socket.socket | OSError) -> Result | None:
        """Take the site's settings, and the companions unless the frame has hooks. Returns why the job cannot run."""
        try:
            has_no_hooks = not any(map(self.frame.hooks.scripts, NODE_HOOKS))
            self._site = await read_site(self.worker.reaper, self._companions.chosen, companions=has_no_hooks)
            if has_no_hooks:
                self._companions.take_on(self._site.companions, stack)
                self.frame = self.frame._replace(hooks=self._companions.hooks)
            # Neither a companion's call, nor a Prolog's directives, nor the settings could get through.
            has_news = (
                self._companions or self.frame.hooks.scripts(Hook.PROLOG) or self._site.settings != Settings()
            )
            if isinstance(listener, OSError) and has_news:
                self._companions.call_seconds = 0
                raise listener
        except OSError as error:
            reason = f"cannot run the hooks of {self._companions.config_path}: {error}"
            self.drain_if_sick(reason, error)
            return failure(Code.PROLOG, reason)
        if fault := self._site.fault:
            self.drain_if_sick(fault, Problem(fault))
            return failure(Code.REQUEUE, fault)
        return self.cgroups.refusal if self.frame.hooks.scripts(Hook.PROLOG) else None

    def _own(self, context: Context, recorder: Recorder, account: User, refusal: Result | None) -> Job:
        spec, config, umask = self.frame.spec, self.frame.hooks, context.inherited.umask
        frame = self.frame._replace(spec=spec._replace(refusal=refusal))
        door = self._door = ExternDoor(
            self.worker,
            frame,
            self.cgroups,
            context,
            self._companions,
            self._site.settings.pids,
            self.drain_if_sick,
        )
        if door.system:
            door.system.spared = {self.front.pid}
        hooks = {hook: HookList.of_root(hook, config, spec.job, account, umask) for hook in NODE_HOOKS}
        for listed in hooks.values():
            listed.holds_node, listed.config_path = True, self._companions.config_path
            listed.serial = config.serial  # craned's own lock lasts only as long as a companion waits
            listed.scope = None if self._companions or self.is_over else door.system
        self._job = Job(context, door, recorder, spec.job, hooks, self._site.settings)
        return self._job

    async def _answer(self, message: admission.Message) -> admission.Answer:
        job, door = self._job, self._door
        assert job and door
        if message.may_be_for_another:
            if self._shutdown.done() or self.lost.done():
                await self._companions.answer(job, Hook.EPILOG, may_be_for_another=True)
            return admission.Answer()
        if message.hook:
            if not (message.hook is Hook.PROLOG and self._refused_elsewhere):
                await self._companions.answer(job, message.hook)
            return admission.Answer()
        if message.wants_use:
            limits = self.frame.spec.limits
            return admission.Answer(asked=Asked(0, limits.cpus, limits.memory), used=job.used())
        if not message.result:
            if self._refused_elsewhere and not job.failure:
                return admission.Answer(self._refused_elsewhere)
            if refusal := await job.admit():
                if self._companions:  # the job ends with this step, and the drain must come first
                    await self.worker.ctld.settled()
                await self._pause_before_requeue(job)
                return admission.Answer(refusal, nodes=self.frame.nodes if job.phase is Phase.FAILED else ())
            return admission.Answer(
                provision=job.provision,
                devices=self.frame.spec.job.devices,
                comment=self.frame.spec.job.comment,
                nodes=self.frame.nodes,
                orders=tuple(self._orders),
                pids_cgroup=door.pids.path if door.pids else "",
            )
        if message.peak:
            job.step_peaks.append(message.peak)
        if message.step_id == PRIMARY:
            job.main_result = message.result
        door.steps_cpu_seconds[message.step_id] = message.cpu_seconds or 0.0
        door.cpu_seconds_elsewhere += message.cpu_seconds_elsewhere
        return admission.Answer(takes_survivors=door.take_survivors(message.survivors))

    def left_alone(self, connected_for: float) -> None:
        """A restarted craned that has no answer in time unlinks our socket and hangs up.

        cranectld then gives the job up. But craned neither ends its steps nor runs its Epilog.
        """
        if connected_for < IDLE_SECONDS and not (self.socket.is_there() or self._shutdown.done()):
            if self._door:
                self._door.given_up = True
            self.lose_craned("craned has given this step up")

    async def _announce(self, job: Job, ledger: Ledger) -> None:
        """Tell the cluster whether the job may start here."""
        is_early = await self._is_prolog_early()
        if Hook.PROLOG in self._companions.hooks.paths and not is_early:  # it waits for the first step
            await job.until(lambda: job.phase is not Phase.ALLOCATING)
        else:
            await job.admit()
        if job.phase is Phase.FAILED and (refusal := job.failure):
            # crun exits 0, and prints nothing, if its job fails before it has a step.
            has_crun = self.frame.is_interactive and not self.no_socket
            is_for_primary = is_early or refusal.code == Code.REQUEUE or has_crun
            if not (is_for_primary and await self._leave_to_primary_step(job, refusal)):
                self._failure = refusal
                was_heard = await self.worker.ctld.fail_job(self.frame.spec.job.id, refusal)
                ledger.drop(Unannounced())
                if self.no_socket:  # so nobody can shut us down
                    self.shut_down(None)
                if was_heard or self.no_socket:
                    return
                self.log.write("error", "reporting Running as a last resort; the job's steps will fail here")
        if job.phase in (Phase.ALLOCATED, Phase.RUNNING, Phase.FAILED) and not self.is_over:
            ledger.drop(Unannounced())
            self.reporter.send(Status.Running)

    async def _is_prolog_early(self) -> bool:
        """A job cannot be requeued once its script has begun, which is before any step comes to its other nodes."""
        if self.frame.on_main_node or not self.frame.may_be_requeued:
            return False
        return Hook.PROLOG in self._companions.hooks.paths and await self._companions.prolog_may_requeue()

    async def _leave_to_primary_step(self, job: Job, refusal: Result) -> bool:
        """Returns whether that step will take the refusal. Its user is then told why, and a cancel is not lost."""
        await self.worker.ctld.settled()
        if self.frame.on_main_node:
            return True
        await self._pause_before_requeue(job)
        return await Peers(self.worker, self.frame, None).hand_over(refusal)

    async def _pause_before_requeue(self, job: Job) -> None:
        """A job has only a few attempts, and cranectld could use them all up here within seconds."""
        if job.may_come_back and self.frame.may_be_requeued:
            seconds = max(0, job.prolog_ended + requeue_seconds() - time.monotonic())
            self.log.write("info", f"the job goes back to the queue in {seconds:.0f} s")
            with self.watch.waiting_for("the pause before it goes back to the queue"):
                await first(self._shutdown, self.lost, timeout=seconds)

    async def _clear_the_cgroup(self, life: asyncio.Task[Any]) -> None:
        """Leave nothing that craned would kill: the job's end has a moment to finish inside, and then moves out."""
        over = (life, self.lost, self._companions.awaiting_craned)

        def until(seconds: float) -> float:
            return max(0.01, self._shut_down_at + seconds - time.monotonic())

        await first(*over, timeout=until(PROLOG_GRACE_SECONDS))
        if self._job:
            self._job.hasten()
        await first(*over, timeout=until(EPILOG_INSIDE_SECONDS))
        if (job := self._job) and (door := self._door) and not any(future.done() for future in over):
            self.log.write("info", "the job's end is still under way; it goes on outside the job")
            await job.carry_out()
            with suppress(TimeoutError):
                if door.system:
                    await asyncio.wait_for(door.system.empty(), until(SWEEP_SECONDS))
        else:  # the report frees the node for the next job, so a drain comes first if it can
            await self.worker.ctld.settled(min(DRAIN_SECONDS, until(SWEEP_SECONDS)))

    def check_status(self, request: Any) -> Reply:
        """A step that cannot reach the job's socket starts on this answer, and so without the job's provision."""
        admits = bool(self._job and self._job.phase is Phase.RUNNING and self._job.provision == Provision())
        return {**super().check_status(request), "withholds": self.status is Status.Running and not admits}

    def receive_ports(self, request: Any) -> Reply:
        self._orders += (orders := orders_in(request))
        self.worker.tasks.create_task(pass_on(self.frame.spec.job.id, *orders))
        refusal = refusal_in(request)
        self._refused_elsewhere = self._refused_elsewhere or refusal
        for number in (warnings := warnings_in(request)):
            self.worker.tasks.create_task(warn_steps(self.frame.spec.job.id, number))
        return {"ok": bool(orders or refusal or warnings)}

    def shut_down(self, _: Any) -> Reply:
        self._shut_down_at = self._shut_down_at or time.monotonic()
        resolve(self._shutdown)
        return {}

    def adopt(self, request: Any) -> Reply:
        if request.pid <= 0 or request.pid in (os.getpid(), self.front.pid):  # 0 would mean the writer
            return {"code": ErrCode.INVALID_PARAM}
        try:
            if not (self._job and self._door and self._door.logins):
                raise CgroupError("the job is not running on this node")
            logins.adopt(self.worker, self._job, self._door.logins, self.frame.spec, request.pid)
        except CgroupError as error:
            self.log.notice(f"cannot adopt pid {request.pid}: {error}")
            return {"code": ErrCode.CGROUP}
        self.log.write("info", f"adopted pid {request.pid}")
        return {"code": ErrCode.SUCCESS}

    def query_env(self, _: Any) -> Reply:
        """A login has what the Prolog has exported."""
        if not (job := self._job):
            return env_reply(self.frame.spec.env)
        return env_reply(changed(self.frame.spec.env, job.provision.changes) | job.variables)
