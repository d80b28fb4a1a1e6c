cimport cython
from libc.stdint cimport uint64_t

from ferrule._protocol.access cimport Access
from ferrule._protocol.frames cimport Frame, Spool
from ferrule._protocol.inbox cimport Inbox
from ferrule._protocol.link cimport Link
from ferrule._protocol.outbox cimport Outbox
from ferrule._protocol.receiving cimport Landing, Message, Mode


@cython.final
@cython.no_gc
cdef class Reader:
    cdef Link link
    cdef Spool spool
    cdef Inbox inbox
    cdef Outbox outbox
    cdef Access access
    cdef Frame frame
    cdef Py_ssize_t frame_filled
    cdef Message small  # whose body is arriving
    cdef Landing transfer  # between its opening frame and its COMMIT
    cdef Py_ssize_t transfer_size
    cdef Py_ssize_t body_left
    cdef Py_ssize_t loan_size
    cdef Py_ssize_t loan_fetched
    cdef bint loan_likely  # as the transfer's next frame
    cdef uint64_t receipt_owed
    cdef bint dry  # `take_at_once` found the link empty
    cdef bint peer_closed
    cdef bint peer_saw_close

    cdef bint between_frames(self) noexcept
    cdef object take_at_once(self, uint64_t tag, Mode mode, Py_buffer* view)
    cdef int read_receipts(self) except -1
    cdef int send_receipt(self) except -1
    cdef Py_ssize_t step(self) except -1
    cdef Py_ssize_t read_frame(self) except -1
    cdef Py_ssize_t read_body(self) except -1
    cdef Py_ssize_t read_loan(self) except -1
    cdef int prepare_for_loan(self) except -1
    cdef int on_frame(self) except -1
    cdef int on_transfer_frame(self, int kind, uint64_t word) except -1
    cdef int end_transfer(self) except -1
