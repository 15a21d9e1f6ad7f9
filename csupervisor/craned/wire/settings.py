"""What craned tells every supervisor about the node, as plain values that can be handed to the watcher."""

import os
from typing import NamedTuple

from ...config.cluster import Tls

DEFAULT_RETRY_SECONDS = 120.0
CFORED_LOST = "Cfored connection failure"  # the reason that CraneSched gives


class LogSettings(NamedTuple):
    path: str = ""
    level: str = "info"
    max_bytes: int = 0
    max_files: int = 0


class NodeSettings(NamedTuple):
    craned_id: str
    log: LogSettings
    tls: Tls | None


def retry_seconds() -> float:
    """How long cranectld or cfored may be out of reach before we give up."""
    text = os.environ.get("CSUPERVISOR_RETRY_SECONDS", "")
    return float(text) if text.isascii() and text.replace(".", "", 1).isdigit() else DEFAULT_RETRY_SECONDS
