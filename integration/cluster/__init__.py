"""Tests against an installed CraneSched: `make test-cluster CRANE=PREFIX`. docs/testing.md says what it needs.

Each test starts a cluster of its own inside `private-node.sh`, and drives it only through Crane's commands:

    def test_a_job(start):
        cluster = start(nodes=2, mode=COMPANIONS, prolog="exit 0")
        job = cluster.cbatch("crun -N2 --mem 100M hostname", "-N2")
        assert job.result() == ("Completed", 0)

Afterwards nothing may be left, every daemon must live, and cacct, cinfo and `csupervisor show` must agree.
"""
