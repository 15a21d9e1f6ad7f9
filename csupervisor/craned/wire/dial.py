"""Connecting to another daemon of the cluster, with TLS where the cluster has it."""

import asyncio
import encodings.idna  # noqa: F401  # ssl and socket would load it at the first call, perhaps in mid-upgrade
import os
import socket
import ssl
from collections.abc import Sequence

from grpclib.config import Configuration

from ...config.cluster import Tls
from ...procs.channel import Channel
from ...procs.linux import memory_file
from ...procs.offload import compute
from ...procs.reaper import Reaper
from .names import certifies, names_of
from .rpc import CODEC

RESOLVE_SECONDS = 15
CONNECT_SECONDS = 5


async def dial(reaper: Reaper, host: str, port: int, tls: Tls | None, address: str = "") -> Channel:
    """Returns a connected channel, or raises OSError. `address` stands in for a look-up of the name `host`."""
    # In a child: asyncio would resolve on a thread, and we fork.
    found = await compute(reaper, lambda: addresses_of(host, tls, address), RESOLVE_SECONDS)
    return await connect(found, host, port, tls, address)


async def connect(found: Sequence[str], host: str, port: int, tls: Tls | None, address: str = "") -> Channel:
    """Like `dial`, with what `addresses_of` has found."""
    names = names_of(host, tls.domain_suffix if tls else "")
    places = [address] if address else names
    context = _context(tls, [*names, *places]) if tls else None
    config = Configuration(ssl_target_name_override=names[0])
    failure = OSError(f"{places[0]} has no address")
    for number in found:
        channel = Channel(number, port, codec=CODEC, ssl=context, config=config)
        try:
            await asyncio.wait_for(channel.__connect__(), CONNECT_SECONDS)
        except (OSError, ValueError) as error:  # ValueError: ssl cannot put the name in its greeting
            channel.close()
            failure = OSError(f"{places[0]}:{port}: {str(error) or 'no answer'}")
        else:
            return channel
    raise failure


def addresses_of(host: str, tls: Tls | None, address: str = "") -> list[str]:
    """Returns those of the first of its names that has any. It can block."""
    names = [address] if address else names_of(host, tls.domain_suffix if tls else "")
    for name in names:
        try:
            found = socket.getaddrinfo(os.fsencode(name), None, type=socket.SOCK_STREAM)
        except OSError as error:
            why = error.strerror
        else:
            return list(dict.fromkeys(str(entry[4][0]) for entry in found))
    raise OSError(f"cannot resolve '{names[-1]}': {why}")


def _context(tls: Tls, names: Sequence[str]) -> ssl.SSLContext:
    class Connection(ssl.SSLObject):
        def do_handshake(self) -> None:
            super().do_handshake()
            if not any(certifies(self.getpeercert() or {}, name) for name in names):
                raise ssl.SSLCertVerificationError(1, f"the certificate is not valid for '{names[0]}'")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    # OpenSSL verifies the chain. Its rules for names refuse some that Crane's daemons accept.
    context.check_hostname = False
    context.sslobject_class = Connection
    # The daemons share one certificate, which craned trusts as it is, whoever signed it.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    with open(memory_file("tls"), "w+b", buffering=0) as memory:  # the key never touches a disk
        path = f"/proc/self/fd/{memory.fileno()}"
        memory.write(os.fsencode(f"{tls.cert}\n{tls.key}\n"))
        if tls.key:
            context.load_cert_chain(path, password="")  # or OpenSSL would ask the terminal for one
        memory.write(os.fsencode(tls.ca))
        context.load_verify_locations(path)
    return context
