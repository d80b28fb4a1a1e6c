# A *staged* transfer runs round a ring of host memory, which Python fills from a device or drains
# to one. Its `Segments` hold only addresses in that ring.

from libc.stdint cimport UINT64_MAX, uint64_t


cdef extern from "<semaphore.h>" nogil:
    ctypedef struct sem_t:
        pass
    int sem_init(sem_t* semaphore, int shared, unsigned value)
    int sem_post(sem_t* semaphore)
    int sem_wait(sem_t* semaphore)

cdef struct Stage:  # under the channel's lock; offsets count from the start of the transfer
    uint64_t capacity  # of the ring
    uint64_t ready  # the engine may go this far
    uint64_t reached  # the engine has finished with what comes before
    uint64_t drained  # Python has copied this much to the device
    uint64_t wanted  # Python sleeps until `reached` is this
    sem_t* wakeup
    # For a receive, which may see several messages if some are withdrawn.
    uint64_t message_size
    bint draining  # Python is reading the ring
    bint restarted  # since it began to
    char* saved  # room for the message, with the drained bytes read back


cdef inline void wake_stage(Stage* stage) noexcept nogil:
    if stage.wakeup != NULL:
        sem_post(stage.wakeup)


cdef inline void note_reached(Stage* stage, uint64_t offset) noexcept nogil:
    stage.reached = offset
    if offset >= stage.wanted:
        stage.wanted = UINT64_MAX
        wake_stage(stage)


cdef inline void restart_stage(Stage* stage) noexcept nogil:
    """For another message, which must not overwrite what Python is reading."""
    stage.reached = stage.drained = stage.wanted = 0
    stage.ready, stage.restarted = 0 if stage.draining else stage.capacity, True
