"""Where cranectld is, and the cluster's certificate, from config.yaml."""

import pytest

from csupervisor.config.cluster import Controller, Tls, controller, tls
from csupervisor.rules.errors import Problem

TLS = "TLS:\n Enabled: true\n DomainSuffix: lab\n InternalCertFilePath: c\n InternalKeyFilePath: k\n CaFilePath: a\n"


@pytest.fixture
def config(tmp_path):
    def write(text):
        (tmp_path / "config.yaml").write_text(text)
        return {"CSUPERVISOR_CONFIG": str(tmp_path / "config.yaml")}

    for name in "cka":
        (tmp_path / name).write_text(f"-----BEGIN {name}")
    return write


def test_the_controller_has_a_default_port_and_may_have_an_address(config):
    assert controller(config("ControlMachine: ctl")) == Controller("ctl", "", 10013)
    text = "ControlMachine: ctl.lab\nControlMachineAddr: 127.0.0.2\nCraneCtldForInternalListenPort: 7"
    assert controller(config(text)) == Controller("ctl.lab", "127.0.0.2", 7)


def test_the_certificates_are_read_only_where_tls_is_on(config):
    assert tls(config(TLS)) == Tls("-----BEGIN c", "-----BEGIN k", "-----BEGIN a", "lab")
    assert tls(config(TLS.replace("true", "false").replace(": k", ": gone"))) is None
    assert tls(config("ControlMachine: ctl")) is None


@pytest.mark.parametrize(
    ("read", "text", "cause"),
    [
        (controller, "A: b", "ControlMachine is not set"),
        (controller, "ControlMachine: a\nCraneCtldForInternalListenPort: 65536", "'65536' is not a port"),
        (tls, TLS.replace("true", "maybe"), "'maybe' is not true or false"),
        (tls, TLS.replace(": k", ": gone"), "InternalKeyFilePath: cannot read gone"),
        (tls, TLS.replace(": k", ":"), "InternalKeyFilePath does not name a file"),
        (tls, TLS.replace(": c", ": /dev/zero"), "/dev/zero is not a PEM file"),
    ],
)
def test_a_bad_value_is_named(config, read, text, cause):
    with pytest.raises(Problem, match=f"config.yaml: .*{cause}"):
        read(config(text))
