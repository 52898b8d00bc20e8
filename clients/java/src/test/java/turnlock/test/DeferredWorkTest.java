package turnlock.test;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertInstanceOf;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Future;
import java.util.concurrent.SubmissionPublisher;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.stream.Stream;
import org.junit.jupiter.api.Test;
import turnlock.Client;
import turnlock.Guard;
import turnlock.Job;
import turnlock.TurnlockException;

/** The lock covers all of the work, and the work stops when the lock is lost. */
class DeferredWorkTest extends Fixture {
    private static final Duration BRIEF = Duration.ofSeconds(1);

    private record Upload(Runnable undo, Future<?> done) {}

    private void assertStaysTaken(Client rival) throws Exception {
        eventually(() -> !rival.status(name).holders().isEmpty());
        assertThrows(TurnlockException.Timeout.class, rival.lock(name).timeout(BRIEF)::acquire);
    }

    @Test
    void aGuardThatNothingRefersToStaysHeldWithAWarning() throws Exception {
        Client rival = connect(Site.LOCAL);
        inThread(() -> Client.connect(Site.LOCAL.url()).lock(name).acquireAsync().get().token()).get();
        eventually(() -> {
            System.gc();
            return hasWarned();
        });
        assertStaysTaken(rival);
    }

    @Test
    void aFutureThatTheWorkReturnsIsCovered() throws Exception {
        Client client = connect(Site.LOCAL);
        CompletableFuture<String> stage = new CompletableFuture<>();
        Future<?> call = inThread(() -> client.lock(name).call(guard -> stage));
        assertStaysTaken(client);
        stage.complete("done");
        call.get();
        assertFree(client);
    }

    @Test
    void futuresInsideOtherValuesAreCoveredToo() throws Exception {
        Client client = connect(Site.LOCAL);
        CompletableFuture<String> failed = CompletableFuture.failedFuture(new IllegalStateException());
        CompletableFuture<String> last = new CompletableFuture<>();
        Job job = client.job(name).once("key");
        Future<?> call = job.callAsync(guard -> CompletableFuture.completedFuture(List.of(failed, Optional.of(last))));
        assertStaysTaken(client);
        last.complete("done");
        call.get();
        assertTrue(job.call(Guard::token).ran(), "a job of which a part has failed must run again");
    }

    @Test
    void aFailedFutureFailsItsJobWhereverItIsKept() throws Exception {
        Job job = connect(Site.LOCAL).job(name).once("key");
        Future<?> failed = CompletableFuture.failedFuture(new IllegalStateException());
        for (Object result : List.of(List.of(new Upload(() -> {}, failed)), Map.of(failed, "a"), Map.entry("a", failed), "done")) {
            assertTrue(job.call(guard -> result).ran(), "a success was recorded before " + result);
        }
    }

    @Test
    void aJobThatObeysAnInterruptHasNotSucceeded() throws Exception {
        Job job = connect(Site.LOCAL).job(name).once("key");
        assertThrows(InterruptedException.class, () -> job.call(guard -> {
            Thread.currentThread().interrupt();
            return "half of it";
        }));
        assertTrue(job.call(Guard::token).ran());
    }

    @Test
    void anExecutorsTaskIsCoveredAndALossStopsIt() throws Exception {
        Client client = connect(Site.LOCAL, GRACIOUS_LEASE);
        Client rival = connect(Site.LOCAL);
        CompletableFuture<Guard> granted = new CompletableFuture<>();
        AtomicBoolean hasStopped = new AtomicBoolean();
        Future<?> call = inThread(() -> client.lock(name).call(guard -> inThread(() -> {
            try {
                granted.complete(guard);
                return workUntilInterrupted();
            } finally {
                hasStopped.set(true);
            }
        })));
        assertStaysTaken(rival);
        breakSoon(rival, granted.get());
        assertTrue(rival.lock(name).<Boolean, RuntimeException>call(guard -> hasStopped.get()));
        assertFails(TurnlockException.Lost.class, call);
    }

    @Test
    void workThatHasNotBegunIsRefused() throws Exception {
        Client client = connect(Site.LOCAL);
        assertThrows(TurnlockException.Invalid.class, () -> client.lock(name).call(guard -> Stream.of(1).map(n -> n + 1)));
        assertThrows(TurnlockException.Invalid.class, () -> client.lock(name).call(guard -> new SubmissionPublisher<>()));
        assertThrows(TurnlockException.Invalid.class, () -> client.job(name).once("key").call(guard -> Stream.empty()));
        assertThrows(TurnlockException.Invalid.class, () -> client.lock(name).call(guard -> Stream.of(1).iterator()));
        assertThrows(TurnlockException.Invalid.class, () -> client.lock(name).call(guard -> (Runnable) guard::check));
        assertFails(TurnlockException.Invalid.class,
                client.lock(name).callAsync(guard -> CompletableFuture.completedFuture(Stream.empty())));
        Process running = new ProcessBuilder("cat").start();
        try {
            assertThrows(TurnlockException.Invalid.class, () -> client.job(name).once("key").call(guard -> running));
        } finally {
            running.destroy();
        }
        running.waitFor();
        assertTrue(client.job(name).once("key").call(guard -> running).ran());
    }

    @Test
    void asyncWorkKeepsItsLockToItsEndEvenIfItsResultIsCancelled() throws Exception {
        Client client = connect(Site.LOCAL);
        CompletableFuture<Void> began = new CompletableFuture<>();
        CompletableFuture<String> stage = new CompletableFuture<>();
        Future<String> result = client.lock(name).callAsync(guard -> {
            began.complete(null);
            return stage;
        });
        began.get();
        result.cancel(true);
        assertStaysTaken(client);
        stage.complete("done");
        assertEquals("next", client.lock(name).callAsync(guard -> CompletableFuture.completedFuture("next")).get());
    }

    @Test
    void afterALossTheResultWaitsForTheWorkAndThenFails() throws Exception {
        CompletableFuture<Void> lost = new CompletableFuture<>();
        CompletableFuture<String> stage = new CompletableFuture<>();
        Future<String> result = connect(Site.LOCAL).lock(name).maxHold(BRIEF).callAsync(guard -> {
            guard.lost().thenRun(() -> lost.complete(null));
            return stage;
        });
        lost.get();
        assertThrows(TimeoutException.class, () -> result.get(300, TimeUnit.MILLISECONDS));
        stage.complete("too late");
        assertTrue(assertFails(TurnlockException.Lost.class, result).workFinished());
    }

    @OnEachSite
    void workThatNeverLooksHasStoppedBeforeTheNextGrant(Site site) throws Exception {
        Client client = connect(site, GRACIOUS_LEASE);
        Client rival = connect(site);
        AtomicBoolean isWorking = new AtomicBoolean();
        AtomicBoolean hasBegun = new AtomicBoolean();
        Future<Void> work = inThread(() -> client.lock(name).call(guard -> {
            isWorking.set(true);
            hasBegun.set(true);
            try {
                breakSoon(rival, guard);
                return workUntilInterrupted();
            } finally {
                isWorking.set(false);
            }
        }));
        eventually(hasBegun::get);
        assertFalse(rival.lock(name).<Boolean, RuntimeException>call(guard -> isWorking.get()));
        TurnlockException.Lost lost = assertFails(TurnlockException.Lost.class, work);
        assertFalse(lost.workFinished());
        assertInstanceOf(InterruptedException.class, lost.getSuppressed()[0]);
    }
}
