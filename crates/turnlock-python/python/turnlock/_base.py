"""What the blocking and the asyncio guards, locks and jobs have in common: all that does not wait."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, Generic, TypeVar
from weakref import WeakSet, ref

from . import _arguments as check
from . import _native, _scopes, _transactions
from ._arguments import Seconds
from ._errors import Described, Error, Invalid, Lost, log, made
from ._holds import Hold, Plan
from ._template import Template

if TYPE_CHECKING:
    from ._client import BaseClient
    from ._transactions import Transaction
    from ._values import Loss

GuardT = TypeVar("GuardT", bound="BaseGuard")


class BaseGuard(Described):
    _lock: ref[BaseLock[Any]] | None = None
    """The lock that keeps this guard, for its `release`."""
    _opener: FrameType | None = None
    """The frame that has entered its lock's block."""
    _is_of_statement = False
    """Whether a `with` statement has it, so that nobody can be working under it once it is collected."""

    def __init__(self, hold: Hold, transaction: Callable[[], Transaction | None] | None) -> None:
        self._hold, self._transaction = hold, transaction

    @property
    def tokens(self) -> dict[str, int]:
        """Every name that is locked, with its fencing token."""
        return self._hold.native.tokens

    @property
    def name(self) -> str:
        """The lock's name. After `lock_any`, it says which was granted."""
        return self._only()[0]

    @property
    def token(self) -> int:
        """The fencing token: greater than that of every earlier conflicting grant of this name, and below 2**63."""
        return self._only()[1]

    def is_held(self) -> bool:
        """Whether the lock is held at this moment. It asks no server, and once false it stays false."""
        return self._hold.native.is_held()

    def check(self) -> None:
        """Raises `Lost` unless the lock is held at this moment."""
        if not self._hold.native.is_held():
            raise self._hold.lost()

    def valid_for(self) -> float | None:
        """The seconds that the lock lasts if the server is never heard from again. None on the local backend."""
        return self._hold.native.valid_for()

    def _only(self) -> tuple[str, int]:
        tokens = self.tokens
        if len(tokens) > 1:
            raise Invalid(f"this guard has {len(tokens)} names, each with a token of its own; use its `tokens`")
        return tokens.popitem()

    def _let_go(self, succeeded: bool | None = None) -> _native.Call[object] | None:
        """Begins the release. Returns None if a transaction keeps the lock for now."""
        hold = self._hold
        if self._lock is not None and (lock := self._lock()) is not None:
            lock._acquired.pop(self, None)
        if self._transaction is not None and hold.names:
            if hold.transaction is None and (transaction := self._transaction()) and transaction.needs(hold):
                transaction.keep(hold, succeeded)
            if hold.transaction is not None:
                return None
        release = hold.native.release(succeeded)
        hold.end()
        return release

    def _abandon(self) -> None:
        """For when there is no time to wait, or something has gone wrong."""
        if self._hold.transaction is None:
            self._hold.abandon()

    def _check_not_of_job(self) -> None:
        if self._hold.plan.kind == "job":
            raise made(Invalid, "a job's lock is released once its end is on record; return from the work", self.name)

    def _check_enterable(self) -> None:
        self._check_not_of_job()
        if self._hold.is_block or self._hold.transaction is not None:
            raise Invalid(f"{self!r} has been in a block already; to take a lock again, give it reentrant=True")

    def _check_after_work(self) -> None:
        """Work that returns after a loss may have stopped early because of it, so it must not count as done."""
        if not self.is_held():
            raise self._hold.lost("the job's work returned, but is no success: its lock was lost", work_finished=True)

    @property
    def _description(self) -> str:  # type: ignore[override]
        grants = ", ".join(f"{name!r} token={token}" for name, token in self.tokens.items())
        return f"Guard {grants}, {'held' if self.is_held() else 'not held'}"

    def __del__(
        self, warn: Callable[..., None] = warnings.warn, is_exiting: Callable[[], bool] = sys.is_finalizing
    ) -> None:
        # A signal may have interrupted `__init__`.
        hold = getattr(self, "_hold", None)
        if hold is None or not hold.names or hold.transaction is not None or is_exiting():
            return
        hold.is_orphan = True
        if self._is_of_statement or hold.is_past_grace:
            hold.abandon()
        elif hold.native.is_held():
            message = f"nothing can release {hold.names} any more, so it stays locked; keep the lock, or use `with`"
            warn(message, RuntimeWarning, stacklevel=2)


def loss(guard: _native.Guard) -> Loss:
    """For a guard that is no longer held. It asks anew, since a busy event loop resumes a waiter long after the news."""
    from ._values import Loss

    call = guard.lost()
    call.wait(0)
    return Loss(*call.result())


def is_raised(error: Error, is_finished: bool) -> bool:
    """For the error of a release that ends a block, or of a job's that has failed.

    Work that ended under the lock is a success, even if the server cannot be told. And an exception of the block's
    own matters more than a loss. So most errors are only logged, and the library has logged a loss itself.
    """
    if not isinstance(error, Lost):
        log(error)
    return is_finished and isinstance(error, Lost)


class BaseLock(Described, Generic[GuardT]):
    _is_async: bool
    _refused: WeakSet[_scopes.Scope | CodeType] | None = None
    """Those whose last `acquire` failed, and generator functions where any has. They release only their own guards."""

    def __init__(self, client: BaseClient[Any, Any, Any], plan: Plan, options: dict[str, object]) -> None:
        self._client, self._plan, self._options = client, plan, options
        self._blocks: list[GuardT] = []
        self._acquired: dict[GuardT, list[FrameType]] = {}
        """With the generators that were running its `acquire`, such as a context manager's."""
        try:
            self._request: _native.Request | None = _native.Request(plan.kind, plan.names, plan.permits, options)
        except TypeError:  # A name is a template.
            self._request = None

    def owned(self) -> bool:
        """Whether `acquire` has given this caller a guard that is still held."""
        return any(guard.is_held() for guard in self._of_caller(_scopes.caller()))

    @property
    def _description(self) -> str:  # type: ignore[override]
        return f"Lock {', '.join(map(repr, self._plan.names))}, {self._plan.kind}"

    def _ask(self, hold: Hold, timeout: float | None) -> _native.Call[_native.Guard]:
        plan, find = self._plan, self._client._transaction
        if self._request is None:
            raise TypeError(f"{self!r} takes its name from a call, so it can only decorate a function")
        if hold.scope.holds or plan.reentrant or plan.owner or find or _scopes.generators:
            hold.prepare((self._options["timeout"] if timeout is None else timeout) == 0, find() if find else None)
        return self._request.acquire(hold.client, timeout, hold.owner, hold.caller_id())

    def _begin_acquire(
        self, blocking: bool, timeout: Seconds | None, caller: FrameType
    ) -> tuple[Hold, float | None, list[FrameType]]:
        """Gives the request, its timeout, and the generators that are running the caller."""
        if not isinstance(blocking, int) or blocking not in (0, 1):
            raise TypeError(f"blocking must be True or False, not {blocking!r}; give a time as timeout=")
        if not blocking and timeout is not None:
            raise Invalid("an acquire with blocking=False takes no timeout; give one of the two")
        generators = _scopes.generators_around(caller)
        frame = _scopes.beyond_wrappers(caller) if self._is_async else _scopes.frame_of_acquire(caller, generators)
        hold = Hold(self._plan, self._client._native, frame, self._is_async)
        seconds = 0.0 if not blocking else None if timeout is None else check.seconds("timeout", timeout)
        return hold, seconds, generators

    def _keep(self, guard: GuardT, generators: list[FrameType]) -> GuardT:
        guard._lock, self._acquired[guard] = ref(self), generators
        if self._refused is not None:
            self._refused.discard(guard._hold.runner)
        return guard

    def _give_up(self, hold: Hold, generators: list[FrameType]) -> None:
        runner = hold.runner
        hold.abandon()
        if self._refused is None:
            self._refused = WeakSet()
        self._refused.add(runner)
        # Nothing tells when a frame has ended, so its function stands in for it.
        self._refused.update(it.f_code for it in [*generators, runner.frame] if it)

    def _of_caller(self, caller: FrameType) -> list[GuardT]:
        """A generator comes before its thread or task, since another may resume it."""
        acquired = self._acquired.copy()
        for generator in _scopes.generators_around(caller):
            if ours := [guard for guard, generators in acquired.items() if generator in generators]:
                return ours
        scope = _scopes.of_task_or_thread()
        return [guard for guard in acquired if scope in (guard._hold.runner, guard._hold.scope)]

    def _was_refused(self, caller: FrameType) -> bool:
        if not (refused := self._refused):
            return False
        # A generator that never asked may be stepped by any worker of a pool, whatever that has been through.
        if not caller.f_code.co_flags & _scopes.GENERATOR and _scopes.of_task_or_thread() in refused:
            return True
        return any(it.f_code in refused for it in _scopes.stack_of_task(caller))

    def _to_release(self, caller: FrameType) -> GuardT:
        """The caller's latest guard. One who has not asked for the lock may release it for its only holder."""
        if ours := self._of_caller(caller):
            return ours[-1]
        guards = [*self._acquired.copy()]
        if len({guard._hold.runner for guard in guards}) == 1 and not self._was_refused(caller):
            return guards[-1]
        raise Invalid(f"{self!r} was not acquired by this caller; release only after `acquire`, or release the guard")

    def _end_block(self, caller: FrameType) -> GuardT:
        """Finds the guard of the `with` block that is ending, among those of other threads and tasks.

        The frame comes first, since a generator may go on in another thread, as FastAPI's dependencies do. Where
        one function enters and another leaves, the thread or task decides.
        """
        blocks, frame = self._blocks[::-1], beyond_contextlib(caller)
        ours = [it for it in blocks if it._opener is frame]
        if not ours and len(blocks) != 1:
            scope, generators = _scopes.of_task_or_thread(), _scopes.generators_around(caller)
            ours = [it for it in blocks if it._hold.runner is scope or it._hold.runner.frame in generators]
            if not ours:
                raise Invalid(f"{self!r} was not entered by this thread or task; use `acquire`, and release its guard")
        return (ours or blocks)[0]

    def _per_call(self, function: Callable[..., object]) -> Callable[..., Any] | None:
        """If a name is a template: what makes the lock for the arguments of a call."""
        if self._request is not None:
            return None
        import copy
        import inspect

        signature = inspect.signature(function)
        names: list[str | Template] = [*self._plan.names]
        for name in names:
            if isinstance(name, Template):
                name._check(function, signature.parameters)

        def lock_for(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            call, plan = signature.bind(*args, **kwargs), copy.copy(self._plan)
            call.apply_defaults()
            plan.names = [name._fill(call.arguments) if isinstance(name, Template) else name for name in names]
            return type(self)(self._client, plan, self._options)

        return lock_for


def beyond_contextlib(frame: FrameType) -> FrameType:
    """From the caller of `__enter__` and its kin to the frame with the `with` statement, or with the `ExitStack`."""
    while frame.f_back is not None and frame.f_globals.get("__name__") == "contextlib":
        frame = frame.f_back
    return frame


class BaseJob(Described):
    _is_async: bool

    def __init__(self, client: BaseClient[Any, Any, Any], native: _native.Job, plan: Plan, only_tries: bool) -> None:
        self._client, self._native, self._plan, self._only_tries = client, native, plan, only_tries
        self._description = f"Job {plan.names[0]!r}"
        # A success must never be on record for writes that are then rolled back, so every job looks for Django's.
        self._transaction = client._transaction or (None if self._is_async else _transactions.of_django)

    def _hold(self) -> Hold:
        """For the method that calls this."""
        hold = Hold(self._plan, self._client._native, sys._getframe(1), self._is_async)
        hold.prepare(self._only_tries, self._transaction() if self._transaction else None)
        return hold
