"""What craned tells every supervisor about the node."""

import os
from typing import NamedTuple

from ...config.cluster import Tls
from ..log import LogSettings

DEFAULT_RETRY_SECONDS, DEFAULT_REQUEUE_SECONDS = 120.0, 30.0


class NodeSettings(NamedTuple):
    craned_id: str
    log: LogSettings
    tls: Tls | None


def retry_seconds() -> float:
    """Returns how long cranectld or cfored may be out of reach before a job stops waiting for it."""
    return _seconds("CSUPERVISOR_RETRY_SECONDS", DEFAULT_RETRY_SECONDS)


def requeue_seconds() -> float:
    """Returns the pause before a requeue that drains nothing. cranectld would start the job again at once."""
    return _seconds("CSUPERVISOR_REQUEUE_SECONDS", DEFAULT_REQUEUE_SECONDS)


def _seconds(variable: str, default: float) -> float:
    text = os.environ.get(variable, "")
    return float(text) if text.isascii() and text.replace(".", "", 1).isdigit() else default
