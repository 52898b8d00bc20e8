"""The classes that wait by blocking their thread, or under gevent their greenlet."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast, overload

from . import _arguments as check
from . import _base, _client, _native, _scopes, _transactions, _work
from ._arguments import Seconds
from ._errors import Busy, Error, log
from ._holds import Hold
from ._waiting import is_done_within, wait
from ._watcher import Interrupted

if TYPE_CHECKING:
    import builtins

    from typing_extensions import Self

    from ._values import Entry, History, JobOutcome, Loss, Status

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])


class _Block:
    """A context manager whose block may be interrupted. Its `_exit` does the work of `__exit__`."""

    if TYPE_CHECKING:

        def __exit__(
            self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None, /
        ) -> None: ...

    else:
        __exit__ = _native.exit_method()

    def _receive(self) -> None:
        """Python raises here whatever is on its way to this thread."""

    def _pass_on(self, kind: type[BaseException]) -> None:
        """Raises that after all, unless it was for the block that has now ended."""
        if not issubclass(kind, Interrupted) or kind.is_due():
            raise kind


class Guard(_base.BaseGuard, _Block):
    """A held lock. Unlike a mutex it can be lost, so give its `token` to the resource that it protects.

    Any thread may release it. As a context manager it is like its lock's block. Collecting it releases nothing.
    """

    def wait_lost(self, timeout: Seconds | None = None) -> Loss | None:
        """Waits until the lock is no longer held. Returns None if it still is after `timeout`."""
        seconds, call = check.limit(timeout), self._hold.native.lost()
        try:
            return _base.loss(self._hold.native) if is_done_within(call, seconds) else None
        finally:
            call.cancel()

    def release(self) -> None:
        """Releases the lock, and waits until the next holder can have it. A second call does nothing.

        Raises `Lost` if it had been lost, and `Unreachable` if it was held to the end but the server could not be told.
        """
        self._check_not_of_job()
        self._release(is_finished=True)

    def __enter__(self) -> Self:
        self._check_enterable()
        try:
            frame = _scopes.frame_of_block(_scopes.caller())
            self._hold.move(frame)
            self._hold.open_block(frame)
            return self
        except BaseException:
            self._abandon()
            raise

    def _exit(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        hold = self._hold
        hold.frame = None
        is_finished = kind is None and hold.interruption is None
        try:
            self._release(is_finished)
        except Error as failure:
            if _base.is_raised(failure, kind is None):
                raise
        except BaseException:
            self._abandon()
            raise
        if kind is not None and kind is hold.interruption:
            raise hold.stopped() from error

    def _release(self, is_finished: bool, succeeded: bool | None = None) -> None:
        hold, scope = self._hold, self._hold.scope
        if (release := self._let_go(succeeded)) is None:
            if not hold.native.is_held():
                raise hold.lost(work_finished=is_finished)
            return
        try:
            wait(release)
        except Error as error:
            hold.explained(error, is_finished)
            raise
        if "django.db" in sys.modules and is_finished and self._transaction is None:
            _transactions.warn_of_early_release(hold, scope)


class Lock(_base.BaseLock[Guard], _Block):
    """A lock to take with `with`, with `acquire`, or as a decorator. Threads may share one, and use it many times.

    If the lock is lost, a block or a decorated function is interrupted, and raises `Lost`. So does one that ends
    before it has noticed, unless another exception is on its way out.
    """

    _is_async = False

    @overload
    def acquire(self, blocking: Literal[True] = True, timeout: Seconds | None = None) -> Guard: ...
    @overload
    def acquire(self, blocking: bool, timeout: Seconds | None = None) -> Guard | Literal[False]: ...
    def acquire(self, blocking: bool = True, timeout: Seconds | None = None) -> Guard | Literal[False]:
        """Waits for the lock, and holds it until this lock or the guard is released. A loss interrupts nothing.

        Without `blocking` it returns False if the lock is busy. `timeout` takes the place of the lock's own.
        Raises `Timeout`, or `Busy` if the timeout is zero, and `Unreachable` if it ran out while the server was silent.
        """
        hold, seconds, generators = self._begin_acquire(blocking, timeout, _scopes.caller())
        try:
            hold.grant(wait(self._ask(hold, seconds)))
            return self._keep(Guard(hold, self._client._transaction), generators)
        except BaseException as error:
            self._give_up(hold, generators)
            if blocking or not isinstance(error, Busy):
                raise
            return False

    def release(self) -> None:
        """Releases the guard that `acquire` last gave this caller; see `Guard.release`."""
        self._to_release(_scopes.caller()).release()

    def locked(self) -> bool:
        """Whether anybody, in any process, holds one of its names."""
        return any(_status(self._client._native, name).holders for name in self._plan.names)

    def __enter__(self) -> Guard:
        caller = _scopes.caller()
        code = caller.f_code
        is_plain = code.co_name != "__enter__" and not code.co_flags & _scopes.GENERATOR
        is_of_statement = _scopes.is_at_with(caller)
        frame = caller if is_plain and is_of_statement else _scopes.frame_of_block(caller)
        hold, guard = Hold(self._plan, self._client._native, frame, False), None
        try:
            hold.grant(wait(self._ask(hold, None)))
            hold.open_block(frame)
            guard = Guard(hold, self._client._transaction)
            guard._opener = caller if is_of_statement else _base.beyond_contextlib(caller)
            guard._is_of_statement = is_of_statement
            self._blocks.append(guard)
            return guard
        except BaseException:
            hold.abandon()
            if guard in self._blocks:
                self._blocks.remove(guard)
            raise

    def _exit(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        guard = None
        try:
            guard = self._blocks[0] if len(self._blocks) == 1 else self._end_block(_scopes.caller())
            guard._opener = None
            self._blocks.remove(guard)
            guard._exit(kind, error, None)
        except BaseException:
            # Such as Ctrl-C, at any point above.
            guard = guard or self._end_block(_scopes.caller())
            guard._abandon()
            if guard in self._blocks:
                self._blocks.remove(guard)
            raise

    def __call__(self, function: Function) -> Function:
        """Makes every call of `function` run under the lock."""
        if _work.is_async(function):
            raise TypeError(_work.NEEDS_AIO)
        lock_for = self._per_call(function)

        @functools.wraps(function)
        def under_lock(*args: object, **kwargs: object) -> object:
            with self if lock_for is None else lock_for(args, kwargs):
                return _finished(function(*args, **kwargs))

        return cast(Function, under_lock)


def _finished(value: T) -> T:
    """Refuses what a lambda or a wrapper may hide from `is_async`, and other work that is only begun."""
    if works := _work.unfinished(value):
        for wait_for_it in _work.cancel(works):
            wait_for_it()
        raise _work.refusal(works[0], is_async=False)
    return value


def _status(client: _native.Client, name: str) -> Status:
    from ._values import status

    return status(wait(client.status(check.text("name", name))))


class _Run(_Block):
    """The block around a job's work. Its end records whether that has succeeded."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    def __enter__(self) -> None:
        self._guard._hold.open_block(_scopes.caller())

    def _exit(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        guard, hold = self._guard, self._guard._hold
        hold.frame = None
        is_finished = error is None or _work.is_successful_exit(error)
        if is_finished and guard.is_held():
            return guard._release(is_finished=True, succeeded=True)
        try:
            guard._release(is_finished=False, succeeded=False)
        except Error as failure:
            _base.is_raised(failure, is_finished=False)
        if is_finished:
            guard._check_after_work()
        if kind is hold.interruption:
            raise hold.stopped() from error


class Job(_base.BaseJob):
    """Work that is not repeated once it has succeeded. From `Client.job`."""

    _is_async = False

    def run(self, work: Callable[[Guard], T]) -> JobOutcome[T]:
        """Waits for the lock, and calls `work` with its guard unless the record says to skip it.

        Returning while the lock is held is a success, and so is the work's own `sys.exit(0)`. An exception is recorded
        as a failure, and raised again. A loss interrupts the work. If the work has returned, but the lock was lost or
        the success cannot be recorded, the error has `work_finished` set, and the job may run again.

        Inside a transaction of Django's, the lock and the record wait for its end, and only a commit is a success.
        """
        from ._values import JobOutcome

        if _work.is_async(work):
            raise TypeError(_work.NEEDS_AIO)
        _work.check_takes_guard(work)
        hold = self._hold()
        try:
            if (native := wait(self._native.begin(hold.client, hold.caller_id()))) is None:
                return JobOutcome(ran=False, value=None)
            hold.grant(native)
            guard = Guard(hold, self._transaction)
            with _Run(guard):
                return JobOutcome(ran=True, value=_finished(work(guard)))
        finally:
            if hold.transaction is None:
                hold.abandon()

    def forget(self) -> bool:
        """Waits for the lock, and deletes the record, or with `once` that key's part. Returns whether there was any."""
        return wait(self._native.forget(self._hold().client))


class Election(_client.BaseElection[Lock]):
    """The election of one leader among candidates, who lead in the order in which they campaigned."""

    def leader(self) -> Entry | None:
        """The leader, or None if there is no candidate."""
        return self._seen(wait(self._native.observe(until_changed=False)))

    def changed(self, timeout: Seconds | None = None) -> Entry | None:
        """Waits until the leader is not the one that this object last returned, or raises `Timeout`."""
        seconds, call = self._watch(timeout)
        try:
            if not is_done_within(call, seconds):
                raise self._timed_out()
            return self._seen(wait(call))
        finally:
            call.cancel()


class Client(_client.BaseClient[Lock, Job, Election]):
    """A connection to a backend, with one lease for all its locks. Threads may share it.

    It connects at its first use, and again in each forked child, so it can be made at import. It takes the arguments
    of `connect`. As a context manager it is closed when the block ends. A pickle of it has its URL and password.
    """

    _lock, _job, _election = Lock, Job, Election

    def lease(self) -> float:
        """The lease in force, in seconds. ZooKeeper may grant a shorter one than was asked for."""
        return wait(self._native.lease())

    def status(self, name: str) -> Status:
        """Who holds a lock, and who waits for it."""
        return _status(self._native, name)

    def list(self, prefix: str = "") -> builtins.list[Status]:
        """The status of every lock in use whose name starts with `prefix`, in order of name."""
        from ._values import statuses

        return statuses(wait(self._native.list(check.text("prefix", prefix))))

    def history(self, name: str) -> History:
        """The latest runs of a job."""
        from ._values import history

        return history(wait(self._native.history(check.text("name", name))))

    def break_lock(self, name: str, token: int, *, force: bool = False, reason: str | None = None) -> bool:
        """Tells the holder of `token` to stop, and waits until it has gone. Returns false if it had gone before.

        With `force` its entry is removed at once, so it may still be working when the next holder starts.
        """
        return wait(self._break(name, token, force, reason))

    def close(self) -> None:
        """Fails waiters and frees all locks at once, even if their holders still work. If any may, use `shutdown`."""
        wait(self._native.close(None))

    def shutdown(self, grace: Seconds) -> None:
        """Tells holders to stop, and closes the client once they have released, or `grace` has passed."""
        wait(self._native.close(check.seconds("grace", grace)))

    def __enter__(self) -> Self:
        self.lease()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.close()
        except Error as error:
            log(error)


def connect(
    url: str,
    *,
    password: str | None = None,
    lease: Seconds | None = None,
    connect_timeout: Seconds | None = None,
    fairness: Literal["batched", "strict"] | None = None,
) -> Client:
    """Connects to `zk://…`, `postgres://…`, `mysql://…`, `redis://…` or `local:`. The keywords override the URL.

    `password` needs no escaping. `lease` is how long a dead client's locks stay taken, 30 s by default.
    `connect_timeout` is how long to wait for the server, 10 s by default. With `fairness="strict"`, this client's
    threads do not pass a lock among themselves ahead of other clients.
    """
    client = Client(url, password=password, lease=lease, connect_timeout=connect_timeout, fairness=fairness)
    client.lease()
    return client
