package turnlock;

import java.lang.reflect.Field;
import java.lang.reflect.Modifier;
import java.util.Arrays;
import java.util.Collection;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Set;
import java.util.concurrent.CancellationException;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionStage;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Future;
import java.util.concurrent.TimeUnit;
import java.util.function.Function;
import java.util.stream.Stream;
import turnlock.Guard.Ending;

/** Finds, in what the work has returned, the part of it that is still to happen. */
final class Deferred {
    /** As in a future of a list of futures. There is a limit because a list can contain itself. */
    private static final int DEEPEST = 4;

    /** Their work begins only when they are used, which would be after the release. */
    private static final Set<String> LAZY_TYPES = Set.of(
            "java.lang.Runnable", "java.util.Iterator", "java.util.concurrent.Callable", "java.util.concurrent.Flow$Publisher",
            "java.util.function.Supplier", "java.util.stream.BaseStream", "org.reactivestreams.Publisher");

    private static final ClassValue<Boolean> IS_LAZY = new ClassValue<>() {
        @Override
        protected Boolean computeValue(Class<?> type) {
            return LAZY_TYPES.contains(type.getName()) || Arrays.stream(type.getInterfaces()).anyMatch(this::get)
                    || (type.getSuperclass() != null && get(type.getSuperclass()));
        }
    };

    /** A record's accessors may do anything, so its fields are read instead. */
    private static final ClassValue<List<Field>> FIELDS = new ClassValue<>() {
        @Override
        protected List<Field> computeValue(Class<?> type) {
            return Arrays.stream(type.getDeclaredFields())
                    .filter(field -> !Modifier.isStatic(field.getModifiers()) && field.trySetAccessible()).toList();
        }
    };

    private static final CompletableFuture<Ending> NOTHING = CompletableFuture.completedFuture(Ending.SUCCEEDED);

    private Deferred() {}

    /** Ends once every future in {@code value} has. Fails with {@link TurnlockException.Invalid} for any other work. */
    static CompletableFuture<Ending> end(Object value, Guard guard) {
        return end(value, guard, DEEPEST);
    }

    private static CompletableFuture<Ending> end(Object value, Guard guard, int depth) {
        if (value == null || depth < 0) {
            return NOTHING;
        }
        if (isFuture(value)) {
            CompletableFuture<?> outer = value instanceof CompletionStage<?> stage ? of(stage) : of((Future<?>) value, guard);
            return outer.handle((inner, error) ->
                    error == null ? end(inner, guard, depth - 1) : CompletableFuture.completedFuture(Ending.FAILED))
                    .thenCompose(Function.identity());
        }
        if (IS_LAZY.get(value.getClass()) || (value instanceof Process process && process.isAlive())) {
            return CompletableFuture.failedFuture(new TurnlockException.Invalid("the work returned a "
                    + value.getClass().getName() + ", which would run after the release: finish it in the work", guard.name()));
        }
        return parts(value).map(part -> end(part, guard, depth - 1)).filter(end -> end != NOTHING)
                .reduce((one, other) -> one.thenCombine(other, (first, second) -> first == Ending.FAILED ? first : second))
                .orElse(NOTHING);
    }

    private static boolean isFuture(Object value) {
        return value instanceof CompletionStage<?> || value instanceof Future<?>;
    }

    /**
     * Only of the JDK's own containers. Reading another's, such as Hibernate's, may load it from a database. Of keys and of
     * a record's components only futures count, since those are often callbacks, or large and shared.
     */
    private static Stream<?> parts(Object value) {
        if (value instanceof Object[] array) {
            return Arrays.stream(array);
        }
        if (value instanceof Record) {
            return FIELDS.get(value.getClass()).stream().map(field -> read(field, value)).filter(Deferred::isFuture);
        }
        if (value.getClass().getClassLoader() != null) {
            return Stream.empty();
        }
        if (value instanceof Collection<?> items) {
            return Arrays.stream(items.toArray());
        }
        if (value instanceof Map<?, ?> map) {
            Stream<?> keys = Arrays.stream(map.keySet().toArray()).filter(Deferred::isFuture);
            return Stream.concat(keys, Arrays.stream(map.values().toArray()));
        }
        if (value instanceof Map.Entry<?, ?> entry) {
            return Stream.of(entry.getKey(), entry.getValue()).filter(Deferred::isFuture);
        }
        return value instanceof Optional<?> optional ? optional.stream() : Stream.empty();
    }

    private static Object read(Field field, Object of) {
        try {
            return field.get(of);
        } catch (IllegalAccessException impossible) {
            throw new AssertionError(impossible);
        }
    }

    /** Not every stage has {@code toCompletableFuture}. */
    private static <T> CompletableFuture<T> of(CompletionStage<T> stage) {
        return CompletableFuture.completedFuture(null).thenCompose(started -> stage);
    }

    /** An executor's task, which unlike a stage can be interrupted after a loss. */
    private static CompletableFuture<Object> of(Future<?> task, Guard guard) {
        CompletableFuture<Object> ended = new CompletableFuture<>();
        guard.onLoss(loss -> Background.POOL.execute(() -> task.cancel(true)));
        Background.POOL.execute(() -> {
            while (!ended.isDone()) {
                try {
                    ended.complete(task.get());
                } catch (InterruptedException stray) {
                    // The task goes on, and so must the wait.
                    continue;
                } catch (CancellationException cancelled) {
                    // A cancelled task does not say when it has stopped, so after a loss it gets all the time that is left.
                    ended.orTimeout(guard.isLost() ? guard.loss().timeLeft().toNanos() : 0, TimeUnit.NANOSECONDS);
                    return;
                } catch (ExecutionException | RuntimeException failure) {
                    ended.completeExceptionally(failure);
                }
            }
        });
        return ended;
    }
}
