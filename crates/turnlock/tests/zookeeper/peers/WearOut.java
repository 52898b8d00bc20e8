import java.io.File;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.zookeeper.server.DataTree;
import org.apache.zookeeper.server.persistence.FileTxnSnapLog;

/** Usage: WearOut DATA_FOLDER PATH NEXT. Sets the next sequence under PATH on a stopped server. */
public final class WearOut {
    private WearOut() {}

    public static void main(String[] args) throws Exception {
        FileTxnSnapLog files = new FileTxnSnapLog(new File(args[0]), new File(args[0]));
        DataTree tree = new DataTree();
        ConcurrentHashMap<Long, Integer> sessions = new ConcurrentHashMap<>();
        files.restore(tree, sessions, (header, transaction, digest) -> {});
        tree.getNode(args[1]).stat.setCversion(Integer.parseInt(args[2]));
        files.save(tree, sessions, true);
        files.close();
    }
}
