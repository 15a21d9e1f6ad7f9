"""Holding a job to the site's settings: its private directories, and its tasks' limits."""

from ..procs import inheritance, private_base
from ..procs.offload import NoAnswer, compute
from ..rules.errors import Problem
from ..rules.settings import Confinement, PrivateDirs, Settings
from . import private
from .context import Context
from .owed import settle


class Confiner:
    """The methods are called in this order. The first two raise Problem for a setting that cannot be honoured."""

    def __init__(self, context: Context, settings: Settings) -> None:
        self._context, self._limits = context, settings.limits
        self._dirs: PrivateDirs | None = None
        if settings.private_dirs:
            root = private.draw_root(settings.private_base, context.job_id)
            self._dirs = PrivateDirs(settings.private_dirs, root)
        self.variables = self._dirs.variables() if self._dirs else {}
        self._root: private.PrivateRoot | None = None
        self._holder: private.Holder | None = None

    async def before_prolog(self) -> None:
        context = self._context
        if self._dirs:
            self._root = private.PrivateRoot(self._dirs.root)
            with context.ledger.if_possible():
                context.ledger.put(self._root)
        if self._dirs or self._limits:
            try:
                problem = await compute(context.reaper, self._try_limits_and_make_dirs, private.SECONDS)
            except NoAnswer as error:
                doing = (
                    "PrivateBase: cannot make the job's directories" if self._dirs else "cannot try Limits"
                )
                raise NoAnswer(f"{doing}: {error}", error.outcome) from error
            if problem:
                raise problem

    def _try_limits_and_make_dirs(self) -> Problem | None:
        """Run in a child."""
        for limit in self._limits:
            try:
                inheritance.allow(limit)
            except (OSError, ValueError):
                return Problem(f"Limits: cannot raise {limit}: {inheritance.why_not(limit)}")
        try:
            if self._dirs:
                private_base.make_directories(self._dirs)
        except Problem as problem:
            return problem
        return None

    async def after_prolog(self) -> Confinement:
        if not self._dirs:
            return Confinement(None, self._limits)
        self._holder = await private.hold(self._context, self._dirs)
        return Confinement(self._dirs._replace(holder=self._holder.identity), self._limits)

    async def after_steps(self) -> None:
        if self._holder:
            await settle(self._context, self._holder)

    async def after_epilog(self) -> None:
        if self._root:
            await settle(self._context, self._root)
