cimport cython
from libc.stdint cimport uint64_t

from ferrule._base.buffers cimport Buffers
from ferrule._progress.channel cimport Channel, ChannelOperation
from ferrule._progress.staging cimport Stager
from ferrule._protocol.message cimport Receive

cpdef enum Form:  # of a receive's result, and what its `argument` is
    WHOLE
    INTO  # a buffer
    PARTS  # None, or a function that decodes them
    PARTS_INTO  # buffers
    PLANNED  # a plan, as in _api/arrays.py
    FOUND  # by a probe
    DISCARDED


@cython.final
@cython.no_gc
cdef class Receiving(ChannelOperation):
    cdef Receive receive
    cdef Form form
    cdef object argument
    cdef Buffers given  # by the caller
    cdef Buffers target  # of a plan
    cdef object outcome  # of a plan: the result, or for PLANNED a function that gives it
    cdef object failure  # of a plan
    cdef bint settled  # it has its value or its error, and no message
    cdef uint64_t busy  # the thread that is settling it
    cdef Stager stager  # if its target is on a device
    cdef list places  # where each given buffer starts and the last ends, for PARTS_INTO
    cdef object ring  # pinned beforehand, since the service thread may make the plan
    cdef bint stopping

    cdef Buffers plan(self, uint64_t size, list sizes, bytes head)
    cdef int stage(self, Buffers target, Buffers memory, blocks) except -1
    cdef bint withdraw(self) except -1
    cdef int settle(self) except -1
    cdef object contents(self)
    cdef int conclude(self, bint keeps) except -1


cdef Receiving post(Channel channel, uint64_t tag, Form form, argument, bint holds)
cdef int make_plans(Channel channel) except -1
