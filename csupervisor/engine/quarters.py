"""A step's containers: `user`, and in it a leaf for each task."""

from cgroup import CgroupError

from ..procs.containment import Container
from ..rules.spec import StepSpec


class Quarters:
    def __init__(self, spec: StepSpec, step: Container) -> None:
        """`step` is the step's own container, which exists. Destroying `user` undoes all that is made here."""
        self._spec = spec
        self.user = step.child("user")
        self._user_made = False
        self._ahead: dict[int, Container | CgroupError] = {}

    def make_ahead(self) -> None:
        """Use a wait before the launch, so that the first task starts sooner."""
        first = min(self._spec.tasks)
        try:
            self._ahead[first] = self.leaf(first)
        except CgroupError as error:
            self._ahead[first] = error

    def leaf(self, task_id: int) -> Container:
        made = self._ahead.pop(task_id, None)
        if isinstance(made, CgroupError):
            raise made
        if made:
            return made
        if not self._user_made:
            self.user.create(self._spec.limits, shared=True)
            self.user.claim_strays()
            self._user_made = True
        leaf = self.user.child(f"task_{task_id}")
        leaf.create(self._spec.tasks[task_id], leaf=True)
        return leaf
