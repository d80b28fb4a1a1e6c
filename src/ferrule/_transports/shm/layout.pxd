# The shared memory of one connection: a Side for each end. It is wire format.
# The peer can change any of it at any time, so each value is read once and then checked.

from libc.stdint cimport uint64_t
from posix.uio cimport iovec

from ferrule._base.native cimport exchange, full_fence, load_acquire
from ferrule._base.system cimport MSG_DONTWAIT, MSG_NOSIGNAL, send

cdef enum:
    SLOTS = 256
    INLINE = 120
    BULK = 256 << 10
    # What a side that is about to sleep wants to be woken for.
    FOR_INPUT = 1
    FOR_ROOM = 2

cdef struct Slot:
    uint64_t stamp  # below, its number plus one; above, a size: over INLINE, the bytes are in bulk
    char data[INLINE]

cdef struct Job:
    uint64_t state
    uint64_t source
    uint64_t thread
    iovec target

# Each group has 128 bytes to itself, since processors fetch cache lines in pairs.
cdef struct Side:
    uint64_t asleep
    char gap_1[120]
    uint64_t slots_read  # of the other side's rings
    uint64_t bulk_read
    char gap_2[112]
    Job job  # the part of a fetch that this side asks the other to copy
    char gap_3[3800]
    Slot slots[SLOTS]
    char bulk[BULK]


cdef inline bint wake(Side* peer, int fd, uint64_t reason) noexcept nogil:
    """Returns whether it slept. The fence pairs with the sleeper's: it sees our work, or we see
    that it sleeps.
    """
    full_fence()
    if load_acquire(&peer.asleep) & reason and exchange(&peer.asleep, 0):
        send(fd, "!", 1, MSG_DONTWAIT | MSG_NOSIGNAL)
        return True
    return False
