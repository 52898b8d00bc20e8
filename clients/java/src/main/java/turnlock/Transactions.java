package turnlock;

import java.util.HashSet;
import java.util.Set;
import org.springframework.transaction.support.TransactionSynchronization;
import org.springframework.transaction.support.TransactionSynchronizationManager;
import turnlock.Guard.Ending;

/**
 * Keeps a lock until Spring's transaction has ended. A {@code @Transactional} method commits after its last block, so the
 * next holder would otherwise read what was there before.
 */
final class Transactions {
    private static final boolean HAS_SPRING = hasSpring();

    private Transactions() {}

    private static boolean hasSpring() {
        try {
            Class.forName("org.springframework.transaction.support.TransactionSynchronizationManager");
            return true;
        } catch (ClassNotFoundException absent) {
            return false;
        }
    }

    /** Whether the current thread is in a transaction that may write. */
    static boolean isOpen() {
        return HAS_SPRING && Release.isOpen();
    }

    /** {@code ending} stands only if the transaction commits. */
    static void releaseAtEnd(Guard guard, Ending ending) {
        new Release(guard, ending).register();
    }

    /** Only this class uses Spring's, so it is never loaded without them. It has every method that Spring 4 asks for. */
    private static final class Release implements TransactionSynchronization {
        private final Guard guard;
        private final Set<Object> laterSavepoints = new HashSet<>();
        private Ending ending;

        Release(Guard guard, Ending ending) {
            this.guard = guard;
            this.ending = ending;
        }

        static boolean isOpen() {
            return TransactionSynchronizationManager.isSynchronizationActive()
                    && TransactionSynchronizationManager.isActualTransactionActive()
                    && !TransactionSynchronizationManager.isCurrentTransactionReadOnly();
        }

        void register() {
            TransactionSynchronizationManager.registerSynchronization(this);
        }

        /** Spring calls this and the next from 6.2 on. */
        public void savepoint(Object savepoint) {
            laterSavepoints.add(savepoint);
        }

        public void savepointRollback(Object savepoint) {
            if (!laterSavepoints.contains(savepoint)) {
                ending = Ending.FAILED;
            }
        }

        @Override
        public void beforeCommit(boolean readOnly) {
            if (!guard.isHeld() && guard.isLost()) {
                throw guard.lostError(false);
            }
        }

        @Override
        public void afterCompletion(int status) {
            Ending outcome = switch (status) {
                case STATUS_COMMITTED -> ending;
                case STATUS_ROLLED_BACK -> Ending.FAILED;
                default -> Ending.UNKNOWN;
            };
            try {
                Waits.uninterruptibly(guard.release(outcome, true));
            } catch (TurnlockException error) {
                // Spring passes no error from here to the caller.
                Background.warn("at the end of a transaction: " + error.getMessage());
            }
        }

        @Override
        public void suspend() {}

        @Override
        public void resume() {}

        @Override
        public void flush() {}

        @Override
        public void beforeCompletion() {}

        @Override
        public void afterCommit() {}
    }
}
