"""A gRPC channel to a daemon that may stop at any moment."""

import errno
import os

from grpclib import client
from grpclib.protocol import H2Protocol


class Channel(client.Channel):
    async def __connect__(self) -> H2Protocol:
        """grpclib returns a connection that was lost as it was made, and then raises AttributeError on it."""
        protocol = await super().__connect__()
        if protocol.connection.is_closing():
            raise OSError(errno.ECONNRESET, os.strerror(errno.ECONNRESET))
        return protocol
