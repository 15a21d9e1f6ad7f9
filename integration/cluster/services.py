"""What cranectld needs beside it: MongoDB and, for TLS, Vault with the cluster's certificates."""

import json
import subprocess
import urllib.request
from contextlib import suppress
from pathlib import Path

import pymongo

from ..standins import until
from .machines import DEADLINE

DOMAIN = "crane.test"
DATABASE = {
    "CraneEmbeddedDbBackend": "Unqlite",
    "CraneCtldDbPath": "cranectld/embedded.db",
    "DbHost": "127.0.0.1",
    "DbPort": 27017,
    "DbReplSetName": "crane",
    "DbName": "crane",
}
VAULT = {"Enabled": True, "Addr": "127.0.0.1", "Port": 8200, "Username": "crane", "Password": "test"}
CERTIFICATES = Path("/etc/crane/tls")
TLS = {
    "Enabled": True,
    "InternalCertFilePath": f"{CERTIFICATES}/internal.pem",
    "InternalKeyFilePath": f"{CERTIFICATES}/internal.key",
    "ExternalCertFilePath": f"{CERTIFICATES}/external.pem",
    "ExternalKeyFilePath": f"{CERTIFICATES}/external.key",
    "CaFilePath": f"{CERTIFICATES}/ca.pem",
    "AllowedNodes": "localhost,login1,node[1-3]",
    "DomainSuffix": DOMAIN,
}


class Mongo:
    """One server for all the clusters of a run. cranectld needs a replica set, for its transactions."""

    def __init__(self, host):
        Path(data := "/var/lib/cluster-mongo").mkdir()
        options = ["--bind_ip", "127.0.0.1", "--nounixsocket", "--wiredTigerCacheSizeGB", "0.25"]
        host.start("mongod", "--dbpath", data, "--replSet", "crane", *options)
        client = pymongo.MongoClient("127.0.0.1", directConnection=True, timeoutMS=1000 * DEADLINE)
        members = [{"_id": 0, "host": "127.0.0.1:27017"}]
        client.admin.command("replSetInitiate", {"_id": "crane", "members": members})
        until(lambda: client.admin.command("hello")["isWritablePrimary"], "mongod to lead", DEADLINE)
        self._database, self._saved = client["crane"], {}

    def save(self):
        self._saved = {
            name: list(self._database[name].find()) for name in self._database.list_collection_names()
        }

    def restore(self):
        for name in self._database.list_collection_names():
            self._database[name].delete_many({})
            if documents := self._saved.get(name):
                self._database[name].insert_many(documents)


def start_vault(host):
    """Makes the daemons' certificates, and a Vault that signs users' with the same authority."""
    CERTIFICATES.mkdir()
    _certify("ca")
    for name in ("internal", "external"):
        _certify(name, "-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE")
    options = ["-dev-listen-address=127.0.0.1:8200", "-dev-root-token-id=root", "-dev-no-store-token"]
    host.start("vault", "server", "-dev", *options)

    def enable_pki():
        with suppress(OSError):  # it is still starting
            return _put("sys/mounts/pki", type="pki")

    until(enable_pki, "vault to start", DEADLINE)
    _put(
        "pki/config/ca",
        pem_bundle="".join((CERTIFICATES / f"ca.{end}").read_text() for end in ("key", "pem")),
    )
    _put("pki/roles/CraneSched", allow_any_name=True, ttl="12h", not_before_duration="1s")
    _put("sys/policies/acl/crane", policy='path "*" { capabilities = ["create", "read", "update", "list"] }')
    _put("sys/auth/userpass", type="userpass")
    _put(f"auth/userpass/users/{VAULT['Username']}", password=VAULT["Password"], policies="crane")


def _certify(name, *options):
    request = f"openssl req -x509 -newkey rsa:2048 -nodes -days 2 -keyout {name}.key -out {name}.pem"
    names = ["-subj", f"/CN={name}.{DOMAIN}", "-addext", f"subjectAltName=DNS:*.{DOMAIN},DNS:localhost"]
    subprocess.run([*request.split(), *names, *options], cwd=CERTIFICATES, check=True, capture_output=True)


def _put(path, **body):
    url, headers = f"http://127.0.0.1:8200/v1/{path}", {"X-Vault-Token": "root"}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(
        urllib.request.Request(url, json.dumps(body).encode(), headers), timeout=DEADLINE
    ) as reply:
        return reply.status
