"""X11 for crun, direct and forwarded."""

import socket
import stat
import struct
from pathlib import Path

import pytest

from .standins import ALICE, HOME, PATIENCE, PROBE, until

pytestmark = pytest.mark.native

COOKIE = "00112233445566778899aabbccddeeff"
FAMILY_LOCAL, FAMILY_WILD = 256, 65535


def x11_frame(job, command, *, forwarded):
    x11 = {"target": "login1", "port": 6010, "cookie": COOKIE, "enable_forwarding": forwarded}
    inherited = {"DISPLAY": "desk:0", "XAUTHORITY": "/desk"}
    return job.crun(command, meta={"x11": True, "x11_meta": x11}, env=inherited)


def authority_entries(path):
    """Each is (family, address, display, protocol, cookie)."""
    with open(path, "rb") as file:
        while family := file.read(2):
            yield *struct.unpack(">H", family), *(file.read(int.from_bytes(file.read(2))) for _ in range(4))


@pytest.mark.parametrize("forwarded", [False, True], ids=["direct", "forwarded"])
def test_a_task_gets_a_display_and_a_private_cookie_file_for_as_long_as_it_runs(node, job, forwarded):
    gate = node.gate()
    step = job.launch(x11_frame(job, f"{PROBE} task; {gate}", forwarded=forwarded))
    env = node.seen["task"].env
    host, display = env["DISPLAY"].split(":")
    assert host == "" and 20 <= int(display) <= 99 if forwarded else (host, display) == ("login1", "10")
    file = Path(env["XAUTHORITY"])
    assert file.parent == Path(HOME, ".crane/xauth") and file.name.startswith(".Xauthority-")
    for path, mode in [(file, 0o600), (file.parent, 0o700), (file.parent.parent, 0o700)]:
        assert (path.stat().st_uid, stat.S_IMODE(path.stat().st_mode)) == (ALICE, mode)
    family, address, *entry = next(authority_entries(file))
    assert entry == [display.encode(), b"MIT-MAGIC-COOKIE-1", bytes.fromhex(COOKIE)]
    assert not forwarded or family == FAMILY_WILD or (family, address) == (FAMILY_LOCAL, b"node1")
    gate.open()
    assert step.finish() == ("Completed", 0)
    assert not file.exists() and COOKIE not in step.log.read_text()


def test_each_client_is_forwarded_on_its_own_until_one_side_closes(node, job):
    gate = node.gate()
    with socket.create_server(("127.0.0.1", 6020)):  # Another step's display.
        step = job.launch(frame := x11_frame(job, f"{PROBE} task; {gate}", forwarded=True))
        address = ("127.0.0.1", 6000 + int(node.seen["task"].env["DISPLAY"][1:]))
    crun, clients = node.crun(frame), {}
    for greeting in (b"first", b"second", b"third"):
        client = socket.create_connection(address, PATIENCE)
        client.sendall(greeting)
        until(lambda expected=greeting: expected in crun.x11.values(), f"{greeting} to reach crun")
        clients[list(crun.x11)[-1]] = client
    for connection, client in clients.items():
        crun.send_x11(connection, b"to %d" % connection)
        assert client.recv(100) == b"to %d" % connection
    first, second, third = clients
    clients[first].close()
    assert until(lambda: crun.x11_closed, "the client's close") == {first}
    crun.send_x11(second, b"bye", eof=True)
    assert (clients[second].recv(100), clients[second].recv(100)) == (b"bye", b"")
    gate.open()
    assert step.finish() == ("Completed", 0)
    assert (clients[third].recv(100), crun.dropped) == (b"", 0)
    for client in clients.values():
        client.close()


def test_the_cookie_file_is_made_with_the_users_rights(job):
    Path("/etc/crane/roots").mkdir(0o755)
    Path(HOME, ".crane").symlink_to("/etc/crane/roots")
    assert job.run(x11_frame(job, "true", forwarded=False))[1] != 328
    assert list(Path("/etc/crane/roots").iterdir()) == []
    assert Path("/etc/crane/roots").stat().st_uid == 0
