# Version 1 of the frames, as docs/wire-protocol.md describes them, and the queue they leave from.

cimport cython
from libc.stdint cimport uint32_t, uint64_t

cdef enum:
    MESSAGE = 1
    OFFER = 2
    WANT = 3
    START = 4
    DATA = 5
    LOAN = 6
    RETURN = 7
    COMMIT = 8
    WITHDRAW = 9
    CREDIT = 10
    STARVED = 11
    FLUSH = 12
    FLUSHED = 13
    CLOSE = 14
    GET = 15
    PUT = 16
    REPLY = 17
    OUTCOME = 18
    EXPOSE = 19
    REVOKE = 20
    REVOKED = 21
    RECEIPT = 22

cdef enum:
    HEADER_SIZE = 16
    MAX_ARGUMENTS = 5
    MAX_SMALL = 65536  # the longest body of a MESSAGE
    MAX_OFFERS = 1024
    MAX_PARTS = 1 << 20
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


cdef inline uint32_t code_of(int kind, Py_ssize_t parts) noexcept:
    return kind | (parts + 1) << 8


cdef inline bint is_reserved(uint64_t tag) noexcept:
    """Such tags are for ferrule's own layers: applications neither see nor count them."""
    return tag >> 63


cdef inline uint64_t receipt_mark() noexcept:
    """In a WANT, which peers that send no receipts ignore, since no offer has such a serial."""
    return <uint64_t>1 << 63


cdef inline Py_ssize_t table_size(Py_ssize_t parts) noexcept:
    return 8 * parts if parts > 0 else 0


cdef inline uint64_t cost_of(uint64_t size, Py_ssize_t parts) noexcept:
    return size + MESSAGE_OVERHEAD + (PART_OVERHEAD * parts if parts > 0 else 0)


@cython.final
@cython.no_gc
cdef class Spool:
    cdef char* memory
    cdef Py_ssize_t capacity
    cdef Py_ssize_t start
    cdef Py_ssize_t size

    cdef int append(self, const void* data, Py_ssize_t count) except -1
    cdef int header(self, uint32_t code, uint32_t length, uint64_t word) except -1
    cdef int frame(self, uint32_t code, uint64_t word, uint64_t* arguments, int count) except -1
    cdef void drop(self, Py_ssize_t count) noexcept
