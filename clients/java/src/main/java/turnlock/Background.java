package turnlock;

import java.lang.System.Logger.Level;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionException;
import java.util.concurrent.Executor;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.ThreadPoolExecutor;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.locks.LockSupport;

/**
 * The threads that run the user's code. A callback or a log handler may block, so the threads that read from
 * {@code serve} and keep the clock hand all of those to here.
 */
final class Background {
    /** No task waits for another to end. */
    static final Executor POOL = new GrowingPool();

    private static final Executor LOG = inOrder("log", 1024, () -> { });

    private static final long RETRY_NANOS = 20_000_000;

    static {
        // The first use of a class takes memory, and `persist` needs this one when there is none.
        LockSupport.parkNanos(0);
    }

    private Background() {}

    /** One thread, while there are tasks. In place of a task that finds {@code capacity} others waiting, {@code onDrop} runs. */
    static Executor inOrder(String job, int capacity, Runnable onDrop) {
        return new ThreadPoolExecutor(0, 1, 5, TimeUnit.SECONDS, new LinkedBlockingQueue<>(capacity),
                task -> daemon(job, task), (task, executor) -> onDrop.run());
    }

    /** A daemon never keeps the JVM alive, and still runs while its shutdown hooks do. */
    static Thread daemon(String job, Runnable task) {
        Thread thread = new Thread(null, task, "turnlock-" + job, 0, false);
        thread.setDaemon(true);
        return thread;
    }

    /**
     * Repeats {@code step} for as long as memory is short. A JVM often lives on after that, and a step that was dropped could
     * leave a holder at work under a lost lock. Make {@code step} beforehand, since that takes memory too.
     */
    static void persist(Runnable step) {
        while (true) {
            try {
                step.run();
                return;
            } catch (VirtualMachineError shortage) {
                LockSupport.parkNanos(RETRY_NANOS);
            }
        }
    }

    static void warn(String message) {
        LOG.execute(() -> System.getLogger("turnlock").log(Level.WARNING, message));
    }

    /**
     * A future for the user, which ends as {@code source} does but in the pool. {@code thenApplyAsync} would pass on a
     * failure in the thread that caused it.
     */
    static <T> CompletableFuture<T> relay(CompletableFuture<T> source) {
        CompletableFuture<T> relayed = new CompletableFuture<>();
        source.whenComplete((value, error) -> POOL.execute(() -> {
            if (error == null) {
                relayed.complete(value);
            } else {
                relayed.completeExceptionally(cause(error));
            }
        }));
        return relayed;
    }

    static Throwable cause(Throwable error) {
        return error instanceof CompletionException && error.getCause() != null ? error.getCause() : error;
    }
}
