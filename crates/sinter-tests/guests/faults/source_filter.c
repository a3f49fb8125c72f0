// Linux writes as many sources as a filter's header asks for, even beyond the length. The monitor's copy must not overflow.
// case: sinter-only
#include "case.h"

#include <arpa/inet.h>
#include <netinet/in.h>

CASE(stays_within_its_length) {
    enum { SOURCES = 8 };
    int udp = MUST(socket(AF_INET, SOCK_DGRAM, 0));
    struct in_addr group = {inet_addr("232.1.1.1")}, own = {inet_addr("127.0.0.1")};
    for (int index = 0; index < SOURCES; index++) {
        struct ip_mreq_source source = {.imr_multiaddr = group, .imr_interface = own, .imr_sourceaddr = {htonl(0x7f000002 + index)}};
        MUST(setsockopt(udp, IPPROTO_IP, IP_ADD_SOURCE_MEMBERSHIP, &source, sizeof source));
    }
    struct ip_msfilter filter = {.imsf_multiaddr = group, .imsf_interface = own, .imsf_numsrc = SOURCES};
    socklen_t length = sizeof filter;
    MUST(getsockopt(udp, IPPROTO_IP, IP_MSFILTER, &filter, &length));
    CHECK(length == sizeof filter && filter.imsf_numsrc == SOURCES);
}
