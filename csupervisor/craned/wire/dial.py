"""Connecting to another daemon of the cluster, with TLS where the cluster has it."""

import asyncio
import os
import socket
from typing import TYPE_CHECKING

from grpclib.client import Channel
from grpclib.config import Configuration

from ...procs.launch import Launch
from ...procs.offload import call
from ...procs.reaper import Reaper
from .rpc import CODEC
from .settings import Tls

if TYPE_CHECKING:
    from ssl import SSLContext

RESOLVE_SECONDS = 15
CONNECT_SECONDS = 5


async def dial(reaper: Reaper, host: str, port: int, tls: Tls | None) -> Channel:
    """A connected channel, or OSError."""
    name = f"{host}.{tls.domain_suffix}" if tls and tls.domain_suffix else host
    # asyncio would resolve on a thread, and we fork.
    addresses = await call(reaper, lambda: _resolve(name, host), Launch(), RESOLVE_SECONDS)
    context = _context(tls) if tls else None
    failure = OSError(f"{name} has no address")
    for address in addresses.decode().split():
        config = Configuration(ssl_target_name_override=name)
        channel = Channel(address, port, codec=CODEC, ssl=context, config=config)
        try:
            await asyncio.wait_for(channel.__connect__(), CONNECT_SECONDS)
        except OSError as error:
            channel.close()
            failure = OSError(f"{name}:{port}: {str(error) or 'no answer'}")
        else:
            return channel
    raise failure


def _resolve(name: str, short_name: str) -> bytes:
    try:
        found = socket.getaddrinfo(os.fsencode(name), None, type=socket.SOCK_STREAM)
    except OSError as error:
        if name != short_name:
            return _resolve(short_name, short_name)
        raise OSError(f"cannot resolve '{name}': {error.strerror}") from error
    return " ".join(dict.fromkeys(str(entry[4][0]) for entry in found)).encode()


def _context(tls: Tls) -> "SSLContext":
    import ssl  # a supervisor has it only in a TLS cluster

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    # The daemons share one certificate, which craned trusts as it is, whoever signed it.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    with open(os.memfd_create("tls"), "w+b", buffering=0) as memory:  # the key never touches a disk
        path = f"/proc/self/fd/{memory.fileno()}"
        memory.write(os.fsencode(f"{tls.cert}\n{tls.key}\n"))
        if tls.key:
            context.load_cert_chain(path)
        memory.write(os.fsencode(tls.ca))
        context.load_verify_locations(path)
    return context
