// Whatever a domain says, and whatever it fails to say, the pod's first monitor goes on and ends in order.
// The case takes the sockets of each new domain, kills it, and speaks in its place. SINTER_SEED chooses another run.
// case: root outside sinter-only timeout=120
#include <poll.h>
#include <sys/socket.h>

#include "case.h"

enum { NOBODY = 65534, PACKET_BYTES = 8192, KINDS = 16, MOST_SOCKETS = 16 };

static uint64_t state;

static uint64_t below(uint64_t limit) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (state >> 33) % limit;
}

static bool read_text(char *text, size_t room, const char *format, int first, int second) {
    char path[64];
    snprintf(path, sizeof path, format, first, second);
    int file = open(path, O_RDONLY);
    ssize_t length = read(file, text, room - 1);
    close(file);
    text[length < 0 ? 0 : length] = 0;
    return length > 0;
}

// The pod's program. For each byte of its input it has a child give up root, looks at it, and waits for it.
HELPER(parent) {
    char text[4096];
    while (getchar() != EOF) {
        pid_t child = CHILD(MUST(setuid(NOBODY)); puts("moved"); pause());
        CHECK(getchar() == 'l');
        read_text(text, sizeof text, "/proc/%d/status", child, 0);
        puts("looked");
        reap(child);
    }
}

static struct {
    pid_t pid;
    int orders;
    FILE *replies;
} pod;

static void order(char what, const char *reply) {
    char line[32];
    MUST(write(pod.orders, &what, 1));
    CHECK(fgets(line, sizeof line, pod.replies) && strcmp(line, reply) == 0);
}

static pid_t start_sinter(const char *command, int input, int output, const char *log) {
    return CHILD(dup2(input, 0); dup2(output, 1); dup2(MUST(creat(log, 0644)), 2); close_range(3, ~0u, 0);
                 if (input == -1) execlp("sinter", "sinter", command, NULL);
                 else execlp("sinter", "sinter", command, "--grace=0", "--isolation=domains", "--", arguments[0], "parent", NULL);
                 fail(__LINE__, "exec"));
}

static void start_pod(void) {
    int orders[2], replies[2];
    MUST(pipe(orders)), MUST(pipe(replies));
    pod.pid = start_sinter("run", orders[0], replies[1], "log");
    close(orders[0]), close(replies[1]);
    pod.orders = orders[1], pod.replies = fdopen(replies[0], "r");
    state = getenv("SINTER_SEED") ? atol(getenv("SINTER_SEED")) : 1;
}

static void end_pod(void) {
    close(pod.orders);
    int status = reap(pod.pid);
    if (status) CHECK(system("tail -c 2000 log >&2") == 0);
    CHECK(status == 0);
}

static pid_t domain;
static int sockets[MOST_SOCKETS], socket_count;

static bool is_for_packets(int socket) {
    int style = 0;
    getsockopt(socket, SOL_SOCKET, SO_TYPE, &style, &(socklen_t){sizeof style});
    return style == SOCK_SEQPACKET;
}

// Has a new domain made, and takes its sockets: to the first monitor, to its parent there, and to its stand-in.
static void take_over(void) {
    order('m', "moved\n");
    static char children[65536], status[4096];
    CHECK(read_text(children, sizeof children, "/proc/%d/task/%d/children", pod.pid, pod.pid));
    pid_t former = domain;
    for (char *word = strtok(children, " "); word; word = strtok(NULL, " "))
        if (read_text(status, sizeof status, "/proc/%d/status", atoi(word), 0) && strstr(status, "sinter-space") &&
            strstr(status, "Uid:\t65534") && atoi(word) > domain)
            domain = atoi(word);
    CHECK(domain != former);
    int pidfd = MUST(syscall(SYS_pidfd_open, domain, 0));
    socket_count = 0;
    for (int number = 0; number < 256 && socket_count < MOST_SOCKETS; number++) {
        int file = syscall(SYS_pidfd_getfd, pidfd, number, 0);
        if (is_for_packets(file)) sockets[socket_count++] = file;
        else close(file);
    }
    MUST(kill(domain, SIGKILL));
    MUST(poll(&(struct pollfd){pidfd, POLLIN, 0}, 1, -1));
    close(pidfd);
    CHECK(socket_count >= 2);
}

static void hang_up(void) {
    while (socket_count) close(sockets[--socket_count]);
}

static void let_go(void) {
    hang_up();
    order('l', "looked\n");
}

static bool send_packet(int socket, const void *bytes, size_t length, int file, int copies, int flags) {
    char room[CMSG_SPACE(64 * sizeof file)] __attribute__((aligned(8))) = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){(void *)bytes, length}, .msg_iovlen = 1, .msg_control = room};
    *(struct cmsghdr *)room = (struct cmsghdr){.cmsg_len = CMSG_LEN(copies * sizeof file), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    for (int index = 0; index < copies; index++) memcpy(CMSG_DATA((struct cmsghdr *)room) + index * sizeof file, &file, sizeof file);
    message.msg_controllen = copies ? CMSG_SPACE(copies * sizeof file) : 0;
    return sendmsg(socket, &message, flags | MSG_NOSIGNAL) != -1;
}

// The first byte of each packet of the pod socket, which is a monitor's oldest. `sinter ps` makes one come.
static unsigned char find_version(void) {
    unsigned char packet[PACKET_BYTES];
    pid_t ps = start_sinter("ps", -1, MUST(open("/dev/null", O_WRONLY)), "ps.log");
    CHECK(recv(sockets[0], packet, sizeof packet, 0) > 0);
    // It gets no answer, and has to go on without.
    CHECK(reap(ps) == 0);
    return packet[0];
}

// Fields are variable-length integers, and zeros fit them all. So mostly zeros get far into a message of any kind.
static size_t make_up_fields(unsigned char *bytes) {
    size_t length = 0, rarity = 2 + below(24);
    bytes[length++] = below(KINDS);
    while (length < 300) {
        if (below(rarity)) bytes[length++] = 0;
        else if (below(3)) bytes[length++] = below(4) ? below(4) : below(128);
        else {
            size_t more = below(2) ? 9 : 4;
            memset(bytes + length, 0xff, more);
            bytes[length] -= below(2);
            bytes[length + more] = more == 9 ? 1 : 15;
            length += more + 1;
        }
    }
    return below(16) ? length : below(length);
}

static int make_up_file(void) {
    int ends[2];
    switch (below(4)) {
    case 0: return MUST(open("log", O_RDONLY));
    case 1: MUST(pipe(ends)); break;
    default: MUST(socketpair(AF_UNIX, below(4) ? SOCK_SEQPACKET : SOCK_STREAM, 0, ends));
    }
    close(ends[1]);
    return ends[0];
}

CASE(random_messages) {
    start_pod();
    take_over();
    int null = MUST(open("/dev/null", O_WRONLY));
    unsigned char packet[512], version = find_version();
    // This shows that the messages below have the right form.
    CHECK(send_packet(sockets[0], (unsigned char[]){version, 0, 0, 5, 'h', 'e', 'a', 'r', 'd'}, 9, -1, 0, 0));
    while (system("grep -q 'sinter: heard' log")) sleep_ms(10);
    pid_t trace = start_sinter("trace", -1, null, "trace.log");
    for (int round = 0; round < (getenv("SINTER_SOAK") ? 5000 : 60); round++) {
        pid_t ps = round % 8 ? 0 : start_sinter(round % 16 ? "ps" : "stats", -1, null, "ps.log");
        for (int message = 0; message < 32; message++)
            for (int index = 0; index < socket_count; index++) {
                // Only the pod socket has frames. The others have few kinds of message, or none that concerns the first monitor.
                bool is_framed = index == 0;
                packet[0] = version, packet[1] = below(32) == 0;
                size_t length = make_up_fields(packet + 2);
                if (!is_framed) packet[2] %= 5;
                int file = make_up_file();
                send_packet(sockets[index], packet + 2 * !is_framed, length + 2 * is_framed, file, below(2), MSG_DONTWAIT);
                close(file);
            }
        let_go();
        if (ps) CHECK(reap(ps) == 0);
        take_over();
    }
    let_go();
    end_pod();
    CHECK(reap(trace) == 0);
}

CASE(floods) {
    start_pod();
    take_over();
    int file = MUST(open("/dev/null", O_RDONLY));
    static unsigned char packet[PACKET_BYTES] = {0, 1};
    packet[0] = find_version();
    // A message with no end is cut off, whether it is made of descriptors, of bytes or of nothing.
    size_t lengths[] = {2, PACKET_BYTES, 2};
    for (int kind = 0; kind < 3; kind++) {
        long count = 0;
        while (send_packet(sockets[0], packet, lengths[kind], file, kind == 0 ? 64 : 0, 0)) CHECK(++count < (kind == 0 ? 2000 : 100000));
        let_go();
        take_over();
    }
    // One that says nothing holds nobody up for good.
    order('l', "looked\n");
    hang_up();
    end_pod();
}
