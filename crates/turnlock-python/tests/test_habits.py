"""The lock used as `threading`'s and redis-py's are."""

import asyncio
import contextlib
import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import turnlock
from support import PATIENCE, in_a_loop, queue_of, until


def in_another_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def test_a_lock_keeps_its_guard_until_it_is_released(client, other, name):
    lock, rival = client.lock(name), other.lock(name)
    assert not lock.locked()
    assert lock.acquire()
    gc.collect()
    assert rival.acquire(blocking=False) is False
    assert (lock.locked(), rival.locked(), lock.owned(), rival.owned()) == (True, True, True, False)
    lock.release()
    assert not lock.locked()
    with pytest.raises(turnlock.Invalid, match="not acquired"):
        lock.release()
    rival.acquire(False).release()
    with pytest.raises(turnlock.Invalid, match="not acquired"):
        rival.release()


def test_a_guard_that_nobody_can_release_warns_and_stays_held(client, other, name):
    def forget_in_a_cycle():
        cycle = [client.lock(name).acquire()]
        cycle.append(cycle)
        del cycle
        gc.collect()

    with pytest.warns(RuntimeWarning, match=name):
        forget_in_a_cycle()
    with pytest.raises(turnlock.Timeout):
        other.lock(name, timeout=0.3).acquire()
    with pytest.raises(turnlock.Invalid, match="nothing can release"):
        client.lock(name).acquire()


def test_a_thread_releases_its_own_guard_and_one_that_was_refused_releases_none(client, name):
    permits = client.semaphore(name, 2)
    ours, theirs = permits.acquire(), in_another_thread(permits.acquire)

    def release_regardless():
        assert not permits.acquire(blocking=False)
        theirs.release()
        permits.release()

    with pytest.raises(turnlock.Invalid, match="not acquired"):
        in_another_thread(release_regardless)
    theirs = in_another_thread(permits.acquire)
    permits.release()
    assert (ours.is_held(), theirs.is_held()) == (False, True)
    in_another_thread(permits.release)
    assert not theirs.is_held()


@pytest.mark.parametrize("how", ["owner", "reentrant"])
def test_threads_that_share_a_reentrant_lock_are_never_inside_together(client, other, name, how):
    lock = client.lock(name, owner=turnlock.Owner()) if how == "owner" else client.lock(name, reentrant=True)
    inside, most, asked = [], [], threading.Barrier(5)

    def work():
        asked.wait()
        with lock, lock:
            inside.append(None)
            time.sleep(0.02)
            most.append(len(inside))
            inside.pop()

    with ThreadPoolExecutor(4) as pool:
        # So that they all ask before one of them holds.
        with other.lock(name):
            futures = [pool.submit(work) for _ in range(4)]
            asked.wait()
            until(lambda: queue_of(other, name)[1] and (how == "reentrant" or sum(it.done() for it in futures) == 3))
        errors = [error for future in futures if (error := future.exception())]
    assert most == [1] * (1 if how == "owner" else 4)
    assert all(isinstance(error, turnlock.Invalid) and "reentrant=True" in str(error) for error in errors)


def test_an_owner_that_is_handed_to_a_worker_fails_there_until_it_has_released(client, name):
    work = client.lock(name, owner=(owner := turnlock.Owner()))(int)
    with client.lock(name, owner=owner), pytest.raises(turnlock.Invalid, match="another thread"):
        in_another_thread(work)
    assert in_another_thread(work) == 0


@contextlib.contextmanager
def wrapped(lock):
    with lock as guard:
        yield guard


NESTINGS = [
    "client.lock(name).__enter__()",
    "client.lock(name, timeout=60).acquire()",
    "client.lock(name, reentrant=True)(int)()",
    "client.lock_shared(name).acquire()",
    "client.lock_all([name + '/2', name]).acquire()",
    "client.lock_any([name]).acquire()",
    "client.job(name).run(id)",
    "next(wrapped(client.lock(name)).gen)",
]


@pytest.mark.parametrize("outer", ["lock", "wrapped(lock)", "lock.acquire()"])
def test_a_wait_for_ones_own_block_fails_at_once(client, name, outer):
    names = {"client": client, "name": name, "lock": client.lock(name), "wrapped": wrapped}
    with eval(outer, names):
        for inner in NESTINGS:
            with pytest.raises(turnlock.Invalid, match="reentrant=True"):
                eval(inner, names)
        assert not client.lock(name).acquire(blocking=False)
        with client.lock_any([name, f"{name}/2"]) as free:
            assert free.name == f"{name}/2"


def test_permits_and_shared_locks_nest_as_far_as_they_can_be_granted(client, name):
    permits, shared = client.semaphore(name, 2), client.lock_shared(f"{name}/shared")
    with permits, permits, shared, shared:
        for lock in (permits, client.lock(f"{name}/shared")):
            with pytest.raises(turnlock.Invalid, match="for good"):
                lock.acquire()


def test_a_reentrant_lock_is_free_after_its_last_release(client, name):
    lock, both = client.lock(name, reentrant=True), client.lock_all([name, f"{name}/2"], reentrant=True)
    first = lock.acquire()
    with client.lock(f"{name}/2", reentrant=True), both as inner:
        assert inner.tokens[name] == lock.acquire().token == first.token
    lock.release()
    assert not in_another_thread(lock.acquire, False)
    lock.release()
    assert not lock.locked()


def with_a_block(lock):
    with lock:
        yield


def with_acquire(lock):
    lock.acquire()
    try:
        yield
    finally:
        lock.release()


@pytest.mark.parametrize("generator", [with_a_block, with_acquire])
def test_a_suspended_generators_lock_is_not_its_threads(client, name, generator):
    lock = client.lock(name, reentrant=True)
    suspended = generator(lock)
    next(suspended)
    with pytest.raises(turnlock.Timeout):
        lock.acquire(timeout=0.3)
    in_another_thread(suspended.close)

    # Nor is it when it has outlived the block that it entered.
    with lock:
        suspended = generator(lock)
        next(suspended)
    assert not lock.acquire(blocking=False)
    suspended.close()


def with_its_guard(lock, _local):
    with lock as guard:
        yield guard.token


def with_an_acquired_guard(lock, _local):
    guard = lock.acquire()
    yield guard.token
    guard.release()


@pytest.mark.parametrize("generator", [with_its_guard, with_an_acquired_guard])
def test_a_generator_that_has_ended_leaves_nothing_behind(client, name, generator):
    local, lock = threading.Event(), client.lock(name)
    is_left, steps = weakref.ref(local), generator(lock, local)
    del local
    gc.disable()
    try:
        assert len(list(steps)) == 1
        until(lambda: is_left() is None)
    finally:
        gc.enable()


@contextlib.contextmanager
def directly(lock):
    try:
        yield lock.acquire(blocking=False)
    finally:
        lock.release()


@contextlib.contextmanager
def through_helpers(lock):
    def call(method, *args):
        return method(*args)

    try:
        yield call(lock.acquire, False)
    finally:
        call(lock.release)


class IfFree:
    def __init__(self, lock):
        self.lock = lock

    def __enter__(self):
        return self.lock.acquire(blocking=False)

    def __exit__(self, *_):
        self.lock.release()


@contextlib.contextmanager
def through_a_class(lock):
    with IfFree(lock) as guard:
        yield guard


in_each_wrapper = pytest.mark.parametrize("if_free", [directly, through_helpers, through_a_class])


@in_each_wrapper
def test_a_context_manager_that_was_refused_does_not_release_the_holder(client, name, if_free):
    lock = client.lock(name)
    theirs = in_another_thread(lock.acquire)
    with pytest.raises(turnlock.Invalid, match="not acquired"), if_free(lock) as guard:
        assert guard is False
    assert theirs.is_held()

    # As a streamed response does for its view.
    def release_at_the_end():
        yield
        lock.release()

    list(release_at_the_end())
    assert not theirs.is_held()


@in_each_wrapper
def test_a_context_manager_releases_its_own_permit(client, name, if_free):
    permits = client.semaphore(name, 2)
    theirs = in_another_thread(permits.acquire)
    with if_free(permits) as ours:
        assert ours.is_held()
    assert (ours.is_held(), theirs.is_held()) == (False, True)
    theirs.release()


@in_each_wrapper
def test_a_pools_worker_does_not_own_what_it_acquires_for_a_context_manager(client, name, if_free):
    lock = client.lock(name, reentrant=True)
    first, second = if_free(lock), if_free(lock)
    # As FastAPI runs a dependency.
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(first.__enter__).result()
        assert pool.submit(second.__enter__).result() is False
    with pytest.raises(turnlock.Invalid, match="not acquired"):
        second.__exit__(None, None, None)
    first.__exit__(None, None, None)
    assert not lock.locked()


@in_each_wrapper
def test_a_context_manager_can_end_in_another_thread_whoever_was_refused_meanwhile(client, name, if_free):
    lock = client.lock(name)
    block = if_free(lock)
    assert block.__enter__()
    with pytest.raises(turnlock.Invalid, match="not acquired"):
        in_another_thread(if_free(lock)(int))
    in_another_thread(block.__exit__, None, None, None)
    assert not lock.locked()


def test_a_helper_releases_its_own_guard_and_not_its_generators(client, name):
    lock = client.lock(name, reentrant=True)

    def save():
        lock.acquire()
        lock.release()

    def rows():
        with lock.acquire() as guard:
            save()
            yield guard.is_held()

    assert list(rows()) == [True]
    assert not lock.locked()


@in_a_loop
async def test_a_task_owns_what_its_async_context_manager_acquires_by_blocking(client, name):
    lock = client.lock(name, reentrant=True)

    @contextlib.asynccontextmanager
    async def held():
        lock.acquire()
        yield
        lock.release()

    async with held():
        assert lock.owned()
        lock.acquire(timeout=0).release()


class Forwarding(IfFree):
    def __enter__(self):
        return self.lock.__enter__()

    def __exit__(self, *error):
        self.lock.__exit__(*error)


@contextlib.contextmanager
def forwarded(lock):
    with Forwarding(lock) as guard:
        yield guard


@pytest.mark.parametrize("wrapper", [directly, through_helpers, through_a_class, forwarded])
def test_a_context_manager_that_moves_between_workers_releases_its_own_permit(client, name, wrapper):
    permits = client.semaphore(name, 2)
    blocks = [wrapper(permits), wrapper(permits)]
    guards = [in_another_thread(it.__enter__) for it in blocks]
    for block, expected in zip(blocks, [[False, True], [False, False]]):
        in_another_thread(block.__exit__, None, None, None)
        assert [it.is_held() for it in guards] == expected


def test_a_generator_enters_its_own_lock_again_in_any_thread(client, name):
    def twice(lock):
        with lock as outer:
            yield
            yield lock(lambda: outer.is_held())()

    steps = twice(client.lock(name, reentrant=True, timeout=PATIENCE))
    next(steps)
    assert in_another_thread(list, steps) == [True]


def test_tasks_do_not_enter_the_lock_of_a_generator_that_runs_their_loop(client, name):
    lock = client.lock(name, reentrant=True, timeout=PATIENCE)

    async def work():
        with lock:
            await asyncio.sleep(0)

    def run_loop():
        with lock:
            yield asyncio.run(work())

    with pytest.raises(turnlock.Invalid, match="another task"):
        list(run_loop())


def test_a_task_enters_the_lock_of_its_own_generator_again(client, name):
    lock = client.lock(name, reentrant=True, timeout=PATIENCE)

    def steps():
        with lock as outer:
            yield lock(lambda: outer.is_held())()

    async def work():
        return list(steps())

    assert asyncio.run(work()) == [True]


@in_a_loop
async def test_the_same_habits_in_asyncio(url, name):
    async with turnlock.aio.Client(url) as client:
        lock, reentrant = client.lock(name), client.lock(name, reentrant=True)
        assert await asyncio.wait_for(lock.acquire(), PATIENCE)
        assert await lock.locked() and not await client.lock(name).acquire(blocking=False)
        await lock.release()
        async with lock:
            with pytest.raises(turnlock.Invalid, match="reentrant=True"):
                await lock.acquire()
        async with reentrant, reentrant:
            assert not await asyncio.create_task(reentrant.acquire(blocking=False))
        async with client.lock(name, owner=(owner := turnlock.Owner())):
            with pytest.raises(turnlock.Invalid, match="another thread, task"):
                await asyncio.create_task(client.lock(name, owner=owner).acquire())
        # As with asyncio's own lock, whose release is not awaited.
        await lock.acquire()
        lock.release().close()
        await lock(asyncio.sleep)(0)


@in_a_loop
async def test_an_async_context_manager_releases_only_what_it_acquired(url, name):
    @contextlib.asynccontextmanager
    async def permit_if_free():
        try:
            yield await permits.acquire(blocking=False)
        finally:
            await permits.release()

    async with turnlock.aio.Client(url) as client:
        permits = client.semaphore(name, 2)
        theirs = await asyncio.create_task(permits.acquire())
        async with permit_if_free() as ours:
            assert ours.is_held()
        async with client.semaphore(name, 2):
            with pytest.raises(turnlock.Invalid, match="not acquired"):
                async with permit_if_free():
                    pass
        assert (ours.is_held(), theirs.is_held()) == (False, True)
        await theirs.release()


@in_a_loop
async def test_a_blocking_lock_in_two_tasks_neither_lets_both_in_nor_hangs(client, name):
    async def work():
        with client.lock(name, reentrant=True):
            await asyncio.sleep(0)

    first, second = await asyncio.gather(work(), work(), return_exceptions=True)
    assert first is None and "turnlock.aio" in str(second)


def test_the_tasks_of_trio_neither_share_a_lock_nor_release_each_others(script):
    # In a process of its own, since importing trio changes how a lock finds its task.
    program = script("""
        import trio
        client = turnlock.connect(url)
        lock, reentrant = client.lock(name), client.lock(name + "/2", reentrant=True, timeout=20)

        async def again():
            with reentrant:
                await trio.sleep(0)

        async def sibling():
            assert not lock.acquire(blocking=False)
            for step in (lock.release, reentrant.acquire):
                try:
                    step()
                except turnlock.Invalid as error:
                    print(error)

        async def main():
            guard = lock.acquire()
            reentrant.acquire()
            await again()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(sibling)
            assert guard.is_held()
            reentrant.release()
            lock.release()

        trio.run(main)
    """)
    released, entered = program.finish()[0].splitlines()
    assert "not acquired" in released and "another task" in entered
