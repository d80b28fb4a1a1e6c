"""What a connection is doing, for `stats()` and for the text of a timeout."""

from libc.stdlib cimport free, malloc

from ferrule._base.descriptors cimport generation
from ferrule._base.lists cimport first, following
from ferrule._base.native cimport load_acquire, monotonic
from ferrule._base.table cimport table_get
from ferrule._base.threads cimport Gil, take_gil, unlock
from ferrule._protocol.frames cimport cost_of, is_reserved, table_size
from ferrule._protocol.inbox cimport Inbox
from ferrule._protocol.message cimport DISCARD, PROBE, Mailbox, Message, Receive
from ferrule._protocol.outbox cimport TagQueue

cdef enum:
    LOOKED_AT = 32  # messages, so that a loop of short timeouts is cheap behind a long queue
    TAGS_NAMED = 8
    WORK_PER_ITEM = 64  # as bytes copied

cdef struct Pending:
    size_t sends, receives
    Obstacle obstacle
    uint64_t* tags  # each followed by its count of messages
    size_t tag_count

cdef tuple BLOCKED_ON = (None, "max_buffered", "max_buffered", "transport")


cdef Obstacle obstacle_to(Outbox outbox, Send* send) noexcept nogil:
    """For one that has not finished."""
    cdef TagQueue* tag_queue = <TagQueue*>table_get(&outbox.tag_queues, send.tag)
    cdef uint64_t size
    if not send.unpaid:
        return PEER_IS_FULL if tag_queue != NULL and tag_queue.blocked else TRANSPORT
    size = send.transfer.source.size - table_size(send.parts)
    return NEEDS_RECEIVE if cost_of(size, send.parts) > outbox.peer_max_buffered else PEER_IS_FULL


cdef str explain_obstacle(Channel channel, Obstacle obstacle):
    limit = channel.session.outbox.peer_max_buffered
    if obstacle == PEER_IS_FULL:
        return f"; the peer holds its max_buffered of {limit} bytes unread"
    if obstacle == NEEDS_RECEIVE:
        return f"; it is over the peer's max_buffered of {limit} bytes, and no receive has asked"
    return "; the transport has yet to take all of it" if obstacle == TRANSPORT else ""


cdef str explain_queue(Channel channel, uint64_t tag):
    """What a receive on this tag might have been meant for."""
    cdef Gil gil = Gil(NULL, False)
    cdef uint64_t[LOOKED_AT] found
    cdef Message* message
    cdef int count = 0, index
    cdef bint arriving
    if channel.generation != generation:
        return ""
    channel.enter(&gil)
    arriving = is_arriving(channel, tag)
    message = <Message*>first(&channel.session.inbox.arrivals)
    while message != NULL and count < LOOKED_AT:
        found[count], count = message.tag, count + 1
        message = <Message*>following(&message.in_arrivals)
    unlock(&channel.mutex)
    take_gil(&gil)
    if arriving:
        return "; one has begun to arrive"
    tags = sorted({found[index] for index in range(count) if not is_reserved(found[index])} - {tag})
    if not tags:
        return ""
    named = ", ".join(map(str, tags[:TAGS_NAMED]))
    more = " and perhaps others" if message != NULL or len(tags) > TAGS_NAMED else ""
    return f"; messages are queued with tag{'s' if len(tags) > 1 else ''} {named}{more}"


cdef bint is_arriving(Channel channel, uint64_t tag) noexcept nogil:
    cdef Mailbox* box = <Mailbox*>table_get(&channel.session.inbox.mailboxes, tag)
    return box != NULL and first(&box.messages) != NULL


cdef void count_sends(Outbox outbox, Pending* pending) noexcept nogil:
    cdef Send* send = <Send*>first(&outbox.sends)
    if send != NULL:
        pending.obstacle = obstacle_to(outbox, send)
    while send != NULL:
        pending.sends += not is_reserved(send.tag)
        send = <Send*>following(&send.in_order)


cdef void count_receives(Inbox inbox, Pending* pending) noexcept nogil:
    cdef Receive* receive = <Receive*>first(&inbox.receives)
    while receive != NULL:
        if receive.mode != PROBE and receive.mode != DISCARD and not is_reserved(receive.tag):
            pending.receives += 1
        receive = <Receive*>following(&receive.in_inbox)


cdef void count_queued(Inbox inbox, Pending* pending) noexcept nogil:
    cdef Mailbox* box
    cdef Message* message
    cdef uint64_t count
    cdef size_t index
    inbox.link.expect_work(WORK_PER_ITEM * inbox.mailboxes.count)
    pending.tags = <uint64_t*>malloc(2 * sizeof(uint64_t) * (inbox.mailboxes.count + 1))
    for index in range(inbox.mailboxes.capacity if pending.tags != NULL else 0):
        box = <Mailbox*>inbox.mailboxes.entries[index].value
        if box == NULL or is_reserved(box.tag):
            continue
        count, message = 0, <Message*>first(&box.messages)
        while message != NULL:
            count += message.receive == NULL
            message = <Message*>following(&message.in_mailbox)
        if count:
            pending.tags[2 * pending.tag_count] = box.tag
            pending.tags[2 * pending.tag_count + 1] = count
            pending.tag_count += 1


def activity(Channel channel):
    """The keys of `stats()` that tell what is under way."""
    cdef Gil gil = Gil(NULL, False)
    cdef Outbox outbox = channel.session.outbox
    cdef Inbox inbox = channel.session.inbox
    cdef Pending pending = Pending(0, 0, NO_OBSTACLE, NULL, 0)
    cdef bint ours = channel.generation == generation
    cdef uint64_t got, put
    cdef double idle = 0
    cdef size_t index
    if ours:  # in a forked child, the lists may be half changed
        channel.enter(&gil)
        count_sends(outbox, &pending)
        count_receives(inbox, &pending)
        count_queued(inbox, &pending)
    got, put = channel.session.accessor.bytes_got, channel.session.accessor.bytes_put
    if ours:
        unlock(&channel.mutex)
    take_gil(&gil)
    if ours and pending.tags == NULL:
        raise MemoryError
    try:
        queued = [
            (pending.tags[2 * index], pending.tags[2 * index + 1])
            for index in range(pending.tag_count)
        ]
    finally:
        free(pending.tags)
    if load_acquire(&channel.traffic) == load_acquire(&channel.traffic_seen):
        idle = max(0.0, monotonic() - 1e-6 * load_acquire(&channel.traffic_seen_at))
    return {
        "sends_pending": pending.sends,
        "receives_pending": pending.receives,
        "queued_by_tag": dict(sorted(queued)),
        "blocked_on": BLOCKED_ON[<int>pending.obstacle],
        "bytes_got": got,
        "bytes_put": put,
        "idle_seconds": idle,
    }
