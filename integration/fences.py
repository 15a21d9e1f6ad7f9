"""A PMIx client that fences among some ranks. Usage: fences.py RANK,RANK... RANK,RANK...

Each rank that is named puts its number, fences with the rest of its list, and prints what it then has of theirs
without asking another node. Meanwhile a fence of the whole step is open, which rank 0 joins last.
"""

import sys
from ctypes import CDLL, POINTER, byref, c_size_t
from queue import SimpleQueue

from pmix_server import BOOL, STRING, SUCCESS, Done, Proc, Typed, infos, typed

GLOBAL = 3
pmix, me = CDLL("libpmix.so.2"), Proc()
statuses = SimpleQueue()
passed = Done(lambda status, _: statuses.put(status))


def call(name, *arguments):
    status = pmix[f"PMIx_{name}"](*arguments)
    assert status == SUCCESS, (name, status)


def option(name):
    return infos([(name, BOOL, True)]), c_size_t(1)


def get(proc):
    call("Get", byref(proc), b"number", *option("pmix.immediate"), byref(value := POINTER(Typed)()))
    return value.contents.data.string.decode()


def join_whole_fence():
    call("Fence_nb", None, c_size_t(0), None, c_size_t(0), passed, None)


call("Init", byref(me), None, c_size_t(0))
lists = ([int(rank) for rank in word.split(",")] for word in sys.argv[1:])
procs = [Proc(me.namespace, rank) for ranks in lists if me.rank in ranks for rank in ranks]
if me.rank != 0:
    join_whole_fence()
if procs:
    call("Put", GLOBAL, b"number", byref(typed(STRING, b"%d" % me.rank)))
    call("Commit")
    call("Fence", (Proc * len(procs))(*procs), c_size_t(len(procs)), *option("pmix.collect"))
sys.stdout.write(" ".join(map(get, procs)) + "\n")
if me.rank == 0:
    join_whole_fence()
assert statuses.get() == SUCCESS
call("Finalize", None, c_size_t(0))
