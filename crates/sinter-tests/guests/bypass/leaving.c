// Connections and listeners on the link that a process takes to another domain, where they stay on the link, or passes out
// of the pod, which gives them to the kernel. Their peers notice nothing.
// case: outside root notices needs=ip needs=ethtool needs=nft option=--nic=near0 option=--isolation=domains
#include "link.h"

enum { BULK = 2 << 20, KINDS = 4 };

static void echo_once(int socket) {
    char byte;
    CHECK(read(socket, &byte, 1) == 1 && write(socket, &byte, 1) == 1);
}

static void ping(int socket) {
    char byte = 'x';
    CHECK(write(socket, &byte, 1) == 1 && read(socket, &byte, 1) == 1 && byte == 'x');
}

// Runs a case whose pod passes its sockets out, instead of giving up root.
static void passing(void (*run)(void)) { MUST(setenv("PASSES", "", 1)), run(); }

static void leave_and_meet(const int *sockets, int count) {
    if (getenv("PASSES")) meet_and_pass(sockets, count);
    else MUST(setuid(NOBODY)), meet();
}

static void trade_on_all(int peers[KINDS], void (*meanwhile)(const int *)) {
    pid_t traders[KINDS];
    for (int i = 0; i < KINDS; i++) traders[i] = CHILD(trade(peers[i], BULK));
    meanwhile(peers);
    for (int i = 0; i < KINDS; i++) CHECK(reap(traders[i]) == 0);
}

static void leave_soon(const int *peers) { sleep_ms(20), leave_and_meet(peers, KINDS); }

// Processes that stay read and write while the one that shares their connections moves.
HELPER(busy) {
    int listener = listening("::", PORT), peers[KINDS];
    meet();
    for (int i = 0; i < KINDS; i++) peers[i] = i < 2 ? MUST(accept(listener, NULL, NULL)) : dial(i == 2 ? FAR : FAR6, PORT);
    close(listener);
    trade_on_all(peers, leave_soon);
}

static void connect_all(int peers[KINDS]) {
    int listener = listening("::", PORT);
    meet();
    for (int i = 0; i < KINDS; i++) peers[i] = i < 2 ? dial(i ? NEAR6 : NEAR, PORT) : MUST(accept(listener, NULL, NULL));
}

static void only_meet(const int *peers) { (void)peers, meet(); }

static void far_flowing(void) {
    int peers[KINDS];
    connect_all(peers), trade_on_all(peers, only_meet);
}

static void nothing(const int *peers) { (void)peers; }

static void far_stalled(void) {
    int peers[KINDS];
    connect_all(peers), meet(), trade_on_all(peers, nothing);
}

CASE(while_bytes_flow_and_are_lost, bypass) { across(SPOIL("four_queues; lose 2"), "busy", far_flowing); }
CASE(with_full_buffers, bypass) { across("true", "busy", far_stalled); }

enum { PEER_FINISHED, SELF_FINISHED, BOTH_FINISHED, RESET, ENDINGS };

HELPER(ending) {
    int peers[ENDINGS];
    char text[16];
    meet();
    for (int i = 0; i < ENDINGS; i++) peers[i] = dial(FAR, PORT);
    MUST(shutdown(peers[SELF_FINISHED], SHUT_WR)), MUST(shutdown(peers[BOTH_FINISHED], SHUT_WR));
    meet();
    wait_for(peers[PEER_FINISHED], POLLRDHUP), wait_for(peers[BOTH_FINISHED], POLLRDHUP), wait_for(peers[RESET], POLLERR);
    leave_and_meet(peers, ENDINGS);
    show_ends(peers[SELF_FINISHED]);
    meet();
    SHOW(write(peers[PEER_FINISHED], "answer", 6));
    SHOW(send(peers[SELF_FINISHED], "x", 1, MSG_NOSIGNAL));
    for (int i = 0; i < ENDINGS; i++) SHOW(read(peers[i], text, sizeof text)), SHOW(read(peers[i], text, sizeof text));
    check_bypassed();
}

static void far_ending(void) {
    int listener = listening(FAR, PORT), peers[ENDINGS];
    char text[16];
    meet();
    for (int i = 0; i < ENDINGS; i++) peers[i] = MUST(accept(listener, NULL, NULL));
    meet();
    CHECK(read(peers[SELF_FINISHED], text, 1) == 0 && read(peers[BOTH_FINISHED], text, 1) == 0);
    MUST(write(peers[PEER_FINISHED], "one", 3)), MUST(shutdown(peers[PEER_FINISHED], SHUT_WR));
    MUST(write(peers[BOTH_FINISHED], "both", 4)), close(peers[BOTH_FINISHED]);
    MUST(setsockopt(peers[RESET], SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger))), close(peers[RESET]);
    meet(), meet();
    MUST(write(peers[SELF_FINISHED], "later", 5)), close(peers[SELF_FINISHED]);
    CHECK(read(peers[PEER_FINISHED], text, sizeof text) == 6 && read(peers[PEER_FINISHED], text, 1) == 0);
}

CASE(half_closed_closed_and_reset) { across("true", "ending", far_ending); }

static void serve(int listener) {
    int peer = MUST(accept(listener, NULL, NULL)), is_prompt;
    MUST(getsockopt(peer, IPPROTO_TCP, TCP_NODELAY, &is_prompt, &(socklen_t){sizeof is_prompt}));
    show_ends(peer), SHOW(is_prompt), echo_once(peer);
}

// The master keeps one client. Its worker gets the two that wait, and the two that come later.
HELPER(prefork) {
    int listener = listening("::", PORT);
    MUST(setsockopt(listener, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
    meet();
    int kept = MUST(accept(listener, NULL, NULL));
    meet(), meet();
    pid_t worker = CHILD(close(kept); leave_and_meet(&listener, 1); for (int i = 0; i < 4; i++) serve(listener));
    echo_once(kept);
    CHECK(reap(worker) == 0);
    check_bypassed();
}

static void far_prefork(void) {
    meet();
    int kept = dial(NEAR, PORT);
    meet();
    int waiting[] = {dial(NEAR, PORT), dial(NEAR, PORT)};
    MUST(write(waiting[0], "x", 1));
    meet(), meet();
    CHECK(read(waiting[0], &(char){0}, 1) == 1);
    ping(waiting[1]), ping(dial(NEAR, PORT)), ping(dial(NEAR6, PORT)), ping(kept);
}

CASE(a_listener_with_waiting_clients) { across("true", "prefork", far_prefork); }

// As an inetd does, with one client that the server keeps for itself. At the end it listens anew.
HELPER(fork_for_each) {
    int listener = listening(NEAR, PORT);
    meet();
    int kept = MUST(accept(listener, NULL, NULL)), peer;
    for (int i = 0; i < 3; i++) {
        peer = MUST(accept(listener, NULL, NULL));
        CHECK(reap(CHILD(close(listener); close(kept); MUST(setuid(NOBODY)); show_ends(peer); echo_once(peer))) == 0);
    }
    echo_once(kept);
    close(listener), listener = listening(NEAR, PORT);
    meet();
    echo_once(peer), serve(listener), check_bypassed();
}

static void far_fork_for_each(void) {
    meet();
    int kept = dial(NEAR, PORT), peer;
    for (int i = 0; i < 3; i++) ping(peer = dial(NEAR, PORT));
    ping(kept);
    meet();
    ping(peer), ping(dial(NEAR, PORT));
}

CASE(a_child_for_each_client) { across("true", "fork_for_each", far_fork_for_each); }

HELPER(successor) {
    int listener = listening(NEAR, PORT);
    meet();
    int kept = MUST(accept(listener, NULL, NULL));
    close(listener);
    pid_t next = CHILD(close(kept); MUST(setuid(NOBODY)); listener = listening(NEAR, PORT); meet(); serve(listener));
    echo_once(kept);
    CHECK(reap(next) == 0);
    check_bypassed();
}

static void far_successor(void) {
    meet();
    int kept = dial(NEAR, PORT);
    meet();
    ping(dial(NEAR, PORT)), ping(kept);
}

CASE(another_domain_listens_while_an_old_client_stays) { across("true", "successor", far_successor); }

HELPER(restart) {
    meet();
    int listener = listening("::", PORT);
    meet();
    serve(listener);
}

// The server before the pod is on Linux, and has stopped listening.
static void far_restart(void) {
    MUST(setns(MUST(open("/proc/1/ns/net", O_RDONLY)), CLONE_NEWNET));
    int listener = listening(NEAR, PORT);
    MUST(setns(MUST(open("/run/netns/far", O_RDONLY)), CLONE_NEWNET));
    int client = dial(NEAR, PORT), server = MUST(accept(listener, NULL, NULL));
    close(listener);
    pid_t old = CHILD(echo_once(server));
    meet(), meet();
    ping(client), ping(dial(NEAR, PORT));
    CHECK(reap(old) == 0);
}

CASE(an_earlier_servers_client_goes_on) { across("true", "restart", far_restart); }

CASE(passed_out_while_bytes_flow_and_are_lost) { passing(case_while_bytes_flow_and_are_lost); }
CASE(passed_out_with_full_buffers) { passing(case_with_full_buffers); }
CASE(passed_out_half_closed_closed_and_reset) { passing(case_half_closed_closed_and_reset); }
CASE(passed_out_with_waiting_clients) { passing(case_a_listener_with_waiting_clients); }

// The same from a later domain.
CASE(proxied_and_passed_out_while_bytes_flow) { as_nobody(case_passed_out_while_bytes_flow_and_are_lost); }
CASE(proxied_and_passed_out_with_full_buffers) { as_nobody(case_passed_out_with_full_buffers); }
CASE(proxied_and_passed_out_half_closed) { as_nobody(case_passed_out_half_closed_closed_and_reset); }
CASE(proxied_and_passed_out_with_waiting_clients) { as_nobody(case_passed_out_with_waiting_clients); }
CASE(proxied_after_an_earlier_server) { as_nobody(case_an_earlier_servers_client_goes_on); }
