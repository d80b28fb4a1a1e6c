"""Zero-copy over RDMA: what is lent or exposed, and how copies are spread over the rails.

Registering memory costs about as much as copying it. So a message is lent only if its memory is
registered already, or is large enough for one piece to be registered while another moves.
"""

cimport cython
from libc.stdio cimport snprintf
from libc.stdlib cimport calloc, free
from libc.string cimport strcpy

from ferrule._base.epoll cimport EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLLIN, control
from ferrule._base.lists cimport append, first, following, init_list, pop, unlink
from ferrule._base.native cimport add_atomically, store_release
from ferrule._base.segments cimport find_segment, segment_offset, segment_size
from ferrule._protocol.frames cimport MAX_EAGER
from ferrule._protocol.stream cimport COPIED, COPYING, REFUSED, SLOW_PATH_SIZE
from ferrule._transports.rdma cimport libs
from ferrule._transports.rdma.grants cimport WORTH_PINNING, explain_pin, is_bindable
from ferrule._transports.rdma.pins cimport Span, make_pin, merged_spans, release_pin
from ferrule._transports.rdma.rail cimport Rail

cdef enum:
    MAX_LOANS = 16
    MAX_ACCESSES = 64
    MAX_SEGMENTS = 1024  # of a grant; each takes a window
    STRIPE = 1 << 20  # the least that is worth another rail
    LIMIT_SHARE = 4  # memory that is registered for one use takes at most this part of the limit
    NO_RAIL = -1

cdef const char* LOOSE_WINDOWS = (
    "Soft-RoCE cannot lend part of a registered buffer safely, so it is copied or registered anew"
)


cdef inline char* place_of(Segments* memory, uint64_t offset, uint64_t* size) noexcept nogil:
    """Cuts `size` to the bytes that lie together there."""
    cdef size_t index = find_segment(memory, offset)
    size[0] = min(size[0], memory.items[index].end - offset)
    return memory.items[index].start + (offset - segment_offset(memory, index))


cdef void explain_limit(char* slow_path, uint64_t size, uint64_t limit) noexcept nogil:
    snprintf(
        slow_path, SLOW_PATH_SIZE,
        "a transfer of %lu bytes was copied, since the locked-memory limit is %lu bytes; "
        "raise it with `ulimit -l`", size, limit,
    )


cdef inline int rails_for(uint64_t size) noexcept nogil:
    return max(1, <int>min(size // STRIPE, <uint64_t>MAX_RAILS))


@cython.final
@cython.no_gc
cdef class RdmaMemory(RemoteMemory):
    def __init__(self, RdmaStream stream not None, Pins pins not None, int epoll):
        self.stream, self.pins, self.epoll = stream, pins, epoll
        self.lock_limit = stream.pair.domain.lock_limit()
        self.min_message = MAX_EAGER + 1
        self.max_reads, self.max_in_flight = MAX_LOANS, MAX_ACCESSES
        init_list(&self.grants)
        init_list(&self.copies)
        init_list(&self.ended_copies)

    # Rails

    cdef void attach(self, void* rail) noexcept nogil:
        cdef int index = (<Rail>rail).index
        self.drop(index, NULL)
        self.rails[index], self.rail_count = rail, max(self.rail_count, index + 1)
        self.busy = self.unflushed = True
        (<Rail>rail).grantor.slow_path = self.stream.slow_path
        (<Rail>rail).grantor.begin(<Grant*>first(&self.grants))
        if control(self.epoll, EPOLL_CTL_ADD, (<Rail>rail).stream.fd, EPOLLIN, 0):
            (<Rail>rail).stream.halt("out of memory")

    cdef void drop(self, int index, Gil* gil) noexcept nogil:
        """Copies that were under way on it end short, and its keys are gone."""
        cdef void* rail = self.rails[index]
        cdef Grant* grant = <Grant*>first(&self.grants)
        cdef Copy* copy = <Copy*>first(&self.copies)
        if rail == NULL:
            return
        (<Rail>rail).queue.abandon(gil)
        while grant != NULL:
            (<Rail>rail).grantor.revoke(grant)
            grant = <Grant*>following(&grant.node)
        (<Rail>rail).grantor.finish_closing(gil)
        while copy != NULL:
            (<Posting*>copy.handle).newest[index] = 0
            if (<Posting*>copy.handle).pinned_rail == index:
                release_pin((<Posting*>copy.handle).temporary, gil)
                (<Posting*>copy.handle).temporary = NULL
            copy = <Copy*>following(&copy.node)
        control(self.epoll, EPOLL_CTL_DEL, (<Rail>rail).stream.fd, 0, 0)
        self.rails[index], self.can_post, self.stream.needs_service = NULL, True, True
        store_release(&(<Rail>rail).is_dropped, True)

    cdef void want(self, int rails) noexcept nogil:
        if <uint64_t>rails > self.wanted:
            store_release(&self.wanted, rails)
            self.stream.needs_service = True

    # The owner's side

    cdef bint register(self, Segments* memory, bint writable,
                       Registration* registration) noexcept nogil:
        """It is opened on each rail as that comes, and again on one that is dialed again."""
        cdef uint64_t unregistered = 0
        cdef int rails = rails_for(memory.size)
        cdef Grant* grant
        if memory.strided or memory.count > MAX_SEGMENTS:
            return False
        if rails > 1 and self.count_unregistered(memory, 0, MAX_SEGMENTS, &unregistered):
            if self.pins.pd == NULL or self.pins.loose_windows:
                unregistered = memory.size
            if rails * unregistered > self.lock_limit // LIMIT_SHARE:  # each adapter locks it anew
                rails = 1
        self.want(rails)
        if (grant := self.grant(memory, 0, rails, registration)) != NULL:
            grant.writable = writable
        return grant != NULL

    cdef bint lend(self, Segments* memory, uint64_t offset,
                   Registration* registration) noexcept nogil:
        cdef uint64_t size = memory.size - offset, unregistered = 0
        cdef int most = min(size // WORTH_PINNING, <uint64_t>MAX_SEGMENTS), count, rails
        cdef Grant* grant
        if memory.count > MAX_SEGMENTS:
            return False
        if (count := self.count_unregistered(memory, offset, most, &unregistered)) > most:
            return False
        if unregistered > self.lock_limit // LIMIT_SHARE:
            explain_limit(self.stream.slow_path, size, self.lock_limit)
            return False
        rails = 1 if count else rails_for(size)  # registering is slower than one adapter
        self.want(rails)
        if self.rails[0] == NULL:
            return False
        if (grant := self.grant(memory, offset, rails, registration)) != NULL:
            grant.is_loan = True
        return grant != NULL

    cdef int count_unregistered(self, Segments* memory, uint64_t offset, int most,
                                uint64_t* size) noexcept nogil:
        """Segments, whose bytes are added to `size`. It gives up with a count above `most`, also
        for memory that the application registered in vain: that is never registered again.
        """
        cdef size_t first_index = find_segment(memory, offset), index
        cdef uint64_t start, end
        cdef Span span
        cdef int count = 0
        cdef Pin* pin
        for index in range(first_index, memory.count):
            start = <uint64_t>memory.items[index].start
            end = start + segment_size(memory, index)
            start += offset - segment_offset(memory, index) if index == first_index else 0
            span = Span(start, end)
            while start < end and count <= most:
                if (pin := self.pins.find(start)) == NULL:
                    count, size[0] = count + 1, size[0] + end - start
                    break
                if not is_bindable(pin, self.stream.slow_path):
                    count = most + 1
                elif self.pins.opens_too_much(pin, span):
                    strcpy(self.stream.slow_path, LOOSE_WINDOWS)
                    count = most + 1
                start = pin.end
                release_pin(pin, NULL)
            if count > most:
                break
        return count

    cdef Grant* grant(self, Segments* memory, uint64_t offset, int rails,
                      Registration* registration) noexcept nogil:
        cdef Grant* grant = <Grant*>calloc(1, sizeof(Grant))
        cdef int index
        if grant != NULL:
            grant.spans = merged_spans(memory, offset, &grant.count)
        if grant == NULL or grant.spans == NULL:
            free(grant)
            return NULL
        self.last_grant += 1
        grant.number, grant.rails, self.unflushed = self.last_grant, rails, True
        append(&self.grants, &grant.node, grant)
        for index in range(self.rail_count):
            if self.rails[index] != NULL and (<Rail>self.rails[index]).grantor.current == NULL:
                (<Rail>self.rails[index]).grantor.begin(grant)
        registration[0] = Registration(grant.number, grant)
        return grant

    cdef void deregister(self, Registration* registration) noexcept nogil:
        cdef Grant* grant = <Grant*>registration.handle
        cdef int index
        for index in range(self.rail_count):
            if self.rails[index] != NULL:
                (<Rail>self.rails[index]).grantor.revoke(grant)
        unlink(&grant.node)
        free(grant.spans)
        free(grant)
        registration.handle, self.unflushed, self.revoking = NULL, True, True

    cdef void flush(self, Gil* gil) noexcept nogil:
        cdef void* rail
        cdef int index
        for index in range(self.rail_count if self.revoking else 0):
            if self.stream.ending.kind:
                self.drop(index, gil)
            elif (rail := self.rails[index]) != NULL:
                (<Rail>rail).grantor.invalidate(gil)
        for index in range(self.rail_count if self.revoking else 0):
            if (rail := self.rails[index]) != NULL:
                (<Rail>rail).queue.wait_for((<Rail>rail).grantor.last_invalidation, gil)
                if (<Rail>rail).stream.ending.kind:
                    self.drop(index, gil)
                else:
                    (<Rail>rail).grantor.finish_closing(gil)
        self.unflushed = self.revoking = False
        self.advance(gil)

    # The reader's and the writer's side

    cdef bint submit(self, Copy* copy) noexcept nogil:
        cdef Posting* posting
        if self.rails[0] == NULL or (posting := <Posting*>calloc(1, sizeof(Posting))) == NULL:
            return False
        posting.copy, posting.failed_at = copy, copy.size
        copy.handle, copy.state, copy.issued, copy.done = posting, COPYING, 0, 0
        append(&self.copies, &copy.node, copy)
        self.unflushed = True
        return True

    cdef bint has_work(self) noexcept nogil:
        cdef int index
        for index in range(self.rail_count):
            if self.rails[index] != NULL:
                (<Rail>self.rails[index]).stream.reap()
                if (<Rail>self.rails[index]).has_news():
                    return True
        return self.can_post or first(&self.ended_copies) != NULL

    cdef Copy* poll(self, Gil* gil) noexcept nogil:
        if first(&self.ended_copies) == NULL:
            self.advance(gil)
        return <Copy*>pop(&self.ended_copies)

    cdef void advance(self, Gil* gil) noexcept nogil:
        cdef Copy* later
        cdef Copy* copy
        cdef Posting* posting
        cdef Step step = POSTED
        cdef void* rail
        cdef int index
        for index in range(self.rail_count):
            if (rail := self.rails[index]) == NULL:
                continue
            (<Rail>rail).stream.reap()
            self.moves += (<Rail>rail).queue.retire(gil)
            (<Rail>rail).keys.read()
            if (<Rail>rail).stream.ending.kind:
                self.drop(index, gil)
            elif not self.revoking:  # so that windows are invalidated before more are bound
                (<Rail>rail).grantor.advance(self.last_grant, gil)
        later, self.can_post = <Copy*>first(&self.copies), False
        while (copy := later) != NULL:
            later, posting = <Copy*>following(&copy.node), <Posting*>copy.handle
            while step != NO_ROOM and not posting.stopped:
                if (step := self.post_next(posting, gil)) != POSTED:
                    break
            if posting.stopped and not posting.in_flight:
                self.end(copy, gil)
                append(&self.ended_copies, &copy.node, copy)
        for index in range(self.rail_count):
            if self.rails[index] != NULL:
                (<Rail>self.rails[index]).queue.post()

    cdef Step post_next(self, Posting* posting, Gil* gil) noexcept nogil:
        """One work request. If that can never be, it stops the posting."""
        cdef Copy* copy = posting.copy
        cdef uint64_t together = copy.size - copy.issued, size, address
        cdef char* local = place_of(copy.local, copy.local_offset + copy.issued, &together)
        cdef Pin* pin = posting.temporary
        cdef Record* key = NULL
        cdef void* rail = self.rails[0]
        cdef int index
        size = together
        address = <uint64_t>place_of(copy.remote, copy.remote_offset + copy.issued, &size)
        if pin != NULL and not pin.start <= <uint64_t>local < pin.end:
            release_pin(pin, gil)
            posting.temporary = NULL
        if (index := self.choose_rail(posting, address, &key)) == NO_RAIL:
            if key != NULL:
                return NO_ROOM
            if rail == NULL or not (<Rail>rail).keys.heard or (<Rail>rail).keys.settled >= copy.key:
                posting.stopped = True
            return NO_KEY_YET
        rail, size = self.rails[index], min(size, key.end - address)
        if (pin := self.pin_local(posting, index, <uint64_t>local, together, gil)) != NULL:
            size = min(size, pin.end - <uint64_t>local)
        size = (<Rail>rail).queue.transfer(posting, local, size, pin, address, key.key)
        release_pin(pin, gil)
        posting.newest[index] = (<Rail>rail).queue.added
        copy.issued += size
        posting.stopped = copy.issued == copy.size
        return POSTED if size else NO_ROOM

    cdef int choose_rail(self, Posting* posting, uint64_t address, Record** key) noexcept nogil:
        """The least busy one that has a key and room. With NO_RAIL, `key` says if any has a key."""
        cdef uint64_t least = <uint64_t>-1
        cdef int chosen = NO_RAIL, index
        cdef Record* found
        cdef void* rail
        for index in range(self.rail_count):
            if (rail := self.rails[index]) == NULL:
                continue
            if (found := (<Rail>rail).keys.find(posting.copy.key, address)) == NULL:
                continue
            if posting.temporary != NULL and posting.pinned_rail == index:
                key[0] = found
                return index if (<Rail>rail).queue.takes_transfer() else NO_RAIL
            if (<Rail>rail).queue.takes_transfer() and (<Rail>rail).queue.bytes_in_flight < least:
                chosen, least, key[0] = index, (<Rail>rail).queue.bytes_in_flight, found
            elif chosen == NO_RAIL:
                key[0] = found
        return chosen

    cdef Pin* pin_local(self, Posting* posting, int index, uint64_t start, uint64_t size,
                        Gil* gil) noexcept nogil:
        """NULL if the scratch is to be used. The caller releases it."""
        cdef void* rail = self.rails[index]
        cdef int access = 0 if posting.copy.writing else libs.IBV_ACCESS_LOCAL_WRITE
        cdef Pin* pin = (<Rail>rail).pins.find(start)
        if pin != NULL:
            if pin.mr != NULL and pin.access & access == access:
                return pin
            explain_pin(pin, self.stream.slow_path)
            release_pin(pin, gil)
            return NULL
        if posting.temporary == NULL:
            if size < WORTH_PINNING or posting.pinning_failed:
                return NULL
            if (<Rail>rail).lock_limit // LIMIT_SHARE < 4 * WORTH_PINNING:
                explain_limit(self.stream.slow_path, posting.copy.size, (<Rail>rail).lock_limit)
                posting.pinning_failed = True
                return NULL
            if access and (<Rail>rail).iwarp:  # where the answer to a read arrives as a write
                access |= libs.IBV_ACCESS_REMOTE_WRITE
            size = size if size < 2 * WORTH_PINNING else WORTH_PINNING
            pin = make_pin((<Rail>rail).grantor.pd, Span(start, start + size), access, gil)
            if pin == NULL or pin.mr == NULL:
                if pin != NULL:
                    explain_pin(pin, self.stream.slow_path)
                release_pin(pin, gil)
                posting.pinning_failed = True
                return NULL
            posting.temporary, posting.pinned_rail = pin, index
        if posting.pinned_rail != index:
            return NULL
        add_atomically(&posting.temporary.users, 1)
        return posting.temporary

    cdef void end(self, Copy* copy, Gil* gil) noexcept nogil:
        cdef Posting* posting = <Posting*>copy.handle
        copy.done = min(copy.issued, posting.failed_at)
        copy.state, copy.handle = COPIED if copy.done == copy.size else REFUSED, NULL
        release_pin(posting.temporary, gil)
        free(posting)

    cdef void cancel(self, Copy* copy) noexcept nogil:
        cdef Posting* posting = <Posting*>copy.handle
        cdef void* rail
        cdef int index
        for index in range(self.rail_count if posting != NULL else 0):
            if (rail := self.rails[index]) != NULL and posting.in_flight:
                if not self.stream.ending.kind:
                    (<Rail>rail).queue.wait_for(posting.newest[index], NULL)
                if (<Rail>rail).queue.retired < posting.newest[index]:
                    self.drop(index, NULL)
        unlink(&copy.node)
        if posting != NULL:
            self.end(copy, NULL)
        self.can_post = True  # others may have ended meanwhile, and there is room
