from libc.stdint cimport uint64_t

from ferrule._base.operation cimport Operation
from ferrule._protocol.receiving cimport Mode, Receive
from ferrule._protocol.sending cimport Send
from ferrule._protocol.session cimport Session


cdef class Verbs(Session):
    cdef Operation send_buffer(self, data, uint64_t tag, bint waited_for)
    cdef Operation start_send(self, Send send, uint64_t tag)
    cdef int check_size(self, Py_ssize_t size) except -1
    cdef object take(self, uint64_t tag, Mode mode, Py_buffer* view, double limit)
    cdef bint only_lacks_input(self) noexcept
    cdef object take_from_link(self, uint64_t tag, Mode mode, Py_buffer* view, double limit)
    cdef int await_input(self, double limit) except -1
    cdef Receive post(self, uint64_t tag, Mode mode, buffer, bint holds)
    cdef int unpost(self, Receive receive) except -1
