"""The init frame: whatever the damage, it is refused or decoded."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from hypothesis import given, settings
from hypothesis import strategies as st

from csupervisor.craned.wire import frame
from csupervisor.craned.wire.messages import kind

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)

CRANED = Path(frame.__file__).parent
RECORDINGS = Path(__file__).parents[1] / "integration/recordings"
PATHS = sorted(RECORDINGS.glob("*/*/init*.bin"))
FRAMES = [data.lstrip(bytes(range(128, 256)))[1:] for data in map(Path.read_bytes, PATHS)]
FIXED_SIZES = {1: 8, 5: 4}  # by wire type

recorded = st.sampled_from(range(len(FRAMES))).map(FRAMES.__getitem__)


def varint(number):
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + varint(number >> 7)


@st.composite
def any_field(draw):
    number, wire_type = (
        draw(st.integers(1, 40) | st.integers(1, 2**29 - 1)),
        draw(st.sampled_from([0, 1, 2, 5])),
    )
    if wire_type == 0:
        value = varint(draw(st.integers(0, 2**64 - 1)))
    elif size := FIXED_SIZES.get(wire_type):
        value = draw(st.binary(min_size=size, max_size=size))
    else:
        value = varint(len(body := draw(st.binary(max_size=200)))) + body
    return varint(number << 3 | wire_type) + value


def is_refused_or_decoded(data):
    """True if the handshake refuses it. Any other exception is the test's failure."""
    try:
        decoded = frame.decode(data)
    except ValueError:
        return True
    assert decoded.kind is frame.StepKind.EXTERN or decoded.spec.tasks
    return False


def test_every_recorded_frame_names_its_step_and_where_craned_listens():
    assert FRAMES
    for decoded in map(frame.decode, FRAMES):
        assert decoded.name in ("42.0", "42.1") and decoded.craned_socket.endswith("craned.sock")


@pytest.mark.parametrize("name", ["init.bin", "init.daemon.bin"])
def test_a_frame_cut_anywhere_is_refused_or_decoded(name):
    data = FRAMES[PATHS.index(RECORDINGS / "v1/crun" / name)]
    assert {is_refused_or_decoded(data[:size]) for size in range(len(data))} == {True, False}


@seeded
@given(recorded, st.randoms(use_true_random=True))
def test_a_frame_with_changed_bytes_is_refused_or_decoded(data, random):
    for _ in range(20):
        damaged = bytearray(data)
        for _ in range(random.randint(1, 4)):
            damaged[random.randrange(len(data))] = random.choice([0, 0x7F, 0xFF, random.randrange(256)])
        is_refused_or_decoded(bytes(damaged))


@seeded
@given(recorded, st.lists(any_field(), max_size=4), st.lists(any_field(), max_size=4))
def test_a_frame_with_any_further_fields_is_refused_or_decoded(data, in_frame, in_step):
    step = kind("Init").FromString(data).step.SerializeToString() + b"".join(in_step)
    is_refused_or_decoded(data + varint(21 << 3 | 2) + varint(len(step)) + step + b"".join(in_frame))


@pytest.mark.skipif(not find_spec("grpc_tools"), reason="needs grpcio-tools")
def test_the_descriptor_is_what_the_proto_file_compiles_to(tmp_path):
    fresh = tmp_path / "crane.desc"
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{CRANED}", f"-o{fresh}", "crane.proto"]
    subprocess.run(protoc, check=True)
    compiled, kept = (FileDescriptorSet.FromString(p.read_bytes()) for p in (fresh, CRANED / "crane.desc"))
    assert kept == compiled, "run `make proto`"


@pytest.mark.parametrize("packed", [True, False])
def test_a_list_of_groups_keeps_its_order_however_it_is_encoded(packed):
    gids = [70000, 5, 1000]
    numbers = b"".join(map(varint, gids))
    one_by_one = b"".join(varint(7 << 3) + varint(gid) for gid in gids)
    init = kind("Init").FromString(FRAMES[0])
    init.step.ClearField("gid")
    field = varint(7 << 3 | 2) + varint(len(numbers)) + numbers if packed else one_by_one
    more_of_the_step = varint(21 << 3 | 2) + varint(len(field)) + field
    user = frame.decode(init.SerializeToString() + more_of_the_step).spec.job.user
    assert (user.gid, user.groups) == (70000, tuple(gids))
