# The shared memory of one connection: a Side for each end. It is wire format.
# The peer can change any of it at any time, so each value is read once and then checked.

from libc.stdint cimport uint64_t
from posix.uio cimport iovec

from ferrule._base.native cimport exchange, full_fence, load_acquire
from ferrule._base.segments cimport MAX_PIECES
from ferrule._base.system cimport MSG_DONTWAIT, MSG_NOSIGNAL, send

cdef enum:
    SLOTS = 256
    INLINE = 120
    BULK = 256 << 10
    JOBS = 4
    GRANTS = 4096
    # What a side that is about to sleep wants to be woken for.
    FOR_INPUT = 1
    FOR_ROOM = 2

cdef struct Slot:
    uint64_t stamp  # below, its number plus one; above, a size: over INLINE, the bytes are in bulk
    char data[INLINE]

cdef struct Job:  # a piece of a copy, for whichever side takes it first
    uint64_t state
    uint64_t key, address  # in the memory of the side that is asked
    uint64_t own_key, own_address  # in that of the side that asks
    uint64_t size
    uint64_t writing  # to the side that is asked
    uint64_t unused

cdef struct Copying:  # a cross-process copy that this side is making
    uint64_t key  # 0 if there is none
    uint64_t thread
    iovec remote[MAX_PIECES]

# Each group has 128 bytes to itself, since processors fetch cache lines in pairs.
cdef struct Side:
    uint64_t asleep
    char gap_1[120]
    uint64_t slots_read  # of the other side's rings
    uint64_t bulk_read
    char gap_2[112]
    Job jobs[JOBS]
    uint64_t nonce[2]  # which this process also has at `nonce_address`
    uint64_t nonce_address
    char gap_3[3560]
    Slot slots[SLOTS]
    char bulk[BULK]
    uint64_t grants[GRANTS]  # the keys that are good for this side's memory
    Copying copying
    char gap_4[4080]


cdef inline void wake(Side* peer, int fd, uint64_t reason) noexcept nogil:
    """The fence pairs with the sleeper's: it sees our work, or we see that it sleeps."""
    full_fence()
    if load_acquire(&peer.asleep) & reason and exchange(&peer.asleep, 0):
        send(fd, "!", 1, MSG_DONTWAIT | MSG_NOSIGNAL)
