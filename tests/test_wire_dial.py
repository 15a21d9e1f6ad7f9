"""We accept the certificates that gRPC's C core accepts, and no others. Both are asked, on loopback."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest

from csupervisor.craned.wire.names import names_of

DIAL = """
import asyncio, json, os, sys
vars(os).pop("memfd_create", None)
from csupervisor.config.cluster import Tls
from csupervisor.craned.wire.dial import dial
from csupervisor.procs.reaper import Reaper

async def main(hosts, port, tls):
    reaper, answers, loaded = Reaper(0), {}, set(sys.modules)
    for host in hosts:
        try:
            (await dial(reaper, host, port, Tls(*tls), "localhost")).close()
            answers[host] = ""
        except OSError as error:
            answers[host] = str(error)
    assert set(sys.modules) == loaded, set(sys.modules) - loaded
    print(json.dumps(answers))

asyncio.new_event_loop().run_until_complete(main(*json.load(sys.stdin)))
"""


def certificate(directory, common_name, others=""):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert"
    names = ["-subj", f"/CN={common_name}", *["-addext", f"subjectAltName={others}"] * bool(others)]
    subprocess.run([*command.split(), *names], cwd=directory, check=True, capture_output=True)
    return (directory / "cert").read_text(), (directory / "key").read_text()


@contextmanager
def serving(cert, key):
    server = grpc.server(ThreadPoolExecutor(1))
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(key.encode(), cert.encode())]))
    server.start()
    try:
        yield port
    finally:
        server.stop(0).wait()


def refusals(hosts, port, cert, key, suffix=""):
    request = json.dumps([hosts, port, [cert, key, "", suffix]])
    return json.loads(subprocess.check_output([sys.executable, "-c", DIAL], input=request, text=True))


def c_core_accepts(host, port, cert):
    options = [("grpc.ssl_target_name_override", host), ("grpc.enable_http_proxy", 0)]
    with grpc.secure_channel(
        f"127.0.0.1:{port}", grpc.ssl_channel_credentials(cert.encode()), options
    ) as line:
        with pytest.raises(grpc.RpcError) as answer:
            line.unary_unary("/no/Method")(b"", timeout=30)
        return answer.value.code() == grpc.StatusCode.UNIMPLEMENTED


@pytest.mark.parametrize(
    ("names", "good", "bad"),
    [
        (
            ("cn.other.test", "DNS:*.crane.test,DNS:*.lab,DNS:n*.part.test,DNS:plain,IP:127.0.0.9"),
            ["a.crane.test", "login_1.crane.test", "A.Crane.TEST", "a.crane.test.", "plain", "127.0.0.9"],
            ["crane.test", "a.b.crane.test", "a.b.lab", "n1.part.test", "cn.other.test", "127.0.0.8"],
        ),
        (("*.crane.test",), ["login_1.crane.test"], ["a.other.test"]),
    ],
)
def test_a_name_is_verified_as_the_c_core_does(tmp_path, names, good, bad):
    cert, key = certificate(tmp_path, *names)
    with serving(cert, key) as port:
        assert [host for host in good + bad if c_core_accepts(host, port, cert)] == good
        ours = refusals(good + bad, port, cert, key)
    assert [host for host, refusal in ours.items() if not refusal] == good
    assert all(f"not valid for '{host}'" in ours[host] for host in bad)


def test_a_short_or_full_name_is_reached_and_a_strangers_certificate_or_a_bad_name_is_an_error(tmp_path):
    cert, key = certificate(tmp_path, "internal", "DNS:*.crane.test")
    strangers = certificate(tmp_path, "internal", "DNS:*.crane.test")
    with serving(cert, key) as port:
        ours = refusals(["login_1", "login1.crane.test", "a..b"], port, cert, key, "crane.test")
        assert [bool(refusal) for refusal in ours.values()] == [False, False, True]
        assert "certificate verify failed" in refusals(["login1"], port, *strangers, "crane.test")["login1"]


@pytest.mark.parametrize(
    ("host", "names"),
    [
        ("ctl", ["ctl.crane.test", "ctl"]),
        ("ctl.rack1", ["ctl.rack1.crane.test", "ctl.rack1"]),
        ("ctl.CRANE.test", ["ctl.CRANE.test"]),
        ("ctl.other.test.", ["ctl.other.test."]),
        ("::1", ["::1"]),
    ],
)
def test_the_suffix_is_added_at_most_once(host, names):
    assert names_of(host, "crane.test") == names
