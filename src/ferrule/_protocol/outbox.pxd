cimport cython
from libc.stdint cimport uint64_t

from ferrule._protocol.frames cimport Spool
from ferrule._protocol.link cimport Link
from ferrule._base.operation cimport Operation
from ferrule._protocol.sending cimport Send


@cython.no_gc
cdef class Flush(Operation):
    cdef uint64_t serial  # of the last send before it
    cdef uint64_t number  # 0 until the peer has been asked


@cython.final
@cython.no_gc
cdef class Outbox:
    cdef Link link
    cdef Spool spool
    cdef uint64_t window
    cdef uint64_t credit
    cdef uint64_t last_serial
    cdef uint64_t last_flush
    cdef uint64_t last_receipt  # that was asked for
    cdef Send first
    cdef Send last
    cdef list offers
    cdef list accesses  # puts and the replies to gets, which need no offer and no credit
    cdef list settling
    cdef list flushes
    cdef bint choose_again
    cdef bint starved
    cdef Send moving
    cdef Py_ssize_t chunk_left  # of the DATA frame being written
    cdef Py_ssize_t not_lent  # its size, if the link chose to stream it
    cdef Py_ssize_t before_chunk  # the spool's bytes that precede it
    cdef Py_ssize_t loan_size
    cdef bint returned  # the loan has ended, but the link still holds its memory
    cdef int refusals
    cdef uint64_t messages
    cdef uint64_t bytes

    cdef Py_ssize_t write_at_once(self, uint64_t tag, Py_buffer* view) except -2
    cdef int settle(self, Send send) except -1
    cdef int add(self, Send send) except -1
    cdef int add_flush(self, Flush flush) except -1
    cdef bint withdraw(self, Send send) except -1
    cdef int stop_sending(self, error) except -1
    cdef int abandon(self, error, bint delivered) except -1
    cdef bint writing(self) noexcept
    cdef bint all_sent(self) noexcept
    cdef uint64_t oldest_serial(self) noexcept
    cdef bint pump(self) except -1
    cdef int on_credit(self, uint64_t amount) except -1
    cdef int on_want(self, uint64_t serial) except -1
    cdef int on_return(self, uint64_t fetched) except -1
    cdef int on_flushed(self, uint64_t number) except -1
    cdef int on_receipt(self, uint64_t count) except -1
    cdef bint awaits_receipt(self) noexcept

    cdef void count(self, uint64_t tag, Py_ssize_t size) noexcept
    cdef int compose(self) except -1
    cdef int ask_for_flushes(self) except -1
    cdef int ask_for_receipt(self) except -1
    cdef bint announce(self, Send send) except -1
    cdef int choose(self) except -1
    cdef int begin(self, Send send) except -1
    cdef bint start_goes_ahead(self) noexcept
    cdef int next_piece(self) except -1
    cdef int commit(self, Py_ssize_t written) except -1
    cdef Py_ssize_t write(self) except -1
    cdef int unqueue(self, Send send) except -1
