# Version 2 of the frames, as docs/wire-protocol.md describes them.

from libc.stdint cimport uint32_t, uint64_t

cdef enum:
    EAGER = 1  # a whole small message
    ANNOUNCE = 2  # request to send; if it is paid for with credit, its data follows at once
    REQUEST = 3  # clear to send
    DATA = 4
    READ = 5  # the sender offers its addresses, for a zero-copy read
    READ_DONE = 6
    END = 7  # commits or withdraws a transfer
    CREDIT = 8  # to the sender
    RELEASE = 9  # of unused credit, to the receiver
    HELD = 10  # a send of this tag has no room to be announced
    NONE_HELD = 11
    SEEK = 12  # announce it all the same
    MISS = 13  # there is no such send
    FLUSH = 14
    FLUSHED = 15
    CLOSE = 16
    ABORT = 17
    PING = 18
    GET = 19
    PUT = 20
    OUTCOME = 21  # ends a get or a put
    EXPOSE = 22  # a region may be reached directly
    REVOKE = 23

cdef enum:
    # The last byte of an EAGER or an END.
    VOID = 0
    COMMIT = 1

cdef enum:
    # What an ANNOUNCE is.
    UNPAID = 0
    PAID = 1
    SOUGHT = 2  # unpaid, and the answer to a SEEK

cdef enum:
    # What an OUTCOME says.
    GRANTED = 0
    UNKNOWN_KEY = 1
    READ_ONLY = 2
    OUT_OF_BOUNDS = 3
    CLOSING = 4
    CALLED_OFF = 5
    TOO_SCATTERED = 6

cdef enum:
    HEADER_SIZE = 16
    MAX_ARGUMENTS = 4
    MAX_EAGER = 65536  # its table of parts and its payload
    MAX_PARTS = 1 << 20
    MAX_UNPAID = 1024  # announcements that wait for the receiver
    MAX_RANGES = 65536  # in a READ or an EXPOSE
    MIN_MEAN_RANGE = 1024  # in a READ, so that its list is small beside its message
    MAX_REASON = 1024
    MAX_ASKED = 256  # gets and puts that have no OUTCOME yet
    MAX_BLOCKS = 1 << 20  # in all of those together
    # What a queued message costs its receiver beyond the payload, and so its sender in credit.
    MESSAGE_OVERHEAD = 384
    PART_OVERHEAD = 96

cdef struct Header:
    uint32_t code  # the kind, and above it the number of parts plus one (0: not in parts)
    uint32_t length
    uint64_t word

cdef struct Frame:
    Header header
    uint64_t arguments[MAX_ARGUMENTS]

cdef struct Range:
    uint64_t start
    uint64_t size

cdef struct Key:  # of a region
    uint64_t low
    uint64_t high


cdef inline uint32_t code_of(int kind, int parts) noexcept nogil:
    return kind | (parts + 1) << 8


cdef inline uint64_t reply_to(uint64_t serial) noexcept nogil:
    """The serial of the DATA that answers a GET."""
    return serial | 1ULL << 63


cdef inline bint is_reserved(uint64_t tag) noexcept nogil:
    """Such tags are for ferrule's own layers: applications neither see nor count them."""
    return tag >> 63


cdef inline uint64_t table_size(int parts) noexcept nogil:
    return 8 * parts if parts > 0 else 0


cdef inline uint64_t cost_of(uint64_t size, int parts) noexcept nogil:
    return size + MESSAGE_OVERHEAD + (PART_OVERHEAD * parts if parts > 0 else 0)


cdef inline bint fits(Range block, uint64_t size) noexcept nogil:
    return block.start <= size and block.size <= size - block.start
