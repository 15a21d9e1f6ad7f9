"""`csupervisor node`: the local node that `run` plays, and the cluster's node that this host is."""

from argparse import Namespace
from collections.abc import Mapping

from ..procs.stderr import to_stderr
from ..rules.errors import Problem
from ..rules.text import message, printable
from ..store.ledger import dead_ledgers, live_jobs
from ..store.node import Node
from ..store.state import State
from .cluster_node import ClusterView, Connect
from .output import emit, emit_json, paint

EXIT_USAGE = 2
WHICH_NODE = (
    "this host is a cluster's node, so say which to drain: --cluster, or --local for only `run` and `alloc`"
)


async def node(arguments: Namespace, state: State, env: Mapping[str, str], connect: Connect) -> int:
    local, cluster = Node(state), ClusterView(state, connect)
    in_cluster = arguments.cluster or cluster.has_this_host(env)
    if arguments.cluster:
        await (cluster.drain(arguments.reason) if arguments.action == "drain" else cluster.resume())
    elif arguments.action == "drain":
        if in_cluster and not arguments.local:
            to_stderr(message(WHICH_NODE))
            return EXIT_USAGE
        local.drain(arguments.reason, by_administrator=True)
    elif arguments.action == "resume":
        local.resume()
    if in_cluster:
        await cluster.ask()
    try:
        _show(state, local, cluster if in_cluster else None, as_json=arguments.json)
    except Problem as problem:
        if not arguments.cluster:
            raise
        to_stderr(message(str(problem)))  # the exit status says whether cranectld has taken it
    return 0


def _show(state: State, local: Node, cluster: ClusterView | None, *, as_json: bool) -> None:
    live, killed = sorted(live_jobs(state)), sorted({ledger.job_id for ledger in dead_ledgers(state)})
    own = [printable(reason) for reason in local.reasons()]
    reasons = own + (cluster.reasons() if cluster else [])
    word = "DRAIN" if reasons else "ALLOC" if live or (cluster and cluster.has_jobs) else "IDLE"
    if as_json:
        states = {"state": word, "reason": "; ".join(reasons), "reasons": reasons, "jobs": live}
        emit_json(states | {"cluster": cluster and cluster.as_json()})
        return
    emit(paint(word, "red" if reasons else "green"), *(f"  job: {job}" for job in live))
    emit(*(f"  killed, and waiting for `csupervisor recover`: job {job}" for job in killed))
    if cluster or own:
        emit(f"The local node, which only `run` and `alloc` use, is {'drained' if own else 'in service'}.")
    emit(*(f"  reason: {reason}" for reason in own))
    if cluster:
        emit(*map(printable, cluster.as_text()))
