"""What the process knows of each lock that it holds: whose it is, and so who may take it again."""

from __future__ import annotations

import sys
import threading
from types import FrameType
from typing import TYPE_CHECKING, Any

from . import _native, _scopes, _watcher
from ._errors import Described, Error, Invalid, Lost, made
from ._scopes import COROUTINE, GENERATOR, Scope

if TYPE_CHECKING:
    from weakref import ref

    from ._transactions import Transaction


class Owner(Described):
    """An identity that may take a lock again while it holds it. `reentrant=True` needs none.

    For each lock it serves one thread, task or generator at a time. Others that use it meanwhile get `Invalid`.
    """

    def __init__(self) -> None:
        self._native = _native.Owner()
        self._description = f"Owner at {id(self):#x}"
        self._mutex = threading.RLock()
        self._users: dict[tuple[int, str], list[Hold]] = {}
        """Those that wait too, since the library grants them all together. By generation and name."""


class Plan:
    """What a lock or a job asks for."""

    __slots__ = ("interrupts", "kind", "names", "owner", "permits", "reentrant")

    def __init__(
        self, kind: str, names: list[str], permits: int, owner: Owner | None, reentrant: bool, interrupts: bool
    ) -> None:
        self.kind, self.names, self.permits = kind, names, permits
        self.owner, self.reentrant, self.interrupts = owner, reentrant, interrupts


class Hold:
    """One request, from the asking to the release. It outlives a guard that is collected."""

    native: _native.Guard
    """From the grant on."""
    names: list[str] | tuple[()] = ()
    """Those that are granted, until the release."""
    owner: _native.Owner | None = None
    is_block = False
    frame: FrameType | None = None
    """That of a blocking `with` block, while it is open."""
    greenlet: Any = None
    """Under gevent, that block's greenlet and its hub."""
    interruption: type[BaseException] | None = None
    """What that block is interrupted with, once it has been."""
    raised: ref[BaseException] | None = None
    """Alive while the block's code is handling that."""
    transaction: Transaction | None = None
    """The one that keeps the lock until it ends."""
    transactions_before = 0
    is_orphan = False
    """Whether its guard has been collected."""
    is_past_grace = False

    def __init__(self, plan: Plan, client: _native.Client, caller: FrameType | None, is_async: bool) -> None:
        """`caller` is the frame that wants the lock. Without one, the lock is nobody's."""
        self.plan, self.client, self.is_async = plan, client, is_async
        # The hold is listed in `scope`, and `runner` may take it again. They differ for a blocking lock in a task,
        # where a wait stops the whole thread.
        if caller is None:
            self.scope = self.runner = Scope()
        elif caller.f_code.co_flags & GENERATOR:
            self.scope = self.runner = _scopes.of_generator(caller)
        elif self.is_async:
            self.scope = self.runner = _scopes.of_task() or Scope()
        else:
            self.scope = _scopes.of_thread()
            self.runner = _scopes.of_task() or self.scope

    def caller_id(self) -> int:
        """Names the thread, task or greenlet that asks, by which `status` tells a deadlock from separate work."""
        # A generator that holds a lock, as a context manager does, is part of whoever runs it.
        return id(self.runner if self.runner.frame is None else _scopes.of_task_or_thread())

    def prepare(self, only_tries: bool, transaction: Transaction | None) -> None:
        """Chooses the owner, and refuses a request that could only wait for its own caller."""
        plan, runners, nearby = self.plan, [self.runner], []
        scopes = [self.scope]
        if self.scope.frame is not None:
            caller = Hold(plan, self.client, sys._getframe(), self.is_async)
            scopes.append(caller.scope)
            runners.append(caller.runner)
        # Without this frame, whose list would otherwise keep all the others alive until a collection.
        frames = _scopes.stack(sys._getframe(1)) if _scopes.generators else []
        for frame in frames:
            if (scope := _scopes.generators.get(id(frame))) and scope not in scopes:
                scopes.append(scope)
                if frame not in _scopes.around_loop(frames):
                    runners.append(scope)
        if transaction is not None:
            scopes.append(transaction.scope)
            self.transactions_before = transaction.ended
            transaction.before_wait()
        for name in plan.names:
            for scope in scopes:
                nearby += [it for it in scope.holds.get(name, ()) if it.client is self.client and it not in nearby]
        if nearby and not frames:
            frames = _scopes.stack(sys._getframe(1))
        # A block whose frame is elsewhere was opened for somebody else, as by an exit stack that is passed on.
        nearby = [it for it in nearby if not it.frame or it.frame in frames or it.frame.f_code.co_flags & COROUTINE]
        ours = [it for it in nearby if it.runner in runners or (transaction and it.transaction is transaction)]
        self._choose_owner(ours, transaction)
        if nearby and not only_tries:
            self._refuse_deadlock([it for it in nearby if it.owner is None or it.owner is not self.owner], ours)

    def _choose_owner(self, ours: list[Hold], transaction: Transaction | None) -> None:
        plan = self.plan
        if plan.kind == "job":
            return
        if plan.owner is not None:
            self.owner = plan.owner._native
            self._claim(plan.owner, ours)
            return
        # Once its block has ended, a lock that a transaction keeps is there for the rest of that transaction.
        if not plan.reentrant and not all(it.transaction for it in ours):
            return
        again = (it for it in ours if it.owner and (it.transaction or it.plan.reentrant))
        if outer := next(again, None):
            self.owner = outer.owner
            if outer.runner is not self.runner:
                # This hold may outlast the outer one, and is then no longer that runner's to enter.
                outer.runner.owner = None
        elif plan.reentrant and transaction is None and self.scope.holds.keys().isdisjoint(plan.names):
            # One owner for all its names lets `lock_all` enter several of them.
            self.owner = self.runner.owner = self.runner.owner or _native.Owner()
        elif plan.reentrant or transaction is not None:
            self.owner = _native.Owner()

    def _claim(self, owner: Owner, ours: list[Hold]) -> None:
        with owner._mutex:
            for name in self.plan.names:
                users = owner._users.setdefault((_native.generation(), name), [])
                for user in users:
                    is_harmless = user.client is not self.client or user.plan.kind == self.plan.kind == "shared"
                    if user is not self and user not in ours and not is_harmless:
                        message = (
                            f"lock {name!r}: another thread, task or generator is using {owner!r} for it, and both "
                            "would be let in; use reentrant=True in place of the owner, or give a worker the guard"
                        )
                        raise made(Invalid, message, name)
                users.append(self)

    def _refuse_deadlock(self, others: list[Hold], ours: list[Hold]) -> None:
        plan = self.plan

        def stays(hold: Hold) -> bool:
            """Any other hold may have been handed to a thread that will release it."""
            is_of_other_task = hold.plan.reentrant and hold not in ours
            return bool(hold.is_block or hold.transaction or hold.is_orphan or is_of_other_task)

        others = [it for it in others if stays(it) and it.native.is_held()]

        def is_blocked(name: str) -> bool:
            held = [it.plan for it in others if name in it.names]
            if all((it.kind, it.permits) == (plan.kind, plan.permits) for it in held):
                return plan.kind != "shared" and len(held) >= max(plan.permits, 1)
            return True

        blocked = [name for name in plan.names if is_blocked(name)] if others else []
        if not blocked or (plan.kind == "any" and len(blocked) < len(plan.names)):
            return
        if any(it.transaction for it in others):
            cause = "an open transaction of this very caller keeps it, so this would wait for good; end that first"
        elif any(it.is_orphan for it in others):
            cause = "this very caller acquired it earlier, and nothing can release it now; use `with`, or `finally`"
        elif any(it not in ours for it in others):
            cause = "another task of this thread holds it, and a wait would stop that too; use turnlock.aio"
        else:
            cause = "this very caller holds it, so this would wait for good; to nest, give both locks reentrant=True"
            if plan.kind == "job" or any(it.plan.kind == "job" for it in others):
                cause += ", which a job does not take: give the job a name of its own"
        raise made(Invalid, f"lock {blocked[0]!r}: {cause}", blocked[0])

    def grant(self, native: _native.Guard) -> None:
        self.native, self._watcher = native, _watcher.current()
        self.names = list(native.tokens) if self.plan.kind == "any" else self.plan.names
        self.list_in(self.scope)
        self._watcher.follow(self)

    def list_in(self, scope: Scope) -> None:
        for name in self.names:
            scope.holds.setdefault(name, []).append(self)

    def unlist_from(self, scope: Scope) -> None:
        for name in self.names:
            if (holds := scope.holds.get(name)) == [self]:
                scope.holds.pop(name, None)
            elif holds and self in holds:
                holds.remove(self)

    def move(self, caller: FrameType | None) -> None:
        """For a guard that is given to a `with` statement, perhaps in another thread."""
        self.unlist_from(self.scope)
        self.runner.owner = None
        moved = Hold(self.plan, self.client, caller, self.is_async)
        self.scope, self.runner = moved.scope, moved.runner
        self.list_in(self.scope)

    def open_block(self, frame: FrameType | None) -> None:
        if not self.native.is_held():
            raise self.lost("it was lost or released before the block began")
        self.is_block, self.frame = True, frame
        if "gevent.monkey" in sys.modules and sys.modules["gevent.monkey"].is_module_patched("socket"):
            self.greenlet = sys.modules["gevent"].getcurrent(), sys.modules["gevent"].get_hub()

    def end(self) -> None:
        """Forgets the request. It may be repeated."""
        self.is_block, self.frame, self.greenlet = False, None, None
        if self.names:
            self._watcher.new.pop(self, None)
            self.unlist_from(self.scope)
            if self.transaction is not None:
                self.unlist_from(self.transaction.scope)
            self.names = ()
        if self.runner.frame is not None:
            # That frame often has the guard, and such a cycle would keep its other variables until a collection.
            self.scope = self.runner = Scope()
        if (owner := self.plan.owner) is not None:
            with owner._mutex:
                for key in [(_native.generation(), name) for name in self.plan.names]:
                    owner._users[key] = [user for user in owner._users.get(key, ()) if user is not self]
                    if not owner._users[key]:
                        del owner._users[key]

    def abandon(self) -> None:
        """Releases in the background, if it was granted."""
        if hasattr(self, "native"):
            self.native.abandon()
        self.end()

    def end_grace(self) -> None:
        self.is_past_grace = True
        if self.is_orphan:
            self.abandon()

    def lost(self, what: str = "lost", work_finished: bool = False) -> Error:
        name = min(self.native.tokens)
        message = f"lock {name!r}: {what}, because {self.native.loss()[1]}; others may have held it since"
        return self.explained(made(Lost, message, name), work_finished, is_of_release=False)

    def stopped(self) -> Error:
        return self.lost("its block was stopped: the lock was lost")

    def explained(self, error: Error, work_finished: bool, is_of_release: bool = True) -> Error:
        if isinstance(error, Lost):
            reason, _, error.break_reason = self.native.loss()
            # A release that fails on a lock which seemed held has found its entry gone.
            error.reason = "removed" if reason == "released" and is_of_release else reason
            error.work_finished = work_finished
            if error.break_reason is not None:
                error.args = (f"{error}. The break's reason: {error.break_reason!r}",)
        return error
