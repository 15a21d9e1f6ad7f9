"""What every cluster of a run starts from."""

import shutil

from ..standins import CSUPERVISOR
from .cluster import VAR, Cluster, wipe
from .machines import LOGS, Host
from .services import Mongo
from .site import Site

FIRST_JOB_ID = 100  # craned can lose a shorter CRANE_JOB_ID, which one test is about


def make_seed(prefix):
    """The database and cranectld's files of a cluster that knows alice and bob, and has used up its short ids."""
    LOGS.mkdir()
    wipe()
    host = Host(prefix)
    host.run("ip", "address", "add", f"{host.address}/24", "dev", "lo")  # and so each node's
    mongo = Mongo(host)
    cluster = Cluster(prefix, Site(CSUPERVISOR))
    try:
        login = cluster.start().login
        login.run("cacctmgr", "add", "account", "lab", "Partition=CPU", "QosList=UNLIMITED")
        for user in ("alice", "bob"):
            login.run("cacctmgr", "add", "user", user, "Account=lab")
        mongo.save()
        cluster.cbatch("", "--hold", "--repeat", FIRST_JOB_ID - 1)
        login.run("ccancel", "--user", "alice")
        cluster.site.supervisor = None  # No job has reached a node.
        assert cluster.settle() == []
        login.stop("cranectld")
    except BaseException:
        cluster.print_logs()
        raise
    finally:
        cluster.destroy()
    return mongo, shutil.copytree(VAR / "cranectld", "/var/lib/cluster-controller")
