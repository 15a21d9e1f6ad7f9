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

from ...engine.job import Job
from ...procs.waiting import first, resolve
from ...rules.environment import node_hook_env
from ...rules.hooks import Hook
from ...rules.lifecycle import Event, Phase
from ...rules.outcome import SUCCESS, Code, Result, Status
from ...store.ledger import HookList, leftover
from .. import admission, files, sockets
from ..orders import Order, orders_in
from ..parts import Node, Parts, assemble
from ..peers import end_orphaned_steps, pass_on
from ..recover import remove_leftovers
from ..step_ids import PRIMARY
from ..supervisor import ErrCode, Reply, Start, Supervisor
from ..wire.reporter import Reporter
from .companions import Companions
from .door import ExternDoor

# Each counts from ShutdownSupervisor, so that on a busy node the delays do not add up.
PROLOG_GRACE_SECONDS, EPILOG_INSIDE_SECONDS, SWEEP_SECONDS = 0.3, 1.0, 1.4
DRAIN_SECONDS = 0.4
IDLE_SECONDS = 600  # gRPC closes a connection that is merely idle only after longer than this


class ExternSupervisor(Supervisor):
    def __init__(self, start: Start, node: Node, reporter: Reporter) -> None:
        super().__init__(start, node, reporter)
        self._shutdown: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._shut_down_at = 0.0
        self._owned: tuple[Job, ExternDoor] | None = None
        self._failure: Result | None = None  # of the Prolog
        self._orders: list[Order] = []
        self._passing_on: list[asyncio.Task[None]] = []
        self._told = self.frame.spec.job.user  # before the look-up
        self._companions = Companions(node, self.frame.spec.job.id, self.frame.hooks)

    async def work(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            life = tasks.create_task(self._live())
            await first(self._shutdown, self.lost)
            if not self.lost.done():
                await self._clear_the_cgroup(life)
            if self._owned:
                self._owned[0].start_outside()
            await self.report(self._failure or SUCCESS)
            self.leave(unfinished=not life.done() or bool(self._owned and self._owned[1].pod))
            if self.lost.done():
                await end_orphaned_steps(self.frame.spec.job.id)
        # What the whole node shares is seen to only now: on a busy one it would outlast craned's patience.
        parts, door = life.result()
        parts.recorder.prune()
        remove_leftovers(self.node.state, None, os.path.dirname(self.frame.script_path))
        if door.pod:
            await door.pod.see_removed()

    async def _live(self) -> tuple[Parts, ExternDoor]:
        with ExitStack() as stack:
            listener = self._listen_to_steps(stack, path := sockets.job_path(self.frame.spec.job.id))
            if self._companions:
                self.frame = self.frame._replace(hooks=self._companions.hooks)
            parts = await assemble(self.node, self.frame, leftover(self.socket.path) + leftover(path), None)
            self.frame = parts.frame
            parts.recorder.save()
            self.watch(parts.step)
            job = self._own(parts)
            async with job.life(), asyncio.TaskGroup() as tasks:
                if listener:
                    server = await asyncio.start_unix_server(admission.handler(self._answer), sock=listener)
                    stack.callback(server.close)
                job.tell(Event.ALLOCATE)
                announcing = tasks.create_task(self._announce(job))
                await first(self._shutdown, self.lost)
                announcing.cancel()
                if self.lost.done():
                    job.start_outside()
                job.tell(self.lost.result() if self.lost.done() else Event.RELEASE)
                await job.until(lambda: job.phase is Phase.ENDED)
        assert self._owned
        return parts, self._owned[1]

    def _own(self, parts: Parts) -> Job:
        spec, umask = parts.frame.spec, self.node.inherited.umask
        hooks = {
            hook: HookList(
                scripts=parts.frame.hooks.scripts(hook),
                env=node_hook_env(spec.job, hook, parts.account),
                user=parts.account,
                umask=umask,
                holds_node=True,
                config_path=self._companions.config_path,
                job_uid=spec.job.user.uid,
                max_output=parts.frame.hooks.max_output,
            )
            for hook in (Hook.PROLOG, Hook.EPILOG)
        }
        refusal = self.deaf or spec.refusal or (parts.no_cgroup if hooks[Hook.PROLOG].scripts else None)
        door = ExternDoor(self.node, parts, self.front.pid, refusal, self._companions)
        job = Job(
            parts.context,
            door,
            parts.recorder,
            hooks,
            dict.fromkeys(hooks, door.system) if door.system and not self._companions else {},
        )
        if self.status is Status.Completing:
            job.start_outside()
        self._owned = job, door
        return job

    def _listen_to_steps(self, stack: ExitStack, path: str) -> socket.socket | None:
        """Without this, steps have their proof from `check_status`, and each companion runs its scripts itself."""
        try:
            files.own_directory(sockets.RUN_DIRECTORY, 0o700)
            files.clear(path)
            listener = files.listen(path)
            self._companions.claim(stack)
        except OSError as error:
            self.log.notice(f"cannot listen to the job's steps: {error}")
            self._companions.disclaim()
            return None
        stack.callback(files.Own(path).remove)
        return listener

    async def _answer(self, message: admission.Message) -> admission.Answer:
        assert self._owned
        job, door = self._owned
        if message.user:
            found = self.frame.spec.job.user
            return admission.Answer(user=found if message.user == self._told and found.name else None)
        if message.hook:
            await self._companions.answer(job, message.hook)
            return admission.Answer()
        if not message.result:
            if refusal := await job.admit():
                if self._companions:  # the job ends with this step, and the drain must come first
                    await self.node.ctld.settled()
                return admission.Answer(refusal, nodes=self.frame.nodes if job.phase is Phase.FAILED else ())
            told = self.frame.spec.job
            nodes, orders = self.frame.nodes, tuple(self._orders)
            return admission.Answer(
                None, job.provision, told.devices, told.comment, nodes=nodes, orders=orders
            )
        if message.peak:
            job.step_peaks.append(message.peak)
        if message.step_id == PRIMARY:
            job.main_result = message.result
        door.steps_cpu_seconds[message.step_id] = message.cpu_seconds or 0.0
        return admission.Answer()

    def left_alone(self, connected_for: float) -> None:
        """A restarted craned that has no answer in time unlinks our socket and hangs up.

        cranectld then gives the job up. But craned neither ends its steps nor runs its Epilog.
        """
        if connected_for < IDLE_SECONDS and not (self.socket.is_there() or self._shutdown.done()):
            if self._owned:
                self._owned[1].given_up = True
            self.lose_craned("craned has given this step up")

    async def _announce(self, job: Job) -> None:
        """Tell the cluster whether the job may start here."""
        if Hook.PROLOG in self._companions.hooks.paths:  # that waits for the first step
            await job.until(lambda: job.phase is not Phase.ALLOCATING)
        else:
            await job.admit()
        if job.phase is Phase.FAILED and job.failure:
            if job.failure.code == Code.REQUEUE and self.frame.nodes[:1] == (self.frame.node.craned_id,):
                # The primary step takes the refusal. Its user is then told why, and a cancel is not lost.
                await self.node.ctld.settled()
            else:
                self._failure = job.failure
                if self.deaf:  # so nobody can shut us down
                    self.shut_down(None)
                if await self.node.ctld.fail_job(self.frame.spec.job.id, job.failure):
                    return
                self.log.write(
                    "error", "reporting Running as a last resort; each step of the job will fail here"
                )
        if job.phase in (Phase.ALLOCATED, Phase.RUNNING, Phase.FAILED) and self.status is Status.Configuring:
            self.status = Status.Running
            self.reporter.send(Status.Running)

    async def _clear_the_cgroup(self, life: asyncio.Task[Any]) -> None:
        """Of all that craned would kill: the job's end has a moment to finish inside, and then goes on outside."""
        over = (life, self.lost, self._companions.awaiting_craned)

        def until(seconds: float) -> float:
            return max(0.01, self._shut_down_at + seconds - time.monotonic())

        await first(*over, timeout=until(PROLOG_GRACE_SECONDS))
        if self._owned:
            self._owned[0].hasten()
        await first(*over, timeout=until(EPILOG_INSIDE_SECONDS))
        if self._owned and not any(future.done() for future in over):
            job, door = self._owned
            self.log.write("info", "the job's end is still under way; it goes on outside the job")
            await job.carry_out()
            with suppress(TimeoutError):
                if door.system:
                    await asyncio.wait_for(door.system.empty(), until(SWEEP_SECONDS))
        else:  # the report frees the node for the next job, so a drain comes first if it can
            await self.node.ctld.settled(min(DRAIN_SECONDS, until(SWEEP_SECONDS)))

    def check_status(self, request: Any) -> Reply:
        admits = bool(self._owned and self._owned[0].phase is Phase.RUNNING)
        return {**super().check_status(request), "withholds": self.status is Status.Running and not admits}

    def receive_ports(self, request: Any) -> Reply:
        for order in (orders := orders_in(request)):
            self._orders.append(order)
            self._passing_on.append(asyncio.create_task(pass_on(self.frame.spec.job.id, order)))
        return {"ok": bool(orders)}

    def shut_down(self, _: Any) -> Reply:
        self._shut_down_at = self._shut_down_at or time.monotonic()
        resolve(self._shutdown)
        return {}

    def adopt(self, request: Any) -> Reply:
        if request.pid <= 0 or request.pid in (
            os.getpid(),
            self.front.pid,
        ):  # to a cgroup, 0 means the writer
            return {"code": ErrCode.INVALID_PARAM}
        try:
            job, door = self._owned or (None, None)
            if not (
                job and door and door.logins and job.phase in (Phase.ALLOCATED, Phase.PROLOG, Phase.RUNNING)
            ):
                raise CgroupError("the job is not running on this node")
            door.logins.create(self.frame.spec.limits, leaf=True, shared=True)
            door.logins.adopt(request.pid)
        except CgroupError as error:
            self.log.notice(f"cannot adopt pid {request.pid}: {error}")
            return {"code": ErrCode.CGROUP}
        self.log.write("info", f"adopted pid {request.pid}")
        return {"code": ErrCode.SUCCESS}
