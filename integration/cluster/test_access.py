"""A cluster with TLS, and ssh logins that Crane's PAM module hands to a job."""

import shutil

import pytest

from ..standins import PROBE, processes
from .ssh import Ssh


@pytest.fixture
def tls(prefix):
    if not shutil.which("vault", path=f"{prefix}/bin:/usr/bin:/usr/local/bin"):
        pytest.skip("needs vault, with which cranectld signs users' certificates")
    return True


def test_with_tls_crun_works_and_a_prolog_drains(start, tls, mode):
    prolog = '[ "$CRANE_JOB_NAME:$HOSTNAME" != sick:node2 ]'
    cluster = start(tls=tls, mode=mode, nodes=2, prolog=prolog)
    assert sorted(cluster.crun("-N2", "hostname").finish().stdout.split()) == ["node1", "node2"]
    job = cluster.cbatch("crun --quiet -N2 --mem 50M sleep 1000; sleep 1000", "-N2", "--job-name", "sick")
    assert (job.result(), list(cluster.drains())) == (("Failed", 329), ["node2"])


def test_with_tls_a_step_on_another_node_keeps_its_result(start, tls, gate):
    epilog = gate()
    slow = f'[ "$CRANE_STEP_ID" = 1 ] || {{ {epilog}; sleep 3; }}'
    cluster = start(tls=tls, nodes=2, hooks={"TaskEpilog": slow})
    other = "$([ $HOSTNAME = node1 ] && echo node2 || echo node1)"
    job = cluster.cbatch(f"crun --quiet -N1 -n1 --nodelist {other} --mem 50M 'exit 3'", "-N2")
    epilog.reached()
    job.cancel()
    epilog.open()
    assert job.step_result(2) == ("Failed", 3)


def test_an_ssh_login_joins_its_users_job_and_ends_with_it(start, prefix, gate, mode):
    running, logged_in, cluster = gate(), gate(), start(mode=mode, epilog="")
    ssh = Ssh(prefix, cluster.login, cluster["node1"])
    job = cluster.cbatch(str(running))
    running.reached()
    login = ssh.popen("alice", f"{PROBE} login; {logged_in}; true")
    shell = logged_in.reached()
    seen = cluster.seen["login"]
    assert (f"/job_{job.id}/step_0/" in seen.cgroup() + "/", seen.env["CRANE_JOB_ID"]) == (True, str(job.id))
    running.open()
    assert job.result() == ("Completed", 0)
    cluster.seen["Epilog@node1"]
    assert (processes.alive(shell), login.wait(60) != 0) == (False, True)


def test_a_user_with_no_job_on_the_node_is_kept_out(start, prefix, gate):
    running, cluster = gate(), start()
    ssh = Ssh(prefix, cluster.login, cluster["node1"])
    cluster.cbatch(str(running))
    running.reached()
    assert (ssh.popen("bob", "true").wait(60), ssh.popen("alice", "true").wait(60)) == (255, 0)
    running.open()
