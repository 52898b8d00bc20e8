package turnlock.test;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertInstanceOf;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertSame;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.time.Duration;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionException;
import java.util.concurrent.ForkJoinPool;
import java.util.concurrent.Future;
import java.util.concurrent.Phaser;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.locks.Lock;
import java.util.concurrent.locks.LockSupport;
import java.util.stream.Stream;
import org.junit.jupiter.api.Test;
import turnlock.Client;
import turnlock.Guard;
import turnlock.Loss;
import turnlock.Request;
import turnlock.TurnlockException;

/** Interrupts, nesting, and the habits of {@code java.util.concurrent}. */
class ThreadsTest extends Fixture {
    private static final Duration BRIEF = Duration.ofSeconds(1);

    /** Leaves the interrupt pending. */
    private static void parkUntilInterrupted() {
        while (!Thread.currentThread().isInterrupted()) {
            LockSupport.park();
        }
    }

    @OnEachSite
    void aLossInterruptsTheThreadAndCloseThrows(Site site) throws Exception {
        Client client = connect(site);
        InterruptedException interrupt = assertThrows(InterruptedException.class, () -> {
            try (Guard guard = client.lock(name).maxHold(BRIEF).acquire()) {
                guard.check();
                workUntilInterrupted();
            }
        });
        TurnlockException.Lost lost = assertInstanceOf(TurnlockException.Lost.class, interrupt.getSuppressed()[0]);
        assertEquals(Loss.Reason.MAX_HOLD, lost.loss().reason());
    }

    @Test
    void theInterruptOfALossEndsWithItsBlock() throws Exception {
        Guard guard = connect(Site.LOCAL).lock(name).maxHold(BRIEF).acquire();
        parkUntilInterrupted();
        assertThrows(TurnlockException.Lost.class, guard::close);
        assertFalse(Thread.interrupted());
        guard.close();
    }

    @Test
    void anOuterLossInterruptsAgainAfterAnInnerBlock() throws Exception {
        Client client = connect(Site.LOCAL);
        Guard outer = client.lock(name).acquire();
        Guard inner = client.lock(name + "-2").acquire();
        client.shutdown(Duration.ZERO);
        parkUntilInterrupted();
        assertThrows(TurnlockException.Lost.class, inner::close);
        assertTrue(Thread.currentThread().isInterrupted());
        assertThrows(TurnlockException.Lost.class, outer::close);
        assertFalse(Thread.interrupted());
    }

    @Test
    void anInterruptFromElsewhereDoesNotStopARelease() throws Exception {
        Client client = connect(Site.SERVER);
        Guard guard = client.lock(name).acquire();
        Thread.currentThread().interrupt();
        guard.close();
        assertTrue(Thread.interrupted());
        assertFree(connect(Site.SERVER));
        assertTrue(guard.lost().handle((loss, error) -> loss == null).get());
    }

    @Test
    void pollingForALossMakesNoFurtherFuture() throws Exception {
        try (Guard guard = connect(Site.LOCAL).lock(name).acquire()) {
            CompletableFuture<Loss> first = guard.lost();
            assertFalse(guard.lost().isDone());
            assertThrows(TimeoutException.class, () -> guard.lost().get(1, TimeUnit.MILLISECONDS));
            assertSame(first, guard.lost());
        }
    }

    @Test
    void oneWatcherOfALossCannotKeepItFromAnother() throws Exception {
        Client client = connect(Site.LOCAL);
        Guard guard = client.lock(name).acquireAsync().get();
        CompletableFuture<Loss> kept = guard.lost();
        guard.lost().cancel(true);
        guard.lost().complete(null);
        assertNull(guard.lost().completeOnTimeout(null, 1, TimeUnit.MILLISECONDS).get());
        CompletableFuture<Loss> timed = guard.lost().orTimeout(1, TimeUnit.MILLISECONDS);
        assertInstanceOf(TimeoutException.class, assertThrows(CompletionException.class, timed::join).getCause());

        // Each of these callbacks blocks until the other has begun.
        Phaser both = new Phaser(2);
        Future<Void> one = guard.lost().thenRun(both::arriveAndAwaitAdvance);
        Future<Void> other = guard.lost().thenRun(both::arriveAndAwaitAdvance);
        client.close();
        assertEquals(Loss.Reason.CLOSED, kept.get().reason());
        one.get();
        other.get();
    }

    @OnEachSite
    void anInterruptWithdrawsAWait(Site site) throws Exception {
        Client client = connect(site);
        Client rival = connect(site);
        rival.lock(name).acquireAsync().get();
        Thread waiter = Thread.currentThread();
        inThread(() -> {
            awaitWaiters(rival, 1);
            waiter.interrupt();
            return null;
        });
        assertThrows(InterruptedException.class, client.lock(name)::acquire);
        awaitWaiters(rival, 0);
    }

    @Test
    void endingAFutureWithdrawsItsWait() throws Exception {
        Request request = connect(Site.SERVER).lock(name);
        Client rival = connect(Site.SERVER);
        rival.lock(name).acquireAsync().get();

        Future<Long> cancelled = request.callAsync(guard -> CompletableFuture.completedFuture(guard.token()));
        awaitWaiters(rival, 1);
        cancelled.cancel(true);
        awaitWaiters(rival, 0);

        CompletableFuture<Guard> timed = request.acquireAsync();
        awaitWaiters(rival, 1);
        assertFails(TimeoutException.class, timed.orTimeout(1, TimeUnit.MILLISECONDS));
        awaitWaiters(rival, 0);

        CompletableFuture<Void> later = request.acquireAsync().thenAccept(Guard::close);
        awaitWaiters(rival, 1);
        assertFails(TimeoutException.class, later.orTimeout(1, TimeUnit.MILLISECONDS));
        awaitWaiters(rival, 0);

        Future<Guard> awaited = request.acquireAsync();
        awaitWaiters(rival, 1);
        assertThrows(TimeoutException.class, () -> awaited.get(1, TimeUnit.MILLISECONDS));
        awaitWaiters(rival, 0);
    }

    @Test
    void aCallbackStillGetsItsGuardIfItsStageTimesOutInABusyPool() throws Exception {
        Client client = connect(Site.LOCAL);
        CompletableFuture<Runnable> queued = new CompletableFuture<>();
        CompletableFuture<Void> stage = client.lock(name).acquireAsync().thenAcceptAsync(Guard::close, queued::complete);
        Runnable callback = queued.get();
        assertFails(TimeoutException.class, stage.orTimeout(1, TimeUnit.MILLISECONDS));
        callback.run();
        assertFree(client);
    }

    @Test
    void forgettingAJobInsideItsOwnRunFailsAtOnce() throws Exception {
        Client client = connect(Site.LOCAL);
        Future<?> run = inThread(() -> client.job(name).once("february").call(guard -> client.forget(name, "january")));
        assertFails(TurnlockException.Invalid.class, run);
    }

    @Test
    void aCancelThatRacesWithTheGrantLeavesNothingHeld() throws Exception {
        Client client = connect(Site.LOCAL);
        for (int round = 0; round < 300; round++) {
            CompletableFuture<Guard> future = client.lock(name).acquireAsync();
            for (int delay = 0; delay < round * 5 && !future.isDone(); delay++) {
                Thread.yield();
            }
            if (!future.cancel(true)) {
                future.get().close();
            }
        }
        connect(Site.LOCAL).lock(name).timeout(PATIENCE).acquire().close();
    }

    @Test
    void aCallbackThatBlocksHoldsUpNoOtherLock() throws Exception {
        Client client = connect(Site.LOCAL);
        Guard blocker = client.lock(name).acquireAsync().get();
        CompletableFuture<Void> called = new CompletableFuture<>();
        CompletableFuture<Void> finish = new CompletableFuture<>();
        client.lock(name).acquireAsync().thenRun(() -> {
            called.complete(null);
            finish.join();
        });
        blocker.close();
        called.get();
        client.lock(name + "-2").acquireAsync().thenCompose(Guard::closeAsync).get();
        finish.complete(null);
    }

    /** A pool's thread that joins a future runs other tasks meanwhile, and has at most 256 spare threads. */
    @Test
    void tasksOfTheCommonPoolExcludeEachOther() throws Exception {
        assertTrue(ForkJoinPool.getCommonPoolParallelism() > 1, "futures would not use the common pool");
        Lock lock = connect(Site.LOCAL).lock(name).asLock();
        AtomicInteger inside = new AtomicInteger();
        Runnable task = () -> {
            lock.lock();
            try {
                assertEquals(1, inside.incrementAndGet());
                lock.lock();
                lock.unlock();
            } finally {
                inside.decrementAndGet();
                lock.unlock();
            }
        };
        CompletableFuture.supplyAsync(() -> Stream.generate(() -> CompletableFuture.runAsync(task)).limit(600).toList())
                .thenCompose(tasks -> CompletableFuture.allOf(tasks.toArray(CompletableFuture<?>[]::new)))
                .get(PATIENCE.toSeconds(), TimeUnit.SECONDS);
    }

    @OnEachSite
    void aNestedLockFailsAtOnceOrReentersIfAskedTo(Site site) throws Exception {
        Client client = connect(site);
        Client rival = connect(site);
        try (Guard outer = client.lock(name).acquire()) {
            assertHas(assertThrows(TurnlockException.Invalid.class, client.lock(name)::acquire).getMessage(), "itself");
            assertFails(TurnlockException.Invalid.class, client.lock(name).acquireAsync());
            assertEquals(outer.token(), client.lock(name).reentrant().call(Guard::token));
            Future<Guard> beside = client.lock(name).reentrant().acquireAsync();
            assertHas(assertFails(TurnlockException.Invalid.class, beside).getMessage(), "only the thread");
            assertFails(TurnlockException.Invalid.class, client.lockShared(name).reentrant().acquireAsync());
            assertFails(TurnlockException.Busy.class, inThread(client.lock(name).reentrant().noWait()::acquire));
            assertBusy(rival);
        }
        assertFree(rival);
    }

    @Test
    void aLostLockIsNotReentered() throws Exception {
        Client client = connect(Site.LOCAL);
        Guard outer = client.lock(name).maxHold(BRIEF).acquire();
        assertThrows(InterruptedException.class, Fixture::workUntilInterrupted);
        assertThrows(TurnlockException.Lost.class, client.lock(name).reentrant()::acquire);
        assertThrows(TurnlockException.Lost.class, outer::close);
    }

    @Test
    void aThreadsGuardIsPassedOnOnlyOnceDetached() throws Exception {
        Client client = connect(Site.LOCAL);
        Guard guard = client.lock(name).acquire();
        assertFails(IllegalStateException.class, CompletableFuture.runAsync(guard::close));
        guard.check();
        CompletableFuture.runAsync(guard.detach()::close).get();
        assertThrows(IllegalStateException.class, guard::check);
        assertFree(client);
    }

    @OnEachSite
    void asLockIsAReentrantLock(Site site) throws Exception {
        Client rival = connect(site);
        Lock lock = connect(site).lock(name).asLock();
        lock.lock();
        lock.lockInterruptibly();
        assertTrue(lock.tryLock());
        assertFalse(inThread(lock::tryLock).get());
        assertFalse(inThread(() -> lock.tryLock(100, TimeUnit.MILLISECONDS)).get());
        assertFails(IllegalMonitorStateException.class, CompletableFuture.runAsync(lock::unlock));
        lock.unlock();
        lock.unlock();
        assertBusy(rival);
        lock.unlock();
        assertFree(rival);
        assertThrows(IllegalMonitorStateException.class, lock::unlock);
        assertThrows(UnsupportedOperationException.class, lock::newCondition);
    }

    @Test
    void aReadLockDoesNotUnlockTheWriteLock() throws Exception {
        Client client = connect(Site.LOCAL);
        client.lock(name).asLock().lock();
        assertThrows(IllegalMonitorStateException.class, client.lockShared(name).asLock()::unlock);
        client.lock(name).asLock().unlock();
    }

    @Test
    void tryLockTakesAFreeLockWhateverItsTime() throws Exception {
        Lock lock = connect(Site.SERVER).lock(name).asLock();
        for (long nanos : new long[] {Long.MIN_VALUE, 0, 1, Long.MAX_VALUE}) {
            // The server has only a quarter of a second beyond 1 ns, which one stall can use up.
            assertTrue(takes(lock, nanos) || (nanos == 1 && takes(lock, nanos)), nanos + " ns");
            lock.unlock();
        }
    }

    private static boolean takes(Lock lock, long nanos) throws InterruptedException {
        try {
            return lock.tryLock(nanos, TimeUnit.NANOSECONDS);
        } catch (TurnlockException.Unreachable stalled) {
            return false;
        }
    }

    @Test
    void lockWaitsThroughAnInterruptAndUnlockReportsALoss() throws Exception {
        Lock lock = connect(Site.LOCAL).lock(name).maxHold(BRIEF).asLock();
        Thread.currentThread().interrupt();
        lock.lock();
        assertTrue(Thread.interrupted());
        assertThrows(InterruptedException.class, Fixture::workUntilInterrupted);
        assertThrows(TurnlockException.Lost.class, lock::unlock);
    }
}
