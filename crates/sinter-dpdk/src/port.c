// One DPDK port with one queue each way. This is C because DPDK's burst functions exist only in its headers.
// All of it is for one thread. port.rs declares these functions.

#include <rte_eal.h>
#include <rte_errno.h>
#include <rte_ethdev.h>
#include <rte_mbuf.h>
#include <signal.h>
#include <string.h>

enum { BURST = 32, SLOTS = 1024, BUFFERS = 8191, CACHE = 256, SEND_TRIES = 64 };

static uint16_t port;
static struct rte_mempool *pool;
static struct rte_mbuf *received[BURST], *queued[BURST];
static uint16_t received_count, queued_count;
static uint64_t dropped;
static volatile sig_atomic_t stop_asked;

static void ask_to_stop(int number) { stop_asked = number; }

int sinter_stop_asked(void) { return stop_asked; }

// Returns how many ports there are, or a negated errno.
int sinter_eal_start(int count, char **arguments) {
    signal(SIGINT, ask_to_stop);
    signal(SIGTERM, ask_to_stop);
    return rte_eal_init(count, arguments) < 0 ? -(rte_errno ? rte_errno : EINVAL) : rte_eth_dev_count_avail();
}

// Starts the first port. Returns 0, or a negated errno and the step that failed.
int sinter_port_start(const char **step) {
    struct rte_eth_conf configuration = {0};
    uint16_t inward = SLOTS, outward = SLOTS;
    int result;

    port = rte_eth_find_next_owned_by(0, RTE_ETH_DEV_NO_OWNER);
    *step = "allocate packet buffers for";
    pool = rte_pktmbuf_pool_create("frames", BUFFERS, CACHE, 0, RTE_MBUF_DEFAULT_BUF_SIZE, rte_socket_id());
    if (!pool)
        return -rte_errno;
    *step = "configure";
    if ((result = rte_eth_dev_configure(port, 1, 1, &configuration)) < 0 ||
        (result = rte_eth_dev_adjust_nb_rx_tx_desc(port, &inward, &outward)) < 0 ||
        (result = rte_eth_rx_queue_setup(port, 0, inward, rte_socket_id(), NULL, pool)) < 0 ||
        (result = rte_eth_tx_queue_setup(port, 0, outward, rte_socket_id(), NULL)) < 0)
        return result;
    *step = "start";
    if ((result = rte_eth_dev_start(port)) < 0)
        return result;
    *step = "turn on promiscuous mode, which the pods' own addresses need, for";
    return rte_eth_promiscuous_enable(port);
}

// Frees the last burst and takes the next. Returns how many frames it has.
unsigned sinter_port_receive(void) {
    rte_pktmbuf_free_bulk(received, received_count);
    received_count = rte_eth_rx_burst(port, 0, received, BURST);
    return received_count;
}

// A frame of the burst, or NULL if it does not fit one buffer.
const uint8_t *sinter_port_frame(unsigned index, size_t *length) {
    if (rte_pktmbuf_linearize(received[index]) < 0) {
        dropped++;
        return NULL;
    }
    *length = rte_pktmbuf_data_len(received[index]);
    return rte_pktmbuf_mtod(received[index], const uint8_t *);
}

// Sends the queued frames, and drops those for which the port finds no room.
void sinter_port_flush(void) {
    uint16_t sent = 0;
    for (int try = 0; try < SEND_TRIES && sent < queued_count; try++)
        sent += rte_eth_tx_burst(port, 0, queued + sent, queued_count - sent);
    rte_pktmbuf_free_bulk(queued + sent, queued_count - sent);
    dropped += queued_count - sent;
    queued_count = 0;
}

// Queues a copy of a frame, unless it exceeds the MTU.
void sinter_port_send(const uint8_t *frame, size_t length) {
    struct rte_mbuf *buffer = length <= RTE_ETHER_MAX_LEN ? rte_pktmbuf_alloc(pool) : NULL;
    if (!buffer) {
        dropped++;
        return;
    }
    memcpy(rte_pktmbuf_append(buffer, length), frame, length);
    queued[queued_count++] = buffer;
    if (queued_count == BURST)
        sinter_port_flush();
}

// How many frames were lost, here or in the device.
uint64_t sinter_port_dropped(void) {
    struct rte_eth_stats device = {0};
    rte_eth_stats_get(port, &device);
    return dropped + device.imissed + device.rx_nombuf;
}

// The rest is left to the process's exit: in DPDK 22.11, rte_eal_cleanup unmaps memory under the interrupt thread.
void sinter_port_close(void) {
    rte_eth_dev_stop(port);
    rte_eth_dev_close(port);
}
