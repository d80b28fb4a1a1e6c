"""A connection that threads share: its lock, and who is asleep on its link.

Whoever waits on a channel drives it. Before sleeping, a watcher adds itself here; then everyone
who leaves the lock arms the link again, or tells the watchers that there is work.
"""

cimport cython

from ferrule._progress.patience cimport note_outcome, worth_trying
from ferrule._base.native cimport cpu_relax, monotonic
from ferrule._protocol.receiving cimport PROBE, Message, Receive
from ferrule._protocol.session cimport Session
from ferrule._runtime.bell cimport on_service_thread

import sys

from ferrule._base.errors import inherited_error


cdef extern from "<semaphore.h>" nogil:
    int sem_init(sem_t* semaphore, int shared, unsigned value)
    int sem_wait(sem_t* semaphore)
    int sem_post(sem_t* semaphore)

cdef extern from *:
    """
    static __thread int locks_held;
    """
    int locks_held  # its address also names the thread

# How long a receive polls with the GIL held, which covers a round trip between two busy cores.
cdef double GLANCE = 2e-6
cdef double CLOSE_GRACE = 0.25  # for the peer's answer, when all is delivered
cdef double LINGER = 10.0  # for the peer's answer, when nobody waits for it


def must_not_wait():
    """Whether a finalizer is running where a wait for a lock or the service thread might hang."""
    return locks_held > 0 or sys.is_finalizing() or on_service_thread()


cdef class Watcher(Waiter):
    cdef int update(self, Channel channel, int events) except -1:
        """The events to wait for have changed. With none, the channel has work now."""
        return 0

    cdef int forget(self, Channel channel) except -1:
        """The channel's descriptor is about to close."""
        return 0

    cdef int note_attention(self, Channel channel) except -1:
        return 0

    cdef int note_end(self, Channel channel, error) except -1:
        return 0


@cython.final
cdef class Channel(Verbs):
    def __init__(self, opened, options, Watcher steward, call_soon):
        # Formatting an Address runs Python code, where Ctrl-C could cut a turn in half.
        Session.__init__(
            self, opened.link, str(opened.peer_address), options.max_message_size,
            options.max_buffered, opened.peer_max_message_size, opened.peer_max_buffered,
        )
        sem_init(&self.turnstile, 0, 0)
        self.opened = opened
        self.steward = steward
        self.call_soon = call_soon
        self.watchers, self.sleepers = [], []
        self.patience = Patience(options.spin)
        self.check_interval = min(1.0, options.peer_timeout / 4)

    cdef bint locked_here(self) noexcept:
        return self.holder == <unsigned long>&locks_held

    cdef int enter(self) except -1:
        """The GIL guards the count, so the lock costs nothing until it is contended."""
        if self.inherited:
            raise inherited_error()
        if self.lockers and self.locked_here():
            raise RuntimeError("a finalizer used a connection in the middle of another call on it")
        self.lockers += 1
        if self.lockers > 1:
            with nogil:
                while sem_wait(&self.turnstile):
                    pass
        self.holder = <unsigned long>&locks_held
        (<int*>self.holder)[0] += 1
        return 0

    cdef int leave(self) except -1:
        try:
            if self.watchers:
                self.rearm()
        finally:
            (<int*>self.holder)[0] -= 1
            self.holder = 0
            self.lockers -= 1
            if self.lockers:
                sem_post(&self.turnstile)
        return 0

    cdef int rearm(self) except -1:
        cdef Watcher watcher
        cdef int events
        try:
            events = self.arm()
        except (OSError, MemoryError) as error:
            return self.on_fault(error)
        if events != self.events or events == 0:
            self.events = events
            for watcher in self.watchers:
                watcher.update(self, events)
        return 0

    cdef int add_watcher(self, Watcher watcher) except -1:
        self.enter()
        try:
            if not self.over:
                self.watchers.append(watcher)
                # Telling the others too would wake them, and each would wake this one in turn.
                if len(self.watchers) > 1 and self.events:
                    watcher.update(self, self.events)
                else:
                    self.events = 0
        finally:
            self.leave()
        return 0

    cdef int remove_watcher(self, Watcher watcher) except -1:
        """Needs no lock: the list is only walked with the GIL held throughout."""
        if watcher in self.watchers:
            self.watchers.remove(watcher)
            if watcher is self.lingerer:
                self.lingerer = None
            if not self.inherited:
                watcher.forget(self)
        return 0

    cdef int let_linger(self, Watcher watcher) except -1:
        """Spares it leaving and coming back. The one that lingered until now is removed."""
        if self.lingerer is not None:
            self.remove_watcher(self.lingerer)
        if watcher in self.watchers:
            self.lingerer = watcher
        return 0

    cdef int release_link(self, error) except -1:
        while self.watchers:
            self.remove_watcher(self.watchers[-1])
        self.link.on_change = None
        self.link.close()
        return self.steward.note_end(self, error)

    cdef int attend(self) except -1:
        """The application is looking after this channel, so the steward need not."""
        self.ticks_left = 1
        return 0 if self.hot else self.hand_back()

    cdef int hand_back(self) except -1:
        """Has the steward look at this channel on its next tick."""
        if not self.hot and not self.over and not self.inherited:
            self.steward.note_attention(self)
        return 0

    cdef int drive(self, Operation until, bint woken) except -1:
        self.enter()
        try:
            if woken and not self.over:
                try:
                    self.link.drain()
                except OSError as error:
                    self.on_fault(error)
            self.turn(until)
        finally:
            self.leave()
        return 0

    cdef bint try_drive(self) except -1:
        """Returns whether anything moved."""
        cdef uint64_t before = self.moves
        self.drive(None, False)
        return self.moves != before

    cdef bint favours(self, Operation operation) noexcept:
        """Whether its waiter should poll on while things move. Not all may, or any traffic would
        keep every idle waiter busy.
        """
        return self.latest == <void*>operation or self.transfers_for(operation)

    cdef bint transfers_for(self, Operation operation) noexcept:
        return self.outbox.moving is operation or (
            type(self.reader.transfer) is Message
            and (<Message>self.reader.transfer).receiver is operation
        )

    cdef bint midway(self) noexcept:
        return self.outbox.moving is not None or self.reader.transfer is not None

    cdef bint waits_in_line(self, Operation operation) except -1:
        """Whether it is a receive that cannot end until another caller has resumed."""
        cdef Receive receive, first
        if type(operation) is not Receive:
            return False
        receive = <Receive>operation
        if not receive.posted or receive.mode == PROBE:
            return False
        first = self.inbox.find(receive.tag).receiver
        return first is not receive and first.holds

    cdef int await_input(self, double limit) except -1:
        cdef char* data
        cdef double deadline = 0
        self.attend()
        if not self.link.cheap_peek or limit <= 0 or self.link.peek(&data):
            return 0
        if not worth_trying(&self.glances):
            return 0
        while True:
            for _ in range(16):
                cpu_relax()
                if self.link.peek(&data):
                    note_outcome(&self.glances, True)
                    return 0
            if deadline == 0:
                deadline = monotonic() + min(limit, self.patience.spin, GLANCE)
            elif monotonic() > deadline:
                note_outcome(&self.glances, False)
                return 0

    cdef int sweep(self, double now) except -1:
        """The deadlines of a channel, which the steward looks at a few times a second."""
        if now < self.next_check and self.refusal is None:
            return 0
        if self.lockers:  # who may be calling off a copy, which would hold up the service thread
            return 0
        self.enter()
        try:
            if self.over:
                return 0
            if now >= self.next_check:
                self.next_check = now + self.check_interval
                self.link.check(now)
            if self.refusal is None or self.over:
                return 0
            if not self.closing_since:
                self.closing_since = now
            if now - self.closing_since > CLOSE_GRACE and self.closing:
                self.stop_waiting_for_peer()
            # While the peer has yet to take our data, we stay for as long as it lives.
            if now - self.closing_since > LINGER and self.stop_waiting_for_peer():
                self.end(self.refusal, True)
        except (OSError, MemoryError) as error:
            self.on_fault(error)
        finally:
            self.leave()
        return 0

    def refresh(self):
        """A turn for a caller that polls: it leaves the steward to watch for the peer's death."""
        if self.inherited or not self.locked_here():
            self.drive(None, False)

    def end_soon(self, verb):
        """For finalizers: returns whether it had to leave the call to the service thread."""
        if not must_not_wait():
            return False
        self.call_soon(verb)
        return True

    def close_soon(self):
        self.call_soon(self.close_unattended)

    def close_unattended(self):
        """Nobody will wait for the peer's answer, so the steward watches for it at once."""
        self.close()
        self.hot = False
        self.steward.watch(self)

    def shutdown(self):
        return self.close()

    def disown(self):
        self.inherited = self.over = True
        self.refusal = inherited_error()
        self.link.disown()
