"""A file system that stops answering, as when its server is down: a small FUSE server on a thread.

    with HungMount(directory) as mount:    # shows the directory's own files, read-only, to every user
        mount.hang()
        ...
        until(lambda: mount.asked)
        mount.answer()                     # or leave, which fails whoever still waits

While it hangs, the test itself must keep off the directory. `mount.behind` leads to the files at any time.
"""

import ctypes
import errno
import os
import select
import struct
import threading
from pathlib import Path

LOOKUP, FORGET, GETATTR, READLINK, OPEN, READ, RELEASE = 1, 2, 3, 5, 14, 15, 18
INIT, OPENDIR, READDIR, RELEASEDIR, INTERRUPT, BATCH_FORGET = 26, 27, 28, 29, 36, 42
UNANSWERED = (FORGET, INTERRUPT, BATCH_FORGET)
MS_RDONLY, MS_NOSUID, MS_NODEV, MNT_FORCE, MNT_DETACH = 1, 2, 4, 1, 2
REQUEST = struct.Struct("IIQQ16x")  # length, operation, its number, node
BUFFER = 1 << 17

libc = ctypes.CDLL(None, use_errno=True)


class HungMount:
    def __init__(self, directory):
        self.path = Path(directory)
        self._nodes = [None, Path()]
        self._held = []  # requests that were taken and not answered
        self._takes = self._answers = True
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def __enter__(self):
        self.path.mkdir(0o755, exist_ok=True)
        self._covered = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        self.behind = Path(f"/proc/self/fd/{self._covered}")
        self.device = os.open("/dev/fuse", os.O_RDWR | os.O_NONBLOCK)
        options = f"fd={self.device},rootmode=40000,user_id=0,group_id=0,allow_other".encode()
        flags = ctypes.c_ulong(MS_RDONLY | MS_NOSUID | MS_NODEV)
        if libc.mount(b"hung", bytes(self.path), b"fuse", flags, options):
            os.close(self.device)
            os.close(self._covered)
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(self.path))
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()
        os.stat(self.path)  # returns once the kernel and the server have shaken hands
        return self

    def __exit__(self, *_):
        self.leave()
        libc.umount2(bytes(self.path), MNT_FORCE | MNT_DETACH)  # forcing aborts the connection
        os.close(self._covered)

    def hang(self, *, killable=True):
        """Whoever touches the mount now waits. As on NFS, KILL ends that; unless `killable`, nothing does."""
        with self._lock:
            self._takes, self._answers = not killable, False

    def answer(self):
        """The server is back, and those who waited go on."""
        with self._lock:
            self._takes = self._answers = True

    @property
    def asked(self):
        """Whether the kernel has a request that waits for an answer."""
        with self._lock:
            return bool(self._held) or (not self._takes and self._has_request(0))

    def leave(self):
        """Stops serving for good. The mount fails every call once no other process has a copy of `device`."""
        if not self._closed.is_set():
            self._closed.set()
            self._thread.join()
            os.close(self.device)

    def _has_request(self, milliseconds):
        poll = select.poll()
        poll.register(self.device, select.POLLIN)
        return bool(poll.poll(milliseconds))

    def _serve(self):
        while not self._closed.wait(0 if self._takes else 0.02):
            self._has_request(20)
            with self._lock:
                try:
                    request = os.read(self.device, BUFFER) if self._takes else None
                    if request and REQUEST.unpack_from(request)[1] not in UNANSWERED:
                        self._held.append(request)
                except (BlockingIOError, FileNotFoundError):
                    pass
                except OSError:  # unmounted
                    return
                while self._answers and self._held:
                    self._reply(self._held.pop(0))

    def _reply(self, request):
        _, operation, number, node = REQUEST.unpack_from(request)
        try:
            error, body = 0, self._result(operation, node, request[REQUEST.size :])
        except OSError as failure:
            error, body = -failure.errno, b""
        try:
            os.write(self.device, struct.pack("IiQ", 16 + len(body), error, number) + body)
        except OSError as failure:
            if failure.errno not in (errno.ENOENT, errno.ENODEV):  # nobody waits any more
                raise

    def _result(self, operation, node, argument):
        """Nothing may be cached, so that every call reaches the server."""
        if operation == INIT:
            return struct.pack("IIIIHHI", 7, 22, 0, 0, 0, 0, 4096)
        if operation in (OPEN, OPENDIR):
            return bytes(16)
        if operation in (RELEASE, RELEASEDIR):
            return b""
        if operation == GETATTR:
            return bytes(16) + self._attributes(self._nodes[node])
        if operation == LOOKUP:
            name = self._nodes[node] / os.fsdecode(argument.rstrip(b"\0"))
            attributes = self._attributes(name)
            if name not in self._nodes:
                self._nodes.append(name)
            return struct.pack("Q32x", self._nodes.index(name)) + attributes
        if operation == READLINK:
            return os.readlink(bytes(self.behind / self._nodes[node]))
        if operation in (READ, READDIR):
            path, (offset, size) = self.behind / self._nodes[node], struct.unpack_from("8xQI", argument)
            return path.read_bytes()[offset : offset + size] if operation == READ else _entry(path, offset)
        raise OSError(errno.ENOSYS, "not served")

    def _attributes(self, name):
        s = os.stat(name, dir_fd=self._covered, follow_symlinks=False)
        times = (int(s.st_atime), int(s.st_mtime), int(s.st_ctime))
        owner = (s.st_mode, s.st_nlink, s.st_uid, s.st_gid)
        return struct.pack("6Q12x4I12x", s.st_ino, s.st_size, s.st_blocks, *times, *owner)


def _entry(directory, offset):
    """One at a time, with no type, so that it always fits."""
    for name in sorted(os.listdir(bytes(directory)))[offset:]:
        return struct.pack("QQII", offset + 2, offset + 1, len(name), 0) + name + bytes(-len(name) % 8)
    return b""
