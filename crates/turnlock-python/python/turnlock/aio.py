"""The same locks for asyncio.

    client = await turnlock.aio.connect("redis://cache")
    async with client.lock("reindex") as guard:
        await reindex(guard.token)

If the lock is lost, the block is cancelled, and then raises `turnlock.Lost`. A cancelled task leaves the queue.
Errors and results are those of `turnlock`. A client belongs to no event loop, so it may serve several.
"""

from __future__ import annotations

import asyncio
import builtins
import functools
from collections.abc import Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast, overload

from . import _arguments as check
from . import _base, _client, _native, _scopes, _values, _work
from ._arguments import Seconds
from ._asyncio import is_done_within, wait, wait_shielded
from ._cancelling import Watch
from ._errors import Busy, Error, log
from ._holds import Hold
from ._values import Entry, History, JobOutcome, Loss, Status

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = ["Client", "Election", "Guard", "Job", "Lock", "connect"]

_TIME_TO_CLEAN_UP = 5

_T = TypeVar("_T")
_Function = TypeVar("_Function", bound=Callable[..., Awaitable[Any]])


def _must_not_wait(kind: type[BaseException] | None) -> bool:
    return kind is not None and issubclass(kind, (asyncio.CancelledError, GeneratorExit))


async def _finished(value: _T) -> _T:
    if works := _work.unfinished(value):
        for wait_for_it in _work.cancel(works):
            await asyncio.to_thread(wait_for_it)
        # A task that has been cancelled still cleans up. It may also never end, as when it waits for this very lock.
        loop = asyncio.get_running_loop()
        if tasks := [it for it in works if isinstance(it, asyncio.Task) and it.get_loop() is loop]:
            await asyncio.wait(tasks, timeout=_TIME_TO_CLEAN_UP)
        raise _work.refusal(works[0], is_async=True)
    return value


class Guard(_base.BaseGuard):
    """A held lock; see `turnlock.Guard`. A loss cancels nothing, unless the guard is in an `async with`."""

    _watch: Watch | None = None

    async def wait_lost(self, timeout: Seconds | None = None) -> Loss | None:
        """Waits until the lock is no longer held. Returns None if it still is after `timeout`."""
        seconds, call = check.limit(timeout), self._hold.native.lost()
        try:
            return _base.loss(self._hold.native) if await is_done_within(call, seconds) else None
        finally:
            call.cancel()

    def release(self) -> Coroutine[Any, Any, None]:
        """Releases the lock at once. Await it for the outcome; see `turnlock.Guard.release`."""
        self._check_not_of_job()
        return self._released(self._let_go(), is_finished=True)

    async def __aenter__(self) -> Self:
        self._check_enterable()
        try:
            frame = _scopes.beyond_wrappers(_scopes.caller())
            self._hold.move(frame)
            self._open_block()
            return self
        except BaseException:
            self._abandon()
            raise

    async def __aexit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        watch, self._watch = self._watch, None
        is_stopped = watch is not None and watch.end(kind)
        is_finished = kind is None and not (watch and watch.has_stopped)
        release = self._let_go()
        if kind is not None and _must_not_wait(kind) and not is_stopped:
            return _cancel(release)
        try:
            await self._released(release, is_finished)
        except Error as failure:
            if _base.is_raised(failure, kind is None):
                raise
        if is_stopped:
            raise self._hold.stopped() from error

    def _open_block(self) -> None:
        self._hold.open_block(None)
        self._watch = Watch(self._hold) if self._hold.plan.interrupts else None

    async def _released(self, release: _native.Call[object] | None, is_finished: bool, is_record: bool = False) -> None:
        if release is None:
            if not self.is_held():
                raise self._hold.lost(work_finished=is_finished)
            return
        try:
            await (wait_shielded(release) if is_record else wait(release))
        except Error as error:
            self._hold.explained(error, is_finished)
            raise


def _cancel(release: _native.Call[object] | None) -> None:
    """The release goes on in the background."""
    if release is not None:
        release.cancel()


class Lock(_base.BaseLock[Guard]):
    """A lock to take with `async with`, with `acquire`, or as a decorator. Tasks may share one."""

    _is_async = True

    @overload
    async def acquire(self, blocking: Literal[True] = True, timeout: Seconds | None = None) -> Guard: ...
    @overload
    async def acquire(self, blocking: bool, timeout: Seconds | None = None) -> Guard | Literal[False]: ...
    async def acquire(self, blocking: bool = True, timeout: Seconds | None = None) -> Guard | Literal[False]:
        """Waits for the lock; see `turnlock.Lock.acquire`."""
        hold, seconds, generators = self._begin_acquire(blocking, timeout, _scopes.caller())
        try:
            hold.grant(await wait(self._ask(hold, seconds)))
            return self._keep(Guard(hold, self._client._transaction), generators)
        except BaseException as error:
            self._give_up(hold, generators)
            if blocking or not isinstance(error, Busy):
                raise
            return False

    def release(self) -> Coroutine[Any, Any, None]:
        """Releases the guard that `acquire` last gave this task; see `Guard.release`."""
        return self._to_release(_scopes.caller()).release()

    async def locked(self) -> bool:
        """Whether anybody, in any process, holds one of its names."""
        for name in self._plan.names:
            if _values.status(await wait(self._client._native.status(check.text("name", name)))).holders:
                return True
        return False

    async def __aenter__(self) -> Guard:
        caller = _scopes.caller()
        hold = Hold(self._plan, self._client._native, _scopes.beyond_wrappers(caller), True)
        try:
            hold.grant(await wait(self._ask(hold, None)))
            guard = Guard(hold, self._client._transaction)
            guard._open_block()
        except BaseException:
            hold.abandon()
            raise
        guard._opener = _base.beyond_contextlib(caller)
        guard._is_of_statement = guard._opener is not caller or "__aenter__" not in caller.f_code.co_names
        self._blocks.append(guard)
        return guard

    async def __aexit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        guard = self._blocks[0] if len(self._blocks) == 1 else self._end_block(_scopes.caller())
        guard._opener = None
        self._blocks.remove(guard)
        await guard.__aexit__(kind, error, None)

    def __call__(self, function: _Function) -> _Function:
        """Makes every call of the async `function` run under the lock."""
        if not _work.is_async(function):
            raise TypeError("turnlock.aio decorates an `async def`; for a plain function, use turnlock.Client")
        lock_for = self._per_call(function)

        @functools.wraps(function)
        async def under_lock(*args: object, **kwargs: object) -> object:
            async with self if lock_for is None else lock_for(args, kwargs):
                return await _finished(await function(*args, **kwargs))

        return cast(_Function, under_lock)


class Job(_base.BaseJob):
    """Work that is not repeated once it has succeeded. From `Client.job`."""

    _is_async = True

    async def run(self, work: Callable[[Guard], Awaitable[_T]]) -> JobOutcome[_T]:
        """As `turnlock.Job.run`. A loss cancels the work, and raises `Lost`. A cancelled run reads as lost."""
        _work.is_async(work)
        _work.check_takes_guard(work)
        hold = self._hold()
        try:
            if (native := await wait(self._native.begin(hold.client, hold.caller_id()))) is None:
                return JobOutcome(ran=False, value=None)
            hold.grant(native)
            guard = Guard(hold, self._transaction)
            guard._open_block()
            try:
                started = work(guard)
                # A plain function has done its work by now, and must not be recorded as a failure.
                value = await _finished(await started if isinstance(started, Awaitable) else started)
            except BaseException as error:
                await self._end(guard, error)
                raise
            await self._end(guard, None)
            return JobOutcome(ran=True, value=value)
        finally:
            if hold.transaction is None:
                hold.abandon()

    async def forget(self) -> bool:
        """Waits for the lock, and deletes the record, or with `once` that key's part. Returns whether there was any."""
        return await wait(self._native.forget(self._hold().client))

    async def _end(self, guard: Guard, error: BaseException | None) -> None:
        kind = None if error is None else type(error)
        is_stopped = guard._watch is not None and guard._watch.end(kind)
        is_finished = error is None or _work.is_successful_exit(error)
        if is_finished and guard.is_held():
            return await guard._released(guard._let_go(succeeded=True), is_finished=True, is_record=True)
        if _must_not_wait(kind) and not is_stopped:
            return _cancel(guard._let_go())
        try:
            await guard._released(guard._let_go(None if is_stopped else False), is_finished=False, is_record=True)
        except Error as failure:
            _base.is_raised(failure, is_finished=False)
        if is_stopped:
            raise guard._hold.stopped() from error
        if is_finished:
            guard._check_after_work()


class Election(_client.BaseElection[Lock]):
    """The election of one leader among candidates, who lead in the order in which they campaigned."""

    async def leader(self) -> Entry | None:
        """The leader, or None if there is no candidate."""
        return self._seen(await wait(self._native.observe(until_changed=False)))

    async def changed(self, timeout: Seconds | None = None) -> Entry | None:
        """Waits until the leader is not the one that this object last returned, or raises `Timeout`."""
        seconds, call = self._watch(timeout)
        try:
            if not await is_done_within(call, seconds):
                raise self._timed_out()
            return self._seen(await wait(call))
        finally:
            call.cancel()


class Client(_client.BaseClient[Lock, Job, Election]):
    """A connection to a backend; see `turnlock.Client`. It connects at its first use, so it can be made at import."""

    _lock, _job, _election = Lock, Job, Election

    async def lease(self) -> float:
        """The lease in force, in seconds. ZooKeeper may grant a shorter one than was asked for."""
        return await wait(self._native.lease())

    async def status(self, name: str) -> Status:
        """Who holds a lock, and who waits for it."""
        return _values.status(await wait(self._native.status(check.text("name", name))))

    async def list(self, prefix: str = "") -> builtins.list[Status]:
        """The status of every lock in use whose name starts with `prefix`, in order of name."""
        return _values.statuses(await wait(self._native.list(check.text("prefix", prefix))))

    async def history(self, name: str) -> History:
        """The latest runs of a job."""
        return _values.history(await wait(self._native.history(check.text("name", name))))

    async def break_lock(self, name: str, token: int, *, force: bool = False, reason: str | None = None) -> bool:
        """Evicts the holder of `token`; see `turnlock.Client.break_lock`."""
        return await wait(self._break(name, token, force, reason))

    async def close(self) -> None:
        """Fails waiters and frees all locks at once, even if their holders still work. If any may, use `shutdown`."""
        await wait(self._native.close(None))

    async def shutdown(self, grace: Seconds) -> None:
        """Cancels the holders' blocks, and closes the client once they have ended, or `grace` has passed."""
        await wait(self._native.close(check.seconds("grace", grace)))

    async def __aenter__(self) -> Self:
        await self.lease()
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await self.close()
        except Error as error:
            log(error)


async def connect(
    url: str,
    *,
    password: str | None = None,
    lease: Seconds | None = None,
    connect_timeout: Seconds | None = None,
    fairness: Literal["batched", "strict"] | None = None,
) -> Client:
    """Connects; see `turnlock.connect`."""
    client = Client(url, password=password, lease=lease, connect_timeout=connect_timeout, fairness=fairness)
    await client.lease()
    return client
