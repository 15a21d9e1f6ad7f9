"""An sshd on a node, with Crane's PAM module."""

import shutil
import socket
from contextlib import suppress
from pathlib import Path

import pytest

from ..standins import until
from .site import ETC

PORT = 2222
PAM = """
account required {module}
session required {module}
auth required pam_permit.so
"""
CONFIG = f"""
Port {PORT}
ListenAddress {{address}}
HostKey {ETC}/ssh_host
AuthorizedKeysFile {ETC}/ssh_%u.pub
PasswordAuthentication no
KbdInteractiveAuthentication no
StrictModes no
PidFile none
UsePAM yes
"""


class Ssh:
    def __init__(self, prefix, login, node):
        self._login, self._node = login, node
        sshd, module = shutil.which("sshd", path=node.path), next(prefix.glob("lib*/**/pam_crane.so"), None)
        if not (sshd and module):
            pytest.skip(f"needs sshd (openssh-server), and pam_crane.so under {prefix}/lib or lib64")
        Path("/etc/pam.d/sshd").write_text(PAM.format(module=module))
        (ETC / "sshd_config").write_text(CONFIG.format(address=node.address))
        Path("/run/sshd").mkdir(exist_ok=True)
        for name in ("host", "alice", "bob"):
            login.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", ETC / f"ssh_{name}")
            shutil.chown(ETC / f"ssh_{name}", "root" if name == "host" else name)
        node.start(sshd, "-D", "-e", "-f", ETC / "sshd_config")
        until(self._listens, "sshd")

    def _listens(self):
        with suppress(ConnectionRefusedError), socket.create_connection((self._node.address, PORT)):
            return True

    def popen(self, user, command):
        options = [
            "-F",
            "none",
            "-oStrictHostKeyChecking=no",
            "-oUserKnownHostsFile=/dev/null",
            "-oBatchMode=yes",
        ]
        argv = ["ssh", *options, "-i", ETC / f"ssh_{user}", "-p", PORT, self._node.name, command]
        return self._login.popen(*argv, user=user)
