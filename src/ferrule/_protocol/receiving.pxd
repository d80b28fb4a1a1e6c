cimport cython
from libc.stdint cimport uint64_t

from ferrule._base.operation cimport Operation

cdef enum Mode:
    WHOLE
    INTO
    PARTS
    PROBE


@cython.no_gc
cdef class Receive(Operation):
    cdef uint64_t tag
    cdef bint any_tag
    cdef Mode mode
    cdef Py_buffer view
    # When it finishes, its message stays first in the queue until `result` takes it.
    cdef bint holds
    cdef bint found_link_dry  # as it was made
    cdef bint posted
    cdef object decode
    cdef Receive next

    cdef void let_go(self) noexcept


@cython.no_gc
cdef class Landing:
    cdef uint64_t serial  # the sender's number for it
    cdef Py_ssize_t remaining
    cdef bint discards

    cdef Py_ssize_t window(self, char** into) except -1
    cdef int advance(self, Py_ssize_t count) except -1
    cdef int commit(self) except -1
    cdef int withdraw(self) except -1


@cython.final
@cython.no_gc
cdef class Message(Landing):
    cdef uint64_t tag
    cdef Py_ssize_t size
    cdef Py_ssize_t parts  # -1 if it is not in parts
    cdef uint64_t paid
    cdef bint started
    cdef bint wanted
    cdef bint whole
    cdef Receive receiver
    cdef Message next  # with the same tag
    # Borrowed, since each is owned by the list of its tag.
    cdef void* previous  # with the same tag
    cdef void* earlier  # among all tags
    cdef void* later

    cdef bytearray table
    cdef object store  # a bytearray, a list of them, or None: not placed, or in a user's buffer
    cdef bint in_user_buffer
    cdef Py_ssize_t part_left  # room in the last of that list

    cdef Py_ssize_t filled(self) noexcept
    cdef str table_flaw(self)
    cdef int place(self) except -1
    cdef int add_part(self) except -1
    cdef void wipe(self) noexcept
    cdef int copy_to(self, char* into) except -1
    cdef int bind(self, Receive receiver) except -1
    cdef int unbind(self) except -1
    cdef object contents(self, Mode mode, Py_buffer* view)
