"""How the thread that finishes something wakes the threads and loops that wait for it.

A completion's mutex is taken before a waker's.
"""

from posix.unistd cimport write

from ferrule._base.descriptors cimport generation, own_descriptor
from ferrule._base.lists cimport append, init_list, pop, unlink
from ferrule._base.native cimport exchange, full_fence, load_acquire
from ferrule._base.threads cimport lock, unlock


cdef extern from "<sys/eventfd.h>" nogil:
    enum:
        EFD_CLOEXEC, EFD_NONBLOCK
    int eventfd(unsigned value, int flags)


cdef void open_waker(Waker* waker) noexcept nogil:
    """For one that is all zeros. If no descriptor can be had, its `fd` is -1."""
    init_list(&waker.ready)
    waker.event = own_descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK))


cdef void wake(Waker* waker) noexcept nogil:
    """Makes a system call only if it sleeps. One that is awake will not fall asleep."""
    cdef uint64_t one = 1
    if exchange(&waker.state, WOKEN) == ASLEEP and waker.event.generation == generation:
        write(waker.event.fd, &one, sizeof(one))


cdef void complete(Completion* completion) noexcept nogil:
    cdef Subscription* subscription
    exchange(&completion.finished, True)
    full_fence()  # pairs with the one in `subscribe`
    if not load_acquire(&completion.subscribed):
        return
    lock(&completion.mutex)
    while (subscription := <Subscription*>pop(&completion.subscriptions)) != NULL:
        notify(subscription)
    unlock(&completion.mutex)


cdef void notify(Subscription* subscription) noexcept nogil:
    cdef Waker* waker = subscription.waker
    if subscription.in_waker.item != NULL:
        lock(&waker.mutex)
        append(&waker.ready, &subscription.in_waker, subscription.in_waker.item)
        unlock(&waker.mutex)
    wake(waker)


cdef void subscribe(Subscription* subscription, Completion* completion, Waker* waker,
                    void* item) noexcept nogil:
    """Unless `item` is NULL, it joins the waker's `ready` when the completion finishes."""
    subscription.completion, subscription.waker = completion, waker
    subscription.in_completion.next = subscription.in_waker.next = NULL
    subscription.in_waker.item = item
    lock(&completion.mutex)
    if not completion.subscribed:
        init_list(&completion.subscriptions)
        exchange(&completion.subscribed, True)
    full_fence()
    if load_acquire(&completion.finished):
        notify(subscription)
    else:
        append(&completion.subscriptions, &subscription.in_completion, subscription)
    unlock(&completion.mutex)


cdef void unsubscribe(Subscription* subscription) noexcept nogil:
    lock(&subscription.completion.mutex)
    unlink(&subscription.in_completion)
    unlock(&subscription.completion.mutex)
    if subscription.in_waker.item != NULL:
        lock(&subscription.waker.mutex)
        unlink(&subscription.in_waker)
        unlock(&subscription.waker.mutex)
