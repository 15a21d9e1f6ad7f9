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
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, byref, c_char, c_char_p, c_int, c_size_t, c_uint16, c_uint32, c_void_p
from functools import partial
from itertools import count, takewhile
from struct import Struct

# As pmix.py and desk.py have them
SUPERVISOR_FD = 4
HEADER, DESK_HEAD, SERIAL = Struct("!BqqqI"), Struct("!BII"), Struct("!I")
START, ENVIRONMENT, UNAVAILABLE, INITIALIZED, FINALIZED, ABORT, FENCE, ASK, ANSWER, REQUEST, LOG, SPAWN = (
    range(12)
)
PUBLISH, UNPUBLISH, LOOK_UP, WAIT_FOR, MEET = range(5)

# As libpmix has them
SUCCESS, NOT_FOUND, NOT_SUPPORTED, DONE_AT_ONCE = 0, -46, -47, -157
BOOL, STRING, SIZE, UINT16, UINT32, PROC, INFO, BYTES, ARRAY, RANK = 1, 3, 4, 13, 14, 22, 24, 27, 39, 40
EVERY_RANK = 0xFFFFFFFE
UNTIL_FIRST_READ = 1
END_OF_GROUP = 1
MODULE_SLOTS = 64
CONNECTED_SLOT, FINALIZED_SLOT, ABORT_SLOT, FENCE_SLOT, MODEX_SLOT = range(5)
PUBLISH_SLOT, LOOKUP_SLOT, UNPUBLISH_SLOT, SPAWN_SLOT, CONNECT_SLOT, DISCONNECT_SLOT = range(5, 11)
LOG_SLOT, GROUP_SLOT = 17, 25


class Proc(ctypes.Structure):
    _fields_ = (("namespace", c_char * 256), ("rank", c_uint32))


class Array(ctypes.Structure):
    _fields_ = (("type", c_uint16), ("size", c_size_t), ("items", c_void_p))


class Bytes(ctypes.Structure):
    _fields_ = (("start", c_void_p), ("size", c_size_t))


class Value(ctypes.Union):
    _fields_ = (
        ("byte", ctypes.c_uint8),
        ("uint16", c_uint16),
        ("uint32", c_uint32),
        ("size", c_size_t),
        ("string", c_char_p),
        ("bytes", Bytes),
        ("array", POINTER(Array)),
        ("room", c_void_p * 3),
    )


class Typed(ctypes.Structure):
    _fields_ = (("type", c_uint16), ("data", Value))


class Info(ctypes.Structure):
    _fields_ = (("key", c_char * 512), ("flags", c_uint32), ("value", Typed))


class Published(ctypes.Structure):
    _fields_ = (("proc", Proc), ("key", c_char * 512), ("value", Typed))


class App(ctypes.Structure):
    _fields_ = (("command", c_char_p), ("argv", POINTER(c_char_p)), ("env", POINTER(c_char_p)))  # and more


FIELDS = {BOOL: "byte", STRING: "string", SIZE: "size", UINT16: "uint16", UINT32: "uint32", RANK: "uint32"}
Procs, Infos, Keys = POINTER(Proc), POINTER(Info), POINTER(c_char_p)

# What libpmix gives us to call
Done = CFUNCTYPE(None, c_int, c_void_p)
Release = CFUNCTYPE(None, c_void_p)
Deliver = CFUNCTYPE(None, c_int, c_void_p, c_size_t, c_void_p, Release, c_void_p)
Found = CFUNCTYPE(None, c_int, c_void_p, c_size_t, c_void_p)
Spawned = CFUNCTYPE(None, c_int, c_char_p, c_void_p)

# What it calls. The last two arguments are one of the above, and its own last argument.
OnClient = CFUNCTYPE(c_int, Procs, c_void_p, c_void_p, c_void_p)
OnAbort = CFUNCTYPE(c_int, Procs, c_void_p, c_int, c_char_p, c_void_p, c_size_t, c_void_p, c_void_p)
OnFence = CFUNCTYPE(c_int, Procs, c_size_t, c_void_p, c_size_t, c_void_p, c_size_t, c_void_p, c_void_p)
OnInfos = CFUNCTYPE(c_int, Procs, Infos, c_size_t, c_void_p, c_void_p)
OnKeys = CFUNCTYPE(c_int, Procs, Keys, Infos, c_size_t, c_void_p, c_void_p)
OnSpawn = CFUNCTYPE(c_int, Procs, c_void_p, c_size_t, POINTER(App), c_size_t, c_void_p, c_void_p)
OnLog = CFUNCTYPE(c_int, Procs, Infos, c_size_t, c_void_p, c_size_t, c_void_p, c_void_p)
OnConnect = CFUNCTYPE(c_int, Procs, c_size_t, c_void_p, c_size_t, c_void_p, c_void_p)
OnGroup = CFUNCTYPE(c_int, c_int, c_char_p, Procs, c_size_t, c_void_p, c_size_t, c_void_p, c_void_p)

# A key, a type and a value. An array's value is a list of entries, or of procs.
Entry = tuple[str, int, object]
Then = Callable[[int, bytes], object]  # takes the supervisor's answer


def typed(type: int, value: object) -> Typed:
    result = Typed(type)
    if isinstance(value, list):
        kind, items = (
            (PROC, (Proc * len(value))(*value)) if isinstance(value[0], Proc) else (INFO, infos(value))
        )
        result.data.array = ctypes.pointer(Array(kind, len(value), ctypes.cast(items, c_void_p)))
    elif type == BYTES and isinstance(value, bytes):
        result.data.bytes = Bytes(ctypes.cast(c_char_p(value), c_void_p), len(value))
    else:
        setattr(result.data, FIELDS[type], value)
    return result


def infos(entries: list[Entry]) -> "ctypes.Array[Info]":
    return (Info * len(entries))(*(Info(key.encode(), 0, typed(type, value)) for key, type, value in entries))


def text_of(value: Typed) -> bytes:
    """Of a STRING or of BYTES."""
    data = value.data
    return ctypes.string_at(data.bytes.start, data.bytes.size) if value.type == BYTES else data.string or b""


def strings(array: "ctypes._Pointer[c_char_p]") -> list[bytes]:
    """Returns those of an array that a null pointer ends."""
    return (
        list(takewhile(lambda text: text is not None, (array[index] for index in count()))) if array else []
    )


def by_key(given: list[Info]) -> dict[bytes, Typed]:
    return {info.key: info.value for info in given}


def port_of_open_mpi_4(app: App) -> bytes | None:
    """Returns the port on which a spawn's parents await their children, unless they are of another library."""
    env = dict(variable.partition(b"=")[::2] for variable in strings(app.env))
    return env.get(b"OMPI_PARENT_PORT") if b"OMPI_MCA_orte_ess_num_procs" in env else None


def done(callback: int, argument: int) -> Then:
    return lambda status, _: callback and Done(callback)(status, argument)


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
    def __init__(self, supervisor: Supervisor, namespace: bytes, placement: bytes, here: int) -> None:
        self._library = ctypes.CDLL(os.environ["LIBRARY"], ctypes.RTLD_GLOBAL)
        self._send, self._namespace, self._placement, self._here = supervisor.send, namespace, placement, here
        lists = placement.removeprefix(b"pmix[").removesuffix(b"]").split(b";")
        self._ranks_on = [list(map(int, ranks.split(b","))) for ranks in lists]
        self._node_of = {rank: node for node, ranks in enumerate(self._ranks_on) for rank in ranks}
        self._tags = count(1)
        self._waiting: dict[int, Then] = {}
        self._askers: dict[int, tuple[int, int]] = {}  # a node and its tag
        self._lent: dict[int, object] = {}  # until libpmix releases it
        self._statuses: SimpleQueue[int] = SimpleQueue()
        self._done = Done(lambda status, _: self._statuses.put(status))
        self._release = Release(self._lent.pop)
        self._found = Found(self._on_found)
        self._upcalls = {
            CONNECTED_SLOT: OnClient(lambda proc, *_: self._on_client(INITIALIZED, proc[0])),
            FINALIZED_SLOT: OnClient(lambda proc, *_: self._on_client(FINALIZED, proc[0])),
            ABORT_SLOT: OnAbort(lambda proc, _, code, words, *__: self._on_abort(proc[0], code, words)),
            FENCE_SLOT: OnFence(lambda procs, n, _, __, *rest: self._on_fence(procs[:n], *rest)),
            MODEX_SLOT: OnInfos(lambda proc, _, __, *rest: self._on_modex(proc[0], *rest)),
            PUBLISH_SLOT: OnInfos(lambda proc, info, n, *rest: self._on_publish(proc[0], info[:n], *rest)),
            LOOKUP_SLOT: OnKeys(lambda _, keys, info, n, *rest: self._on_lookup(keys, info[:n], *rest)),
            UNPUBLISH_SLOT: OnKeys(lambda _, keys, __, ___, *rest: self._on_unpublish(keys, *rest)),
            SPAWN_SLOT: OnSpawn(
                lambda proc, _, __, apps, *rest: self._on_spawn(proc[0], apps[0], *rest[-2:])
            ),
            CONNECT_SLOT: OnConnect(
                lambda procs, n, *rest: self._meet(b"connect", procs[:n], done(*rest[-2:]))
            ),
            DISCONNECT_SLOT: OnConnect(
                lambda procs, n, *rest: self._meet(b"part", procs[:n], done(*rest[-2:]))
            ),
            LOG_SLOT: OnLog(lambda proc, info, n, *rest: self._on_log(proc[0], info[:n], *rest[-2:])),
            GROUP_SLOT: OnGroup(
                lambda op, name, procs, n, *rest: self._on_group(op, name, procs[:n], *rest[-2:])
            ),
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

    def start(self, directory: bytes, host: bytes, nodes: bytes, pins: list[bytes]) -> None:
        """`pins` has a list of CPUs for each of this node's ranks, which is empty if it may use any."""
        ranks, size = self._ranks_on[self._here], len(self._node_of)
        place: list[Entry] = [
            ("pmix.srvr.tmpdir", STRING, directory),
            ("pmix.sys.tmpdir", STRING, directory),
            ("pmix.hname", STRING, host),
            ("pmix.srvr.share", BOOL, True),
        ]
        self._call("init", self._module, infos(place), c_size_t(len(place)))
        job: list[Entry] = [
            ("pmix.job.size", UINT32, size),
            ("pmix.univ.size", UINT32, size),
            ("pmix.max.size", UINT32, size),
            ("pmix.jobid", STRING, self._namespace),
            ("pmix.tmpdir", STRING, directory),
            ("pmix.nsdir", STRING, directory),
            ("pmix.tdir.rmclean", BOOL, True),
            ("pmix.nmap", STRING, nodes),
            ("pmix.pmap", STRING, self._placement),
            *self._places({rank: cpus for rank, cpus in zip(ranks, pins, strict=True) if cpus}),
        ]
        self._call("register_nspace", self._namespace, len(ranks), infos(job), c_size_t(len(job)), waits=True)
        for rank in ranks:
            proc, entries = Proc(self._namespace, rank), POINTER(c_char_p)()
            uid, gid = c_uint32(os.getuid()), c_uint32(os.getgid())
            self._call("register_client", byref(proc), uid, gid, None, waits=True)
            self._call("setup_fork", byref(proc), byref(entries))
            self._send(ENVIRONMENT, rank, data=b"\0".join(strings(entries)))

    def _places(self, pins: dict[int, bytes]) -> list[Entry]:
        """Says which socket and caches each pinned rank has. Told of one rank, libpmix derives nothing of any."""
        localities = {rank: locality for rank, cpus in pins.items() if (locality := self._locality(cpus))}
        places: list[Entry] = []
        for node, ranks in enumerate(self._ranks_on if localities else ()):
            for index, rank in enumerate(ranks):
                place: list[Entry] = [("pmix.rank", RANK, rank), ("pmix.nodeid", UINT32, node)]
                place += [("pmix.lrank", UINT16, index), ("pmix.nrank", UINT16, index)]
                if rank in localities:
                    place.append(("pmix.locstr", STRING, localities[rank]))
                places.append(("pmix.pdata", ARRAY, place))
        return places

    def _locality(self, cpus: bytes) -> bytes | None:
        library, cpuset, locality = self._library, (c_void_p * 2)(), c_char_p()
        parse = getattr(library, "PMIx_Parse_cpuset_string", None)  # since libpmix 4
        if parse and parse(b"hwloc:" + cpus, cpuset) == SUCCESS:
            library.PMIx_server_generate_locality_string(cpuset, byref(locality))
        return locality.value

    def obey(self, type: int, a: int, b: int, tag: int, data: bytes) -> None:
        if type == ASK:
            self._askers[ours := next(self._tags)] = b, tag
            proc = Proc(self._namespace, a)
            if status := self._library.PMIx_server_dmodex_request(byref(proc), self._found, c_void_p(ours)):
                self._on_found(status, 0, 0, ours)
        else:
            self._waiting.pop(tag)(a, data)

    # Asking the supervisor

    def _ask(self, type: int, then: Then, rank: int = 0, data: bytes = b"") -> int:
        self._waiting[tag := next(self._tags)] = then
        self._send(type, rank, c=tag, data=data)
        return SUCCESS

    def _ask_desk(self, verb: int, key: bytes, then: Then, value: bytes = b"", number: int = 0) -> int:
        return self._ask(REQUEST, then, data=DESK_HEAD.pack(verb, number, len(key)) + key + value)

    def _publish(self, key: bytes, rank: int, type: int, text: bytes, then: Then, *, once: bool) -> int:
        return self._ask_desk(PUBLISH, b"pmix " + key, then, b"%d %d %b" % (rank, type, text), once)

    def _ranks(self, procs: list[Proc]) -> list[int]:
        """Returns none unless all are the step's."""
        ranks = {proc.rank for proc in procs}
        if any(proc.namespace != self._namespace for proc in procs) or ranks - {EVERY_RANK, *self._node_of}:
            return []
        return sorted(self._node_of if EVERY_RANK in ranks else ranks)

    def _meet(self, purpose: bytes, procs: list[Proc], then: Then, value: bytes = b"") -> int:
        """libpmix calls us once all of those that are on this node have come."""
        if not (ranks := self._ranks(procs)):
            return NOT_SUPPORTED
        nodes = {self._node_of[rank] for rank in ranks}
        # The desk keeps each node's key, so it must not grow with the ranks. Numbers hash alike in every process.
        return self._ask_desk(MEET, b"%b %d" % (purpose, hash(tuple(ranks))), then, value, len(nodes))

    def _deliver(
        self, callback: int, argument: int, status: int, items: "bytes | ctypes.Array[Info]"
    ) -> None:
        self._lent[tag := next(self._tags)] = items
        Deliver(callback)(status, items or None, len(items), argument, self._release, tag)

    # libpmix's calls

    def _on_client(self, type: int, proc: Proc) -> int:
        self._send(type, proc.rank)
        return DONE_AT_ONCE

    def _on_abort(self, proc: Proc, code: int, words: bytes | None) -> int:
        """Never answered: the rank stays until the step ends, so no other fails first for the loss of it."""
        self._send(ABORT, proc.rank, code, data=(words or b"")[:1000])
        return SUCCESS

    def _on_fence(self, procs: list[Proc], data: int, length: int, callback: int, argument: int) -> int:
        ours, deliver = ctypes.string_at(data, length), partial(self._deliver, callback, argument)
        # The tree takes one fence at a time. One that lists every rank is another, and may be open beside it.
        if [(proc.namespace, proc.rank) for proc in procs] == [(self._namespace, EVERY_RANK)]:
            return self._ask(FENCE, deliver, data=ours)
        return self._meet(b"fence", procs, lambda status, met: deliver(status, met[SERIAL.size :]), ours)

    def _on_modex(self, proc: Proc, callback: int, argument: int) -> int:
        if proc.namespace != self._namespace or proc.rank not in self._node_of:
            return NOT_FOUND
        return self._ask(ASK, partial(self._deliver, callback, argument), proc.rank)

    def _on_found(self, status: int, data: int, length: int, tag: int) -> None:
        self._send(ANSWER, status, *self._askers.pop(tag), ctypes.string_at(data, length))

    def _on_publish(self, proc: Proc, given: list[Info], callback: int, argument: int) -> int:
        """MPI publishes and looks up one text at a time. Keys that begin with `pmix.` are options."""
        names = [info for info in given if not info.key.startswith(b"pmix.")]
        if [info.value.type for info in names] not in ([STRING], [BYTES]):
            return NOT_SUPPORTED
        once = by_key(given).get(b"pmix.persist", Typed()).data.byte == UNTIL_FIRST_READ
        key, value = names[0].key, names[0].value
        return self._publish(key, proc.rank, value.type, text_of(value), done(callback, argument), once=once)

    def _on_lookup(
        self, keys: "ctypes.Array[c_char_p]", given: list[Info], callback: int, argument: int
    ) -> int:
        if not (keys and (key := keys[0])) or keys[1]:
            return NOT_SUPPORTED

        def answered(status: int, value: bytes) -> None:
            if status != SUCCESS:
                Found(callback)(status, None, 0, argument)
                return
            rank, type, text = value.split(b" ", 2)
            found = Published(Proc(self._namespace, int(rank)), key, typed(int(type), text))
            Found(callback)(status, byref(found), 1, argument)

        options = by_key(given)
        seconds = options.get(b"pmix.timeout", Typed()).data.uint32
        return self._ask_desk(
            WAIT_FOR if b"pmix.wait" in options else LOOK_UP, b"pmix " + key, answered, number=seconds
        )

    def _on_unpublish(self, keys: "ctypes.Array[c_char_p]", callback: int, argument: int) -> int:
        if not (keys and keys[0]) or keys[1]:
            return NOT_SUPPORTED
        return self._ask_desk(UNPUBLISH, b"pmix " + keys[0], done(callback, argument))

    def _on_spawn(self, proc: Proc, app: App, callback: int, argument: int) -> int:
        """Open MPI 4 tells only the root of a refusal, and the other ranks wait for ever. So its spawn succeeds, and
        the children's names, which the root looks up and sends to all, are nonsense that gives each an error.
        """
        port = port_of_open_mpi_4(app)

        def answer(status: int, _: bytes) -> None:
            Spawned(callback)(status, b"unborn" if status == SUCCESS else b"", argument)

        def refused(status: int, data: bytes) -> None:
            if port:
                self._publish(b"%b:connect" % port, proc.rank, STRING, b"nobody", answer, once=True)
            else:
                answer(status, data)

        return self._ask(SPAWN, refused, proc.rank, b" ".join(strings(app.argv)))

    def _on_log(self, proc: Proc, given: list[Info], callback: int, argument: int) -> int:
        """libpmix holds a lock meanwhile, so the callback must come from our other thread."""
        streams = (b"pmix.log.stderr", b"pmix.log.stdout")
        texts = [
            info.value.data.string for info in given if info.key in streams and info.value.type == STRING
        ]
        return self._ask(LOG, done(callback, argument), proc.rank, b"".join(filter(None, texts)))

    def _on_group(self, operation: int, name: bytes, procs: list[Proc], callback: int, argument: int) -> int:
        """The making or the end of a group. Open MPI makes one for the number, which names a communicator."""
        members = [Proc(self._namespace, rank) for rank in self._ranks(procs)]

        if operation == END_OF_GROUP and all(self._node_of[one.rank] == self._here for one in members):
            return DONE_AT_ONCE  # libpmix 5.0 would otherwise ask twice, and expect one answer

        def met(status: int, data: bytes) -> None:
            group: list[Entry] = [("pmix.grp.id", STRING, name), ("pmix.grp.mbrs", ARRAY, members)]
            if status == SUCCESS:
                group.append(("pmix.grp.ctxid", SIZE, SERIAL.unpack_from(data)[0]))
            self._deliver(callback, argument, status, infos(group))

        return self._meet(b"group %d %b" % (operation, name), procs, met)


def main() -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # a connection for each rank
    supervisor = Supervisor()
    _, here, _, _, data = supervisor.receive()
    namespace, directory, host, nodes, placement, pins = data.split(b"\0")
    try:
        server = Server(supervisor, namespace, placement, here)
        os.mkdir(directory, 0o700)
        server.start(directory, host, nodes, pins.split(b";"))
    except OSError as error:
        return supervisor.send(UNAVAILABLE, data=os.fsencode(str(error)))
    while True:  # until it kills us
        server.obey(*supervisor.receive())


if __name__ == "__main__":
    main()
