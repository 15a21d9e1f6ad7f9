"""The classes of crane.proto.

They are built from its compiled descriptor in a private pool, since generated modules would tie us to one
version of protobuf.
"""

import os
from functools import cache
from typing import Any

from google.protobuf import descriptor_pool, message_factory

from ..scanner import bytes_in, fields

_POOL = descriptor_pool.DescriptorPool()
with open(os.path.join(os.path.dirname(__file__), "crane.desc"), "rb") as _file:
    _POOL.AddSerializedFile(bytes_in(fields(_file.read()), 1))


@cache
def kind(name: str) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"csupervisor.{name}"))


def make(name: str, /, **values: object) -> Any:
    return kind(name)(**values)
