"""How to reach cranectld, from the keys of config.yaml that Crane's own daemons read."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from ..rules.errors import Problem
from .document import MAX_BYTES, TRUTH, Document, Node, chosen_path, load

DEFAULT_PORT = 10013


class Tls(NamedTuple):
    """The cluster's internal certificate, its key and its authority, as PEM texts."""

    cert: str
    key: str
    ca: str
    domain_suffix: str


class Controller(NamedTuple):
    name: str  # what its certificate is for
    address: str  # where to connect; empty to look the name up
    port: int


def controller(env: Mapping[str, str]) -> Controller:
    document = load(chosen_path(None, env))
    name = document.root.get("ControlMachine")
    port = document.root.get("CraneCtldForInternalListenPort") or str(DEFAULT_PORT)
    if not name:
        raise Problem(f"{document.path}: ControlMachine is not set")
    if not (port.isascii() and port.isdigit() and len(port) < 6 and 0 < int(port) < 65536):
        raise Problem(f"{document.path}: CraneCtldForInternalListenPort: '{port}' is not a port")
    return Controller(name, document.root.get("ControlMachineAddr"), int(port))


def tls(env: Mapping[str, str]) -> Tls | None:
    """What craned would have sent in an init frame."""
    document = load(chosen_path(None, env))
    section = document.root.child("TLS")
    enabled = section.get("Enabled") or "false"
    if enabled.lower() not in TRUTH:
        raise Problem(f"{document.path}: TLS: Enabled: '{enabled}' is not true or false")
    if not TRUTH[enabled.lower()]:
        return None
    return Tls(
        cert=_pem(document, section, "InternalCertFilePath"),
        key=_pem(document, section, "InternalKeyFilePath"),
        ca=_pem(document, section, "CaFilePath") if section.get("CaFilePath") else "",
        domain_suffix=section.get("DomainSuffix"),
    )


def _pem(document: Document, section: Node, key: str) -> str:
    place, path = f"{document.path}: TLS: {key}", section.get(key)
    if not path or "\0" in path:
        raise Problem(f"{place} does not name a file")
    try:
        with open(os.path.join(os.path.dirname(document.path), path), "rb") as file:
            data = file.read(MAX_BYTES)
    except OSError as error:
        raise Problem(f"{place}: cannot read {path}: {error.strerror}") from error
    if b"-----BEGIN " not in data:
        raise Problem(f"{place}: {path} is not a PEM file")
    return os.fsdecode(data)
