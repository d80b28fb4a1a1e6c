/* fabric_peer: a libfabric verbs FI_EP_MSG endpoint as the far end of ferrule's tests.
 *
 * Build: cc fabric_peer.c -o fabric_peer -lfabric
 * Usage: fabric_peer server|client HOST PORT      (a server's PORT may be 0)
 *
 * For each size of private data, from 0 to libfabric's limit, the client connects twice with that
 * many 'c'. The server first rejects with as many 'r', then accepts with as many 'a'. The client
 * sends size + 1 times 'm', the server echoes that, and the client shuts down.
 *
 * Prints "listening PORT" if it is the server, and at the end "done VERSION LIMIT".
 */
#include <arpa/inet.h>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { ROOM = 256, PATIENCE_MS = 60000, TIME_LIMIT = 240 };

static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_eq *events;
static struct fid_cq *completions;
static struct fid_mr *registration;
static char buffers[2][ROOM];
static size_t size;

#define MUST(call) must((call), #call)
#define CHECK(condition) must((condition) ? 0 : -FI_EOTHER, #condition)

static void must(ssize_t result, const char *what) {
    if (result >= 0) return;
    printf("failed at size %zu: %s: %s\n", size, what, fi_strerror((int)-result));
    exit(1);
}

static const char *repeated(char letter) {
    static char text[ROOM];
    return memset(text, letter, sizeof text);
}

/* Waits for this event, with `size` times `letter` as its data unless that is 0. */
static struct fi_info *expect(uint32_t wanted, char letter) {
    static _Alignas(struct fi_eq_cm_entry) char space[sizeof(struct fi_eq_cm_entry) + ROOM];
    struct fi_eq_cm_entry *entry = (void *)space;
    uint32_t event;
    ssize_t length = fi_eq_sread(events, &event, entry, sizeof space, PATIENCE_MS, 0);
    MUST(length);
    CHECK(event == wanted);
    if (letter) {
        CHECK((size_t)length == sizeof *entry + size);
        CHECK(!memcmp(entry->data, repeated(letter), size));
    }
    return entry->info;
}

static void expect_reject(void) {
    struct fi_eq_cm_entry entry;
    struct fi_eq_err_entry error = {0};
    uint32_t event;
    CHECK(fi_eq_sread(events, &event, &entry, sizeof entry, PATIENCE_MS, 0) == -FI_EAVAIL);
    MUST(fi_eq_readerr(events, &error, 0));
    CHECK(error.err == FI_ECONNREFUSED && error.err_data_size == size);
    CHECK(!size || !memcmp(error.err_data, repeated('r'), size));
}

/* Waits for one completion, and returns its length if it is a receive. */
static size_t complete(void) {
    struct fi_cq_msg_entry done;
    MUST(fi_cq_sread(completions, &done, 1, NULL, PATIENCE_MS));
    return done.flags & FI_RECV ? done.len : 0;
}

static struct fid_ep *open_endpoint(struct fi_info *info) {
    struct fid_ep *endpoint;
    if (!domain) {
        MUST(fi_domain(fabric, info, &domain, NULL));
        MUST(fi_mr_reg(domain, buffers, sizeof buffers, FI_SEND | FI_RECV, 0, 0, 0, &registration,
                       NULL));
    }
    struct fi_cq_attr attributes = {.size = 16, .format = FI_CQ_FORMAT_MSG, .wait_obj = FI_WAIT_FD};
    info->tx_attr->size = info->rx_attr->size = 4;
    MUST(fi_cq_open(domain, &attributes, &completions, NULL));
    MUST(fi_endpoint(domain, info, &endpoint, NULL));
    MUST(fi_ep_bind(endpoint, &events->fid, 0));
    MUST(fi_ep_bind(endpoint, &completions->fid, FI_TRANSMIT | FI_RECV));
    MUST(fi_enable(endpoint));
    MUST(fi_recv(endpoint, buffers[0], ROOM, fi_mr_desc(registration), 0, NULL));
    return endpoint;
}

static void close_endpoint(struct fid_ep *endpoint) {
    MUST(fi_close(&endpoint->fid));
    MUST(fi_close(&completions->fid));
}

static size_t data_limit(struct fid *fid) {
    size_t limit, length = sizeof limit;
    MUST(fi_getopt(fid, FI_OPT_ENDPOINT, FI_OPT_CM_DATA_SIZE, &limit, &length));
    return limit;
}

static void serve(struct fi_info *info) {
    struct fid_pep *passive;
    struct sockaddr_in bound;
    size_t length = sizeof bound;
    MUST(fi_passive_ep(fabric, info, &passive, NULL));
    MUST(fi_pep_bind(passive, &events->fid, 0));
    MUST(fi_listen(passive));
    MUST(fi_getname(&passive->fid, &bound, &length));
    printf("listening %u\n", ntohs(bound.sin_port));
    for (size = 0; size <= data_limit(&passive->fid); size++) {
        struct fi_info *request = expect(FI_CONNREQ, 'c');
        MUST(fi_reject(passive, request->handle, repeated('r'), size));
        struct fid_ep *endpoint = open_endpoint(expect(FI_CONNREQ, 'c'));
        MUST(fi_accept(endpoint, repeated('a'), size));
        expect(FI_CONNECTED, 0);
        CHECK(complete() == size + 1);
        MUST(fi_send(endpoint, buffers[0], size + 1, fi_mr_desc(registration), 0, NULL));
        complete();
        expect(FI_SHUTDOWN, 0);
        close_endpoint(endpoint);
    }
}

static void dial(struct fi_info *info) {
    size_t limit = 0;
    for (size = 0; size <= limit; size++) {
        struct fid_ep *endpoint = open_endpoint(info);
        limit = data_limit(&endpoint->fid);
        MUST(fi_connect(endpoint, info->dest_addr, repeated('c'), size));
        expect_reject();
        close_endpoint(endpoint);

        endpoint = open_endpoint(info);
        MUST(fi_connect(endpoint, info->dest_addr, repeated('c'), size));
        expect(FI_CONNECTED, 'a');
        memset(buffers[0], 0, ROOM);
        memset(buffers[1], 'm', ROOM);
        MUST(fi_send(endpoint, buffers[1], size + 1, fi_mr_desc(registration), 0, NULL));
        CHECK(complete() + complete() == size + 1);
        CHECK(!memcmp(buffers[0], buffers[1], size + 1));
        MUST(fi_shutdown(endpoint, 0));
        expect(FI_SHUTDOWN, 0);
        close_endpoint(endpoint);
    }
}

int main(int argc, char **argv) {
    if (argc != 4 || (strcmp(argv[1], "server") && strcmp(argv[1], "client"))) {
        fputs("usage: fabric_peer server|client HOST PORT\n", stderr);
        return 2;
    }
    int server = !strcmp(argv[1], "server");
    alarm(TIME_LIMIT);
    setvbuf(stdout, NULL, _IOLBF, 0);

    struct fi_info *info, *hints = fi_allocinfo();
    hints->caps = FI_MSG;
    hints->addr_format = FI_SOCKADDR_IN;
    hints->ep_attr->type = FI_EP_MSG;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_VIRT_ADDR;
    hints->fabric_attr->prov_name = strdup("verbs");
    MUST(fi_getinfo(FI_VERSION(1, 9), argv[2], argv[3], server ? FI_SOURCE : 0, hints, &info));
    MUST(fi_fabric(info->fabric_attr, &fabric, NULL));
    MUST(fi_eq_open(fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_FD}, &events, NULL));
    (server ? serve : dial)(info);
    printf("done %u.%u %zu\n", FI_MAJOR(fi_version()), FI_MINOR(fi_version()), size - 1);
    return 0;
}
