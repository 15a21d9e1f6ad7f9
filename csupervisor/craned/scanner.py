"""Just enough protobuf to pick a few fields out of the init frame before the library is imported."""

MAX_VARINT_BYTES = 10


def varint(data: bytes, at: int) -> tuple[int, int]:
    """The number that starts at `at`, and the position after it."""
    value = 0
    for count, byte in enumerate(data[at : at + MAX_VARINT_BYTES]):
        value |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError(f"a number at byte {at} does not end")


def fields(data: bytes) -> dict[int, int | bytes]:
    """The last value of each field of a message. ValueError if it is not one."""
    found: dict[int, int | bytes] = {}
    at = 0
    while at < len(data):
        tag, at = varint(data, at)
        number, wire_type = tag >> 3, tag & 7
        if number and wire_type == 0:
            found[number], at = varint(data, at)
        elif number and wire_type in (1, 2, 5):
            size, at = varint(data, at) if wire_type == 2 else (8 if wire_type == 1 else 4, at)
            if at + size > len(data):
                raise ValueError(f"field {number} runs past the end")
            found[number], at = data[at : at + size], at + size
        else:
            raise ValueError(f"the tag before byte {at} is not valid")
    return found


def number_in(found: dict[int, int | bytes], field: int) -> int:
    value = found.get(field, 0)
    return value & 0xFFFFFFFF if isinstance(value, int) else 0


def bytes_in(found: dict[int, int | bytes], field: int) -> bytes:
    value = found.get(field, b"")
    return value if isinstance(value, bytes) else b""
