"""An order from one node of a job to another: to end or signal steps, or to refuse the job.

It goes to that node's extern step, which lives as long as the job does. That passes it on to the steps that
are there, and to those that come later. craned's own TerminateSteps will not do: for a step that the node does
not have yet, or has finished, craned makes a result up. The call that carries PMIx addresses reaches one
supervisor and has no other effect, so an order travels as such an address. Other supervisors just refuse it.
"""

import re
from typing import Any, NamedTuple

from ..rules.outcome import Code, Result, failure
from ..rules.spec import EXTERN, PRIMARY
from ..rules.text import printable
from .wire.messages import make

METHOD = "/crane.grpc.Craned/ReceivePmixPort"
SENDER = b"csupervisor order"  # in place of a node's name
INNER_STEPS = 0  # in place of a step's id: all but the extern step and the primary one


class Order(NamedTuple):
    step_id: int
    source: int  # see `endings`

    def covers(self, step_id: int) -> bool:
        return step_id > PRIMARY if self.step_id == INNER_STEPS else step_id == self.step_id

    def request(self, job_id: int) -> Any:
        return _request(job_id, b"end %d %d" % self)


def refusal_request(job_id: int, refusal: Result) -> Any:
    """Returns the order for a job's main node to give this result to the job's steps, and run none."""
    return _request(job_id, b"refuse %d %b" % (refusal.code, printable(refusal.reason).encode()))


def warning_request(job_id: int, number: int) -> Any:
    """Returns the order to send that signal to the tasks of the steps that are inside the job now."""
    return _request(job_id, b"warn %d" % number)


def _request(job_id: int, text: bytes) -> Any:
    return make("PmixDelivery", job_id=job_id, step_id=EXTERN, ports=[{"craned_id": SENDER, "port": text}])


def _matches(request: Any, pattern: bytes) -> list[re.Match[bytes]]:
    texts = [entry.port for entry in request.ports if entry.craned_id == SENDER]
    return [match for text in texts if (match := re.fullmatch(pattern, text))]


def orders_in(request: Any) -> list[Order]:
    """Returns the orders to end steps in craned's ReceivePmixPort."""
    return [
        Order(int(match[1]), int(match[2])) for match in _matches(request, rb"end ([0-9]{1,9}) ([0-9]{1,9})")
    ]


def warnings_in(request: Any) -> list[int]:
    return [int(match[1]) for match in _matches(request, rb"warn ([0-9]{1,2})")]


def refusal_in(request: Any) -> Result | None:
    for match in _matches(request, rb"refuse ([0-9]{1,9}) (.*)"):
        return failure(Code.REQUEUE if int(match[1]) == Code.REQUEUE else Code.PROLOG, printable(match[2]))
    return None
