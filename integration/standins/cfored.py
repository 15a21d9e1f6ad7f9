"""cfored, and what the crun behind it gets to see.

As in the real one, the queue towards crun holds two messages and drops the overflow without telling
anyone. Nothing is passed on until all of a step's nodes are registered, and a node that registers after
all others have left crashes it. Whatever would crash the real one, or make it cancel the step, is noted
in `violations`.
"""

import queue
import threading
import time
import zlib
from collections import defaultdict, deque

import grpc

from .messages import Server, pb, streaming
from .waiting import PATIENCE, until

QUEUE_LENGTH = 2
# How long crun takes over one message. Time is counted, not slept.
SECONDS_PER_MESSAGE = 0.001
SECONDS_PER_BYTE = 0.002 / (1 << 20)
# On a busy machine this process is kept waiting, and then finds paced messages in a bunch. So a silence excuses
# one message for each 10 ms of it, up to a number that a supervisor which does not pace would far exceed.
SECONDS_PER_EXCUSE, MOST_EXCUSES = 0.01, 20


class Crun:
    """One step's view, over all the streams that its supervisor opens."""

    def __init__(self):
        self.registrations = []
        self.unregistered_at = None
        self.absent = set()  # The step's other nodes that have yet to register: see `other_node_registers`.
        self.on_death = None
        self.events = []  # (type, task id or X11 id or None), for all that crun received
        self.stdout = defaultdict(bytearray)  # by task
        self.stderr = bytearray()
        self.exits = {}  # task: (code, signalled)
        self.x11 = {}  # connection: bytes from the client
        self.x11_closed = set()
        self.dropped = 0
        self.keeps_up = False  # When true, the queue never overflows.
        self.keep_stdout = True  # When false, only its size and checksum are kept.
        self.stdout_size = self.stdout_crc = 0
        self.reading = threading.Event()  # Cleared, cfored reads no more and flow control sets in.
        self.reading.set()
        self._queued = deque()
        self._heard_at, self._excuses = time.monotonic(), 0
        self._replies = queue.Queue(QUEUE_LENGTH)
        self._context = None

    def send(self, reply):
        """Raises queue.Full if the supervisor stops reading, where the real cfored would drop input."""
        until(lambda: self._context, "a stream")
        self._replies.put(reply, timeout=PATIENCE)

    def type(self, data=b"", *, eof=False, task=None):
        self.send(pb.FromCfored(type="INPUT", input={"msg": data, "eof": eof, "task_id": task}))

    def send_x11(self, connection, data=b"", *, eof=False):
        self.send(
            pb.FromCfored(type="X11_INPUT", x11_input={"msg": data, "eof": eof, "local_id": connection})
        )

    def wait_for_output(self, text, task=0):
        until(lambda: text in self.stdout.get(task, b""), f"{text!r} from task {task}")

    def wait_for_exits(self, count):
        until(lambda: len(self.exits) >= count, f"{count} exit statuses")

    def other_node_registers(self, name):
        self.absent.remove(name)

    def die(self):
        """As at a signal. cfored then has cranectld end the step."""
        self.on_death()

    def break_stream(self):
        context, self._context = self._context, None
        context.cancel()

    def _enqueue(self, kind, payload):
        now = time.monotonic()
        while self._queued and self._queued[0] <= now:
            self._queued.popleft()
        silence, self._heard_at = now - self._heard_at, now
        self._excuses = min(MOST_EXCUSES, self._excuses + int(silence / SECONDS_PER_EXCUSE))
        if len(self._queued) > QUEUE_LENGTH and not self.keeps_up:  # The first is being forwarded.
            if not self._excuses:
                self.dropped += 1
                return
            self._excuses -= 1
        data = getattr(payload, "msg", b"")
        start = self._queued[-1] if self._queued else now
        self._queued.append(start + SECONDS_PER_MESSAGE + len(data) * SECONDS_PER_BYTE)
        self.events.append((kind, getattr(payload, "task_id", getattr(payload, "local_id", None))))
        match kind:
            case "output":
                self.stdout_size += len(data)
                self.stdout_crc = zlib.crc32(data, self.stdout_crc)
                if self.keep_stdout:
                    self.stdout[payload.task_id] += data
            case "err_output":
                self.stderr += data
            case "exit_status":
                self.exits[payload.task_id] = (payload.exit_code, payload.signaled)
            case "x11_conn":
                self.x11[payload.local_id] = bytearray()
            case "x11_output":
                self.x11[payload.local_id] += data
            case "x11_eof":
                self.x11_closed.add(payload.local_id)


class Cfored(Server):
    def __init__(self):
        super().__init__()
        self.violations = []
        self.registering = threading.Event()  # Cleared, the reply to a registration is held back.
        self.registering.set()
        self._cruns = {}

    def start(self, *, tls=None):
        self._listen(
            "127.0.0.1:10012",
            "CraneForeD",
            {"StepIOStream": streaming(self._serve, pb.ToCfored)},
            credentials=tls and tls.server_credentials(mutual=False),
        )

    def stop(self):
        self.registering.set()
        for crun in self._cruns.values():
            crun._context = None
            crun.reading.set()
        super().stop()

    def crun(self, job_id, step_id):
        return self._cruns.setdefault((job_id, step_id), Crun())

    def _serve(self, requests, context):
        first = next(requests, None)
        if first is None:
            return
        if self._kind(first) != "register":
            self.violations.append("a stream did not begin with a registration")
            return
        crun = self.crun(first.register.job_id, first.register.step_id)
        if crun.unregistered_at:
            self.violations.append("a step registered again after it had unregistered")
        replied = threading.Event()
        replies = crun._replies = queue.Queue(QUEUE_LENGTH)
        crun._context = context
        crun.registrations.append(first.register.craned_id)
        reader = threading.Thread(target=self._read, args=(requests, context, crun, replied, replies))
        reader.daemon = True
        reader.start()
        self.registering.wait()
        replied.set()
        yield pb.FromCfored(type="REGISTER_REPLY", register_reply={"ok": True})
        yield from iter(replies.get, None)
        if crun.unregistered_at:
            yield pb.FromCfored(type="UNREGISTER_REPLY", unregister_reply={"ok": True})

    def _read(self, requests, context, crun, replied, replies):
        try:
            for request in requests:
                kind = self._kind(request)
                if not replied.is_set():
                    self.violations.append(f"{kind} came before the registration was answered")
                if kind == "unregister":
                    if crun.absent:
                        self.violations.append(f"node1 left before {min(crun.absent)} registered")
                    crun.unregistered_at = time.monotonic()
                    return
                if kind == "register":
                    self.violations.append("a second registration on one stream")
                elif kind and crun.absent:
                    crun.dropped += 1
                elif kind:
                    self._check(kind, getattr(request, kind), crun)
                    crun._enqueue(kind, getattr(request, kind))
                crun.reading.wait()
        except grpc.RpcError:
            pass  # The stream broke. Whether it should have is for the caller to say, from `unregistered_at`.
        finally:
            if crun._context is context and not crun.unregistered_at:
                crun._context = None
            with replies.mutex:
                replies.queue.append(None)
                replies.not_empty.notify()

    def _kind(self, request):
        kind = request.WhichOneof("payload")
        if request.type not in pb.ToCfored.Type.values():
            self.violations.append(f"unknown message type {request.type}")
        elif (name := pb.ToCfored.Type.Name(request.type).lower()) == kind:
            return kind
        elif name == "unregister" and kind is None:
            return name
        else:
            self.violations.append(f"a message of type {name} with payload {kind}")
        return None

    def _check(self, kind, payload, crun):
        if kind in ("output", "exit_status") and payload.task_id in crun.exits:
            self.violations.append(f"{kind} of task {payload.task_id} came after its exit status")
        if kind.startswith("x11") and payload.craned_id != "node1":
            self.violations.append(f"{kind} does not name this node")
        if kind == "x11_output" and not payload.msg:
            self.violations.append("empty X11 output, which crun reads as a close")
