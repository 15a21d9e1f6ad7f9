"""mpi4py programs that ask more of a launcher than MPI_Init does. Usage: asks.py NAME. Each rank prints a line."""

import os
import sys

from mpi4py import MPI

world = MPI.COMM_WORLD


def plain():
    return world.size, world.allreduce(world.rank)


def fails(call, *arguments):
    try:
        call(*arguments)
    except MPI.Exception:
        return True
    return False


def names():
    """The last rank publishes, and all look up."""
    is_last = world.rank == world.size - 1
    unknown = fails(MPI.Lookup_name, "service")
    world.Barrier()
    if is_last:
        MPI.Publish_name("service", "somewhere")
    world.Barrier()
    found = MPI.Lookup_name("service")
    world.Barrier()
    if is_last:
        MPI.Unpublish_name("service", "somewhere")
    world.Barrier()
    return unknown, found, fails(MPI.Lookup_name, "service")


def connect():
    """The odd ranks connect to the even ones, twice on one port. The first rank of all has no part in it."""
    side = world.Split(world.rank % 2 if world.rank else 2)
    port = world.bcast(MPI.Open_port() if world.rank == 2 else None, root=2)
    seen = []
    for _ in range(2 if world.rank else 0):
        both = side.Connect(port) if world.rank % 2 else side.Accept(port)
        seen.append(both.allgather(world.rank))
        both.Disconnect()
    return seen


def sessions():
    """Communicators of all ranks, and of the odd and the even ones."""
    session = MPI.Session.Init()
    sets = {session.Get_nth_pset(n) for n in range(session.Get_num_psets())}
    group = MPI.Group.Create_from_session_pset(session, "mpi://WORLD")
    sums = []
    for members in (group, group.Incl(range(group.rank % 2, group.size, 2))):
        comm = MPI.Intracomm.Create_from_group(
            members, f"{members.size} from {group.rank % 2 if sums else 0}"
        )
        sums.append(comm.allreduce(group.rank))
        comm.Free()
    session.Finalize()
    return sets >= {"mpi://WORLD", "mpi://SELF"}, sums


def spawn():
    one = fails(world.Spawn, "/bin/true", ["an argument"])
    return one, fails(world.Spawn_multiple, ["/bin/true", "/bin/false"]), world.allreduce(1)


def pool():
    from mpi4py.futures import MPIPoolExecutor

    with MPIPoolExecutor(2) as executor:
        return list(executor.map(abs, [-1, -2]))


def truncate():
    world.Set_errhandler(MPI.ERRORS_ARE_FATAL)
    if world.rank == 0:
        world.Send(bytes(8), 1)
    elif world.rank == 1:
        world.Recv(bytearray(1), 0)
    world.Barrier()


if __name__ == "__main__":
    os.write(1, f"{os.environ['CRANE_PROCID']} {globals()[sys.argv[1]]()}\n".encode())
