"""The classes of crane.proto.

They are built from its compiled descriptor in a private pool, since generated modules would tie us to one
version of protobuf.
"""

from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, message_factory

_FILES = descriptor_pb2.FileDescriptorSet.FromString(Path(__file__).with_name("crane.desc").read_bytes())
_KINDS = message_factory.GetMessages(_FILES.file)


def kind(name: str) -> Any:
    return _KINDS[f"csupervisor.{name}"]


def make(name: str, /, **values: object) -> Any:
    return kind(name)(**values)
