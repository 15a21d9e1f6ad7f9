"""An ssh login waits for its job's Prolog."""

import os

import psutil
import pytest

from .standins import SUCCESS, until
from .standins.node import CONFIG
from .test_craned_companions import configure


def is_stopped(process):
    return psutil.Process(process.pid).status() == psutil.STATUS_STOPPED


def login_during_prolog(node, ending):
    """With the companions, and before any step, so that it is the login that calls for the Prolog."""
    gate = node.gate()
    configure(node)
    node.script("prolog.d/50", f"#CHOOK --directives\n{gate}\necho export LICENCE=27000@x\n{ending}")
    CONFIG.write_text(CONFIG.read_text() + "\nCsupervisor: {PrivateDirs: /tmp}\n")
    job, login = node.job().start(), node.bystander("sleep", "1000")
    assert job.extern.adopt(login.pid) == SUCCESS
    gate.reached()
    assert is_stopped(login)
    gate.open()
    until(lambda: not is_stopped(login), "the login to go on")
    return job


@pytest.mark.kernel
def test_it_then_has_the_prologs_exports_and_the_path_of_the_jobs_tmp(node):
    env = login_during_prolog(node, "").extern.environment()
    assert (env["LICENCE"], env["CRANE_JOB_ID"], os.listdir(env["CRANE_JOB_TMP"])) == ("27000@x", "42", [])


def test_it_is_given_nothing_if_the_prolog_fails(node):
    assert login_during_prolog(node, "exit 1").extern.environment() is None
