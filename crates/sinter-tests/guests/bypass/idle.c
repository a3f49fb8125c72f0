// What a connection on the link costs while nothing happens on it.
// case: outside sinter-only root needs=ip needs=ethtool option=--nic=near0 timeout=120
#include "link.h"

#include "../faults/memory.h"

#include <sys/epoll.h>

// So many that what a pod takes only once, such as another worker, does not show in the figure for one.
enum { FIRST = 2048, MORE = 14336 };

HELPER(keep) {
    int listener = listening("0.0.0.0", PORT), set = MUST(epoll_create1(0));
    meet();
    for (int count = 1; count <= FIRST + MORE; count++) {
        int peer = MUST(accept(listener, NULL, NULL));
        char byte;
        MUST(epoll_ctl(set, EPOLL_CTL_ADD, peer, &(struct epoll_event){EPOLLIN, {0}}));
        CHECK(read(peer, &byte, 1) == 1 && write(peer, &byte, 1) == 1);
    }
    meet();
}

static long memory_with(int more) {
    for (char byte = 0; more--;) {
        int peer = dial(NEAR, PORT);
        CHECK(write(peer, &byte, 1) == 1 && read(peer, &byte, 1) == 1);
        MUST(setsockopt(peer, SOL_TCP, TCP_QUICKACK, &(int){1}, sizeof(int)));
    }
    return memory_kib();
}

static void far_keep(void) {
    meet();
    long before = memory_with(FIRST), each = (memory_with(MORE) - before) * 1024 / MORE;
    printf("%ld bytes each\n", each);
    CHECK(each > 0 && each <= 2048);
    meet();
}

CASE(a_connection_takes_two_kibibytes_at_most) {
    allow_descriptors(FIRST + MORE + 32);
    across("true", "keep", far_keep);
}
