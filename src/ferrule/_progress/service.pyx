"""The Python side of the background thread: what it asks of the service thread, and exit."""

cimport cython
from libc.stdint cimport uint64_t
from libc.stdio cimport snprintf
from posix.unistd cimport read, usleep

from ferrule._base.completion cimport wake
from ferrule._base.descriptors cimport generation
from ferrule._base.lists cimport pop
from ferrule._base.native cimport exchange, load_acquire
from ferrule._base.threads cimport Gil, lock, take_gil, unlock
from ferrule._progress cimport watchers
from ferrule._progress.background cimport leaving, start_background
from ferrule._progress.channel cimport TAKEOVER_DELAY, Channel, channels
from ferrule._progress.receives cimport make_plans
from ferrule._protocol.stream cimport ABORTED_HERE

import logging

from ferrule._base.errors import Closed, ProtocolError
from ferrule._base.storage import forget_buffers, free_spares
from ferrule._runtime import exiting
from ferrule._runtime.reactor import READABLE


cdef extern from "Python.h":
    int Py_AtExit(void (*function)() noexcept nogil)

cdef extern from * nogil:
    """
    #ifdef __GLIBC__
    #define call_with_status(function) (on_exit(function, NULL) == 0)
    #else
    #define call_with_status(function) 0
    #endif
    """
    bint call_with_status(void (*function)(int, void*) noexcept nogil)

cdef double SPARE_TIME = 0.1  # for which a large buffer is kept for the next message

cdef object log = logging.getLogger("ferrule")
cdef unsigned started = 0  # the generation that has a background thread
cdef bint awaits_status = False


def plan_for(Channel channel):
    make_plans(channel)


@cython.final
cdef class Channels:
    """Keeps each channel from its opening until it is retired. It runs on the service thread."""

    cdef object reactor
    cdef size_t count
    cdef bint freeing

    def __init__(self, reactor):
        global started
        self.reactor = reactor
        if watchers.agenda == NULL or watchers.agenda.generation != generation:
            watchers.open_agenda()
        reactor.watch(watchers.agenda.python_event.fd, READABLE, self.dispatch)
        start_background()
        started = generation

    def admit(self, Channel channel):
        cdef Gil gil = Gil(NULL, False)
        exiting.watch_threads()
        channels[<uint64_t><void*>channel] = channel
        self.count += 1
        channel.make_plans = plan_for
        channel.opened.stream.on_change = (<object>channel).refresh
        watchers.schedule(&watchers.agenda.new, &channel.member, <void*>channel, TAKEOVER_DELAY)
        channel.enter(&gil)
        channel.attended = True
        channel.schedule(TAKEOVER_DELAY)
        channel.leave()
        take_gil(&gil)
        channel.opened.stream.serve()
        if not self.freeing:
            self.free_spares()
        log.info("%s: connected over %s", channel.peer, channel.opened.stream.name)

    def free_spares(self):
        self.freeing = self.count > 0
        if self.freeing:
            self.reactor.call_later(SPARE_TIME, self.free_spares)
            free_spares()
        else:
            forget_buffers()

    def dispatch(self):
        cdef uint64_t requests
        cdef Channel channel
        cdef void* address
        cdef bint retired
        read(watchers.agenda.python_event.fd, &requests, sizeof(requests))
        for _ in range(64):
            lock(&watchers.agenda.mutex)
            address = pop(&watchers.agenda.for_python)
            retired = address != NULL and (<Channel>address).is_retired
            unlock(&watchers.agenda.mutex)
            if address == NULL:
                return
            channel = <Channel>address
            try:
                make_plans(channel)
                if retired:
                    self.retire(channel)
                else:
                    channel.opened.stream.serve()
            except Exception:  # the others would never be asked for again
                log.exception("%s: internal error", channel.peer)
        self.reactor.call_soon(self.dispatch)

    cdef int retire(self, Channel channel) except -1:
        del channels[<uint64_t><void*>channel]
        self.count -= 1
        channel.opened.stream.close()
        error = channel.error_for(&channel.session.ending)
        level = logging.WARNING if isinstance(error, ProtocolError) else logging.INFO
        state = "failed"
        if channel.session.ending.kind == ABORTED_HERE or channel.session.farewell != NULL:
            state = "aborted"
        elif isinstance(error, Closed):
            level, state = logging.DEBUG, "closed"
        log.log(level, "%s: %s: %s", channel.peer, state, error)
        return 0


# Exit. Connections are closed only once Python has gone, since any finalizer may still send.

cdef void close_all() noexcept nogil:
    if started != generation or exchange(&leaving.requested, True):
        return
    wake(&watchers.agenda.watcher.waker)
    while not load_acquire(&leaving.done):
        usleep(200)


cdef void close_with_status(int status, void* unused) noexcept nogil:
    if started != generation or load_acquire(&leaving.requested):
        return
    leaving.failed = status != 0 and not leaving.clean
    if not leaving.reason[0]:
        snprintf(leaving.reason, sizeof(leaving.reason), "SystemExit")
    close_all()


cdef void close_after_python() noexcept nogil:
    """After an uncaught Ctrl-C, Python ends by a signal, and no status ever comes."""
    if not awaits_status or leaving.interrupted:
        close_all()


def note_exception(str failure):
    """An uncaught one ends the program. `failure` is None if it stands for a clean end."""
    text = (failure or "").encode("utf-8", "replace")
    snprintf(leaving.reason, sizeof(leaving.reason), "%s", <char*>text)
    leaving.failed, leaving.clean = failure is not None, failure is None
    leaving.interrupted = failure == "KeyboardInterrupt"


def close_now(int status):
    """For a process that is about to leave by os._exit."""
    with nogil:
        close_with_status(status, NULL)


def close_before_libraries():
    """Has connections close before the exit handlers of the libraries that are in use by now."""
    call_with_status(close_with_status)


awaits_status = call_with_status(close_with_status)
Py_AtExit(close_after_python)
exiting.set_closer(note_exception, close_now)
