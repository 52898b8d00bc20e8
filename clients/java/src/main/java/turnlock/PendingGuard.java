package turnlock;

import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionStage;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Executor;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import java.util.function.BiConsumer;
import java.util.function.BiFunction;
import java.util.function.Consumer;
import java.util.function.Function;

/**
 * The future of a guard, or a stage that follows from it. Giving up on either cancels the first, since a grant that reaches
 * nobody would be held for good.
 */
final class PendingGuard<T> extends CompletableFuture<T> {
    private final CompletableFuture<?> first;

    PendingGuard() {
        first = this;
    }

    private PendingGuard(CompletableFuture<?> first) {
        this.first = first;
    }

    @Override
    public <U> CompletableFuture<U> newIncompleteFuture() {
        return new PendingGuard<>(first);
    }

    /** Passes on whether this stage has just been ended from outside. A stage that ends in its turn calls none of these. */
    private boolean endedEarly(boolean hasEnded) {
        if (hasEnded && first != this) {
            first.cancel(false);
        }
        return hasEnded;
    }

    @Override
    public boolean cancel(boolean mayInterrupt) {
        return endedEarly(super.cancel(mayInterrupt));
    }

    @Override
    public boolean complete(T value) {
        return endedEarly(super.complete(value));
    }

    @Override
    public boolean completeExceptionally(Throwable error) {
        return endedEarly(super.completeExceptionally(error));
    }

    /** Returns false if it is too late, and the caller must have the result after all. */
    private boolean giveUp() {
        return first.cancel(false) || !isDone();
    }

    @Override
    public T get() throws InterruptedException, ExecutionException {
        try {
            return super.get();
        } catch (InterruptedException interrupt) {
            return afterInterrupt(interrupt);
        }
    }

    @Override
    public T get(long time, TimeUnit unit) throws InterruptedException, ExecutionException, TimeoutException {
        try {
            return super.get(time, unit);
        } catch (InterruptedException interrupt) {
            return afterInterrupt(interrupt);
        } catch (TimeoutException timeout) {
            if (giveUp()) {
                throw timeout;
            }
            return super.get();
        }
    }

    private T afterInterrupt(InterruptedException interrupt) throws InterruptedException, ExecutionException {
        if (giveUp()) {
            throw interrupt;
        }
        Thread.currentThread().interrupt();
        return super.get();
    }

    // A stage that ends early skips a callback that still waits in its pool, and that may be the one to close the guard. So
    // the caller gets a copy to end.

    @Override
    public <U> CompletableFuture<U> thenApplyAsync(Function<? super T, ? extends U> callback) {
        return thenApplyAsync(callback, defaultExecutor());
    }

    @Override
    public <U> CompletableFuture<U> thenApplyAsync(Function<? super T, ? extends U> callback, Executor pool) {
        return super.<U>thenApplyAsync(callback, pool).copy();
    }

    @Override
    public CompletableFuture<Void> thenAcceptAsync(Consumer<? super T> callback) {
        return thenAcceptAsync(callback, defaultExecutor());
    }

    @Override
    public CompletableFuture<Void> thenAcceptAsync(Consumer<? super T> callback, Executor pool) {
        return super.thenAcceptAsync(callback, pool).copy();
    }

    @Override
    public <U> CompletableFuture<U> thenComposeAsync(Function<? super T, ? extends CompletionStage<U>> callback) {
        return thenComposeAsync(callback, defaultExecutor());
    }

    @Override
    public <U> CompletableFuture<U> thenComposeAsync(
            Function<? super T, ? extends CompletionStage<U>> callback, Executor pool) {
        return super.<U>thenComposeAsync(callback, pool).copy();
    }

    @Override
    public <U> CompletableFuture<U> handleAsync(BiFunction<? super T, Throwable, ? extends U> callback) {
        return handleAsync(callback, defaultExecutor());
    }

    @Override
    public <U> CompletableFuture<U> handleAsync(BiFunction<? super T, Throwable, ? extends U> callback, Executor pool) {
        return super.<U>handleAsync(callback, pool).copy();
    }

    @Override
    public CompletableFuture<T> whenCompleteAsync(BiConsumer<? super T, ? super Throwable> callback) {
        return whenCompleteAsync(callback, defaultExecutor());
    }

    @Override
    public CompletableFuture<T> whenCompleteAsync(BiConsumer<? super T, ? super Throwable> callback, Executor pool) {
        return super.whenCompleteAsync(callback, pool).copy();
    }
}
