"""torch.distributed, Lightning and JAX on two nodes. Only `make test-frameworks` runs these."""

from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PYTHON, PEERS = ROOT / "build/frameworks/bin/python", ROOT / "integration/programs/peers.py"


@pytest.mark.parametrize("framework", ["torch", "lightning", "jax"])
def test_the_processes_of_a_step_find_each_other(start, framework):
    cluster = start(nodes=2, config={"EnableSlurmCompatibleEnv": True})
    shape = ["-N2", "--ntasks-per-node", "2", "--mem", "1900M"]
    for name in ("node1", "node2"):  # Gloo wants a device with exactly its host's address
        cluster.login.run("ip", "address", "replace", f"{cluster[name].address}/24", "dev", "lo")
    job = cluster.cbatch(f"crun --quiet {' '.join(shape)} {PYTHON} {PEERS} {framework}", *shape)
    assert job.result() == ("Completed", 0), job.output
    lines = sorted(line for line in job.output.splitlines() if line.startswith("rank "))
    hosts = [line.split()[5].rstrip(",") for line in lines]
    assert sorted(hosts) == ["node1", "node1", "node2", "node2"]
    assert lines == [f"rank {rank} of 4 on {host}, sum 6" for rank, host in enumerate(hosts)]
