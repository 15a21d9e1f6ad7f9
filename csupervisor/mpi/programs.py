"""Telling from its file whether a command is an MPI program. This reads a user's files, so it is done as the user."""

import os
import re
import stat
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise

SCRIPT_BYTES = 16 << 10
MAX_TABLE_BYTES = 16 << 10
# Only an import at the top level is sure to run. `import mpi4py` alone does not call MPI_Init.
USES_MPI4PY = re.compile(rb"^(from mpi4py import .*\bMPI\b|(from|import) mpi4py\.MPI\b)", re.MULTILINE)
MPI_LIBRARY = re.compile(rb"libmpi(ch)?(fort|cxx|_mpifh|_cxx|_usempi\w*)?\.so")
PYTHON = re.compile(r"python[0-9.]*")
PYTHON_OPTIONS_WITH_VALUES = ("-W", "-X")

ELF_64_LITTLE = b"\x7fELF\x02\x01"
ELF_HEAD = struct.Struct("<32xQ16xH")  # where the segments are listed, and how many there are
SEGMENT = struct.Struct("<I4xQQ8xQ16x")  # type, offset, address, size
DYNAMIC_ENTRY = struct.Struct("<qQ")
PT_LOAD, PT_DYNAMIC = 1, 2
DT_NEEDED, DT_STRTAB = 1, 5


def mpi_of(words: Sequence[str], search_path: str) -> str:
    """Returns the name of the MPI library that the command is seen to use, or `mpi4py`; or else nothing."""
    program, *arguments = words
    if PYTHON.fullmatch(os.path.basename(program)):
        script = _script_of(arguments)
        return "mpi4py" if script.partition(".")[0] == "mpi4py" else _mpi_in(script)
    places = [""] if "/" in program else search_path.split(":")
    paths = (os.path.join(place, program) for place in places)
    return _mpi_in(next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), ""))


def _script_of(arguments: Sequence[str]) -> str:
    """Returns the file or module that Python is to run."""
    for before, word in pairwise(["", *arguments]):
        if not word.startswith("-") and before not in PYTHON_OPTIONS_WITH_VALUES:
            return word
    return ""


def _mpi_in(path: str) -> str:
    with suppress(OSError, ValueError, OverflowError, struct.error):
        if stat.S_ISREG(os.stat(path).st_mode):
            with open(path, "rb", buffering=0) as file:
                if not (start := file.read(SCRIPT_BYTES)).startswith(ELF_64_LITTLE):
                    return "mpi4py" if USES_MPI4PY.search(start) else ""
                return os.fsdecode(next(filter(MPI_LIBRARY.match, _needed(file.fileno(), start)), b""))
    return ""


def _needed(fd: int, start: bytes) -> Iterator[bytes]:
    """Yields the libraries that an executable names."""

    def table(entry: struct.Struct, offset: int, size: int) -> list[tuple[int, ...]]:
        return list(entry.iter_unpack(os.pread(fd, min(size, MAX_TABLE_BYTES), offset)))

    listed_at, count = ELF_HEAD.unpack_from(start)
    segments = table(SEGMENT, listed_at, count * SEGMENT.size)
    dynamic = [(offset, size) for type, offset, _, size in segments if type == PT_DYNAMIC]
    entries = table(DYNAMIC_ENTRY, *dynamic[0]) if dynamic else []
    strings = next((value for tag, value in entries if tag == DT_STRTAB), -1)
    for type, offset, address, size in segments:
        if type == PT_LOAD and address <= strings < address + size:
            for name_at in (value for tag, value in entries if tag == DT_NEEDED):
                yield os.pread(fd, 64, strings - address + offset + name_at).partition(b"\0")[0]
