// A seccomp agent for oci/notify.sh.
#include <linux/seccomp.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "case.h"

// Prints each message that comes to the socket `agent`, and fails the first call of its filter with ENOSPC.
HELPER(serve) {
    int listener = MUST(socket(AF_UNIX, SOCK_STREAM, 0));
    MUST(bind(listener, (void *)&(struct sockaddr_un){AF_UNIX, "unready"}, sizeof(struct sockaddr_un)));
    MUST(listen(listener, 4));
    MUST(rename("unready", "agent"));
    for (;;) {
        char text[4096] = "", room[CMSG_SPACE(sizeof(int))] __attribute__((aligned(8)));
        struct iovec buffer = {text, sizeof text - 1};
        struct msghdr message = {.msg_iov = &buffer, .msg_iovlen = 1, .msg_control = room, .msg_controllen = sizeof room};
        CHECK(recvmsg(MUST(accept(listener, NULL, NULL)), &message, 0) > 0);
        dprintf(1, "%s\n", text);
        int filter = *(int *)CMSG_DATA(CMSG_FIRSTHDR(&message));
        struct seccomp_notif call = {0};
        MUST(ioctl(filter, SECCOMP_IOCTL_NOTIF_RECV, &call));
        MUST(ioctl(filter, SECCOMP_IOCTL_NOTIF_SEND, &(struct seccomp_notif_resp){.id = call.id, .error = -ENOSPC}));
    }
}
