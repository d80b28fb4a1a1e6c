cimport cython
from libc.stdint cimport uint64_t

from ferrule._base.lists cimport List
from ferrule._protocol.link cimport Link
from ferrule._protocol.message cimport Message


@cython.final
@cython.no_gc
cdef class Budget:
    cdef Link link
    cdef uint64_t limit
    cdef uint64_t charged  # for queued messages
    cdef uint64_t spare  # freed, and not yet returned; the sender has the rest
    cdef List payable  # announced messages that wait for it, oldest first
    cdef size_t unpaid  # announcements that count against their limit

    cdef bint charge(self, uint64_t cost) noexcept nogil
    cdef void refund(self, uint64_t cost) noexcept nogil
    cdef void pass_through(self, uint64_t cost) noexcept nogil
    cdef bint add_unpaid(self, Message* message, bint counted) noexcept nogil
    cdef void request(self, Message* message, uint64_t limit) noexcept nogil
    cdef void forget(self, Message* message) noexcept nogil
    cdef void pay(self) noexcept nogil
    cdef void return_credit(self) noexcept nogil

    cdef inline void return_credit_if_due(self) noexcept nogil:
        if self.spare > self.limit // 4:
            self.return_credit()
