"""A session that threads share: its lock, its owner, and the way back to Python.

Nothing under the lock needs the GIL, and nobody asks for the GIL while holding it. So the
background thread gets on whatever Python is doing, and a finalizer may take the lock at any time.
A caller passes its `Gil`, which is dropped if the lock is contended or the work is long.

The engine holds a reference to each operation that it has been given. When one finishes it goes on
a stack, from which the next thread that has the GIL lets go of it.
"""

cimport cython
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdio cimport snprintf
from libc.string cimport memcpy

from ferrule._base.completion cimport complete, wake
from ferrule._base.descriptors cimport generation
from ferrule._base.epoll cimport EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, control
from ferrule._base.lists cimport first, following, init_list, pop
from ferrule._base.native cimport (
    add_atomically, compare_and_swap, cpu_relax, exchange, load_acquire, monotonic, store_release,
)
from ferrule._base.threads cimport drop_gil, lock, take_gil, try_lock, unlock
from ferrule._progress cimport watchers
from ferrule._progress.ownership cimport (
    BACKGROUND, CALLER, TO_BACKGROUND, THREAD, UNCHANGED, owner_after,
)
from ferrule._progress.readiness cimport Interest, set_ready
from ferrule._protocol cimport stream as causes
from ferrule._protocol.frames cimport MAX_REASON
from ferrule._protocol.link cimport CANCELLED, ENDED, NOT_OPEN, OUT_OF_MEMORY, PENDING, SUCCEEDED
from ferrule._protocol.session cimport OPEN, OVER, Close
from ferrule._runtime.calls cimport on_service_thread

import sys

from ferrule._base import errors
from ferrule._base.operation import cancelled_error

cdef enum:
    LOCK_SPINS = 100  # outlast a short call, which is cheaper than giving up the GIL

TAKEOVER_DELAY = 2e-3  # how long a caller may stay away
SHORT_DELAY = 200e-6  # while others depend on it, or written bytes are held back
channels = {}


def must_not_wait():
    """Whether a finalizer is running where a wait might hang, or hold up the service thread."""
    return sys.is_finalizing() or on_service_thread()


@cython.final
@cython.no_gc
cdef class Channel:
    def __init__(self, opened, options, reactor):
        self.opened, self.reactor, self.generation = opened, reactor, generation
        self.peer = str(opened.peer_address)
        name = self.peer.encode()
        snprintf(self.peer_text, sizeof(self.peer_text), "%s", <char*>name)
        self.session = Session(
            opened.stream, options.max_message_size, options.max_buffered,
            opened.peer_max_buffered, options.silence_timeout or 0,
        )
        self.link = self.session.link
        self.peer_max_message_size, self.spin = opened.peer_max_message_size, options.spin
        self.tick_interval = min(1, options.peer_timeout / 10, (options.silence_timeout or 8) / 8)
        self.unreleased = []
        init_list(&self.interests)
        self.traffic_seen_at = <uint64_t>(1e6 * monotonic())
        self.owner = CALLER  # who is about to use it

    # The lock

    cdef void enter(self, Gil* gil) noexcept nogil:
        if not try_lock(&self.mutex):
            add_atomically(&self.contenders, 1)
            for _ in range(LOCK_SPINS):
                cpu_relax()
                if try_lock(&self.mutex):
                    break
            else:
                drop_gil(gil)
                lock(&self.mutex)
            add_atomically(&self.contenders, -1)
        self.link.gil = gil

    cdef bint try_enter(self, Gil* gil) noexcept nogil:
        if load_acquire(&self.contenders) or not try_lock(&self.mutex):
            return False
        self.link.gil = gil
        return True

    cdef void leave(self) noexcept nogil:
        """Writes pending frames, completes finished operations, arms the owner, and unlocks."""
        cdef bint needs_plan
        if self.session.answers_late:  # so that a message is ready before its sender's flush ends
            self.tell_selectors()
        self.session.write_pending()
        store_release(&self.traffic, self.session.count_traffic())
        if self.session.answers_late:  # again, since writing may have ended it
            self.tell_selectors()
        if first(&self.link.finished) != NULL:
            self.publish()
        needs_plan = first(&self.session.inbox.unplanned) != NULL
        if self.disconnected:
            if needs_plan:
                store_release(&self.needs_last_plans, True)
        elif self.session.state == OVER:
            self.move(TO_BACKGROUND, NULL)
            self.unwatch()
            self.session.stream.disconnect()
            self.schedule(SHORT_DELAY)
            self.disconnected = True
        else:
            if self.owner != CALLER:
                self.watch()
            if self.link.corked or self.session.stream.corked:
                self.schedule(SHORT_DELAY)
            store_release(
                &self.needs_ticks,
                needs_plan or self.session.state != OPEN or self.session.inbox.planning,
            )
            if self.session.stream.needs_service or (
                needs_plan and (self.link.gil == NULL or not self.link.gil.plans)
            ):
                self.session.stream.needs_service = False
                watchers.ask_python(&self.for_python, <void*>self, NULL)
        unlock(&self.mutex)

    cdef void publish(self) noexcept nogil:
        """Only now may others see that operations have finished, and take their memory back."""
        cdef Ticket* ticket
        cdef bint has_callbacks = False
        while (ticket := <Ticket*>pop(&self.link.finished)) != NULL:
            complete(ticket.completion)
            if ticket.operation == NULL:  # a step of a collective
                continue
            has_callbacks |= ticket.has_callbacks
            while True:
                ticket.next = <Ticket*>load_acquire(&self.finished)
                if compare_and_swap(&self.finished, <uint64_t>ticket.next, <uint64_t>ticket):
                    break
        if has_callbacks and not self.disconnected:
            watchers.ask_python(&self.for_python, <void*>self, NULL)

    cdef void tell_selectors(self) noexcept nogil:
        cdef Interest* interest = <Interest*>first(&self.interests)
        cdef bint ready = self.session.inbox.ended or self.session.inbox.has_unclaimed()
        while interest != NULL:
            if interest.ready != ready:
                interest.ready = ready
                set_ready(interest, ready)
            interest = <Interest*>following(&interest.in_channel)

    # The owner

    cdef void move(self, Move move, void* who) noexcept nogil:
        """`who` is a calling thread, or the `Watcher` of one that parks."""
        cdef Owner owner = owner_after(move, self.owner)
        cdef Watcher* watcher = <Watcher*>who
        if owner == UNCHANGED or self.disconnected:
            return
        if owner == CALLER:
            watcher, self.caller = NULL, who
            self.schedule(SHORT_DELAY if self.sleepers else TAKEOVER_DELAY)
        elif owner == BACKGROUND:
            watcher = watchers.agenda.watcher
        if watcher != self.watcher:
            if self.watcher != NULL and self.owner != THREAD:
                watchers.cancel_due(self.watcher, &self.due)
            elif self.watcher != NULL and load_acquire(&self.watcher.sleeps_on_one):
                # Or it stays on the descriptor, and the kernel wakes it for every message that
                # the new owner has taken by the time it runs. One that still had other channels
                # would take this one back.
                wake(&self.watcher.waker)
            # A loop keeps it in its set until that wakes it, since its task will soon be back.
            if self.owner == BACKGROUND or owner == THREAD:
                self.unwatch()
            watchers.release(self.watcher)
            self.watcher = watchers.retain(watcher) if watcher != NULL else NULL
            store_release(&self.in_background, owner == BACKGROUND)
        self.owner = owner

    cdef void watch(self) noexcept nogil:
        """Makes sure that the owner, which sleeps, wakes when there is something to do."""
        cdef int events = self.session.arm(), action = EPOLL_CTL_MOD
        if self.owner == THREAD:
            if events == 0 or events & ~self.events:
                wake(&self.watcher.waker)
            return
        if events and (self.poller != self.watcher or self.polled_events != events):
            if self.poller != self.watcher:
                self.unwatch()
                self.poller, action = watchers.retain(self.watcher), EPOLL_CTL_ADD
            self.polled_events = events
            if control(self.poller.epoll.fd, action, self.session.stream.fd, events,
                       <uint64_t><void*>self):
                events = self.link.out_of_memory()
        if events == 0:
            watchers.make_due(self.watcher, &self.due, <void*>self)

    cdef void unwatch(self) noexcept nogil:
        if self.poller != NULL:
            control(self.poller.epoll.fd, EPOLL_CTL_DEL, self.session.stream.fd, 0, 0)
            watchers.release(self.poller)
            self.poller = NULL

    cdef void schedule(self, double delay) noexcept nogil:
        """Has the background thread look at it."""
        if not self.disconnected and not 0 < self.scheduled_within <= delay:
            self.scheduled_within = delay
            watchers.schedule(&watchers.agenda.scheduled, &self.scheduled, <void*>self, delay)

    # With the GIL

    cdef int check_not_forked(self) except -1:
        if self.generation != generation:
            raise errors.inherited_error()
        return 0

    cdef int reap(self) except -1:
        """Runs no Python code but finalizers, so a caller with a message in hand may call it."""
        cdef Ticket* ticket
        cdef ChannelOperation operation
        if load_acquire(&self.needs_last_plans) and exchange(&self.needs_last_plans, False):
            self.reactor.call_soon(self.make_plans, self)
        if self.unreleased and not on_service_thread():
            self.release_buffers()
        if not load_acquire(&self.finished) or self.generation != generation:
            return 0
        ticket = <Ticket*>exchange(&self.finished, 0)
        while ticket != NULL:
            operation, ticket = <ChannelOperation>ticket.operation, ticket.next
            if add_atomically(&operation.ticket.references, -1) == 0:
                Py_DECREF(operation)
            if operation.ticket.has_callbacks:
                operation.run_callbacks()
            if not on_service_thread() or not operation.holds_buffers():
                operation.let_go()
                continue
            if not self.unreleased:
                self.reactor.defer((<object>self).release_buffers)
            self.unreleased.append(operation)
        return 0

    cpdef release_buffers(self):
        """Their finalizers are the application's, so the service thread leaves this to others."""
        with cython.critical_section(self):
            while self.unreleased:
                (<ChannelOperation>self.unreleased.pop()).let_go()

    cdef object error_for(self, Cause* cause):
        text = cause.text.decode("ascii", "replace")
        if cause.kind == causes.CLOSED_HERE:
            return errors.Closed(f"the connection to {self.peer} is closed")
        if cause.kind == causes.CLOSED_BY_PEER:
            return errors.Closed(f"{self.peer} closed the connection")
        if cause.kind == causes.ABORTED_HERE:
            return errors.Closed(f"the connection to {self.peer} was aborted by this side")
        if cause.kind == causes.BROKEN:
            return errors.ProtocolError(f"{self.peer} broke the protocol: {text}")
        if cause.kind == causes.FAILED:
            return errors.Error(f"the connection to {self.peer} failed: {text}")
        if cause.kind == causes.LOST:
            return errors.PeerLost(f"lost {self.peer}: {text}")
        if not self.session.reader.reason_size:
            return errors.PeerLost(f"lost {self.peer}: it aborted")
        reason = self.session.reader.reason[:self.session.reader.reason_size]
        return errors.PeerLost(
            f"lost {self.peer}: it aborted: {errors.printable(reason)}",
            reason=reason.decode("utf-8", "replace"),
        )

    @property
    def inherited(self):
        return self.generation != generation

    @property
    def closed(self):
        return self.inherited or self.state() != OPEN

    @property
    def over(self):
        return self.inherited or self.state() == OVER

    def state(self):
        cdef Gil gil = Gil(NULL, False)
        self.enter(&gil)
        cdef int state = self.session.state
        unlock(&self.mutex)
        take_gil(&gil)
        return state

    def counts(self):
        cdef Gil gil = Gil(NULL, False)
        cdef uint64_t[5] counts
        cdef char[256] slow_path
        cdef bint ours = self.generation == generation
        if ours:
            self.enter(&gil)
        counts[0], counts[1] = self.session.outbox.messages, self.session.outbox.bytes
        counts[2], counts[3] = self.session.inbox.messages, self.session.inbox.bytes
        counts[4] = self.session.inbox.budget.charged
        memcpy(slow_path, self.session.stream.slow_path, sizeof(slow_path))
        if ours:
            unlock(&self.mutex)
        take_gil(&gil)
        return {
            "messages_sent": counts[0],
            "bytes_sent": counts[1],
            "messages_received": counts[2],
            "bytes_received": counts[3],
            "bytes_buffered": counts[4],
            "slow_path": slow_path.decode("ascii", "replace") or None,
        }

    cpdef refresh(self):
        """A turn for a caller that only looks, and so does not take over."""
        cdef Gil gil = Gil(NULL, False)
        self.check_not_forked()
        self.enter(&gil)
        self.session.progress(False, NULL)
        self.leave()
        take_gil(&gil)
        self.reap()

    def close(self, str failure=None):
        """With a `failure`, the peer gets that as a reason, in place of a clean end."""
        cdef Closing closing = Closing.__new__(Closing)
        cdef Gil gil = Gil(NULL, False)
        cdef bytes text = None if failure is None else encode_reason(failure)
        cdef char* farewell = NULL if text is None else <char*>text
        self.check_not_forked()
        closing.knows_failure = load_acquire(&self.failure_raised)
        closing.track(self, &closing.close.ticket)
        self.enter(&gil)
        self.session.close(&closing.close, farewell)
        self.leave()
        take_gil(&gil)
        self.reap()
        return closing

    def close_unattended(self, str failure=None):
        """Nobody will wait for the peer's answer."""
        cdef Gil gil = Gil(NULL, False)
        cdef bytes text = None if failure is None else encode_reason(failure)
        cdef char* farewell = NULL if text is None else <char*>text
        if self.generation == generation:
            self.enter(&gil)
            self.session.close(NULL, farewell)
            self.move(TO_BACKGROUND, NULL)
            self.leave()
            take_gil(&gil)
            self.reap()

    def abort(self, str reason=""):
        cdef Gil gil = Gil(NULL, False)
        cdef bytes text = encode_reason(reason)
        cdef char* data = text
        cdef size_t size = len(text)
        if self.generation == generation:
            self.enter(&gil)
            self.session.abort(data, size)
            self.move(TO_BACKGROUND, NULL)
            self.leave()
            take_gil(&gil)
            self.reap()


cdef bytes encode_reason(str reason):
    """Cut short between two characters."""
    return reason[:MAX_REASON].encode("utf-8", "replace")[:MAX_REASON].decode(
        "utf-8", "ignore"
    ).encode()


@cython.no_gc
cdef class ChannelOperation(Operation):
    """One that a session carries out. Its subclass has the session's part of it."""

    cdef void track(self, Channel channel, Ticket* ticket) noexcept:
        """Just before the ticket is given to the session, which is sure to finish it."""
        self.channel, self.ticket = channel, ticket
        ticket.completion, ticket.operation, ticket.references = &self.completion, <void*>self, 1
        Py_INCREF(self)

    cdef void stop(self) noexcept nogil:
        """Finishes it at once, under the lock."""

    cdef bint holds_buffers(self) noexcept:
        return False

    cdef bint was_cancelled(self) noexcept:
        return self.is_finished() and self.ticket.status == CANCELLED

    def state(self):
        if not self.is_finished():
            return "under way"
        if self.ticket.status == CANCELLED:
            return "cancelled"
        return "done" if self.ticket.status == SUCCEEDED and self.error is None else "failed"

    cdef int let_go(self) except -1:
        """It has finished, so its buffers may be the application's again."""
        return 0

    cdef int check_status(self) except -1:
        """Raises the errors that all kinds have in common."""
        cdef Session session = self.channel.session
        if self.ticket.status == CANCELLED:  # with an error, by a device that failed
            raise cancelled_error() if self.error is None else errors.fresh_copy(self.error)
        if self.ticket.status == OUT_OF_MEMORY:
            raise MemoryError
        if self.ticket.status == NOT_OPEN or self.ticket.status == ENDED:
            if self.ticket.status == ENDED or session.refusal.kind != causes.CLOSED_HERE:
                store_release(&self.channel.failure_raised, True)
            raise self.channel.error_for(
                &session.refusal if self.ticket.status == NOT_OPEN else &session.ending
            )
        return 0

    cdef int check_started(self, bint started) except -1:
        self.channel.reap()
        if not started:
            self.let_go()
            self.check_status()
        return 0

    def add_callback(self, callback):
        cdef Gil gil = Gil(NULL, False)
        self.channel.enter(&gil)
        self.ticket.has_callbacks |= self.ticket.status == PENDING
        unlock(&self.channel.mutex)
        take_gil(&gil)
        Operation.add_callback(self, callback)

    cpdef result(self):
        self.channel.reap()
        self.let_go()
        self.check_status()

    def done(self):
        if not self.is_finished():
            self.channel.refresh()
        if not self.is_finished():
            return False
        self.let_go()
        return True

    def cancel(self):
        cdef Gil gil = Gil(NULL, False)
        cdef bint stopped = False
        if not self.is_finished():
            self.channel.check_not_forked()
            self.channel.enter(&gil)
            if self.ticket.status == PENDING:
                self.stop()
                stopped = self.ticket.status == CANCELLED
            self.channel.leave()
            take_gil(&gil)
            self.channel.reap()
        self.let_go()
        return stopped

    def abandon(self):
        if self.channel.generation == generation and not self.cancel():
            self.give_back()


@cython.final
@cython.no_gc
cdef class Closing(ChannelOperation):
    cdef Close close
    cdef bint knows_failure  # an earlier call has raised it

    cdef void stop(self) noexcept nogil:
        self.channel.session.stop_close(&self.close)

    cpdef result(self):
        self.channel.reap()
        if self.ticket.status != ENDED or not self.knows_failure:
            self.check_status()

    def describe(self):
        return (
            f"closing, so the connection to {self.channel.peer} was aborted; what had been sent "
            "may still arrive"
        )
