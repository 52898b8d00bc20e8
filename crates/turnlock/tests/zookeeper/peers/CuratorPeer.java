import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.concurrent.TimeUnit;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.framework.recipes.locks.InterProcessReadWriteLock;
import org.apache.curator.retry.RetryForever;

/** Usage: CuratorPeer HOSTS PATH. Answers each command on standard input with one line. */
public final class CuratorPeer {
    private CuratorPeer() {}

    public static void main(String[] args) throws Exception {
        try (CuratorFramework client = CuratorFrameworkFactory.newClient(args[0], new RetryForever(100))) {
            client.start();
            InterProcessMutex mutex = new InterProcessMutex(client, args[1]);
            InterProcessMutex reader = new InterProcessReadWriteLock(client, args[1]).readLock();
            BufferedReader input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
            for (String command = input.readLine(); command != null; command = input.readLine()) {
                switch (command) {
                    case "lock":
                        mutex.acquire();
                        System.out.println("held");
                        break;
                    case "read":
                        reader.acquire();
                        System.out.println("held");
                        break;
                    case "try":
                        System.out.println(mutex.acquire(0, TimeUnit.SECONDS) ? "held" : "busy");
                        break;
                    case "release":
                        (mutex.isOwnedByCurrentThread() ? mutex : reader).release();
                        System.out.println("released");
                        break;
                    default:
                        throw new IllegalArgumentException(command);
                }
            }
        }
    }
}
