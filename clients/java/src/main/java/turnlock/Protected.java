package turnlock;

import java.util.Objects;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionException;
import java.util.concurrent.CompletionStage;
import java.util.function.Function;
import turnlock.Guard.Ending;

/** Runs work under a guard, and releases that only once all of the work has ended. */
final class Protected {
    private Protected() {}

    static <T, E extends Exception> T call(Guard guard, Work<T, E> work) throws E, InterruptedException {
        T value;
        Ending ending;
        try {
            value = work.run(guard.attach());
            // A loop that obeys an interrupt returns as if it had finished. A loss's interrupt is reported as that loss.
            boolean isCutShort = guard.isJob() && Thread.currentThread().isInterrupted() && !guard.isLost();
            // An interrupt must not end this wait, since the work goes on.
            ending = Waits.uninterruptibly(Deferred.end(value, guard));
            if (isCutShort) {
                Thread.interrupted();
                throw new InterruptedException("job \"" + guard.name() + "\" was interrupted, so it has not succeeded");
            }
        } catch (Throwable failure) {
            try {
                guard.endBlock(Ending.FAILED);
            } catch (TurnlockException.Lost lost) {
                // The failure is most likely the loss's own interrupt.
                lost.addSuppressed(failure);
                throw lost;
            } catch (TurnlockException other) {
                failure.addSuppressed(other);
            }
            throw failure;
        }
        guard.endBlock(ending);
        return value;
    }

    /**
     * Runs {@code work} once {@code granted} has a guard. Ending the result early withdraws the request, but work that
     * has begun keeps its lock to its end.
     */
    static <T, R> CompletableFuture<R> callAsync(
            CompletableFuture<Guard> granted,
            Function<Guard, ? extends CompletionStage<T>> work,
            Function<T, R> ifRun,
            R ifSkipped) {
        CompletableFuture<R> result = Background.relay(granted.thenComposeAsync(
                guard -> guard == null ? CompletableFuture.completedFuture(ifSkipped) : cover(guard, work).thenApply(ifRun),
                Background.POOL));
        result.whenComplete((value, error) -> granted.cancel(false));
        return result;
    }

    private static <T> CompletableFuture<T> cover(Guard guard, Function<Guard, ? extends CompletionStage<T>> work) {
        // The thread is inside the lock only while `work` itself runs.
        CompletableFuture<T> result = CompletableFuture.completedFuture(guard.attach())
                .thenCompose(held -> Objects.requireNonNull(work.apply(held), "the work returned null, and not a stage"));
        guard.detach();
        return result.thenCompose(value -> Deferred.end(value, guard))
                .handle((ending, failure) -> guard.release(failure == null ? ending : Ending.FAILED, false)
                        .handle((released, error) -> {
                            if (error != null || failure != null) {
                                throw new CompletionException(foremost(Background.cause(failure), Background.cause(error)));
                            }
                            return result.join();
                        }))
                .thenCompose(Function.identity());
    }

    /** Of the work's failure and the release's, either of which may be null. As in {@link #call}, a loss comes first. */
    private static Throwable foremost(Throwable ofWork, Throwable ofRelease) {
        if (ofWork == null || ofRelease == null) {
            return ofWork == null ? ofRelease : ofWork;
        }
        boolean isLoss = ofRelease instanceof TurnlockException.Lost;
        Throwable first = isLoss ? ofRelease : ofWork;
        first.addSuppressed(isLoss ? ofWork : ofRelease);
        return first;
    }
}
