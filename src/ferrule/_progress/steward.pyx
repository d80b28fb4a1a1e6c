"""Drives, on the service thread, the channels that the application is not looking after.

A channel that a caller is using is hot. The steward does not watch it, since it would wake for
every message and fight for the GIL. It takes the channel back after a tick without attention,
unless a sleeping thread or a running event loop keeps it.
"""

cimport cython
from cpython.exc cimport PyErr_SetFromErrno
from libc.stdint cimport uint64_t
from posix cimport unistd
from posix.time cimport CLOCK_MONOTONIC, itimerspec

from ferrule._progress.channel cimport Channel
from ferrule._progress.share cimport count_shares
from ferrule._base.native cimport monotonic
from ferrule._base.storage cimport forget_buffers, free_spares
from ferrule._base.system cimport POLLIN, is_ready

import logging
import select
import weakref

from ferrule._base.errors import Closed, ProtocolError


cdef extern from "<sys/timerfd.h>" nogil:
    enum:
        TFD_CLOEXEC, TFD_NONBLOCK
    int timerfd_create(int clock, int flags)
    int timerfd_settime(int fd, int flags, itimerspec* new, itimerspec* old)

cdef long TICK = 2_000_000  # nanoseconds
# Each tick takes the GIL from a busy caller, so they slow down while nothing changes.
cdef long SLOWEST_TICK = 12_000_000
cdef long TICKS_PER_STEP = 16
cdef double SWEEP = 0.1
cdef double STRETCH = 200e-6  # of work without a pause
cdef double PAUSE = 20e-6
cdef double MOST_PAUSED = 20e-3  # in a dispatch, which timers and forks wait for


@cython.final
cdef class Steward(Poller):
    def __cinit__(self):
        self.ticker = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK)
        if self.ticker < 0:
            PyErr_SetFromErrno(OSError)

    def __init__(self, reactor):
        self.reactor = reactor
        self.call_soon = reactor.call_soon
        self.log = logging.getLogger("ferrule")
        self.members, self.hot, self.loops = set(), [], {}
        reactor.own(self)
        reactor.watch(self.fd, select.EPOLLIN, self.dispatch)
        reactor.watch(self.ticker, select.EPOLLIN, self.tick)

    def close(self):
        Poller.close(self)
        unistd.close(self.ticker)
        self.ticker = -1
        forget_buffers()

    def dispatch(self):
        self.paused = 0
        self.serve_all()

    cdef int serve(self, Channel channel, bint woken) except -1:
        """Pauses in a flood. Letting go of the GIL between dispatches is too brief for a waiting
        thread to take it, yet restarts the interval after which that thread would demand it.
        """
        cdef double now = monotonic()
        if now - self.served_at > PAUSE:
            self.busy_since = now
        channel.drive(None, woken)
        self.served_at = monotonic()
        if self.served_at - self.busy_since < STRETCH or self.paused > MOST_PAUSED:
            return 0
        if not channel.midway():  # a large copy lets go of the GIL by itself
            with nogil:
                unistd.usleep(<unsigned>(PAUSE * 1e6))
            self.paused += monotonic() - self.served_at
        return 0

    def admit(self, Channel channel):
        """A new channel starts hot: its caller is about to use it."""
        self.members.add(channel)
        self.reactor.resources.add(channel)
        channel.link.on_change = (<object>channel).progress
        channel.next_check = monotonic() + channel.check_interval
        channel.attend()
        if not self.sweeping:
            self.sweeping = True
            self.reactor.call_later(SWEEP, self.sweep)
        if self.log_level() <= logging.DEBUG:
            self.log.debug("%s: connected over %s", channel.peer, channel.link.name)

    def back_up(self, Poller loop):
        """From any thread: has the loop's channels served while that loop is held up."""
        self.loops.setdefault(weakref.ref(loop), -1)

    cdef int note_attention(self, Channel channel) except -1:
        if not self.hot and monotonic() - self.wound_at > TICK * 1e-9 / 2:
            self.period = 0  # the tick that is due has nothing to do, so begin afresh
        channel.hot = True
        self.hot.append(channel)
        channel.remove_watcher(self)
        self.calm_ticks = 0
        self.set_period(TICK)
        return 0

    cdef int note_end(self, Channel channel, error) except -1:
        self.members.discard(channel)
        self.reactor.resources.discard(channel)
        if self.hot and self.hot[-1] is channel:
            self.hot.pop()
        level = logging.WARNING if isinstance(error, ProtocolError) else logging.DEBUG
        state = "closed" if isinstance(error, Closed) else "failed"
        # Logging or str() would run Python code; and waking the service thread is not free.
        if level >= self.log_level():
            self.call_soon(self.log.log, level, "%s: %s: %s", channel.peer, state, error.args[0])
        return 0

    def log_level(self):
        logger = self.log
        while not logger.level and logger.parent is not None:
            logger = logger.parent
        return logger.level

    cdef void set_period(self, long nanoseconds) noexcept:
        """A timer of the kernel's, so that starting it does not wake the service thread."""
        cdef itimerspec period
        if nanoseconds != self.period:
            self.period, self.wound_at = nanoseconds, monotonic()
            period.it_value.tv_sec, period.it_value.tv_nsec = 0, nanoseconds
            period.it_interval = period.it_value
            timerfd_settime(self.ticker, 0, &period, NULL)

    def tick(self):
        cdef Channel channel
        cdef list channels = self.hot
        cdef uint64_t expirations
        cdef long period
        cdef bint tasks_advance = count_shares() != self.shares_seen
        self.shares_seen = count_shares()
        unistd.read(self.ticker, &expirations, sizeof(expirations))
        self.hot = []
        for channel in channels:
            channel.let_linger(None)
            if not channel.hot:
                continue
            if (channel.ticks_left or channel.lockers) and not channel.over:
                if channel.lockers:  # the time alone counts from the end of a long turn
                    channel.ticks_left = max(1, channel.ticks_left)
                else:
                    channel.ticks_left = channel.ticks_left - 1 if tasks_advance else 0
                self.hot.append(channel)
                continue
            channel.hot, self.calm_ticks = False, 0
            if not channel.keepers:
                self.watch(channel)
        self.calm_ticks += 1
        period = min(TICK * (1 + self.calm_ticks // TICKS_PER_STEP), SLOWEST_TICK)
        self.set_period(period if self.hot else 0)

    def watch(self, Channel channel):
        if not channel.hot and self not in channel.watchers:
            channel.add_watcher(self)
            if channel.hot:  # it was attended while we waited for its lock
                channel.remove_watcher(self)

    def sweep(self):
        cdef double now = monotonic()
        cdef Channel channel
        self.sweeping = len(self.members) > 0
        if self.sweeping:
            self.reactor.call_later(SWEEP, self.sweep)
            free_spares()
        else:
            forget_buffers()
        for channel in list(self.members):
            channel.sweep(now)
        for reference, dispatches in list(self.loops.items()):
            self.relieve(reference, dispatches)

    def relieve(self, reference, dispatches):
        cdef Poller loop = reference()
        if loop is None:
            del self.loops[reference]
            return
        self.loops[reference] = loop.dispatches
        if loop.dispatches == dispatches and is_ready(loop.fd, POLLIN):
            for channel in [*loop.channels.values(), *loop.ready]:
                self.watch(channel)
