"""A program, not a module: libpmix's server for one step on one node. `pmix.py` runs it as the job's user.

It gets an interpreter of its own because libpmix starts threads, and loads plug-ins that the user may choose:
a mere fork would show them the supervisor's memory. It imports nothing of ours.

libpmix calls us on its own thread. Those calls only write to the supervisor; the main thread reads the replies.
The layouts below are those of libpmix 3 to 6.
"""

import ctypes
import os
import resource
from _queue import SimpleQueue
from ctypes import CFUNCTYPE, POINTER, byref, c_char, c_char_p, c_int, c_size_t, c_uint16, c_uint32, c_void_p
from itertools import count
from struct import Struct

SUPERVISOR_FD = 4
HEADER = Struct("!BqqqI")
START, ENVIRONMENT, UNAVAILABLE, INITIALIZED, FINALIZED, ABORT, FENCE, ASK, ANSWER = range(9)

SUCCESS, NOT_FOUND, NOT_SUPPORTED, DONE_AT_ONCE = 0, -46, -47, -157
BOOL, STRING, UINT32 = 1, 3, 14
EVERY_RANK = 0xFFFFFFFE
MODULE_SLOTS = 64
CONNECTED_SLOT, FINALIZED_SLOT, ABORT_SLOT, FENCE_SLOT, MODEX_SLOT = range(5)


class Proc(ctypes.Structure):
    _fields_ = (("namespace", c_char * 256), ("rank", c_uint32))


class Value(ctypes.Union):
    _fields_ = (("flag", ctypes.c_bool), ("string", c_char_p), ("uint32", c_uint32), ("room", c_void_p * 3))


class Typed(ctypes.Structure):
    _fields_ = (("type", c_uint16), ("data", Value))


class Info(ctypes.Structure):
    _fields_ = (("key", c_char * 512), ("flags", c_uint32), ("value", Typed))


Procs = POINTER(Proc)
Done = CFUNCTYPE(None, c_int, c_void_p)
Release = CFUNCTYPE(None, c_void_p)
Deliver = CFUNCTYPE(None, c_int, c_char_p, c_size_t, c_void_p, Release, c_void_p)
Found = CFUNCTYPE(None, c_int, c_void_p, c_size_t, c_void_p)
OnClient = CFUNCTYPE(c_int, Procs, c_void_p, c_void_p, c_void_p)
OnAbort = CFUNCTYPE(c_int, Procs, c_void_p, c_int, c_char_p, c_void_p, c_size_t, c_void_p, c_void_p)
OnFence = CFUNCTYPE(c_int, Procs, c_size_t, c_void_p, c_size_t, c_void_p, c_size_t, c_void_p, c_void_p)
OnModex = CFUNCTYPE(c_int, Procs, c_void_p, c_size_t, c_void_p, c_void_p)


def infos(values: dict[str, bool | int | bytes]) -> tuple["ctypes.Array[Info]", c_size_t]:
    array = (Info * len(values))()
    for info, (key, value) in zip(array, values.items(), strict=True):
        kinds = {bool: (BOOL, "flag"), int: (UINT32, "uint32"), bytes: (STRING, "string")}
        type, field = kinds[value.__class__]
        info.key, info.value.type = key.encode(), type
        setattr(info.value.data, field, value)
    return array, c_size_t(len(values))


class Supervisor:
    def __init__(self) -> None:
        self._input = os.fdopen(SUPERVISOR_FD, "rb")
        # Buffered, so each write is whole among threads.
        self._output = os.fdopen(os.dup(SUPERVISOR_FD), "wb")

    def send(self, type: int, a: int = 0, b: int = 0, c: int = 0, data: bytes = b"") -> None:
        self._output.write(HEADER.pack(type, a, b, c, len(data)) + data)
        self._output.flush()

    def receive(self) -> tuple[int, int, int, int, bytes]:
        type, a, b, c, length = HEADER.unpack(self._input.read(HEADER.size))
        return type, a, b, c, self._input.read(length)


class Server:
    def __init__(self, supervisor: Supervisor, namespace: bytes, size: int) -> None:
        self._library = ctypes.CDLL("libpmix.so.2", ctypes.RTLD_GLOBAL)
        self._send, self._namespace, self._size = supervisor.send, namespace, size
        self._tags = count(1)
        self._waiting: dict[int, tuple[int, int]] = {}  # libpmix's callback and its argument
        self._askers: dict[int, tuple[int, int]] = {}  # a node and its tag
        self._lent: dict[int, bytes] = {}  # until libpmix releases it
        self._statuses: SimpleQueue[int] = SimpleQueue()
        self._done = Done(lambda status, _: self._statuses.put(status))
        self._release = Release(self._lent.pop)
        self._found = Found(self._on_found)
        self._upcalls = {
            CONNECTED_SLOT: OnClient(lambda proc, *_: self._on_client(INITIALIZED, proc[0])),
            FINALIZED_SLOT: OnClient(lambda proc, *_: self._on_client(FINALIZED, proc[0])),
            ABORT_SLOT: OnAbort(lambda proc, _, code, words, *__: self._on_abort(proc[0], code, words)),
            FENCE_SLOT: OnFence(lambda procs, n, _, __, *rest: self._on_fence(procs[:n], *rest)),
            MODEX_SLOT: OnModex(lambda proc, _, __, *rest: self._on_modex(proc[0], *rest)),
        }
        self._module = (c_void_p * MODULE_SLOTS)()
        for slot, upcall in self._upcalls.items():
            self._module[slot] = ctypes.cast(upcall, c_void_p)

    def _call(self, name: str, *arguments: object, waits: bool = False) -> None:
        status = self._library[f"PMIx_server_{name}"](*arguments, *(self._done, None) * waits)
        if waits and status == SUCCESS:
            status = self._statuses.get()
        if status not in (SUCCESS, DONE_AT_ONCE):
            raise OSError(f"PMIx_server_{name} failed with status {status}")

    def start(self, directory: bytes, host: bytes, nodes: bytes, placement: bytes, ranks: list[int]) -> None:
        place = {"pmix.srvr.tmpdir": directory, "pmix.sys.tmpdir": directory, "pmix.hname": host}
        self._call("init", self._module, *infos({**place, "pmix.srvr.share": True}))
        job: dict[str, bool | int | bytes] = {
            "pmix.job.size": self._size,
            "pmix.univ.size": self._size,
            "pmix.max.size": self._size,
            "pmix.jobid": self._namespace,
            "pmix.tmpdir": directory,
            "pmix.nsdir": directory,
            "pmix.tdir.rmclean": True,
            "pmix.nmap": nodes,
            "pmix.pmap": placement,
        }
        self._call("register_nspace", self._namespace, len(ranks), *infos(job), waits=True)
        for rank in ranks:
            proc, entries = Proc(self._namespace, rank), POINTER(c_char_p)()
            uid, gid = c_uint32(os.getuid()), c_uint32(os.getgid())
            self._call("register_client", byref(proc), uid, gid, None, waits=True)
            self._call("setup_fork", byref(proc), byref(entries))
            length = next(index for index in count() if entries[index] is None)
            self._send(ENVIRONMENT, rank, data=b"\0".join(entries[:length]))

    def obey(self, type: int, a: int, b: int, tag: int, data: bytes) -> None:
        if type == ASK:
            self._askers[ours := next(self._tags)] = b, tag
            proc = Proc(self._namespace, a)
            if status := self._library.PMIx_server_dmodex_request(byref(proc), self._found, c_void_p(ours)):
                self._on_found(status, 0, 0, ours)
        else:
            callback, argument = self._waiting.pop(tag)
            self._lent[tag] = data
            Deliver(callback)(a, data or None, len(data), argument, self._release, tag)

    def _defer(self, callback: int, argument: int) -> int:
        self._waiting[tag := next(self._tags)] = callback, argument
        return tag

    def _on_client(self, type: int, proc: Proc) -> int:
        self._send(type, proc.rank)
        return DONE_AT_ONCE

    def _on_abort(self, proc: Proc, code: int, words: bytes | None) -> int:
        """Never answered: the rank stays until the step ends, so no other fails first for the loss of it."""
        self._send(ABORT, proc.rank, code, data=(words or b"")[:1000])
        return SUCCESS

    def _on_fence(self, procs: list[Proc], data: int, length: int, callback: int, argument: int) -> int:
        ranks = {proc.rank for proc in procs if proc.namespace == self._namespace}
        if len(ranks) < len(procs) or not (EVERY_RANK in ranks or len(ranks) == self._size):
            return NOT_SUPPORTED
        self._send(FENCE, c=self._defer(callback, argument), data=ctypes.string_at(data, length))
        return SUCCESS

    def _on_modex(self, proc: Proc, callback: int, argument: int) -> int:
        if proc.namespace != self._namespace or proc.rank >= self._size:
            return NOT_FOUND
        self._send(ASK, proc.rank, c=self._defer(callback, argument))
        return SUCCESS

    def _on_found(self, status: int, data: int, length: int, tag: int) -> None:
        self._send(ANSWER, status, *self._askers.pop(tag), ctypes.string_at(data, length))


def main() -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # a connection for each rank
    supervisor = Supervisor()
    _, size, _, _, data = supervisor.receive()
    namespace, directory, host, nodes, placement, ranks = data.split(b"\0")
    try:
        server = Server(supervisor, namespace, size)
        os.mkdir(directory, 0o700)
        server.start(directory, host, nodes, placement, list(map(int, ranks.split())))
    except OSError as error:
        return supervisor.send(UNAVAILABLE, data=os.fsencode(str(error)))
    while True:  # until it kills us
        server.obey(*supervisor.receive())


if __name__ == "__main__":
    main()
