"""A group's collectives, in the order of their calls, and who drives them.

A caller that waits drives them itself. Whatever nobody waits for goes to a thread of the group's,
which never has the GIL. So only one of them is the *driver* at a time, and it may change midway.

A driver that meets a fault stops, and rings for the service thread. That finds the cause, tells the
other members, and only then fails the calls, so that no survivor ends before it has said why.

A call with arrays on a device *stalls* whenever its windows need a turn, which takes Python. Its
waiting caller gives that, or else a thread that the service thread starts.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals, PyErr_SetFromErrno
from cpython.pystate cimport PyThreadState
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.math cimport INFINITY
from libc.stdint cimport uint64_t
from libc.string cimport memset
from posix.signal cimport SIG_SETMASK, sigfillset, sigset_t
from posix.unistd cimport read, usleep, write

from ferrule._base.completion cimport Completion, Waker, complete, open_waker
from ferrule._base.descriptors cimport close_descriptor, generation
from ferrule._base.lists cimport List, Node, append, first, init_list, pop, unlink
from ferrule._base.native cimport (
    add_atomically, compare_and_swap, exchange, load_acquire, monotonic, store_release,
)
from ferrule._base.operation cimport Operation
from ferrule._base.stages cimport sem_init, sem_post, sem_t, sem_wait
from ferrule._base.threads cimport Gil, Mutex, lock, take_gil, unlock
from ferrule._progress cimport waiting
from ferrule._progress.channel cimport Channel
from ferrule._progress.execution cimport (
    ABANDONED, DONE, EXPIRED, STALLED, WAITING, Execution, Progress,
)
from ferrule._progress.operands cimport Call, Header, Operands, check_rank
from ferrule._progress.polling cimport FINISHED, NEEDS_PYTHON, Outcome, Wait, poll, this_thread
from ferrule._protocol.schedules cimport CARRIED, Kind
from ferrule._runtime.calls cimport on_service_thread

from ferrule._base import errors
from ferrule._base.operation import cancelled_error


cdef extern from "<pthread.h>" nogil:
    ctypedef unsigned long pthread_t
    int pthread_create(pthread_t* thread, void* attributes, void* (*run)(void*) noexcept nogil,
                       void* argument)
    int pthread_join(pthread_t thread, void** result)
    int pthread_setname_np(pthread_t thread, const char* name)
    int pthread_sigmask(int how, sigset_t* new, sigset_t* old)

cdef double SIGNAL_INTERVAL = 0.05
cdef uint64_t NEVER = <uint64_t>-1

cdef enum Stall:
    RUNNING
    NEEDS_TURN
    IN_TURN

cdef struct Entry:  # under the runner's mutex
    Node node
    uint64_t number
    Call* call  # NULL until its arguments are known
    double deadline  # the soonest of its own and of those behind it
    Completion* completion
    void* collective
    bint wants_python  # once it has finished
    Stall stall
    uint64_t leg

cdef enum Manner:
    WAITS
    POLLS  # and leaves the rest to the group's thread


@cython.final
@cython.no_gc
cdef class Collective(Operation):
    cdef Entry entry
    cdef Runner runner
    cdef Operands operands
    cdef double limit
    cdef bint taken  # by the application, which knows that it has ended

    cpdef result(self):
        self.done()
        return Operation.result(self)

    cdef int let_go(self) except -1:
        if self.operands is not None:
            self.operands.release()
        return 0

    cpdef done(self):
        if not self.is_finished():
            return False
        if not on_service_thread():  # which leaves the application's buffers to others
            self.runner.reap()
        self.let_go()
        self.taken = True
        return True

    def drop(self):
        if not self.taken and self.runner.generation == generation:
            lock(&self.runner.mutex)
            self.entry.wants_python = True
            unlock(&self.runner.mutex)
            if self.is_finished():
                self.runner.ring()

    def add_callback(self, callback):
        self.drop()
        Operation.add_callback(self, callback)

    def cancel(self):
        """The others may be halfway through it, so this breaks the group."""
        return self.give_up(cancelled_error())

    def give_up(self, error):
        if not self.is_finished() and self.runner.generation == generation:
            if self.runner.abandon(self, error):
                return True
        self.done()
        return False

    cdef bint claim_turn(self) noexcept:
        cdef bint claimed
        lock(&self.runner.mutex)
        if claimed := self.entry.stall == NEEDS_TURN:
            self.entry.stall = IN_TURN
        unlock(&self.runner.mutex)
        return claimed

    cdef int turn(self) except -1:
        """For the thread that has claimed it."""
        cdef Stall stall = NEEDS_TURN
        try:
            self.operands.turn(self.entry.leg)
            stall = RUNNING
        except Exception as error:
            self.give_up(error.with_traceback(None))
        finally:
            lock(&self.runner.mutex)
            self.entry.stall = stall
            unlock(&self.runner.mutex)
        return 0

    def turn_and_hand_over(self):
        self.turn()
        self.runner.hand_over()

    @property
    def number(self):
        return self.entry.number

    def describe(self):
        return f"in call {self.entry.number} of the group"

    def check_not_forked(self):
        self.runner.check_not_forked()

    def supply(self, Kind kind, data, int root, int purpose):
        """For one that was reserved."""
        cdef Operands operands = self.runner.operands_for(kind, data, None, None, root)
        operands.call.header.purpose = purpose
        self.runner.supply(self, operands)

    cpdef attend(self, double limit):
        """Drives it for up to so many seconds, or else waits while another thread does."""
        cdef double until = monotonic() + limit
        cdef Outcome outcome
        cdef bint turns
        while not self.is_finished():
            self.runner.check_not_forked()
            outcome = self.runner.drive_here(&self.entry, WAITS, until)
            if self.is_finished():
                return
            # A device may take any time, so a wait with a limit leaves the turn to another thread.
            turns = limit == INFINITY and self.claim_turn()
            if outcome != NEEDS_PYTHON and not turns:
                self.runner.hand_over()
                waiting.wait(self, max(0.0, until - monotonic()))
                return
            try:
                if turns:
                    self.turn()
                PyErr_CheckSignals()
            except BaseException:
                self.runner.hand_over()
                raise


cdef void* serve(void* runner) noexcept nogil:
    (<Runner>runner).serve()
    return NULL


@cython.final
@cython.no_gc
cdef class Runner:
    """Lives until `close`. `explain(number)` gives the error of a call that the break reaches."""

    cdef int rank, members
    cdef double timeout, spin
    cdef object explain
    cdef unsigned generation
    cdef list channels
    cdef Execution execution  # the driver's
    cdef Waker alarm  # its descriptor is for the service thread

    cdef Mutex mutex
    cdef List queue, ended
    cdef uint64_t last_number
    cdef Header stuck  # the call in which the fault was met
    cdef double stuck_limit

    # Atomic.
    cdef uint64_t driven, halted, broken_from, has_ended
    cdef uint64_t seizers  # threads that wait to be the driver, and so stop the present one
    cdef uint64_t has_thread, summoned, closed

    cdef pthread_t thread
    cdef sem_t summons

    def __cinit__(self, int rank, int members, double timeout, double spin, explain):
        self.rank, self.members, self.timeout, self.spin = rank, members, timeout, spin
        self.explain, self.generation, self.broken_from = explain, generation, NEVER
        init_list(&self.queue)
        init_list(&self.ended)
        sem_init(&self.summons, 0, 0)
        open_waker(&self.alarm)
        if self.alarm.event.fd < 0:
            PyErr_SetFromErrno(OSError)
        self.execution, self.channels = Execution(members), []

    def __dealloc__(self):
        close_descriptor(&self.alarm.event)

    # For callers

    cpdef int check_not_forked(self) except -1:
        if self.generation != generation:
            raise errors.inherited_error()
        return 0

    def check_rank(self, rank, str name):
        return check_rank(rank, self.members, name)

    def run(self, Kind kind, data, out, op, root, timeout):
        cdef Collective collective = self.enter(
            self.operands_for(kind, data, out, op, root), timeout
        )
        try:
            collective.attend(INFINITY)
        except BaseException:
            collective.cancel()
            raise
        collective.result()

    def start(self, Kind kind, data, out, op, root, timeout, bint polls=False, int purpose=0):
        """With `polls`, a small call may have finished by the time that this returns."""
        cdef Operands operands = self.operands_for(kind, data, out, op, root)
        cdef Collective collective
        cdef bint alone
        operands.call.header.purpose = purpose
        self.start_thread()
        collective = self.enter(operands, timeout)
        lock(&self.mutex)
        alone = first(&self.queue) == &collective.entry
        unlock(&self.mutex)
        if alone and operands.call.schedule.method == CARRIED:
            self.drive_here(&collective.entry, POLLS, monotonic() + polls * self.spin)
        self.hand_over()
        return collective

    def reserve(self, list places, int count, timeout):
        """Adds places in the order of calls. Each holds up the rest until its `supply`."""
        self.start_thread()
        try:
            for _ in range(count):
                places.append(self.enter(None, timeout))
        except BaseException:
            for place in places:
                place.cancel()
            raise

    cdef Operands operands_for(self, Kind kind, data, out, op, root):
        cdef Operands operands = Operands.__new__(Operands)
        operands.take(kind, self.rank, self.members, data, out, op, root)
        return operands

    cdef Collective enter(self, Operands operands, timeout):
        cdef Collective collective = Collective.__new__(Collective)
        cdef Entry* entry = &collective.entry
        cdef Entry* earlier
        cdef bint refused, hurries = False
        collective.limit = self.timeout if timeout is None else waiting.check_timeout(timeout)
        self.check_not_forked()
        collective.runner, entry.deadline = self, monotonic() + collective.limit
        entry.completion, entry.collective = &collective.completion, <void*>collective
        if operands is not None:
            collective.operands, entry.call = operands, &operands.call
        lock(&self.mutex)
        entry.number = self.last_number = self.last_number + 1
        if entry.call != NULL:
            entry.call.header.number = entry.number
        if not (refused := entry.number >= load_acquire(&self.broken_from)):
            Py_INCREF(collective)
            append(&self.queue, &entry.node, entry)
            earlier = <Entry*>entry.node.previous.item
            while earlier != NULL and earlier.deadline > entry.deadline:
                earlier.deadline, hurries = entry.deadline, True
                (<Collective>earlier.collective).limit = collective.limit
                earlier = <Entry*>earlier.node.previous.item
        unlock(&self.mutex)
        if refused:
            if operands is not None:
                operands.release()
            raise self.explain(entry.number)
        if hurries:
            complete(&self.execution.bell.completion)
        return collective

    cdef int supply(self, Collective collective, Operands operands) except -1:
        operands.call.header.number = collective.entry.number
        collective.operands = operands
        lock(&self.mutex)
        collective.entry.call = &operands.call
        unlock(&self.mutex)
        return 0

    cpdef int reap(self) except -1:
        """Lets go of the calls that have ended, which may run the application's finalizers."""
        cdef Collective collective
        cdef Entry* entry
        while load_acquire(&self.has_ended) and self.generation == generation:
            lock(&self.mutex)
            entry = <Entry*>pop(&self.ended)
            store_release(&self.has_ended, first(&self.ended) != NULL)
            unlock(&self.mutex)
            if entry != NULL:
                collective = <Collective>entry.collective
                Py_DECREF(collective)
                if entry.wants_python:
                    collective.let_go()
                    collective.run_callbacks()
        return 0

    cdef bint abandon(self, Collective collective, error) except -1:
        cdef Gil gil = Gil(NULL, False)
        cdef bint stopped
        self.seize()
        if stopped := not collective.is_finished():
            if not self.execution.fault.trouble:
                self.execution.fault.trouble = ABANDONED
            self.halt(&gil)
            take_gil(&gil)
            lock(&self.mutex)
            unlink(&collective.entry.node)
            unlock(&self.mutex)
            self.end(collective, error)
        exchange(&self.driven, False)
        if stopped:
            self.ring()
            collective.let_go()
        self.hand_over()
        return stopped

    cdef int end(self, Collective collective, error) except -1:
        """For one that has been taken out of the queue."""
        collective.error = error
        lock(&self.mutex)
        self.finish(&collective.entry)
        unlock(&self.mutex)
        return 0

    # Driving

    cdef void seize(self) noexcept:
        """Becomes the driver. No Python code may run meanwhile, since a finalizer may seize too."""
        with nogil:
            add_atomically(&self.seizers, 1)
            while not compare_and_swap(&self.driven, False, True):
                complete(&self.execution.bell.completion)
                usleep(100)
            add_atomically(&self.seizers, -1)

    cdef Outcome drive_here(self, Entry* last, Manner manner, double until) noexcept:
        cdef Wait wait
        cdef Outcome outcome
        if not compare_and_swap(&self.driven, False, True):
            return FINISHED
        memset(&wait, 0, sizeof(wait))
        outcome = self.drive(&wait, last, manner, until)
        exchange(&self.driven, False)
        if load_acquire(&last.completion.finished) and self.next_call() != NULL:
            self.summon()
        take_gil(&wait.gil)
        return outcome

    cdef Entry* next_call(self) noexcept nogil:
        """The first in the queue, if it can be driven. Rings if it has to be failed or turned."""
        cdef Entry* entry
        cdef bint rings
        lock(&self.mutex)
        entry = <Entry*>first(&self.queue)
        rings = entry != NULL and (
            load_acquire(&self.halted) or entry.number >= load_acquire(&self.broken_from)
            or entry.stall == NEEDS_TURN
        )
        if entry != NULL and (
            rings or entry.call == NULL or entry.stall == IN_TURN or load_acquire(&self.seizers)
        ):
            entry = NULL
        unlock(&self.mutex)
        if rings:
            self.ring()
        return entry

    cdef Outcome drive(self, Wait* wait, Entry* last, Manner manner, double until) noexcept nogil:
        """Returns NEEDS_PYTHON if the caller should look for signals, and then drive on."""
        cdef void* bell = <void*>self.execution.bell
        cdef double now, deadline, signals_at = INFINITY
        cdef Entry* entry
        cdef Progress progress
        wait.operations, wait.count, wait.spin, wait.thread = &bell, 1, self.spin, this_thread()
        while last == NULL or not load_acquire(&last.completion.finished):
            exchange(&self.execution.bell.completion.finished, False)
            if (entry := self.next_call()) == NULL:
                break
            if self.execution.call == NULL:
                self.execution.begin(entry.call)
            progress = self.execution.advance(wait)
            lock(&self.mutex)
            deadline = entry.deadline
            if progress == DONE:
                self.finish(entry)
            elif progress == STALLED:
                entry.stall, entry.leg = NEEDS_TURN, self.execution.leg
            unlock(&self.mutex)
            if progress == STALLED:
                break
            if progress == DONE:
                continue
            if (now := monotonic()) >= deadline and progress == WAITING:
                self.execution.fault.trouble = EXPIRED
            if self.execution.fault.trouble:
                self.halt(&wait.gil)
                self.ring()
                break
            wait.deadline = min(deadline, until)
            if manner == POLLS:
                if poll(wait) != FINISHED:
                    break
            elif now >= until:
                break
            elif now >= signals_at or waiting.drive(wait) == NEEDS_PYTHON:
                if last != NULL:
                    return NEEDS_PYTHON
            elif last != NULL:
                signals_at = min(signals_at, now + SIGNAL_INTERVAL)
        return FINISHED

    cdef void finish(self, Entry* entry) noexcept nogil:
        """Under the mutex, or it might be let go of too soon."""
        append(&self.ended, &entry.node, entry)
        store_release(&self.has_ended, True)
        complete(entry.completion)
        if entry.wants_python:
            self.ring()

    cdef void halt(self, Gil* gil) noexcept nogil:
        """For good. The driver has set the fault."""
        cdef Entry* entry
        store_release(&self.halted, True)
        lock(&self.mutex)
        if not self.stuck.number and (entry := <Entry*>first(&self.queue)) != NULL:
            if entry.call != NULL:
                self.stuck = entry.call.header
            self.stuck.number = entry.number
            self.stuck_limit = (<Collective>entry.collective).limit
        unlock(&self.mutex)
        self.execution.withdraw(gil)

    cdef void ring(self) noexcept nogil:
        cdef uint64_t one = 1
        lock(&self.alarm.mutex)
        if self.alarm.event.fd >= 0:
            write(self.alarm.event.fd, &one, sizeof(one))
        unlock(&self.alarm.mutex)

    # The group's thread

    cdef int start_thread(self) except -1:
        cdef sigset_t blocked, before
        cdef int error = 0
        self.check_not_forked()
        if load_acquire(&self.has_thread):
            return 0
        lock(&self.mutex)
        if not load_acquire(&self.has_thread) and not load_acquire(&self.closed):
            sigfillset(&blocked)
            pthread_sigmask(SIG_SETMASK, &blocked, &before)
            error = pthread_create(&self.thread, NULL, serve, <void*>self)
            pthread_sigmask(SIG_SETMASK, &before, NULL)
            if not error:
                pthread_setname_np(self.thread, "ferrule-group")
                Py_INCREF(self)
                store_release(&self.has_thread, True)
        unlock(&self.mutex)
        if error:
            raise OSError(error, "cannot start a thread for the group")
        return 0

    cdef int hand_over(self) except -1:
        if self.next_call() != NULL:
            self.start_thread()
            self.summon()
        return 0

    cdef void summon(self) noexcept nogil:
        if not exchange(&self.summoned, True):
            sem_post(&self.summons)

    cdef void serve(self) noexcept nogil:
        cdef Wait wait
        memset(&wait, 0, sizeof(wait))
        wait.gil.saved = <PyThreadState*><void*>self  # as if it had dropped the GIL
        while not load_acquire(&self.closed):
            sem_wait(&self.summons)
            exchange(&self.summoned, False)
            while compare_and_swap(&self.driven, False, True):
                self.drive(&wait, NULL, WAITS, INFINITY)
                exchange(&self.driven, False)
                if self.next_call() == NULL:
                    break

    # For the service thread

    @property
    def fd(self):
        return self.alarm.event.fd

    @property
    def entered(self):
        """The number of this member's latest call."""
        lock(&self.mutex)
        cdef uint64_t number = self.last_number
        unlock(&self.mutex)
        return number

    @property
    def needs_reaping(self):
        return load_acquire(&self.has_ended) != 0

    def last_call(self):
        """The latest that has yet to end, if any."""
        cdef Entry* entry
        lock(&self.mutex)
        entry = <Entry*>self.queue.previous.item
        last = <object>entry.collective if entry != NULL else None
        unlock(&self.mutex)
        return last

    def claim_stalled(self):
        """The call that needs `turn_and_hand_over`, if any."""
        cdef Entry* entry
        cdef Collective stalled = None
        lock(&self.mutex)
        if (entry := <Entry*>first(&self.queue)) != NULL and entry.stall == NEEDS_TURN:
            stalled, entry.stall = <Collective>entry.collective, IN_TURN
        unlock(&self.mutex)
        return stalled

    def connect(self, int rank, Channel channel):
        self.channels.append(channel)
        self.execution.channels[rank] = <void*>channel

    def take_fault(self):
        """Clears the descriptor. What has halted the calls, if anything has."""
        cdef uint64_t rings
        read(self.alarm.event.fd, &rings, sizeof(rings))
        lock(&self.mutex)
        cdef bint stuck = self.stuck.number != 0
        unlock(&self.mutex)
        if not stuck:
            return None
        return (
            self.execution.fault, (<char*>&self.stuck)[:sizeof(Header)],
            (<char*>&self.execution.heard)[:sizeof(Header)], self.stuck_limit,
        )

    def refuse_from(self, uint64_t number):
        """New calls raise from now on. Returns the first number that cannot succeed."""
        lock(&self.mutex)
        number = min(number, self.last_number + 1, load_acquire(&self.broken_from))
        exchange(&self.broken_from, number)
        unlock(&self.mutex)
        complete(&self.execution.bell.completion)
        return number

    def fail_refused(self):
        """Fails those that are next in the queue. It is rung for again if there will be more."""
        cdef Gil gil = Gil(NULL, False)
        cdef Entry* entry
        cdef uint64_t number
        while number := self.first_refused():
            error = self.explain(number)
            self.seize()
            if self.first_refused() == number:
                self.execution.withdraw(&gil)
                take_gil(&gil)
                lock(&self.mutex)
                entry = <Entry*>pop(&self.queue)
                unlock(&self.mutex)
                self.end(<Collective>entry.collective, error)
            exchange(&self.driven, False)

    cdef uint64_t first_refused(self) noexcept:
        """The number of the first in the queue if that cannot succeed, or else 0."""
        lock(&self.mutex)
        cdef Entry* entry = <Entry*>first(&self.queue)
        cdef uint64_t number = entry.number if entry != NULL else 0
        unlock(&self.mutex)
        return number if number >= load_acquire(&self.broken_from) else 0

    def close(self):
        """Fails every call that is left."""
        cdef bint joins
        self.refuse_from(0)
        self.fail_refused()
        lock(&self.mutex)
        joins = not exchange(&self.closed, True) and load_acquire(&self.has_thread)
        unlock(&self.mutex)
        if joins:
            sem_post(&self.summons)
            with nogil:
                pthread_join(self.thread, NULL)
            Py_DECREF(self)
        self.seize()
        self.execution.free_memory()
        store_release(&self.driven, False)
        self.channels.clear()
        lock(&self.alarm.mutex)
        close_descriptor(&self.alarm.event)
        unlock(&self.alarm.mutex)
