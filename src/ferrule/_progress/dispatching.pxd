from ferrule._base.epoll cimport epoll_event
from ferrule._progress.watchers cimport Watcher


cdef int serve_all(Watcher* watcher, epoll_event* events, int count) except -1
