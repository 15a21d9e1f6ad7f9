"""The classes of standins.proto, compiled on import, and the plumbing that serves them."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper
from grpc_tools import protoc

SUCCESS, ERR_INVALID_PARAM, ERR_CGROUP = 0, 52, 61


def _compile():
    with tempfile.NamedTemporaryFile() as output:
        if protoc.main(["protoc", f"-I{Path(__file__).parent}", f"-o{output.name}", "standins.proto"]):
            raise RuntimeError("cannot compile standins.proto")
        (source,) = descriptor_pb2.FileDescriptorSet.FromString(output.read()).file
    file = descriptor_pool.DescriptorPool().AddSerializedFile(source.SerializeToString())
    classes = {name: message_factory.GetMessageClass(d) for name, d in file.message_types_by_name.items()}
    return SimpleNamespace(Status=EnumTypeWrapper(file.enum_types_by_name["Status"]), **classes)


pb = _compile()


def varint(number):
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])


def delimited(body):
    """Frames bytes as the start-up pipes do."""
    return varint(len(body)) + body


def unary(function, request):
    return grpc.unary_unary_rpc_method_handler(function, request.FromString, _serialize)


def streaming(function, request):
    return grpc.stream_stream_rpc_method_handler(function, request.FromString, _serialize)


def _serialize(message):
    return message.SerializeToString()


class Server:
    """One gRPC service that can be stopped and started again."""

    def __init__(self):
        self._server = None

    def _listen(self, address, service, methods, *, credentials=None, compression=None):
        self.stop()
        server = grpc.server(
            ThreadPoolExecutor(64),
            [grpc.method_handlers_generic_handler(f"crane.grpc.{service}", methods)],
            compression=compression,
        )
        if credentials:
            server.add_secure_port(address, credentials)
        else:
            server.add_insecure_port(address)
        server.start()
        self._server = server

    @property
    def running(self):
        return self._server is not None

    def stop(self):
        """Goes away without warning: calls in flight fail."""
        if self._server:
            self._server.stop(None).wait()
            self._server = None
