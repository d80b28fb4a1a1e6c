"""A selector: a list of the items that are ready, which whoever changes an item keeps true.

Like an event loop, it drives its busy connections from an epoll set. Any other owner may take one
from it, and the list stays true all the same.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals, PyErr_SetFromErrno
from libc.math cimport ceil
from libc.stdint cimport uint64_t
from posix.unistd cimport getpid

from ferrule._base.completion cimport (
    ASLEEP, AWAKE, Subscription, subscribe, unsubscribe, wake,
)
from ferrule._base.descriptors cimport generation
from ferrule._base.epoll cimport BATCH, epoll_event, epoll_wait
from ferrule._base.lists cimport Node, append, first, following, unlink
from ferrule._base.native cimport add_atomically, exchange, load_acquire, monotonic
from ferrule._base.operation cimport Operation
from ferrule._base.system cimport thread_id
from ferrule._base.threads cimport Gil, lock, take_gil, unlock
from ferrule._progress.channel cimport Channel, ChannelOperation, channels
from ferrule._progress.dispatching cimport serve_all
from ferrule._progress.ownership cimport TASK_PARKS, TO_BACKGROUND
from ferrule._progress.readiness cimport Interest, clear_descriptor, has_news, rest, set_ready
from ferrule._progress.watchers cimport Watcher, add_loop, new_watcher, release

from ferrule._base.errors import Closed, inherited_error

# A signal that comes just before the sleep, or to another thread, does not interrupt it.
cdef double MAIN_THREAD_NAP = 0.05
cdef double NAP = 3600


@cython.final
cdef class EpollSet:
    """Its descriptor stays open for as long as anybody holds this."""

    cdef Watcher* watcher
    cdef uint64_t backed_up  # the background thread knows of it
    cdef uint64_t selecting  # threads

    def __cinit__(self):
        self.watcher = new_watcher(True)
        if self.watcher == NULL:
            PyErr_SetFromErrno(OSError)
        self.watcher.waker.state = ASLEEP

    def __dealloc__(self):
        release(self.watcher)

    def fileno(self):
        if not exchange(&self.watcher.is_polled, True):
            clear_descriptor(self.watcher)
            rest(self.watcher, True)
        return self.watcher.epoll.fd

    cdef bint is_inherited(self) noexcept:
        return self.watcher.epoll.generation != generation

    cdef void take_over(self, Channel channel) noexcept:
        """Unless somebody sleeps on it. This saves a wake-up for each of its messages."""
        cdef Gil gil = Gil(NULL, False)
        cdef Watcher* watcher = self.watcher
        if not exchange(&self.backed_up, True):
            add_loop(watcher)
        channel.enter(&gil)
        if not channel.sleepers and not channel.session.is_serving():
            channel.move(TASK_PARKS, watcher)
        channel.leave()
        take_gil(&gil)

    cdef void hand_back(self, Channel channel) noexcept:
        cdef Gil gil = Gil(NULL, False)
        cdef Watcher* watcher = self.watcher
        channel.enter(&gil)
        if channel.watcher == watcher:
            channel.move(TO_BACKGROUND, NULL)
        if channel.poller == watcher:
            channel.unwatch()
        channel.leave()
        take_gil(&gil)

    cdef int take_turn(self, double seconds) except -1:
        """Sleeps for up to so long unless there is news, and then serves what has work."""
        cdef Watcher* watcher = self.watcher
        cdef epoll_event events[BATCH]
        cdef int count, milliseconds = 0
        if seconds > 0:
            exchange(&watcher.waker.state, ASLEEP)
            if not has_news(watcher, True):
                milliseconds = <int>ceil(1000 * min(seconds, longest_nap()))
        if milliseconds:
            with nogil:
                count = epoll_wait(watcher.epoll.fd, events, BATCH, milliseconds)
        else:
            count = epoll_wait(watcher.epoll.fd, events, BATCH, 0)
        exchange(&watcher.waker.state, AWAKE)
        add_atomically(&watcher.turns, 1)
        return serve_all(watcher, events, count)

    cdef list ready_entries(self):
        """Growing a list runs no Python code, so it may be done under the mutex."""
        cdef list entries = []
        cdef Node* node = &self.watcher.waker.ready
        lock(&self.watcher.waker.mutex)
        try:
            while following(node) != NULL:
                node = node.next
                entries.append(<object>node.item)
        finally:
            unlock(&self.watcher.waker.mutex)
        return entries


cdef extern from * nogil:
    """
    static __thread unsigned nap_generation;
    static __thread double nap;
    """
    unsigned nap_generation
    double nap


cdef double longest_nap() noexcept:
    global nap, nap_generation
    if nap_generation != generation:
        nap, nap_generation = MAIN_THREAD_NAP if thread_id() == getpid() else NAP, generation
    return nap


@cython.final
@cython.no_gc_clear
cdef class Entry:
    """One registered item. Its source is a channel, an operation or a listener."""

    cdef readonly object item  # None once it is unregistered
    cdef EpollSet epoll
    cdef Channel channel  # of a connection, or of an operation that has one
    cdef Operation operation
    cdef object listener
    cdef Interest interest
    cdef Subscription subscription
    cdef uint64_t attached

    def __dealloc__(self):
        self.detach()

    cdef int attach(self, source) except -1:
        self.interest.watcher, self.interest.item = self.epoll.watcher, <void*>self
        if isinstance(source, Channel):
            self.channel = source
        elif isinstance(source, ChannelOperation):
            self.channel = (<ChannelOperation>source).channel
        if self.channel is not None:
            self.channel.check_not_forked()
        self.attached = True
        if isinstance(source, Operation):
            self.operation = source
            subscribe(
                &self.subscription, &self.operation.completion, &self.epoll.watcher.waker,
                <void*>self,
            )
        elif self.channel is not None:
            link(self.channel, &self.interest, True)
        else:
            self.listener = source
            source.observe(self)
        if self.channel is not None:
            add_atomically(&self.epoll.watcher.turns, 1)  # or it might still count as held up
            self.epoll.take_over(self.channel)
        return 0

    cdef void detach(self) noexcept:
        cdef Watcher* watcher = self.interest.watcher
        if not exchange(&self.attached, False) or self.epoll.is_inherited():
            return
        if self.operation is not None:
            unsubscribe(&self.subscription)
        elif self.channel is not None:
            link(self.channel, &self.interest, False)
        lock(&watcher.waker.mutex)
        self.interest.item = NULL
        unlink(&self.interest.in_ready)
        unlock(&watcher.waker.mutex)
        clear_descriptor(watcher)

    cdef int remove(self) except -1:
        self.detach()
        with cython.critical_section(self):
            item, self.item = self.item, None
        del item
        if self.listener is not None:
            self.listener.observers.discard(self)
        return 0

    def __call__(self, bint ready):
        """For a listener, to say whether it is ready."""
        if not self.epoll.is_inherited():
            set_ready(&self.interest, ready)


cdef void link(Channel channel, Interest* interest, bint adds) noexcept:
    cdef Gil gil = Gil(NULL, False)
    channel.enter(&gil)
    if adds:
        append(&channel.interests, &interest.in_channel, interest)
    else:
        unlink(&interest.in_channel)
    channel.session.answers_late = first(&channel.interests) != NULL
    channel.leave()
    take_gil(&gil)


@cython.final
cdef class Selection:
    cdef EpollSet epoll  # None once it is closed
    cdef dict entries  # by item
    cdef list returned  # entries, whose channels the application may have taken over since

    def __cinit__(self):
        self.epoll, self.entries, self.returned = EpollSet(), {}, []

    def __len__(self):
        return len(self.entries)

    cpdef EpollSet epoll_set(self):
        cdef EpollSet epoll
        with cython.critical_section(self):
            epoll = self.epoll
        if epoll is None:
            raise Closed("the selector is closed")
        if epoll.is_inherited():
            raise inherited_error()
        return epoll

    def add(self, item, source):
        cdef Entry entry = Entry.__new__(Entry)
        entry.item, entry.epoll = item, self.epoll_set()
        if item in self.entries:
            raise ValueError(f"{item!r} is registered already")
        try:
            entry.attach(source)
            if self.entries.setdefault(item, entry) is not entry:
                raise ValueError(f"{item!r} is registered already")
            self.epoll_set()  # another thread may have closed it
        except BaseException:
            entry.remove()
            raise

    def remove(self, item):
        cdef Entry entry = self.entries.pop(item, None)
        if entry is None and self.epoll is not None:
            raise ValueError(f"{item!r} is not registered")
        if entry is None:
            return
        entry.remove()
        # An operation's channel stays, since another of its operations is likely to follow.
        if entry.operation is None and entry.channel is not None and not entry.epoll.is_inherited():
            entry.epoll.hand_back(entry.channel)

    def select(self, double limit):
        cdef EpollSet epoll = self.epoll_set()
        cdef double deadline = monotonic() + limit
        cdef list entries, returned = []
        cdef Entry entry
        with cython.critical_section(self):
            returned, self.returned = self.returned, returned
        add_atomically(&epoll.selecting, 1)
        try:
            for entry in returned:
                if load_acquire(&entry.attached):
                    epoll.take_over(entry.channel)
            while True:
                epoll.take_turn(limit)
                entries, limit = epoll.ready_entries(), deadline - monotonic()
                if not entries:
                    PyErr_CheckSignals()
                self.epoll_set()  # it may have been closed, or a handler may have forked
                if entries or limit <= 0:
                    break
        finally:
            if not epoll.is_inherited():
                rest(
                    epoll.watcher,
                    add_atomically(&epoll.selecting, -1) or load_acquire(&epoll.watcher.is_polled),
                )
        returned = [entry for entry in entries if entry.channel is not None]
        for entry in returned:
            epoll.take_over(entry.channel)
        with cython.critical_section(self):
            returned, self.returned = self.returned, returned
        return [item for each in entries if (item := each.item) is not None]

    def close(self):
        cdef EpollSet epoll
        cdef Watcher* watcher
        cdef list returned = []
        with cython.critical_section(self):
            epoll, self.epoll = self.epoll, None
            returned, self.returned = self.returned, returned
        if epoll is None:
            return
        while self.entries:
            (<Entry>self.entries.popitem()[1]).remove()
        if epoll.is_inherited():
            return
        if load_acquire(&epoll.backed_up):
            for channel in list(channels.values()):
                epoll.hand_back(channel)
        # An entry that never leaves the list, so that no thread or task sleeps on.
        watcher = epoll.watcher
        lock(&watcher.waker.mutex)
        append(&watcher.waker.ready, &watcher.closed, <void*>None)
        unlock(&watcher.waker.mutex)
        wake(&watcher.waker)
