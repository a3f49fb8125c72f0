#!/bin/bash
# Java: compiling, sockets in many threads, garbage collection, faults as exceptions and a child process.
# case: needs=java needs=javac bypass timeout=120
. "$GUESTS/apps/apps.bash"

cat >Main.java <<'END'
import java.net.*;
import java.util.concurrent.*;

class Main {
    public static void main(String[] arguments) throws Exception {
        var pool = Executors.newCachedThreadPool();
        var listener = new ServerSocket(0, 50, InetAddress.getLoopbackAddress());
        int sum = 0, caught = 0;
        for (int i = 0; i < 50; i++) {
            try (var client = new Socket(listener.getInetAddress(), listener.getLocalPort()); var server = listener.accept()) {
                var received = pool.submit(() -> server.getInputStream().read());
                client.getOutputStream().write(i);
                sum += received.get();
            }
        }
        pool.shutdown();
        for (int i = 0; i < 1_000_000; i++) {
            int[] garbage = i % 100_000 == 0 ? null : new int[32];
            try { sum += garbage.length; } catch (NullPointerException expected) { caught++; }
        }
        System.gc();
        System.out.println(sum + " " + caught);
        System.out.println(new ProcessBuilder("echo", "from a child").inheritIO().start().waitFor());
    }
}
END
java Main.java
