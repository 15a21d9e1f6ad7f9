"""Which rank runs on which node. A rank is a task id."""

from collections.abc import Collection, Sequence
from itertools import groupby
from typing import NamedTuple


class Layout(NamedTuple):
    nodes: Sequence[str]
    node_of: Sequence[int]  # for each rank, an index in `nodes`
    here: int = 0

    @property
    def size(self) -> int:
        return len(self.node_of)

    @property
    def host(self) -> str:
        return self.nodes[self.here]

    def local_ranks(self) -> list[int]:
        return [rank for rank, node in enumerate(self.node_of) if node == self.here]

    def fits(self, tasks: Collection[int]) -> bool:
        """Returns whether it is whole, and gives this node those tasks."""
        return set(self.node_of) == set(range(len(self.nodes))) and self.local_ranks() == sorted(tasks)

    def describe(self, rank: int) -> str:
        return f"rank {rank} on {self.nodes[self.node_of[rank]]}"

    def pmix_maps(self) -> tuple[str, str]:
        """Returns the values of `pmix.nmap` and `pmix.pmap`, from which libpmix derives all else."""
        ranks: list[list[str]] = [[] for _ in self.nodes]
        for rank, node in enumerate(self.node_of):
            ranks[node].append(str(rank))
        return f"pmix[{','.join(self.nodes)}]", f"pmix[{';'.join(map(','.join, ranks))}]"

    def pmi_mapping(self) -> str:
        """Returns the value of `PMI_process_mapping`: blocks of (first node, nodes, ranks on each)."""
        blocks: list[list[int]] = []
        for node, run in groupby(self.node_of):
            count = len(list(run))
            if blocks and blocks[-1][0] + blocks[-1][1] == node and blocks[-1][2] == count:
                blocks[-1][1] += 1
            else:
                blocks.append([node, 1, count])
        return f"(vector,{','.join(f'({first},{nodes},{each})' for first, nodes, each in blocks)})"
