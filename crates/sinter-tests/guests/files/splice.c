// Moving bytes between files, pipes and sockets.
#include "files.h"

#include <arpa/inet.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/uio.h>

CASE(between_files) {
    int from = make_file("a", "0123456789"), to = make_file("b", "");
    off_t offset = 2, target = 10;
    SHOW(sendfile(to, from, &offset, 3)), SHOW(offset), SHOW(sendfile(to, from, NULL, 100)), SHOW(sendfile(to, from, NULL, 1));
    SHOW(copy_file_range(from, &offset, to, &target, 100, 0)), SHOW(offset), SHOW(target), SHOW(lseek(to, 0, SEEK_CUR));
    puts(text_of("b"));
    SHOW(sendfile(to, from, &(off_t){-1}, 1)), SHOW(sendfile(open("b", O_WRONLY | O_APPEND), from, &(off_t){0}, 1));
    SHOW(sendfile(open("b", O_RDONLY), from, NULL, 1)), SHOW(splice(from, NULL, to, NULL, 1, 0));
}

static void send_in_pieces(int ends[2]) {
    enum { WORDS = 1 << 18 };
    static uint32_t words[WORDS], received[WORDS];
    for (int index = 0; index < WORDS; index++) words[index] = index;
    int from = make_file("a", "");
    MUST(pwrite(from, words, sizeof words, 0)), MUST(fcntl(ends[0], F_SETFL, O_NONBLOCK));
    for (size_t done = 0, round = 0; done < sizeof words; round++) {
        ssize_t sent;
        while ((sent = sendfile(ends[0], from, NULL, round % 2 ? sizeof words : 9001)) > 0) {}
        CHECK(sent == 0 || errno == EAGAIN);
        size_t left = sizeof words - done;
        done += MUST(read(ends[1], (char *)received + done, left < 50001 ? left : 50001));
    }
    SHOW(memcmp(words, received, sizeof words)), SHOW(lseek(from, 0, SEEK_CUR));
}

CASE(short_sends_lose_nothing) {
    int ends[2];
    MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    send_in_pieces(ends);
}

CASE(to_a_host_socket, option=--local=off) {
    struct sockaddr_in address = {AF_INET, htons(7000), {htonl(INADDR_LOOPBACK)}, {0}};
    int listener = socket(AF_INET, SOCK_STREAM, 0), client = socket(AF_INET, SOCK_STREAM, 0);
    MUST(bind(listener, (void *)&address, sizeof address)), MUST(listen(listener, 1));
    MUST(setsockopt(client, SOL_SOCKET, SO_SNDBUF, &(int){100000}, sizeof(int)));
    MUST(connect(client, (void *)&address, sizeof address));
    send_in_pieces((int[]){client, MUST(accept(listener, NULL, NULL))});
}

static void through(int reader, int writer) {
    int file = make_file("a", "0123456789"), other[2], sockets[2];
    off_t offset = 4;
    MUST(pipe(other)), MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));
    SHOW(splice(reader, NULL, file, NULL, 1, SPLICE_F_NONBLOCK)), SHOW(splice(file, &offset, writer, NULL, 100, 0)), SHOW(offset);
    SHOW(tee(reader, other[1], 4, 0)), SHOW(splice(reader, NULL, sockets[0], NULL, 2, 0));
    SHOW(splice(reader, NULL, file, &offset, 100, 0)), SHOW(splice(sockets[1], NULL, writer, NULL, 100, 0));
    SHOW(vmsplice(writer, &(struct iovec){"xy", 2}, 1, 0)), SHOW(sendfile(writer, file, NULL, 1));
    SHOW(splice(reader, &offset, file, NULL, 1, 0)), SHOW(tee(reader, writer, 1, 0)), SHOW(tee(reader, file, 1, 0));
    SHOW(splice(reader, NULL, other[1], NULL, 100, 0));
    show_read(other[0]);
    puts(text_of("a"));
    close(writer);
    SHOW(splice(reader, NULL, other[1], NULL, 100, 0));
}

CASE(through_a_pipe) {
    int ends[2];
    MUST(pipe(ends));
    through(ends[0], ends[1]);
}

CASE(through_a_fifo) {
    MUST(mkfifo("fifo", 0600));
    int reader = MUST(open("fifo", O_RDONLY | O_NONBLOCK));
    through(reader, MUST(open("fifo", O_WRONLY)));
}
