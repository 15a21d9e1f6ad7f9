"""Where the cluster's nodes are. After f09bacd4, an entry of `Nodes` may give host names and addresses beside names."""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from ..rules.errors import Problem
from .document import chosen_path, load
from .gres import MAX_NAMES, expand


class Host(NamedTuple):
    name: str  # what its certificate is for
    address: str = ""  # where to connect; empty to look the name up


def hosts(env: Mapping[str, str]) -> dict[str, Host]:
    """Returns those that are set apart, by the node's name. Any other node's name is its host's. It can block."""
    found: dict[str, Host] = {}
    with suppress(Problem):  # the names alone may well do
        document = load(chosen_path(None, env), only=["Nodes"])
        for entry in document.root.child("Nodes").items:
            if entry.get("NodeHostname") or entry.get("NodeAddr"):
                keys, room = ("name", "NodeHostname", "NodeAddr"), MAX_NAMES - len(found)
                nodes, names, addresses = (expand(document, entry.child(key), room) for key in keys)
                places = map(Host, names or nodes, addresses or [""] * len(nodes))
                found |= zip(nodes, places, strict=False)  # the daemons refuse lists of unequal lengths
    return found


def node_of(host_name: str, env: Mapping[str, str]) -> str:
    """Returns the name by which cranectld knows a host, which the config may give by its short name. It can block."""
    nodes = {host.name: node for node, host in hosts(env).items()}
    return nodes.get(host_name) or nodes.get(host_name.partition(".")[0], host_name)
