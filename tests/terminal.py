"""A pseudo-terminal, with a command as its session's leader."""

import fcntl
import os
import termios
from contextlib import suppress

from .harness import Running, until


class Terminal:
    def __init__(self, site, *argv):
        self._fd, slave = os.openpty()
        os.set_blocking(self._fd, False)
        self._screen = b""
        self.leader = Running(
            list(map(str, argv)),
            env={**site.env, "TERM": "dumb"},
            cwd=site.directory,
            stdin=slave,
            stdout=slave,
            stderr=slave,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(slave)

    @property
    def screen(self):
        with suppress(OSError):
            while self._fd is not None and (data := os.read(self._fd, 65536)):
                self._screen += data
        return self._screen.decode(errors="replace")

    def type(self, text):
        os.write(self._fd, text.encode())

    def expect(self, text, times=1):
        until(lambda: self.screen.count(text) >= times, f"'{text}' on the terminal")

    def wait(self):
        until(lambda: self.screen is not None and not self.leader.running, "the terminal's command to end")
        return self.leader.wait().status

    def hang_up(self):
        if self._fd is not None:
            print(self.screen)
            os.close(self._fd)
            self._fd = None

    def close(self):
        self.hang_up()
        try:
            self.leader.wait()
        finally:
            self.leader.close()
