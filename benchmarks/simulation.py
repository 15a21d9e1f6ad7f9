"""Many nodes' supervisors in one process: the real tree and exchange over loopback, with no ranks."""

import asyncio
from collections import Counter, defaultdict

from csupervisor.mpi import tree
from csupervisor.mpi.connection import Messages
from csupervisor.mpi.exchange import Exchange, Fence
from csupervisor.mpi.layout import Layout

JOIN_SECONDS = 60


class Relay:
    address = "127.0.0.1"

    def __init__(self, name: str, cards: defaultdict):
        """`cards` has a future for each sender and receiver."""
        self._name, self._cards = name, cards

    async def find(self, nodes):
        return {node: [self.address] for node in nodes}

    async def send(self, node, card):
        self._cards[self._name, node].set_result(card)
        return True

    def card_of(self, node):
        return self._cards[node, self._name]


class Traffic:
    """By node, headers included."""

    def __init__(self):
        self.messages_sent, self.bytes_sent = Counter(), Counter()
        self.messages_received, self.bytes_received = Counter(), Counter()


class Node(Exchange):
    """An exchange that counts what arrives, and is its own listener."""

    def __init__(self, layout: Layout, cluster: "Simulation"):
        super().__init__(layout, self)
        self.layout, self._cluster = layout, cluster
        self.ending = asyncio.get_running_loop().create_future()
        self.answers = asyncio.Queue()

    def _receive(self, source, type, a, b, c, data):
        traffic, size = self._cluster.traffic, Messages.HEADER.size + len(data)
        traffic.messages_sent[source] += 1
        traffic.bytes_sent[source] += size
        traffic.messages_received[self.layout.here] += 1
        traffic.bytes_received[self.layout.here] += size
        super()._receive(source, type, a, b, c, data)

    def broken(self, reason):
        self.propose(reason.encode())

    def ended(self, ending):
        self.ending.set_result(ending)

    def asked(self, rank, node, tag):
        self.answer(0, node, tag, b"rank %d" % rank)

    def answered(self, status, tag, data):
        self.answers.put_nowait((tag, data))


class Simulation:
    """Rank N is on node N."""

    def __init__(self, count: int):
        names = [f"node{number}" for number in range(count)]
        self.nodes = [Node(Layout(names, range(count), here), self) for here in range(count)]
        self.traffic = Traffic()

    async def __aenter__(self):
        cards = defaultdict(asyncio.get_running_loop().create_future)
        async with asyncio.TaskGroup() as group:
            for node in self.nodes:
                relay = Relay(node.layout.host, cards)
                group.create_task(tree.join(node.layout, relay, JOIN_SECONDS, node.attach))
        return self

    async def __aexit__(self, *_):
        await asyncio.gather(*(node.close() for node in self.nodes))

    async def fence(self, parts: list[bytes]) -> list[bytes]:
        """What each node got. `traffic` is then that of this fence."""
        self.traffic = Traffic()
        results = [asyncio.get_running_loop().create_future() for _ in self.nodes]
        for node, part, result in zip(self.nodes, parts, results, strict=True):
            node.fence(Fence.PMIX, part, result.set_result)
        return await asyncio.gather(*results)
