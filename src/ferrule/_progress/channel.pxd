cimport cython
from libc.stdint cimport uint64_t

from ferrule._base.lists cimport List, Node
from ferrule._base.operation cimport Operation
from ferrule._base.threads cimport Gil, Mutex
from ferrule._progress.ownership cimport Move, Owner
from ferrule._progress.watchers cimport Watcher
from ferrule._protocol.link cimport Link, Ticket
from ferrule._protocol.session cimport Session
from ferrule._protocol.stream cimport Cause


cdef double TAKEOVER_DELAY, SHORT_DELAY
cdef dict channels  # by address: those that have not been retired


@cython.final
@cython.no_gc
cdef class Channel:
    cdef Session session
    cdef Link link
    cdef readonly object opened
    cdef readonly str peer
    cdef char peer_text[64]
    cdef uint64_t peer_max_message_size
    cdef double spin
    cdef unsigned generation
    cdef object reactor
    cdef object make_plans  # a function of a channel
    cdef uint64_t failure_raised
    cdef list unreleased  # finished operations that still hold buffers

    cdef Mutex mutex
    cdef uint64_t contenders  # callers that wait for it, to whom pollers give way

    # Under the mutex.
    cdef Owner owner
    cdef void* caller  # the thread that is the CALLER
    cdef void* latest_wait  # of the tasks of one thread, only this one polls on
    cdef Watcher* watcher  # of any other owner
    cdef int events  # that a THREAD waits for
    cdef Watcher* poller  # in whose epoll set it is
    cdef int polled_events
    cdef int sleepers
    cdef bint attended  # by its caller, since the last tick
    cdef int idle_waits
    cdef uint64_t arrivals  # as a receive that polls without an operation last saw them
    cdef double scheduled_within  # 0 if it is not scheduled
    cdef bint disconnected
    cdef Node due
    cdef List interests  # of selectors

    # Atomic, so that they may be read without it.
    cdef uint64_t finished  # a stack of tickets, whose operations are yet to be let go of
    cdef uint64_t in_background, needs_ticks
    cdef uint64_t needs_last_plans  # for queued messages, once the background has let go of it
    cdef uint64_t traffic  # the background notes when it changes, which spares callers the clock
    cdef uint64_t traffic_seen, traffic_seen_at  # in microseconds

    # The background thread's.
    cdef Node scheduled, member, for_python
    cdef bint is_retired  # under the agenda's mutex
    cdef double attended_at, visit_delay, next_tick, tick_interval
    cdef double delivered_at
    cdef uint64_t delivery

    cdef void enter(self, Gil* gil) noexcept nogil
    cdef bint try_enter(self, Gil* gil) noexcept nogil
    cdef void leave(self) noexcept nogil
    cdef void publish(self) noexcept nogil
    cdef void tell_selectors(self) noexcept nogil
    cdef void move(self, Move move, void* who) noexcept nogil
    cdef void watch(self) noexcept nogil
    cdef void unwatch(self) noexcept nogil
    cdef void schedule(self, double delay) noexcept nogil
    cdef int check_not_forked(self) except -1
    cdef int reap(self) except -1
    cdef object error_for(self, Cause* cause)
    cpdef release_buffers(self)
    cpdef refresh(self)


@cython.no_gc
cdef class ChannelOperation(Operation):
    cdef Channel channel
    cdef Ticket* ticket

    cdef void track(self, Channel channel, Ticket* ticket) noexcept
    cdef void stop(self) noexcept nogil
    cdef bint holds_buffers(self) noexcept
    cdef bint was_cancelled(self) noexcept
    cdef int let_go(self) except -1
    cdef int check_status(self) except -1
    cdef int check_started(self, bint started) except -1
