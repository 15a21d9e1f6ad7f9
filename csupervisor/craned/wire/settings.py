"""What craned tells every supervisor about the node."""

import os
from typing import NamedTuple

from ...config.cluster import Tls
from ..log import LogSettings

DEFAULT_RETRY_SECONDS = 120.0


class NodeSettings(NamedTuple):
    craned_id: str
    log: LogSettings
    tls: Tls | None


def retry_seconds() -> float:
    """Returns how long cranectld or cfored may be out of reach before a job stops waiting for it."""
    text = os.environ.get("CSUPERVISOR_RETRY_SECONDS", "")
    return float(text) if text.isascii() and text.replace(".", "", 1).isdigit() else DEFAULT_RETRY_SECONDS
