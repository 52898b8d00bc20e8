package turnlock.test;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.lang.reflect.Method;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.locks.Lock;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.springframework.transaction.TransactionDefinition;
import org.springframework.transaction.TransactionStatus;
import org.springframework.transaction.support.AbstractPlatformTransactionManager;
import org.springframework.transaction.support.DefaultTransactionDefinition;
import org.springframework.transaction.support.DefaultTransactionStatus;
import org.springframework.transaction.support.TransactionSynchronizationManager;
import turnlock.Client;
import turnlock.Guard;
import turnlock.Job;
import turnlock.TurnlockException;

/** A lock inside a transaction of Spring's, as in a {@code @Transactional} method. */
class TransactionsTest extends Fixture {
    private final List<String> endings = new ArrayList<>();
    private final Manager manager = new Manager();
    private Client client;
    private Client rival;

    /** Spring's own course of a transaction, with a list in the place of the database. */
    private final class Manager extends AbstractPlatformTransactionManager {
        private static final long serialVersionUID = 1;

        @Override
        protected Object doGetTransaction() {
            return new Object();
        }

        @Override
        protected void doBegin(Object transaction, TransactionDefinition definition) {}

        @Override
        protected void doCommit(DefaultTransactionStatus status) {
            endings.add(rival.lock(name).noWait().callAsync(guard -> CompletableFuture.completedFuture("commit"))
                    .exceptionally(busy -> "commit under the lock").join());
        }

        @Override
        protected void doRollback(DefaultTransactionStatus status) {
            endings.add("rollback");
        }
    }

    @BeforeEach
    void connectBoth() throws InterruptedException {
        client = connect(Site.LOCAL);
        rival = connect(Site.LOCAL);
    }

    private TransactionStatus begin() {
        return manager.getTransaction(new DefaultTransactionDefinition());
    }

    @Test
    void theLockIsKeptUntilTheCommitAndCanBeTakenAgainMeanwhile() throws Exception {
        TransactionStatus transaction = begin();
        long token = client.lock(name).call(Guard::token);
        try (Guard again = client.lock(name).acquire()) {
            assertEquals(token, again.token());
            assertThrows(TurnlockException.Invalid.class, client.lock(name)::acquire);
        }
        manager.commit(transaction);
        assertEquals(List.of("commit under the lock"), endings);
        assertFree(rival);
    }

    @Test
    void unlockAlsoWaitsForTheEnd() throws Exception {
        Lock lock = client.lock(name).asLock();
        TransactionStatus transaction = begin();
        lock.lock();
        lock.unlock();
        assertThrows(IllegalMonitorStateException.class, lock::unlock);
        assertBusy(rival);
        manager.rollback(transaction);
        assertFree(rival);
    }

    @Test
    void aLossAfterTheBlockPreventsTheCommit() throws Exception {
        TransactionStatus transaction = begin();
        client.lock(name).acquire().close();
        client.shutdown(Duration.ZERO);
        assertThrows(TurnlockException.Lost.class, () -> manager.commit(transaction));
        assertEquals(List.of("rollback"), endings);
        assertFalse(Thread.interrupted());
    }

    @Test
    void aLossThatIsCaughtPreventsTheCommit() {
        TransactionStatus transaction = begin();
        assertThrows(TurnlockException.Lost.class,
                () -> client.lock(name).maxHold(Duration.ofSeconds(1)).call(guard -> workUntilInterrupted()));
        assertThrows(TurnlockException.Lost.class, () -> manager.commit(transaction));
        assertEquals(List.of("rollback"), endings);
    }

    @Test
    void aJobSucceedsOnlyWithTheCommit() throws Exception {
        Job job = client.job(name).once("key");
        TransactionStatus first = begin();
        assertTrue(job.call(Guard::token).ran());
        manager.rollback(first);
        TransactionStatus second = begin();
        assertTrue(job.call(Guard::token).ran());
        manager.commit(second);
        assertFalse(job.call(Guard::token).ran());
    }

    /** Makes a call that Spring makes from 6.2 on. The tests have an older one. */
    private static void announce(String event, Object savepoint) throws ReflectiveOperationException {
        for (Object synchronization : TransactionSynchronizationManager.getSynchronizations()) {
            Method method = synchronization.getClass().getMethod(event, Object.class);
            method.setAccessible(true);
            method.invoke(synchronization, savepoint);
        }
    }

    @Test
    void aJobFailsWithARollbackToAnEarlierSavepointButNotToALaterOne() throws Exception {
        Job job = client.job(name).once("key");
        for (String savepoint : List.of("earlier", "later")) {
            TransactionStatus transaction = begin();
            announce("savepoint", "earlier");
            assertTrue(job.call(Guard::token).ran());
            announce("savepoint", "later");
            announce("savepointRollback", savepoint);
            manager.commit(transaction);
        }
        assertFalse(job.call(Guard::token).ran());
    }

    @Test
    void aTransactionThatOnlyReadsKeepsNoLock() throws Exception {
        DefaultTransactionDefinition reading = new DefaultTransactionDefinition();
        reading.setReadOnly(true);
        TransactionStatus transaction = manager.getTransaction(reading);
        client.lock(name).acquire().close();
        manager.commit(transaction);
        assertEquals(List.of("commit"), endings);
    }
}
