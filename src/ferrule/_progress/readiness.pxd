from ferrule._base.lists cimport Node
from ferrule._progress.watchers cimport Watcher


cdef struct Interest:  # of a selector in a connection or a listener
    Watcher* watcher
    void* item  # what joins the waker's `ready`; NULL once it is unregistered
    Node in_ready  # it and `item` are under the waker's mutex
    Node in_channel
    bint ready  # as its channel last said, under that one's lock


cdef void set_ready(Interest* interest, bint ready) noexcept nogil
cdef bint has_news(Watcher* watcher, bint counts_ready) noexcept nogil
cdef void rest(Watcher* watcher, bint counts_ready) noexcept nogil
cdef void clear_descriptor(Watcher* watcher) noexcept nogil
