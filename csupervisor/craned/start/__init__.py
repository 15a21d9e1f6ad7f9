"""From craned's fork to a running worker: the front, the template and the handshake."""
