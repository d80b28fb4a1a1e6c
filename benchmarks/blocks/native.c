/* The ceilings, and the filling and checking of pools. Every argument is 64 bits wide. */
#define _GNU_SOURCE
#include <stdint.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/uio.h>

typedef int64_t i64;
enum { PIECES = 1024, MAX_BLOCKS = 1 << 16, BYTES_PER_CALL = 1 << 20 };
struct request { i64 count, size, writing; };

int fill(i64 *pool, i64 words, i64 salt) {
    for (i64 i = 0; i < words; i++) pool[i] = salt + i;
    return 0;
}

/* origin[slot] is the source word that the slot starts with, or -1 if it must be untouched. */
int count_wrong(i64 *pool, i64 slots, i64 words, i64 *origin, i64 salt) {
    int wrong = 0;
    for (i64 slot = 0; slot < slots; slot++, pool += words) {
        i64 differs = 0, first = salt + origin[slot];
        if (origin[slot] < 0) for (i64 i = 0; i < words; i++) differs |= pool[i];
        else for (i64 i = 0; i < words; i++) differs |= pool[i] ^ (first + i);
        wrong += differs != 0;
    }
    return wrong;
}

int copy(char *to, i64 *at, char *from, i64 *offsets, i64 count, i64 size) {
    for (i64 i = 0; i < count; i++) memcpy(to + at[i], from + offsets[i], size);
    return 0;
}

static i64 gather(struct iovec *pieces, char *base, i64 *offsets, i64 left, i64 size, i64 most) {
    i64 n = left < most ? left : most;
    for (i64 i = 0; i < n; i++) pieces[i] = (struct iovec){base + offsets[i], size};
    return n;
}

int copy_across(i64 pid, char *near, i64 *at, char *far, i64 *offsets, i64 count, i64 size,
                i64 writing) {
    struct iovec ours[PIECES], theirs[PIECES];
    for (i64 i = 0, n; i < count; i += n) {
        n = gather(ours, near, at + i, count - i, size, PIECES);
        gather(theirs, far, offsets + i, n, size, PIECES);
        if ((writing ? process_vm_writev : process_vm_readv)(pid, ours, n, theirs, n, 0) != n * size)
            return -1;
    }
    return 0;
}

static int stream(int fd, char *base, i64 *offsets, i64 count, i64 size, int sending) {
    struct iovec pieces[PIECES];
    i64 most = size < BYTES_PER_CALL ? BYTES_PER_CALL / size : 1;
    for (i64 i = 0, n; i < count; i += n) {
        n = gather(pieces, base, offsets + i, count - i, size, most < PIECES ? most : PIECES);
        struct msghdr message = {.msg_iov = pieces, .msg_iovlen = n};
        i64 moved = sending ? sendmsg(fd, &message, MSG_NOSIGNAL)
                            : recvmsg(fd, &message, MSG_WAITALL);
        if (moved != n * size) return -1;
    }
    return 0;
}

int ask(i64 fd, char *near, i64 *at, i64 *offsets, i64 count, i64 size, i64 writing) {
    struct request request = {count, size, writing};
    char landed;
    if (send(fd, &request, sizeof request, MSG_NOSIGNAL | MSG_MORE) != sizeof request) return -1;
    if (send(fd, offsets, 8 * count, MSG_NOSIGNAL) != 8 * count) return -1;
    if (stream(fd, near, at, count, size, writing)) return -1;
    return writing && recv(fd, &landed, 1, 0) != 1 ? -1 : 0;
}

int serve(i64 fd, char *pool) {
    static i64 offsets[MAX_BLOCKS];
    struct request request;
    while (recv(fd, &request, sizeof request, MSG_WAITALL) == sizeof request) {
        if (request.count > MAX_BLOCKS) return -1;
        if (recv(fd, offsets, 8 * request.count, MSG_WAITALL) != 8 * request.count) return -1;
        if (stream(fd, pool, offsets, request.count, request.size, !request.writing)) return -1;
        if (request.writing && send(fd, "", 1, MSG_NOSIGNAL) != 1) return -1;
    }
    return 0;
}
