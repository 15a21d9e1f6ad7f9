"""What every suite needs: the same signals however it was started, and a way to share its tests out."""

import hashlib
import os
import signal
from functools import cache, partial
from itertools import chain, pairwise
from pathlib import Path

import pytest


def pytest_configure():
    """`nohup` and `&` leave signals ignored, which children inherit. A handler is not inherited."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in set(signal.Signals) - {signal.SIGPIPE, signal.SIGXFSZ}:  # Popen restores those two
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    """Runs that name one directory in CSUPERVISOR_TEST_CLAIMS share the tests: each takes the next free one."""
    claims = os.environ.get("CSUPERVISOR_TEST_CLAIMS")
    if not claims or session.testsfailed or session.config.option.collectonly:
        return None
    claim = cache(partial(_claim, Path(claims)))
    mine = (item for item in session.items if claim(_unit(item)))
    for item, following in pairwise(chain(mine, [None])):
        item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
        if session.shouldfail:
            raise session.Failed(session.shouldfail)
    return True


def _unit(item):
    return str(item.path) if item.get_closest_marker("together") else item.nodeid


def _claim(claims, unit):
    try:
        (claims / hashlib.sha256(unit.encode()).hexdigest()).mkdir()
    except FileExistsError:
        return False
    return True
