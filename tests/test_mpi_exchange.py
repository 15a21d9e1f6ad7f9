"""The tree and the exchange between nodes, over real sockets on loopback."""

import asyncio
import math
import random
import re
import socket
from collections import defaultdict

import pytest

from benchmarks.simulation import Relay, Simulation
from csupervisor.mpi import tree
from csupervisor.mpi.connection import MAX_DATA
from csupervisor.mpi.desk import SERIAL, Answer, Verb, request
from csupervisor.mpi.layout import Layout

from .harness import PATIENCE


def simulate(count, play):
    async def main():
        async with asyncio.timeout(PATIENCE), Simulation(count) as simulation:
            return await play(simulation)

    return asyncio.run(main())


async def endings(nodes):
    return set(await asyncio.gather(*(node.ending for node in nodes)))


@pytest.mark.parametrize("count", [2, 3, 4, 5, 12, 256])
def test_a_fence_brings_all_data_to_all_in_a_logarithm_of_messages(count):
    async def play(simulation):
        for turn in "ab":
            parts = [f"{turn}{node:03};".encode() * 500 for node in range(count)]
            (result,) = set(await simulation.fence(parts))
            assert sorted(result.split(b";")) == sorted(b"".join(parts).split(b";"))
            traffic = simulation.traffic
            most = max(*traffic.messages_sent.values(), *traffic.messages_received.values())
            assert most <= math.ceil(math.log2(count))

    simulate(count, play)


def test_all_nodes_end_for_the_same_one_of_many_failures():
    async def play(simulation):
        for node in simulation.nodes[5:]:
            node.propose(node.layout.host.encode())
        return await endings(simulation.nodes)

    assert len(simulate(20, play)) == 1


def test_a_lost_node_is_named_on_both_sides_of_it():
    async def play(simulation):
        await simulation.nodes.pop(1).close()
        return await endings(simulation.nodes)

    assert {ending.split(b" lost ")[0] for ending in simulate(9, play)} == {b"the supervisor on node1"}


def test_a_fence_past_the_limit_ends_the_step():
    async def play(simulation):
        fence = asyncio.create_task(simulation.fence([bytes(MAX_DATA // 2)] * 3))
        found = await endings(simulation.nodes)
        assert fence.cancel()
        return found

    assert simulate(3, play) == {b"the ranks put 48 MiB into one fence; the limit is 32 MiB"}


def test_any_node_can_ask_for_any_ranks_data():
    async def play(simulation):
        for node in simulation.nodes:
            for rank in range(11):
                node.ask(rank, node.layout.here, 100 + rank)
                assert await node.answers.get() == (100 + rank, b"rank %d" % rank)

    simulate(11, play)


class Published(Relay):
    """The other node's card has come, whatever has become of the node."""

    def __init__(self, card):
        self._card = card

    async def send(self, *_):
        return True

    def card_of(self, _):
        (card := asyncio.get_running_loop().create_future()).set_result(self._card)
        return card


def join_error(here, card):
    async def main():
        with pytest.raises(tree.JoinError) as caught:
            await tree.join(Layout("ab", [0, 1], here), Published(card), 0.2, None)
        return str(caught.value)

    return asyncio.run(main())


def test_a_neighbour_that_has_published_and_is_not_there_is_named():
    with socket.socket() as unheard:
        unheard.bind((Relay.address, 0))
        card = tree.CARD.pack(tree.VERSION, port := unheard.getsockname()[1], bytes(32))
        assert join_error(0, card) == "a had no connection with b after 0.2 s"
        assert join_error(1, card) == f"b cannot connect to a, port {port}: Connection refused"
        unheard.listen()
        assert join_error(1, card) == "b had no connection with a after 0.2 s"


def test_every_node_of_a_deep_tree_learns_which_one_is_missing():
    async def main():
        cards, nodes = defaultdict(asyncio.get_running_loop().create_future), Simulation(15).nodes
        del nodes[4]

        async def join(node):
            try:
                await tree.join(node.layout, Relay(node.layout.host, cards), 1, node.attach)
            except tree.JoinError as error:
                node.broken(str(error))

        await asyncio.gather(*map(join, nodes))
        found = await endings(nodes)
        await asyncio.gather(*(node.close() for node in nodes))
        return found

    assert asyncio.run(main()) == {b"node4 did not join the step within 1 s"}


def test_a_parent_without_the_secret_is_not_believed():
    async def main():
        async def answer(reader, writer):
            writer.write(await reader.readexactly(32))

        async with await asyncio.start_server(answer, Relay.address) as server:
            card = tree.CARD.pack(tree.VERSION, server.sockets[0].getsockname()[1], bytes(32))
            with pytest.raises(tree.JoinError, match="is not the step's supervisor"):
                await tree.join(Layout("ab", [0, 1], 1), Published(card), PATIENCE, None)

    asyncio.run(main())


def test_the_card_of_another_supervisor_is_refused_by_name():
    assert join_error(0, b"40123") == "the supervisor on b cannot work with the one on a"


def test_the_pmi_mapping_spells_out_any_placement():
    chance = random.Random(1)
    for _ in range(200):
        node_of = [chance.randrange(3) for _ in range(chance.randint(1, 9))]
        blocks = re.findall(r"\((\d+),(\d+),(\d+)\)", Layout("abc", node_of).pmi_mapping())
        spelled = [
            int(first) + n
            for first, nodes, each in blocks
            for n in range(int(nodes))
            for _ in range(int(each))
        ]
        assert spelled == node_of
    assert Layout("abc", [0, 0, 1, 1, 2]).pmi_mapping() == "(vector,(0,2,2),(2,1,1))"


def meet(nodes, value):
    """Returns a future of each node's answer."""
    answers = [asyncio.get_running_loop().create_future() for _ in nodes]
    for node, answer in zip(nodes, answers, strict=True):
        data = request(Verb.MEET, b"some", value, len(nodes))
        node.request(data, lambda *reply, answer=answer: answer.set_result(reply))
    return answers


def test_a_meeting_brings_the_data_of_its_nodes_to_each():
    async def play(simulation):
        return set(await asyncio.gather(*meet(simulation.nodes[5::2], b"part;")))

    assert simulate(12, play) == {(Answer.DONE, SERIAL.pack(1) + b"part;" * 4)}


@pytest.mark.parametrize(
    ("count", "each"), [(4, MAX_DATA // 2), (64, 256 << 10)], ids=["in its parts", "in its answers"]
)
def test_a_meeting_past_the_limit_ends_the_step_and_leaves_no_node_waiting(count, each):
    async def play(simulation):
        meet(simulation.nodes[1:], bytes(each))
        return await endings(simulation.nodes)

    (ending,) = simulate(count, play)
    assert b"listed ranks" in ending and b"32 MiB" in ending
