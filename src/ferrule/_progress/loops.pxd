cimport cython

from ferrule._base.completion cimport Subscription
from ferrule._progress.channel cimport Channel
from ferrule._progress.polling cimport Waiting
from ferrule._progress.watchers cimport Watcher


@cython.final
cdef class LoopWatcher:
    cdef Watcher* watcher
    cdef set parked  # asyncio itself holds a sleeping task only weakly
    cdef void* latest  # of them to park, while it is parked
    cdef bint backed_up  # the background thread knows of it


@cython.final
cdef class ParkedTask:
    cdef Waiting waiting
    cdef LoopWatcher loop
    cdef Subscription* subscriptions
    cdef object future, timer

    cdef int begin(self, Waiting waiting, double limit) except -1
    cdef int end(self) except -1


cdef object running_loop()
