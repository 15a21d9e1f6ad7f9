"""How to reach cranectld and other nodes, from the keys of config.yaml that Crane's daemons read. It can block."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from ..rules.errors import Problem
from .document import MAX_BYTES, TRUTH, Document, Value, chosen_path, load

CRANED_PORT, PUBLIC_PORT, INTERNAL_PORT = 10010, 10011, 10013
KEYS: tuple[str, ...] = ("ControlMachine", "ControlMachineAddr", "TLS")
KEYS += ("CranedListenPort", "CraneCtldListenPort", "CraneCtldForInternalListenPort")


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


def _load(env: Mapping[str, str]) -> Document:
    return load(chosen_path(None, env), only=KEYS)


def controller(env: Mapping[str, str]) -> Controller:
    """Returns where cranectld listens to the other daemons."""
    return _controller(_load(env), "CraneCtldForInternalListenPort", INTERNAL_PORT)


def public_controller(env: Mapping[str, str]) -> tuple[Controller, Tls | None]:
    """Returns where cranectld listens to users' commands, and the certificate that it shows them."""
    document = _load(env)
    where, section = _controller(document, "CraneCtldListenPort", PUBLIC_PORT), _tls_section(document)
    if not section:
        return where, None
    return where, _tls(document, section, _pem(document, section, "ExternalCertFilePath"), key="")


def craned_port(env: Mapping[str, str]) -> int:
    return _port(_load(env), "CranedListenPort", CRANED_PORT)


def _controller(document: Document, port_key: str, default_port: int) -> Controller:
    if not (name := document.root.get("ControlMachine")):
        raise Problem(f"{document.path}: ControlMachine is not set")
    return Controller(name, document.root.get("ControlMachineAddr"), _port(document, port_key, default_port))


def _port(document: Document, key: str, default: int) -> int:
    port = document.root.get(key) or str(default)
    if not (port.isascii() and port.isdigit() and len(port) < 6 and 0 < int(port) < 65536):
        raise Problem(f"{document.path}: {key}: '{port}' is not a port")
    return int(port)


def tls(env: Mapping[str, str]) -> Tls | None:
    """Returns what craned would have sent in an init frame."""
    document = _load(env)
    if not (section := _tls_section(document)):
        return None
    cert, key = (_pem(document, section, name) for name in ("InternalCertFilePath", "InternalKeyFilePath"))
    return _tls(document, section, cert, key)


def _tls_section(document: Document) -> Value | None:
    """Returns None if TLS is off."""
    section = document.root.child("TLS")
    enabled = section.get("Enabled") or "false"
    if enabled.lower() not in TRUTH:
        raise Problem(f"{document.path}: TLS: Enabled: '{enabled}' is not true or false")
    return section if TRUTH[enabled.lower()] else None


def _tls(document: Document, section: Value, cert: str, key: str) -> Tls:
    ca = _pem(document, section, "CaFilePath") if section.get("CaFilePath") else ""
    return Tls(cert, key, ca, section.get("DomainSuffix"))


def _pem(document: Document, section: Value, key: str) -> str:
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
