package turnlock;

import java.lang.ref.Cleaner;
import java.util.Collections;
import java.util.Map;
import java.util.SortedMap;
import java.util.TreeMap;
import java.util.concurrent.CancellationException;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionException;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.concurrent.atomic.AtomicReference;
import java.util.function.Consumer;

/**
 * A lock that has been granted. It is held until it is closed or lost, whether or not anything refers to it.
 *
 * <p>A guard from {@link Request#acquire} belongs to its thread: a loss interrupts that thread, and only that thread may
 * close it, which takes the interrupt back. To keep a guard beyond the thread's task, {@link #detach} it.
 */
public final class Guard implements AutoCloseable {
    /** How the work under a lock has ended. */
    enum Ending { UNKNOWN, SUCCEEDED, FAILED }

    private static final Cleaner CLEANER = Cleaner.create();

    private final Client client;
    private final Session.Call call;
    private final String name;
    private final SortedMap<String, Long> tokens = new TreeMap<>();
    private final boolean isJob;
    private final AtomicReference<ThreadLocks> owner = new AtomicReference<>();
    private final AtomicBoolean isClosed = new AtomicBoolean();
    /** Ends with the loss, or with null at a release before any. An exception would cost each release its stack trace. */
    private final CompletableFuture<Loss> fate = new CompletableFuture<>();
    /** What {@link #lost} has last returned, or null. */
    private volatile CompletableFuture<Loss> latestLost;
    /** The mode of the {@link RequestLock} that took it, or null. */
    private volatile Object asLockMode;
    /** Whether its block has ended, and only a transaction keeps it. */
    private volatile boolean awaitsTransaction;

    Guard(Client client, Session.Call call, Json grant, boolean isJob) {
        this.client = client;
        this.call = call;
        this.isJob = isJob;
        name = grant.text("name");
        tokens.put(name, grant.number("token"));
        grant.object("tokens").ifPresent(all -> all.keys().forEach(each -> tokens.put(each, all.number(each))));
        call.loss().thenAccept(fate::complete);
        String lock = name;
        onLoss(loss -> Background.warn(loss.about(lock)));
    }

    /** The action must not block, since it may run on the thread that reads from {@code serve}. */
    void onLoss(Consumer<Loss> action) {
        fate.thenAccept(loss -> {
            if (loss != null) {
                action.accept(loss);
            }
        });
    }

    /** The lock's name. For {@link Client#lockAny} it is the one that was granted. */
    public String name() {
        return name;
    }

    /**
     * The fencing token, which is greater than that of every earlier conflicting grant of this name.
     *
     * @throws IllegalStateException if the guard holds several names
     */
    public long token() {
        if (tokens.size() > 1) {
            throw new IllegalStateException("the guard holds several locks, each with its own token: use tokens()");
        }
        return tokens.get(name);
    }

    /** The token of each name that the guard holds. */
    public Map<String, Long> tokens() {
        return Collections.unmodifiableMap(tokens);
    }

    /** Whether the lock is still ours. After a pause of the JVM it waits until {@code serve} has answered, or has failed. */
    public boolean isHeld() {
        LeaseClock clock = call.session().clock();
        while (!isClosed.get() && !isLost() && !clock.isSure()) {
            Waits.uninterruptibly(clock.whenSure().exceptionally(error -> null));
        }
        return !isClosed.get() && !isLost();
    }

    /**
     * Returns only if the lock is held.
     *
     * @throws TurnlockException.Lost if it was lost
     * @throws IllegalStateException if the guard was closed
     */
    public void check() {
        if (!isHeld()) {
            throw isLost() ? lostError(false) : new IllegalStateException("the guard of \"" + name + "\" is closed");
        }
    }

    /**
     * A future that completes when the lock is lost, and is cancelled if it is released first. Other callers may be given
     * the same one, so it ignores {@code cancel} and {@code complete}, and {@code orTimeout} returns a copy.
     */
    public CompletableFuture<Loss> lost() {
        CompletableFuture<Loss> future = latestLost;
        // Every future stays in memory until the release, so a loop that polls gets the same one each time.
        // Once it has a callback, which may block, later callers get another.
        if (future == null || future.getNumberOfDependents() > 0) {
            future = new SharedFuture<>(Background.relay(fate.thenApply(loss -> {
                if (loss == null) {
                    throw new CancellationException("the lock was released");
                }
                return loss;
            })));
            latestLost = future;
        }
        return future;
    }

    /**
     * Frees the guard from its thread, so that any thread may close it. A loss then interrupts nobody: watch
     * {@link #lost} or {@link #isHeld}.
     */
    public Guard detach() {
        ThreadLocks thread = owner.getAndSet(null);
        if (thread != null) {
            thread.leave(this);
        }
        return this;
    }

    /**
     * Releases the lock, and waits until the next holder can have it. An interrupt does not stop that. A server that is
     * out of reach is only logged, since the lock then expires. A second call does nothing. Inside a transaction of
     * Spring's, a thread's lock is released only when that ends, and a loss prevents the commit. A job's guard ignores
     * the call, since the job's outcome is known only when its work returns.
     *
     * @throws TurnlockException.Lost if the lock had been lost, so that the work may not have been alone
     * @throws IllegalStateException if the guard belongs to another thread
     */
    @Override
    public void close() {
        if (!isJob) {
            endBlock(Ending.UNKNOWN);
        }
    }

    /** Like {@link #close}, but waits for nothing, and for no transaction. */
    public CompletableFuture<Void> closeAsync() {
        return isJob ? CompletableFuture.completedFuture(null) : Background.relay(release(Ending.UNKNOWN, false));
    }

    @Override
    public String toString() {
        return "Guard" + tokens;
    }

    Guard attach() {
        ThreadLocks thread = ThreadLocks.enter(this);
        owner.set(thread);
        onLoss(loss -> thread.interruptSoon());
        return this;
    }

    void endBlock(Ending ending) {
        if (awaitsTransaction) {
            return;
        }
        ThreadLocks thread = owner.get();
        if (thread != null && thread.thread() == Thread.currentThread() && Transactions.isOpen() && !isKeptByAnother()) {
            Transactions.releaseAtEnd(this, ending);
            // A loss is thrown here and now, and again at the commit in case the caller catches it.
            awaitsTransaction = isHeld();
        }
        if (!awaitsTransaction) {
            Waits.uninterruptibly(release(ending, true));
        }
    }

    /** Whether it has re-entered a grant that the transaction keeps already, as in a loop. */
    private boolean isKeptByAnother() {
        return ThreadLocks.holding(client, tokens.keySet()).stream()
                .anyMatch(other -> other.awaitsTransaction && other.tokens.equals(tokens));
    }

    boolean awaitsTransaction() {
        return awaitsTransaction;
    }

    CompletableFuture<Void> release(Ending ending, boolean mayBlock) {
        ThreadLocks thread = owner.get();
        if (thread != null && thread.thread() != Thread.currentThread()) {
            throw new IllegalStateException("lock \"" + name + "\" belongs to the thread \"" + thread.thread().getName()
                    + "\", which a loss would interrupt. To pass a guard on, use detach() or acquireAsync()");
        }
        detach();
        if (isClosed.getAndSet(true)) {
            return CompletableFuture.completedFuture(null);
        }
        boolean wasSure = call.session().clock().isSure();
        Loss known = loss();
        if (wasSure || known != null) {
            // The work has ended. What befalls `serve` before it answers changes nothing for this guard.
            fate.complete(known);
        }
        boolean wasLost = isLost();
        Json request = Json.request("release").with("lock", call.id());
        // Work that stops at a loss often returns normally, and `serve` may not have heard of our own close yet.
        if (isJob && !wasLost && ending != Ending.UNKNOWN) {
            request = request.with("succeeded", ending == Ending.SUCCEEDED);
        }
        return call.session().send(request, mayBlock).reply().handle((reply, error) -> {
            call.forget();
            if (error instanceof TurnlockException.Lost lost) {
                call.loss().complete(lost.loss());
                // `lost()` has ended as released, and nobody may be waiting for this error.
                if (!isLost()) {
                    Background.warn(lost.getMessage());
                }
            }
            // With no answer from `serve`, only our own clock can say that the work ended in time.
            if (wasLost || error instanceof TurnlockException.Lost || (error != null && !wasSure && isLost())) {
                throw lostError(ending == Ending.SUCCEEDED);
            }
            fate.complete(null);
            if (error != null && isJob) {
                // The job's end is not on record, so it may run again.
                throw new CompletionException(error);
            }
            if (error != null && !(error instanceof TurnlockException.Closed)) {
                Background.warn("lock \"" + name + "\" may stay taken until its lease ends: " + error.getMessage());
            }
            return null;
        });
    }

    /** By what has been read so far. */
    boolean isLost() {
        boolean wasReleasedFirst = fate.isDone() && fate.join() == null;
        return !wasReleasedFirst && loss() != null;
    }

    Loss loss() {
        return call.session().lossOf(call);
    }

    TurnlockException.Lost lostError(boolean workFinished) {
        return new TurnlockException.Lost(loss(), name, workFinished);
    }

    Client client() {
        return client;
    }

    boolean isJob() {
        return isJob;
    }

    long id() {
        return call.id();
    }

    boolean isFromAsLock(Object mode) {
        return mode.equals(asLockMode);
    }

    void markFromAsLock(Object mode) {
        asLockMode = mode;
    }

    /** The action must not refer to the guard, or that would never be collected. */
    void warnIfForgotten() {
        AtomicBoolean wasClosed = isClosed;
        String lock = name;
        CLEANER.register(this, () -> {
            if (!wasClosed.get()) {
                Background.warn("lock \"" + lock + "\" stays taken until its client is closed, since its guard never was");
            }
        });
    }
}
