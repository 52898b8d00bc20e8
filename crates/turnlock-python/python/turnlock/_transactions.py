"""Keeps a lock until the database transaction that has its writes has ended."""

from __future__ import annotations

import sys
import warnings
from typing import TypeVar

from . import _native
from ._errors import Error, Lost, log
from ._holds import Hold
from ._scopes import Scope, stack
from ._waiting import wait

T = TypeVar("T")


class Transaction:
    """The transactions of one connection or session, one after another.

    A subclass follows its framework, and calls `before_commit`, `end` and the two methods for savepoints.
    """

    is_of_thread = False
    """Whether only the thread that began it can end it."""

    def __init__(self) -> None:
        self.scope = Scope()
        self.ended = 0
        """How many have."""
        self._kept: dict[Hold, bool | None] = {}
        """With whether a job's work has succeeded."""
        self._savepoints: dict[object, int] = {}
        """With how many locks were kept before each."""
        self._undone: set[Hold] = set()

    def needs(self, hold: Hold) -> bool:
        """Whether one is open, and may have writes that were made under this lock."""
        raise NotImplementedError

    def before_wait(self) -> None:
        """A lock is about to be taken, so what was read so far may be stale."""

    def wait(self, call: _native.Call[T]) -> T:
        return wait(call)

    def keep(self, hold: Hold, succeeded: bool | None) -> None:
        self._kept[hold] = succeeded
        hold.transaction, hold.is_block, hold.frame = self, False, None
        hold.list_in(self.scope)
        if not self.is_of_thread:
            hold.unlist_from(hold.scope)

    def has_success(self) -> bool:
        return any(self._kept.values())

    def savepoint_made(self, savepoint: object) -> None:
        if self._kept:
            self._savepoints[savepoint] = len(self._kept)

    def rolled_back_to(self, savepoint: object) -> None:
        # One that is not known was made before the first lock was kept.
        self._undone.update(list(self._kept)[self._savepoints.get(savepoint, 0) :])

    def before_commit(self) -> None:
        for hold in self._kept:
            if hold not in self._undone and not hold.native.is_held():
                raise hold.lost("lost before its transaction could commit")

    def abandon(self) -> None:
        """For a transaction that nobody can commit any more."""
        for hold in self._kept:
            hold.abandon()

    def end(self, is_committed: bool) -> None:
        """Releases the locks. After a commit, raises if one had been lost, or a success cannot be recorded."""
        self.ended += 1
        kept, self._kept, releases, errors = self._kept, {}, [], []
        undone, self._undone, self._savepoints = self._undone, set(), {}
        for hold, succeeded in kept.items():
            counts = is_committed and hold not in undone
            releases.append((hold, counts, hold.native.release(None if succeeded is None else succeeded and counts)))
            hold.end()
            if succeeded and not counts:
                log(
                    f"job {hold.plan.names[0]!r}: its transaction did not commit, so it is no success and may run again"
                )
        for hold, counts, release in releases:
            try:
                self.wait(release)
            except Error as error:
                if counts and (kept[hold] or isinstance(error, Lost)):
                    errors.append(hold.explained(error, work_finished=True))
                elif not isinstance(error, Lost):
                    log(error)
        if errors:
            raise errors[0]


def of_django() -> Transaction | None:
    """The transaction that this thread has open in Django, if the program uses Django."""
    if "django.db" not in sys.modules:
        return None
    from .django._transaction import of_any_database

    return of_any_database()


_has_warned = False


def warn_of_early_release(hold: Hold, scope: Scope) -> None:
    global _has_warned
    name = min(hold.native.tokens)
    # A reentrant lock may still be held further out.
    if not _has_warned and name not in scope.holds and of_django() is not None:
        _has_warned = True
        message = (
            f"lock {name!r} was released inside a Django transaction, so the next holder will not see its writes; "
            "use turnlock.django.lock, which lasts until the commit"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=_users_level())


def _users_level() -> int:
    """That of the user's code, for `warnings`."""
    modules = [frame.f_globals.get("__name__", "") for frame in stack(sys._getframe(1))]
    return next((level for level, module in enumerate(modules, 1) if not module.startswith("turnlock.")), 1)
