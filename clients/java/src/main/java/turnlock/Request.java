package turnlock;

import java.time.Duration;
import java.util.List;
import java.util.Objects;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionStage;
import java.util.concurrent.locks.Lock;
import java.util.function.Function;

/**
 * A lock to ask for. Nothing is taken until {@link #acquire}, {@link #call} or one of their kin. A request never changes:
 * each option returns a new one, and threads may share and reuse it.
 */
public final class Request {
    private final Client client;
    private final Json fields;
    private final List<String> names;

    Request(Client client, Json fields, List<String> names) {
        this.client = client;
        this.fields = fields;
        this.names = names;
    }

    private Request changed(Json newFields) {
        return new Request(client, newFields, names);
    }

    Request with(String field, Object value) {
        return changed(fields.with(field, value));
    }

    /** Fails with {@link TurnlockException.Timeout} after this long. Without it, a request waits through any outage. */
    public Request timeout(Duration timeout) {
        return changed(fields.without("try").with("timeout_ms", timeout));
    }

    /** Fails with {@link TurnlockException.Busy} if others are in the way. */
    public Request noWait() {
        return changed(fields.without("timeout_ms").with("try", true));
    }

    /** Loses the lock after holding it this long, so that a holder that hangs cannot block the rest. */
    public Request maxHold(Duration limit) {
        return with("max_hold_ms", limit);
    }

    /** What others see in the lock's status. */
    public Request label(String label) {
        return with("label", label);
    }

    /** Holds the names beside other readers. */
    public Request shared() {
        return with("shared", true);
    }

    /** Holds each name as one of at most this many. */
    public Request permits(int permits) {
        return with("permits", permits);
    }

    /**
     * Shares the grant of a thread that has the lock already. Without it, such a request fails at once. So does an
     * asynchronous one, since its work would run beside the thread's.
     */
    public Request reentrant() {
        return with("reentrant", true);
    }

    /**
     * Waits for the lock, and gives it to this thread. Use the guard in try-with-resources.
     *
     * @throws InterruptedException if the thread is interrupted, which withdraws the request
     */
    public Guard acquire() throws InterruptedException {
        return await().attach();
    }

    /**
     * Asks for a guard that belongs to no thread. Giving up withdraws the request: {@code cancel}, {@code orTimeout}, or a
     * {@code get} that times out or is interrupted, on this future or a stage that follows from it.
     */
    public CompletableFuture<Guard> acquireAsync() {
        CompletableFuture<Guard> future = ask();
        future.thenAccept(Guard::warnIfForgotten);
        return future;
    }

    CompletableFuture<Guard> ask() {
        try {
            return attempt(false).future();
        } catch (TurnlockException error) {
            return CompletableFuture.failedFuture(error);
        }
    }

    /**
     * Runs {@code work} in this thread under the lock. If it returns futures, also inside a collection or another future,
     * the lock is kept and the call waits until they are done. A loss interrupts an executor's task, but nothing can stop a
     * {@link CompletableFuture}'s. A stream, an iterator, a publisher, a callback or a running process is refused.
     *
     * @throws TurnlockException.Lost if the lock was lost, which interrupts the work. What the work threw is suppressed.
     */
    public <T, E extends Exception> T call(Work<T, E> work) throws E, InterruptedException {
        Objects.requireNonNull(work, "work is null");
        return Protected.call(await(), work);
    }

    /**
     * Runs {@code work} in a thread of the package, and keeps the lock until its stage is done. After a loss the result
     * fails with {@link TurnlockException.Lost}, but only then: the stage must watch {@link Guard#lost} to stop early.
     */
    public <T> CompletableFuture<T> callAsync(Function<Guard, ? extends CompletionStage<T>> work) {
        Objects.requireNonNull(work, "work is null");
        return Protected.callAsync(ask(), work, Function.<T>identity(), null);
    }

    /**
     * This request as a reentrant {@link Lock}, without conditions. A loss interrupts the thread, and {@code unlock} then
     * throws {@link TurnlockException.Lost}.
     */
    public Lock asLock() {
        return new RequestLock(reentrant());
    }

    Guard await() throws InterruptedException {
        if (Thread.interrupted()) {
            throw new InterruptedException();
        }
        return attempt(true).await();
    }

    Attempt attempt(boolean mayBlock) {
        return new Attempt(client, fields, names, mayBlock);
    }

    /** The current thread's guards that hold any of the names, oldest first. */
    List<Guard> heldByThread() {
        return ThreadLocks.holding(client, names);
    }

    /** Equal for requests that exclude the same others. */
    Object mode() {
        return List.of(fields.flag("shared"), fields.optionalNumber("permits"));
    }

    /** Whether a grant of this request could hold just these names. */
    boolean wouldTake(Set<String> held) {
        return fields.keys().contains("any") ? held.size() == 1 : held.equals(Set.copyOf(names));
    }

    List<String> names() {
        return names;
    }
}
