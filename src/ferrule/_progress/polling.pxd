cimport cython

from ferrule._base.operation cimport Operation
from ferrule._base.threads cimport Gil
from ferrule._progress.channel cimport Channel
from ferrule._progress.policy cimport SpinPolicy
from ferrule._progress.watchers cimport Watcher
from ferrule._protocol.link cimport Ticket

cdef enum Outcome:
    FINISHED
    IDLE  # it is time to park
    OUT_OF_TIME
    NEEDS_PYTHON  # for a plan or for signals; the wait then goes on

cdef struct Blocked:  # a receive that a thread is in
    void* channel
    unsigned long long tag
    Blocked* outer

cdef struct Thread:
    SpinPolicy policy
    Watcher* watcher
    bint is_main
    Blocked* blocked

cdef struct Wait:
    void** operations  # any of which ends it; with none, any input does
    size_t count
    void** channels
    size_t channel_count
    Ticket* until  # if there is only one
    double deadline
    double spin
    bint is_task
    bint only_looks  # and so takes no channel over
    bint resumed  # for another time slice
    bint moved
    Thread* thread
    Gil gil


@cython.final
@cython.no_gc
cdef class Waiting:
    cdef Wait wait
    cdef object operations
    cdef void* only_operation
    cdef void* only_channel

    cdef int make_plans(self) except -1


cdef Thread* this_thread() noexcept nogil
cdef Waiting waiting_for(Operation operation, double limit)
cdef Waiting waiting_for_any(list operations, double limit)
cdef void attend(Channel channel, Thread* thread, bint is_task) noexcept nogil
cdef bint any_finished(Wait* wait) noexcept nogil
cdef Outcome poll(Wait* wait) noexcept nogil
cdef void regain_gil(Wait* wait) noexcept nogil
cdef void end_wait(Wait* wait) noexcept nogil
cdef bint await_input(Channel channel, double deadline, bint is_task) noexcept
