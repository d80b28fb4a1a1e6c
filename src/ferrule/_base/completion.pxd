from libc.stdint cimport uint64_t

from ferrule._base.descriptors cimport Descriptor
from ferrule._base.lists cimport List, Node
from ferrule._base.threads cimport Mutex

cdef enum:
    # A waker's states.
    AWAKE = 0
    ASLEEP = 1
    WOKEN = 2

cdef struct Waker:  # of a thread or an event loop
    Descriptor event
    uint64_t state
    Mutex mutex
    List ready  # the subscriptions whose completions have finished

cdef struct Completion:  # all zeros is one that has not finished
    uint64_t finished
    uint64_t subscribed
    Mutex mutex
    List subscriptions

cdef struct Subscription:
    Completion* completion
    Waker* waker
    Node in_completion
    Node in_waker


cdef void open_waker(Waker* waker) noexcept nogil
cdef void wake(Waker* waker) noexcept nogil
cdef void complete(Completion* completion) noexcept nogil
cdef void subscribe(Subscription* subscription, Completion* completion, Waker* waker,
                    void* item) noexcept nogil
cdef void unsubscribe(Subscription* subscription) noexcept nogil
