"""`csupervisor node`: the local node that `run` plays, and what this host knows of the cluster's."""

from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from shlex import quote
from typing import Any, NamedTuple

from ..config import document as siteconfig
from ..procs.stderr import to_stderr
from ..rules.errors import Problem
from ..rules.events import Observer
from ..rules.text import message, printable
from ..store import records
from ..store.drains import OWED, Drain, Drains, Sent, sent_drains
from ..store.ledger import dead_ledgers, live_jobs
from ..store.node import Node
from ..store.state import State
from .cluster import host_name, this_node
from .output import emit, emit_json, local_time, paint, timestamp

IN_FLIGHT_NS = 5 * 10**9  # a job that was placed before a drain may arrive just after it


class Cluster(NamedTuple):
    name: str
    earlier: list[Sent]  # a job has arrived since, so the node was resumed
    standing: list[Sent]
    owed: list[Drain]


def node(arguments: Namespace, state: State, env: Mapping[str, str]) -> int:
    local = Node(state)
    if arguments.action == "drain":
        local.drain(arguments.reason, by_administrator=True)
    elif arguments.action == "resume":
        local.resume()
    live, killed = sorted(live_jobs(state)), sorted({ledger.job_id for ledger in dead_ledgers(state)})
    cluster = _cluster(state, list(Drains(state, OWED, Observer()).pending().values()), env)
    own = [printable(reason) for reason in local.reasons()]
    told: list[Sent | Drain] = [*cluster.standing, *cluster.owed] if cluster else []
    reasons = own + [printable(drain.reason) for drain in told]
    word = "DRAIN" if reasons else "ALLOC" if live else "IDLE"
    if arguments.json:
        states = {"state": word, "reason": "; ".join(reasons), "reasons": reasons, "jobs": live}
        emit_json(states | {"cluster": cluster and _as_json(cluster)})
        return 0
    emit(paint(word, "red" if reasons else "green"), *(f"  job: {job}" for job in live))
    emit(*(f"  killed, and waiting for `csupervisor recover`: job {job}" for job in killed))
    if cluster or own:
        emit(f"The local node, which only `run` and `alloc` use, is {'drained' if own else 'in service'}.")
    emit(*(f"  reason: {reason}" for reason in own))
    if cluster:
        emit(*map(printable, _as_text(cluster, arguments)))
    return 0


def _cluster(state: State, owed: list[Drain], env: Mapping[str, str]) -> Cluster | None:
    """Returns None unless this host is a cluster's node."""
    try:
        sent = sent_drains(state)
    except Problem as problem:
        to_stderr(message(str(problem)))
        sent = ()
    arrivals = [name.order for name in records.listing(state) if name.part == records.EXTERN_PART]
    if not (sent or owed or arrivals or _is_configured(env)):
        return None
    name = [host_name(), *(drain.node for drain in sent), *(drain.node for drain in owed if drain.node)][-1]
    resumed = max(arrivals, default=0) - IN_FLIGHT_NS
    earlier = [drain for drain in sent if drain.order < resumed]
    return Cluster(name, earlier, [drain for drain in sent if drain not in earlier], owed)


def _is_configured(env: Mapping[str, str]) -> bool:
    with suppress(Problem):  # `check` tells of that
        return this_node(siteconfig.load(siteconfig.chosen_path(None, env))) is not None
    return False


def _as_json(cluster: Cluster) -> dict[str, Any]:
    drains = [
        {"reason": printable(sent.reason), "sent": timestamp(sent.time), "resumed": sent in cluster.earlier}
        for sent in (*cluster.earlier, *cluster.standing)
    ]
    drains += [{"reason": printable(drain.reason), "sent": None, "resumed": False} for drain in cluster.owed]
    return {"node": cluster.name, "drains": drains}


def _as_text(cluster: Cluster, arguments: Namespace) -> Iterator[str]:
    name = quote(cluster.name)
    if cluster.standing:
        yield f"The cluster's node {name} was drained from here, and no job has arrived since."
    elif cluster.owed:
        yield f"The cluster's node {name} is to be drained, but cranectld has not taken that yet."
    else:
        yield f"The cluster's node {name} has no standing drain from here."
    yield from (f"  sent {local_time(sent.time)}, since resumed: {sent.reason}" for sent in cluster.earlier)
    yield from (f"  sent {local_time(sent.time)}: {sent.reason}" for sent in cluster.standing)
    yield from (f"  not yet taken: {drain.reason}" for drain in cluster.owed)
    yield f"  Its state is cranectld's, and `csupervisor node` cannot change it. To see it: ccontrol show node {name}"
    if arguments.action == "drain" or not (cluster.standing or arguments.action):
        reason = quote(arguments.reason or "TEXT")
        yield f"  To drain it: ccontrol update nodeName={name} state=drain reason={reason}"
    else:
        yield f"  To resume it: ccontrol update nodeName={name} state=resume reason=mended"
