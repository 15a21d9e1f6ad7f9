"""`site` runs jobs as this machine allows; `each_site` runs them with cgroups and then without."""

import subprocess
from contextlib import closing

import pytest

from .harness import HIDE_CGROUPS, NO_CGROUPS, Site


@pytest.fixture
def site(tmp_path):
    with closing(Site(tmp_path / "site")) as site:
        yield site


@pytest.fixture
def lone_site(site):
    """A site that counts no other test's jobs, since it has a network namespace to itself."""
    with subprocess.Popen(
        ["unshare", "--net", "sh", "-c", "echo; read -r _"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        if not holder.stdout.readline():
            pytest.skip("needs a network namespace")
        site.wrapper = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
        yield site


@pytest.fixture(scope="session")
def has_cgroups(tmp_path_factory):
    with closing(Site(tmp_path_factory.mktemp("probe"))) as site:
        return not site.run().said(NO_CGROUPS)


@pytest.fixture(scope="session")
def without_cgroups(has_cgroups):
    """The wrapper under which `run` has only the process tree to go by."""
    if not has_cgroups:
        return []
    if subprocess.run([*HIDE_CGROUPS, "true"], capture_output=True).returncode:
        pytest.skip("hiding the cgroups needs a mount namespace")
    return HIDE_CGROUPS


@pytest.fixture
def tree_site(site, without_cgroups):
    site.wrapper = list(without_cgroups)
    return site


@pytest.fixture(params=["cgroups", pytest.param("tree", marks=pytest.mark.tree)])
def each_site(request, site, has_cgroups):
    if request.param == "tree":
        return request.getfixturevalue("tree_site")
    if not has_cgroups:
        pytest.skip("needs root or a delegated cgroup")
    return site
