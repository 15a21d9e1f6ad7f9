"""A daemon's host names, and whether a certificate is for one, by the rules of gRPC's C core."""

from collections.abc import Mapping
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Any


def names_of(host: str, domain_suffix: str) -> list[str]:
    """Older releases of Crane add the suffix to a name, and newer ones take the name as it is given."""
    ending = f".{domain_suffix.strip('.')}"
    if not domain_suffix or _address(host) or host.lower().endswith((".", ending.lower())):
        return [host]
    return [host + ending, host]


def certifies(certificate: Mapping[str, Any], name: str) -> bool:
    """`certificate` is as `getpeercert` gives it. Its common name counts only if it has no other name."""
    others = certificate.get("subjectAltName", ())
    if address := _address(name):
        return any(kind == "IP Address" and _address(value) == address for kind, value in others)
    if others:
        return any(kind == "DNS" and _matches(value, name) for kind, value in others)
    subject = (pair for part in certificate.get("subject", ()) for pair in part)
    return _matches(next((value for key, value in subject if key == "commonName"), ""), name)


def _matches(pattern: str, name: str) -> bool:
    """A wildcard stands for one whole label of any characters."""
    pattern, name = pattern.lower().removesuffix("."), name.lower().removesuffix(".")
    domain = name.partition(".")[2]
    return bool(pattern) and pattern in (name, f"*.{domain}")


def _address(text: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(text)
    except ValueError:
        return None
