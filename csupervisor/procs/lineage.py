"""The processes of one run of a hook or command, among others that share its scope."""

from . import marks
from .launch import Launch
from .reaper import Child
from .scopes import Scope


class Lineage:
    def __init__(self, scope: Scope, launch: Launch) -> None:
        """Make it just before the launch, and then set its `child`."""
        self.scope, self.mark = scope, launch.mark
        self.earlier = scope.pids()
        self.child: Child
        self.leaving = False  # its processes are being moved out of the scope, one by one

    def pids(self) -> set[int]:
        if not self.scope.group or self.scope.lost:
            return self._tree()
        return self.in_cgroup() | (self._tree() if self.leaving else set())

    def in_cgroup(self) -> set[int]:
        """One script runs at a time in a cgroup, so there it is all that is new and not an older one's child."""
        inside = self.scope.pids(self.child.live)
        return inside - marks.descendants_among(inside, self.earlier)

    def _tree(self) -> set[int]:
        return marks.find(lambda mark: 0 != mark == self.mark, self.child.live, self.child.pid or None)
