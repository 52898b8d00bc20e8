package turnlock;

import java.math.BigInteger;
import java.nio.charset.StandardCharsets;
import java.nio.file.Path;
import java.security.MessageDigest;
import java.security.NoSuchAlgorithmException;
import java.time.Duration;
import java.util.Collection;
import java.util.List;
import java.util.Objects;
import java.util.function.Consumer;

/**
 * A connection to the place where locks are kept. Make one for the program: threads share it.
 *
 * <pre>{@code
 * try (Guard guard = client.lock("stock/42").timeout(Duration.ofSeconds(5)).acquire()) {
 *     sell(guard.token());
 * }
 * }</pre>
 *
 * <p>A child process, {@code turnlock serve}, renews the leases, so a pause of the JVM costs no lock. If that process fails,
 * its locks are lost, and the next request starts another. The client has no shutdown hook: locks last until the JVM is gone.
 */
public final class Client implements AutoCloseable {
    /** The options of a connection. Like a {@link Request}, it never changes. */
    public static final class Builder {
        private final Json options;

        private Builder(Json options) {
            this.options = options;
        }

        /** How long the locks of a client that is cut off stay taken. The default is 30 seconds. */
        public Builder lease(Duration lease) {
            return new Builder(options.with("lease_ms", lease));
        }

        /** In place of one in the URL, or of {@code TURNLOCK_PASSWORD}. */
        public Builder password(String password) {
            return new Builder(options.with("password", password));
        }

        /** How long connecting may take. */
        public Builder connectTimeout(Duration timeout) {
            return new Builder(options.with("connect_timeout_ms", timeout));
        }

        /** Serves every request in the order of asking, and gives up handing a lock on inside the client. */
        public Builder strictFairness() {
            return new Builder(options.with("fairness", "strict"));
        }

        /** The authorities to trust for TLS, in PEM. */
        public Builder caFile(Path file) {
            return new Builder(options.with("ca_file", file.toString()));
        }

        /** The client's own certificate and key, in PEM. */
        public Builder clientCert(Path cert, Path key) {
            return new Builder(options.with("cert_file", cert.toString()).with("key_file", key.toString()));
        }

        /** Starts {@code turnlock serve}, and waits until it has reached the server. */
        public Client connect() throws InterruptedException {
            Listeners listeners = new Listeners();
            Session session = Session.start(options, listeners);
            return new Client(options, listeners, session, Waits.interruptibly(session.terms(), session::abort));
        }
    }

    private final Json options;
    private final Listeners listeners;
    private final LeaseClock.Terms terms;
    /** Not the client itself, which the user's code can lock. */
    private final Object mutex = new Object();
    private Session session;
    private boolean isClosed;

    private Client(Json options, Listeners listeners, Session session, LeaseClock.Terms terms) {
        this.options = options;
        this.listeners = listeners;
        this.session = session;
        this.terms = terms;
    }

    /** Connects with the options that the URL has. */
    public static Client connect(String url) throws InterruptedException {
        return builder(url).connect();
    }

    /** For options beside those of the URL. */
    public static Builder builder(String url) {
        return new Builder(Json.request("connect").with("url", url));
    }

    /** The name of one of {@code stripes} locks for {@code key}. It is the same in every language. */
    public static String stripe(String prefix, String key, int stripes) {
        Objects.requireNonNull(prefix, "prefix is null");
        try {
            byte[] digest = MessageDigest.getInstance("SHA-256").digest(key.getBytes(StandardCharsets.UTF_8));
            return prefix + "/" + new BigInteger(1, digest, 0, 8).mod(BigInteger.valueOf(Math.max(1, stripes)));
        } catch (NoSuchAlgorithmException error) {
            throw new AssertionError("every Java has SHA-256", error);
        }
    }

    /** The lease that the server has granted. */
    public Duration lease() {
        return terms.lease();
    }

    /** A request for an exclusive lock. This call alone takes nothing: see {@link Request#acquire}. */
    public Request lock(String name) {
        return new Request(this, Json.request("lock").with("name", name), List.of(name));
    }

    /** A request to hold {@code name} beside other readers, behind a writer that waits. */
    public Request lockShared(String name) {
        return lock(name).shared();
    }

    /** A request to hold {@code name} as one of at most {@code permits}. */
    public Request semaphore(String name, int permits) {
        return lock(name).permits(permits);
    }

    /** A request for all of {@code names}. They are taken in one order, so two such requests cannot deadlock. */
    public Request lockAll(Collection<String> names) {
        List<String> copy = List.copyOf(names);
        return new Request(this, Json.request("lock").with("all", copy), copy);
    }

    /** A request for whichever of {@code names} is free first. */
    public Request lockAny(Collection<String> names) {
        List<String> copy = List.copyOf(names);
        return new Request(this, Json.request("lock").with("any", copy), copy);
    }

    /** The election under {@code name}. */
    public Election election(String name) {
        return new Election(this, name);
    }

    /** The job under {@code name}. */
    public Job job(String name) {
        return new Job(new Request(this, Json.request("job").with("name", name), List.of(name)));
    }

    /** The runs of a job. */
    public History history(String name) throws InterruptedException {
        return History.of(ask(Json.request("history").with("name", name)));
    }

    /** Takes a job's lock, and deletes its whole record. Returns false if there was none. */
    public boolean forget(String name) throws InterruptedException {
        return ask(forgetting(name)).flag("forgotten");
    }

    /** The same for one key of {@link Job#once}. */
    public boolean forget(String name, String key) throws InterruptedException {
        return ask(forgetting(name).with("once", key)).flag("forgotten");
    }

    private Json forgetting(String name) {
        Json request = Json.request("forget").with("name", name);
        if (!ThreadLocks.holding(this, List.of(name)).isEmpty()) {
            throw new TurnlockException.Invalid(
                    "lock \"" + name + "\": this thread holds it, and would wait for itself; forget after the run", name);
        }
        return request;
    }

    /** Who holds and awaits a lock. */
    public Status status(String name) throws InterruptedException {
        return Status.of(ask(Json.request("status").with("name", name)));
    }

    /** The same for each lock in use whose name starts with {@code prefix}. */
    public List<Status> list(String prefix) throws InterruptedException {
        return ask(Json.request("list").with("prefix", prefix)).list("locks", Status::of);
    }

    /** Tells the holder with this token to stop, and waits until it has gone. Returns false if it had gone before. */
    public boolean breakLock(String name, long token) throws InterruptedException {
        return ask(breaking(name, token)).flag("broken");
    }

    /** The same, with a reason for the holder. */
    public boolean breakLock(String name, long token, String reason) throws InterruptedException {
        return ask(breaking(name, token).with("reason", reason)).flag("broken");
    }

    /** Removes the holder at once, which may leave two holders until its next heartbeat. */
    public boolean forceBreak(String name, long token) throws InterruptedException {
        return ask(breaking(name, token).with("force", true)).flag("broken");
    }

    private static Json breaking(String name, long token) {
        return Json.request("break").with("name", name).with("token", Long.toString(token));
    }

    /** The counters and timings of this client. They begin again at 0 if its {@code turnlock serve} fails. */
    public List<Metric> metrics() throws InterruptedException {
        return ask(Json.request("metrics")).list("metrics", Metric::of);
    }

    /** The same in Prometheus's text format. */
    public String metricsText() throws InterruptedException {
        return ask(Json.request("metrics")).text("text");
    }

    /**
     * Calls {@code receive} with each event of this client that has at least this {@code level}. All its listeners run in one
     * thread of the package, so they may block or throw. While 16,384 events are waiting, further ones are dropped, and a
     * {@code dropped} event says how many.
     */
    public Listener listen(Event.Level level, Consumer<Event> receive) {
        Objects.requireNonNull(level, "level is null");
        Objects.requireNonNull(receive, "the listener is null");
        synchronized (mutex) {
            Session current = session();
            Runnable remove = listeners.add(level, receive);
            current.send(listeners.request(), false);
            return () -> {
                synchronized (mutex) {
                    remove.run();
                    session.send(listeners.request(), false);
                }
            };
        }
    }

    /**
     * Fails the waiters, tells the holders, and waits until they have released or {@code grace} has passed. A second call
     * only waits, since the holders count on the first one's time.
     */
    public void shutdown(Duration grace) {
        if (grace.isNegative()) {
            throw new TurnlockException.Invalid("the grace is negative", null);
        }
        Session last;
        synchronized (mutex) {
            isClosed = true;
            last = session;
        }
        last.close(grace);
    }

    /** A {@link #shutdown} that gives holders the usual time to stop, which is a sixth of the lease. */
    @Override
    public void close() {
        shutdown(terms.grace());
    }

    Json ask(Json request) throws InterruptedException {
        return session().send(request, true).await();
    }

    Session session() {
        synchronized (mutex) {
            if (isClosed) {
                throw Session.closedError();
            }
            if (session.hasEnded()) {
                session = Session.start(options, listeners);
            }
            return session;
        }
    }
}
