"""The background thread, which drives the connections that no caller is driving.

It never takes the GIL, and runs nothing of the application's. It also keeps the time for every
connection, and sees them off at exit. Only this thread retires a channel, so each one that it
knows of is alive.
"""

from libc.stdint cimport uint64_t
from libc.stdio cimport fprintf, stderr
from libc.string cimport memset
from posix.time cimport CLOCK_REALTIME, clock_gettime, timespec

from ferrule._base.completion cimport ASLEEP, AWAKE
from ferrule._base.epoll cimport BATCH, epoll_event, epoll_wait
from ferrule._base.lists cimport (
    List, append, first, following, init_list, move_all, pop, unlink,
)
from ferrule._base.native cimport (
    compare_and_swap, exchange, load_acquire, monotonic, store_release,
)
from ferrule._base.system cimport POLLIN, is_ready, sched_yield
from ferrule._base.threads cimport lock, pthread_mutex_timedlock, unlock
from ferrule._progress.channel cimport SHORT_DELAY, TAKEOVER_DELAY, Channel
from ferrule._progress.ownership cimport BACKGROUND, CALLER, TO_BACKGROUND, LOOP
from ferrule._progress.watchers cimport (
    Watcher, agenda, ask_python, cancel_due, schedule, set_timer,
)
from ferrule._protocol.session cimport DRAINING, OVER, Session


cdef extern from "<pthread.h>" nogil:
    ctypedef unsigned long pthread_t
    int pthread_create(pthread_t* thread, void* attributes, void* (*run)(void*) noexcept nogil,
                       void* argument)
    int pthread_detach(pthread_t thread)
    int pthread_setname_np(pthread_t thread, const char* name)

cdef double SWEEP = 0.05
cdef double EXIT_SWEEP = 5e-3
cdef long LOCK_TIMEOUT = 200_000  # nanoseconds; then the other connections get their turn
# How long exit waits for a peer that takes nothing.
cdef double EXIT_TIMEOUT = 4.0  # while sends are unfinished
cdef double EXIT_TIMEOUT_IN_KERNEL = 1.0  # while its host has yet to take them
cdef double EXIT_GRACE = 0.25  # while only its answer is due
cdef uint64_t SMALL_FRAMES = 1024  # bytes in flight that say nothing of the peer's progress

cdef List members
cdef double next_sweep


cdef int start_background() except -1:
    """From the service thread, whose signal mask it inherits."""
    global next_sweep
    cdef pthread_t thread
    cdef int error
    init_list(&members)
    memset(&leaving, 0, sizeof(leaving))
    next_sweep = 0
    if error := pthread_create(&thread, NULL, run, NULL):
        raise OSError(error, "cannot start ferrule's background thread")
    pthread_setname_np(thread, "ferrule-io")
    pthread_detach(thread)
    return 0


cdef void* run(void* unused) noexcept nogil:
    cdef Watcher* watcher = agenda.watcher
    cdef epoll_event events[BATCH]
    cdef bint asleep
    cdef int index, count
    while True:
        asleep = compare_and_swap(&watcher.waker.state, AWAKE, ASLEEP)
        count = epoll_wait(watcher.epoll.fd, events, BATCH, -1 if asleep else 0)
        exchange(&watcher.waker.state, AWAKE)
        for index in range(count):
            if events[index].data.u64:
                serve(<Channel><void*>events[index].data.u64, True)
        serve_due(watcher)
        run_timers(monotonic())


cdef bint enter(Channel channel) noexcept nogil:
    """Gives way to callers, and does not wait long for one."""
    cdef timespec deadline
    if channel.try_enter(NULL):
        return True
    if load_acquire(&channel.contenders):
        sched_yield()
    clock_gettime(CLOCK_REALTIME, &deadline)
    deadline.tv_sec += (deadline.tv_nsec + LOCK_TIMEOUT) // 1_000_000_000
    deadline.tv_nsec = (deadline.tv_nsec + LOCK_TIMEOUT) % 1_000_000_000
    if pthread_mutex_timedlock(&channel.mutex, &deadline):
        return False
    channel.link.gil = NULL
    return True


cdef void serve(Channel channel, bint woken) noexcept nogil:
    if enter(channel):
        if channel.owner == BACKGROUND:
            channel.session.progress(woken, NULL)
        channel.leave()
    elif not woken:
        schedule(&agenda.scheduled, &channel.scheduled, <void*>channel, SHORT_DELAY)


cdef void serve_due(Watcher* watcher) noexcept nogil:
    """Those that become due again wait for the next round."""
    cdef List due
    cdef void* channel
    lock(&watcher.waker.mutex)
    move_all(&watcher.due, &due)
    while (channel := pop(&due)) != NULL:
        unlock(&watcher.waker.mutex)
        serve(<Channel>channel, False)
        lock(&watcher.waker.mutex)
    unlock(&watcher.waker.mutex)


cdef void run_timers(double now) noexcept nogil:
    global next_sweep
    cdef List scheduled
    cdef void* channel
    cdef bint exiting = load_acquire(&leaving.requested)
    lock(&agenda.mutex)
    if not exiting and (not agenda.timer_at or now < agenda.timer_at):
        unlock(&agenda.mutex)
        return
    agenda.timer_at = 0
    while (channel := pop(&agenda.new)) != NULL:
        append(&members, &(<Channel>channel).member, channel)
    move_all(&agenda.scheduled, &scheduled)
    while (channel := pop(&scheduled)) != NULL:
        unlock(&agenda.mutex)
        visit(<Channel>channel, now)
        lock(&agenda.mutex)
    unlock(&agenda.mutex)
    if now >= next_sweep:
        next_sweep = now + SWEEP
        sweep(now)
    if exiting and see_all_off(now):
        store_release(&leaving.done, True)
    if first(&members) != NULL:
        lock(&agenda.mutex)
        set_timer(now + EXIT_SWEEP if exiting else next_sweep)
        unlock(&agenda.mutex)


cdef void visit(Channel channel, double now) noexcept nogil:
    """Takes over from a caller that has stayed away, and sends what was held back."""
    cdef double delay
    cdef bint corked
    if not channel.try_enter(NULL):
        delay = channel.visit_delay or TAKEOVER_DELAY
        schedule(&agenda.scheduled, &channel.scheduled, <void*>channel, delay)
        return
    if channel.disconnected:
        unlock(&channel.mutex)
        retire(channel)
        return
    delay = SHORT_DELAY if channel.sleepers else TAKEOVER_DELAY
    corked = channel.link.corked or channel.link.stream.corked
    channel.visit_delay = SHORT_DELAY if corked else delay
    channel.scheduled_within = channel.link.corked = 0
    channel.link.stream.progress(False)
    if channel.attended:
        channel.attended, channel.attended_at = False, now
    if channel.owner == CALLER and now - channel.attended_at >= 0.9 * delay:
        channel.move(TO_BACKGROUND, NULL)
    elif channel.owner == CALLER:
        channel.schedule(delay)
    channel.leave()


cdef void retire(Channel channel) noexcept nogil:
    """The service thread may free it as soon as it has been asked."""
    cancel_due(agenda.watcher, &channel.due)
    lock(&agenda.mutex)
    unlink(&channel.scheduled)
    unlink(&channel.member)
    unlock(&agenda.mutex)
    ask_python(&channel.for_python, <void*>channel, &channel.is_retired)


cdef void sweep(double now) noexcept nogil:
    cdef bint relieves = find_held_up_loops()
    cdef void* channel = first(&members)
    while channel != NULL:
        tick(<Channel>channel, now, relieves)
        channel = following(&(<Channel>channel).member)


cdef bint find_held_up_loops() noexcept nogil:
    """Those that have had work since the last sweep, and have not come round to it."""
    cdef Watcher* loop
    cdef uint64_t turns
    cdef bint found = False
    lock(&agenda.mutex)
    loop = <Watcher*>first(&agenda.loops)
    while loop != NULL:
        turns = load_acquire(&loop.turns)
        if turns != loop.turns_seen:
            loop.turns_seen, loop.held_up = turns, False
        elif not loop.held_up and is_ready(loop.epoll.fd, POLLIN):
            found = loop.held_up = True
        loop = <Watcher*>following(&loop.node)
    unlock(&agenda.mutex)
    return found


cdef void tick(Channel channel, double now, bint relieves) noexcept nogil:
    cdef uint64_t traffic = load_acquire(&channel.traffic)
    if traffic != load_acquire(&channel.traffic_seen):
        store_release(&channel.traffic_seen_at, <uint64_t>(1e6 * now))
        store_release(&channel.traffic_seen, traffic)
    if load_acquire(&channel.finished):
        ask_python(&channel.for_python, <void*>channel, NULL)
    relieves = relieves and not load_acquire(&channel.in_background)
    if not relieves and now < channel.next_tick and not load_acquire(&channel.needs_ticks):
        return
    if not enter(channel):
        channel.next_tick = 0
        return
    channel.next_tick = now + channel.tick_interval - SWEEP / 2
    if channel.owner == LOOP and channel.watcher.held_up:
        channel.move(TO_BACKGROUND, NULL)
    channel.session.tick(now)
    channel.leave()


cdef bint see_all_off(double now) noexcept nogil:
    cdef void* channel = first(&members)
    cdef bint done = True
    while channel != NULL:
        done &= see_off(<Channel>channel, now)
        channel = following(&(<Channel>channel).member)
    return done


cdef bint see_off(Channel channel, double now) noexcept nogil:
    """Closes it, and waits while the peer is taking data. Returns whether it is over."""
    cdef double limit = EXIT_GRACE
    cdef uint64_t delivery
    cdef bint over
    if not enter(channel):
        return False
    if not channel.delivered_at:
        channel.session.close(NULL, leaving.reason if leaving.failed else NULL)
        channel.move(TO_BACKGROUND, NULL)
        channel.session.write_pending()
    if channel.session.state != OVER:
        delivery = count_taken(channel.session)
        if delivery != channel.delivery or not channel.delivered_at:
            channel.delivery, channel.delivered_at = delivery, now
        if channel.session.state < DRAINING and not channel.session.close_sent:
            limit = EXIT_TIMEOUT
        elif channel.session.writer.has_output() or channel.link.stream.undelivered():
            limit = EXIT_TIMEOUT_IN_KERNEL
        if now - channel.delivered_at > limit:
            give_up(channel, limit)
    over = channel.session.state == OVER
    channel.leave()
    return over


cdef uint64_t count_taken(Session session) noexcept nogil:
    """While sends wait to be asked for, our answers to the peer's flushes must not count."""
    if (
        session.outbox.is_idle()
        or not session.accessor.is_idle()
        or session.writer.offered
        or first(&session.writer.sending) != NULL
        or first(&session.writer.committing) != NULL
    ):
        return session.count_delivery()
    return session.outbox.committed - session.stream.undelivered() // SMALL_FRAMES


cdef void give_up(Channel channel, double waited) noexcept nogil:
    cdef bint clean = channel.session.close_sent and not channel.session.reader.peer_closed
    cdef const char* loss = NULL
    if not channel.session.give_up():
        loss = "not everything has reached"
    elif clean and channel.session.writer.has_output():
        loss = "every message but not the clean end will reach"
    if loss != NULL:
        fprintf(stderr, "ferrule: exiting although %s %s, which has taken nothing for %g s\n",
                loss, channel.peer_text, waited)
