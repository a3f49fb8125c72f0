"""frontend.py PID SCENE: stops the domain PID, plays its frontend and kills it. `proxy/message.rs` has the messages."""

import contextlib, ctypes, errno, mmap, os, re, signal, socket, struct, subprocess, sys, time

NEAR, FAR = "192.0.2.1", "192.0.2.2"
PAGE, RING = 4096, 512 << 10
# The offsets of the counters of our ring and of the backend's, and of the backend's mailbox.
OUR_TAIL, OUR_HEAD, THEIR_TAIL, THEIR_HEAD, MAILBOX = (8 * word for word in (256, 272, 320, 336, 128))
ROUTE, RESERVE, LISTEN, BIND, CONNECT, JOIN, SYNC, _, ON = (bytes([n]) for n in range(9))
ACCEPT, WRITE, CONSUME, CONFIGURE, LEAVE, SEND_TO = (bytes([n]) for n in (0, 3, 4, 5, 12, 14))
NOTHING, OPENED, CONNECTED, LEFT, LAPSED = 0, 2, 3, 7, 4
CLONE_NEWNET, PIDFD_GETFD, PTRACE_ATTACH, WAIT_ALL = 0x40000000, 438, 16, 0x40000000
libc = ctypes.CDLL(None, use_errno=True)


def number(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + number(value >> 7)


def ip(text):
    return b"\0" + socket.inet_aton(text)


def end(text, port):
    return ip(text) + number(port)


def options(keep_alive=b"\0"):
    return b"\0\0" + keep_alive + bytes([0, 0, 0, 0, 1, 0, 0, 0, 64, 0])


TERMS = number(16) + options()


@contextlib.contextmanager
def far():
    with open("/proc/self/ns/net") as near, open("/run/netns/far") as there:
        assert libc.setns(there.fileno(), CLONE_NEWNET) == 0
        yield
        assert libc.setns(near.fileno(), CLONE_NEWNET) == 0


def bound(kind, port, listens=False, device=b""):
    new = socket.socket(type=kind)
    new.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    new.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device)
    new.bind(("", port))
    if listens:
        new.listen()
    return new


def expelled():
    return open("log").read().count("its calls on the link cannot be served")


class Frontend:
    def __init__(self, pid):
        for thread in map(int, os.listdir(f"/proc/{pid}/task")):
            assert libc.ptrace(PTRACE_ATTACH, thread, 0, 0) == 0
            os.waitpid(thread, WAIT_ALL)
        path = lambda fd: f"/proc/{pid}/fd/{fd}"
        is_wire = lambda fd: "memfd" in os.readlink(path(fd)) and os.stat(path(fd)).st_size == PAGE + 2 * RING
        (first,) = (int(fd) for fd in os.listdir(path("")) if is_wire(fd))
        # The two doorbells and the socket came behind it, and got the next free numbers. Its other sockets are watched.
        infos = {fd: open(f"/proc/{pid}/fdinfo/{fd}").read() for fd in sorted(map(int, os.listdir(path(""))))}
        watched = [int(fd) for fd in re.findall(r"tfd: *(\d+)", "".join(infos.values()))]
        doorbell = [fd for fd in infos if fd > first and re.search("eventfd-count: *[78].{15}", infos[fd])][1]
        wire = next(fd for fd in infos if fd > doorbell and fd not in watched and "socket" in os.readlink(path(fd)))
        memory, self.doorbell, wire = (libc.syscall(PIDFD_GETFD, os.pidfd_open(pid), fd, 0) for fd in (first, doorbell, wire))
        self.memory, self.socket = mmap.mmap(memory, 0), socket.socket(fileno=wire)
        self.words = memoryview(self.memory)[:PAGE].cast("Q")
        self.notices = []

    def publish(self, tail):
        self.words[OUR_TAIL // 8] = tail
        self.words[MAILBOX // 8 + 1] = self.words[MAILBOX // 8] = 1
        os.read(self.doorbell, 8)

    def send(self, message, payload=b""):
        record, tail = struct.pack("II", len(payload), len(message)) + payload + message, self.words[OUR_TAIL // 8]
        while tail + len(record) - self.words[OUR_HEAD // 8] > RING:
            time.sleep(0.001)
        for offset, byte in enumerate(record, tail):
            self.memory[PAGE + offset % RING] = byte
        self.publish(tail + len(record))

    def receive(self):
        while (head := self.words[THEIR_HEAD // 8]) == self.words[THEIR_TAIL // 8]:
            time.sleep(0.001)
        start = PAGE + RING + head
        payload, length = struct.unpack_from("II", self.memory, start)
        self.words[THEIR_HEAD // 8] = head + 8 + payload + length
        return self.memory[start + 8 + payload :][:length]

    def call(self, message, file=None):
        """Gives the reply's bytes, or the errno."""
        if file is not None:
            socket.send_fds(self.socket, [b"\0"], [file.fileno()])
        self.send(message)
        while (notice := self.receive())[0] != 1:
            self.notices.append(notice)
        return notice[2] // 2 if notice[1] else notice[2:]

    def open(self, kind, message, file=None):
        reply = self.call(message, file)
        assert reply[0] == kind, reply
        return ON + reply[1:2]

    def connect(self):
        with far():
            listener = bound(socket.SOCK_STREAM, 0, listens=True)
        handle = self.open(CONNECTED, CONNECT + b"\0" + end(FAR, listener.getsockname()[1]) + options())
        self.peer, _ = listener.accept()
        return handle


def claims(link):
    """Only a socket that has a port in the link's namespace gets its packets."""
    with far():
        foreign = [bound(socket.SOCK_STREAM, 80, listens=True), bound(socket.SOCK_DGRAM, 53)]
    assert link.call(LISTEN + TERMS, foreign[0]) == link.call(BIND, foreign[1]) == errno.EPERM
    assert link.call(LISTEN + TERMS, bound(socket.SOCK_STREAM, 8000)) == errno.EPERM
    assert link.call(LISTEN + TERMS, bound(socket.SOCK_STREAM, 8000, listens=True, device=b"lo")) == errno.EPERM
    assert link.call(BIND, bound(socket.SOCK_STREAM, 8000)) == errno.EPERM
    assert link.call(BIND, socket.socket(type=socket.SOCK_DGRAM)) == errno.EPERM
    assert link.call(BIND, open("page")) == errno.ENOTSOCK
    assert link.call(BIND) == errno.EAGAIN
    assert link.call(JOIN + bytes(17)) == errno.EPERM
    link.open(OPENED, LISTEN + TERMS, bound(socket.SOCK_STREAM, 8000, listens=True))


def sources(link):
    """Nothing leaves from another address or port."""
    with far():
        peer = bound(socket.SOCK_DGRAM, 9000)
    handle = link.open(OPENED, BIND, bound(socket.SOCK_DGRAM, 8000))
    for source in "192.0.2.9", "127.0.0.1", "0.0.0.0", NEAR:
        link.send(handle + SEND_TO + ip(source) + end(FAR, 9000) + options(), source.encode())
    assert peer.recvfrom(99) == (NEAR.encode(), (NEAR, 8000))
    connect = lambda source: CONNECT + b"\1" + source + end(FAR, 9000) + options()
    assert link.call(connect(end("192.0.2.9", 0))) == bytes([NOTHING])
    assert link.call(connect(end(NEAR, 80)), bound(socket.SOCK_STREAM, 8001)) == errno.EADDRNOTAVAIL


def lapse(link):
    """A port that the kernel has taken back, and given to another program, is not kept on the link."""
    own = bound(socket.SOCK_DGRAM, 0)
    port, handle = own.getsockname()[1], link.open(OPENED, BIND, own)
    assert libc.connect(own.fileno(), bytes(16), 16) == 0
    heir = bound(socket.SOCK_DGRAM, port)
    heir.settimeout(0.05)
    with far():
        sender = socket.socket(type=socket.SOCK_DGRAM)
    while True:
        sender.sendto(b"x", (NEAR, port))
        with contextlib.suppress(TimeoutError):
            heir.recv(1)
            break
    link.call(SYNC)
    assert bytes([2, handle[1], LAPSED]) in link.notices


def reservation(link):
    """A socket that is only bound does not keep its port's clients from a server that listens later."""
    assert link.call(RESERVE + TERMS, bound(socket.SOCK_STREAM, 8000)) == bytes([NOTHING])
    server = bound(socket.SOCK_STREAM, 8000, listens=True)
    server.settimeout(0.2)
    while True:
        with far():
            client = socket.socket()
        client.setblocking(False)
        client.connect_ex((NEAR, 8000))
        with client, contextlib.suppress(TimeoutError):
            return server.accept()


def owner(link):
    """A connection that goes to the kernel belongs to the domain's user there."""
    handle, sample = link.connect(), socket.socket()
    os.fchown(sample.fileno(), 65534, 65533)
    assert link.call(handle + LEAVE, sample) == bytes([LEFT])
    (fd,) = socket.recv_fds(link.socket, 1, 1)[1]
    assert (os.fstat(fd).st_uid, os.fstat(fd).st_gid) == (65534, 65533)
    os.write(fd, b"x")
    assert link.peer.recv(1) == b"x"


def deaf(link):
    """It asks until its ring is full, and reads no reply."""
    record = struct.pack("II", 0, 1) + SYNC
    for _ in range(2):
        tail = link.words[OUR_TAIL // 8]
        count = (RING - tail + link.words[OUR_HEAD // 8]) // len(record)
        for offset, byte in enumerate(record * count, tail):
            link.memory[PAGE + offset % RING] = byte
        link.publish(tail + len(record) * count)
        while link.words[THEIR_TAIL // 8] < RING // 2:
            time.sleep(0.001)


def record(link):
    tail = link.words[OUR_TAIL // 8]
    struct.pack_into("II", link.memory, PAGE + tail, 60000, 1)
    link.publish(tail + 9)


def beyond_room(link):
    """Its peer reads nothing."""
    handle, before = link.connect(), expelled()
    while expelled() == before:
        if link.words[OUR_TAIL // 8] - link.words[OUR_HEAD // 8] < RING // 2:
            link.send(handle + WRITE + b"\0\0", bytes(64 << 10))


def position(link):
    link.publish(1 << 40)


def handle(link):
    link.send(ON + number(7) + ACCEPT)


def kind(link):
    link.send(link.open(OPENED, BIND, bound(socket.SOCK_DGRAM, 8000)) + ACCEPT)


def beyond_copy(link):
    link.send(link.connect() + CONSUME + number(1))


def wrong_options(link):
    link.send(link.connect() + CONFIGURE + options(keep_alive=bytes([1, 0, 0, 200])) + b"\0")


pid, scene = int(sys.argv[1]), globals()[sys.argv[2]]
# What no honest frontend does ends the domain, and root's server serves on in any case.
wanted = expelled() + (scene not in (claims, sources, lapse, reservation, owner, deaf))
frontend = Frontend(pid)
scene(frontend)
while expelled() < wanted:
    time.sleep(0.01)
assert subprocess.check_output(["ip", "netns", "exec", "far", "curl", "-sf", f"{NEAR}/page"]) == b"hello\n"
assert expelled() == wanted
os.kill(pid, signal.SIGKILL)
