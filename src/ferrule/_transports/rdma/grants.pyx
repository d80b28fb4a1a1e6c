"""Opens memory to the peer on one rail, sends it the keys, and takes them back.

Where the device has memory windows every key is one, and it works on this rail alone. Elsewhere a
key is a registration's own, in a protection domain that only this rail uses. A key follows its
bind on the same queue pair, so it is valid when it arrives.
"""

cimport cython
from libc.errno cimport EFAULT
from libc.stdio cimport snprintf
from libc.stdlib cimport calloc, free, realloc
from libc.string cimport memcpy, memmove
from posix.uio cimport iovec

from ferrule._base.lists cimport following
from ferrule._base.threads cimport drop_gil
from ferrule._protocol.stream cimport SLOW_PATH_SIZE
from ferrule._transports.rdma.keys cimport DROP, KEY, SETTLED
from ferrule._transports.rdma.pins cimport make_pin, release_pin
from ferrule._transports.rdma.verbs cimport explain_registration

cdef enum:
    REGION_PIECE = 64 << 20  # that is registered in one turn
    MAX_SPARE = 64
    MAX_BACKLOG = 2048  # bytes of records

cdef uint64_t MAX_WINDOW = 1ULL << 31  # mlx5's


cdef void explain_pin(Pin* pin, char* slow_path) noexcept nogil:
    """Says why it is of no use."""
    if pin.error and pin.error != EFAULT:
        explain_registration(slow_path, SLOW_PATH_SIZE, pin.end - pin.start, pin.error)
    elif pin.error or pin.mr != NULL:
        snprintf(slow_path, SLOW_PATH_SIZE, "read-only memory takes no window, so it is copied")
    else:
        snprintf(slow_path, SLOW_PATH_SIZE,
                 "the RDMA device has no memory windows, so registered buffers are copied")


cdef bint is_bindable(Pin* pin, char* slow_path) noexcept nogil:
    if pin.mr != NULL and pin.access & libs.IBV_ACCESS_MW_BIND:
        return True
    explain_pin(pin, slow_path)
    return False


@cython.final
@cython.no_gc
cdef class Grantor:
    def __init__(self, WorkQueue queue not None, Pins pins not None, int rail):
        self.queue, self.stream, self.pins, self.rail = queue, queue.stream, pins, rail
        self.pd = self.stream.pair.domain.pd
        self.settled = <uint64_t>-1  # so that the peer hears at once that this side has the rail

    def __dealloc__(self):
        free(self.records)

    cdef void begin(self, Grant* grant) noexcept nogil:
        """Goes on to this one, or the next that is for this rail."""
        while grant != NULL and grant.rails <= self.rail:
            grant = <Grant*>following(&grant.node)
        self.current, self.span = grant, 0
        if grant != NULL:
            self.address = grant.spans[0].start

    cdef bint has_work(self) noexcept nogil:
        if self.urgent:
            return self.stream.data_room() > 0
        return self.current != NULL and self.queue.has_room()

    cdef void advance(self, uint64_t newest, Gil* gil) noexcept nogil:
        """Binds nothing while keys wait to be sent. A window has only 256 keys, and would come
        round to one that a stopped peer has yet to use.
        """
        cdef uint64_t settled
        if self.urgent:
            self.send_records()
        if self.urgent:
            return
        while self.current != NULL and self.queue.has_room() and self.open_next(gil):
            pass
        settled = newest if self.current == NULL else self.current.number - 1
        if self.rail == 0 and settled != self.settled:
            self.settled, self.urgent = settled, True
            self.add_record(Record(SETTLED, 0, settled, 0, 0))
        if self.urgent or self.size >= MAX_BACKLOG:
            self.queue.post()
            self.send_records()

    cdef bint open_next(self, Gil* gil) noexcept nogil:
        """Makes one key. Returns whether that was quick, so that another may follow now."""
        cdef Grant* grant = self.current
        cdef Span span = Span(self.address, grant.spans[self.span].end)
        cdef int access = libs.IBV_ACCESS_REMOTE_READ
        cdef Opening* opening = NULL
        cdef bint fresh = False
        cdef Pin* pin
        if grant.writable:
            access |= libs.IBV_ACCESS_REMOTE_WRITE
        if (pin := self.pin_for(span, access, &fresh, gil)) != NULL:
            opening = self.new_opening(gil)
        if opening == NULL:
            release_pin(pin, gil)
            self.begin(<Grant*>following(&grant.node))
            return False
        span.end = min(span.end, pin.end, span.start + MAX_WINDOW)
        if opening.window != NULL:
            opening.key = libs.ibv_inc_rkey(opening.window.rkey)
            self.queue.bind(opening.window, opening.key, pin, span, access)
        else:
            opening.key = pin.mr.rkey
        opening.pin, opening.next = pin, grant.openings[self.rail]
        grant.openings[self.rail], self.urgent = opening, True
        self.add_record(Record(KEY, opening.key, grant.number, span.start, span.end))
        if span.end < grant.spans[self.span].end:
            self.address = span.end
        elif self.span + 1 < grant.count:
            self.span += 1
            self.address = grant.spans[self.span].start
        else:
            self.begin(<Grant*>following(&grant.node))
        return not fresh or span.end - span.start < WORTH_PINNING

    cdef Pin* pin_for(self, Span rest, int access, bint* fresh, Gil* gil) noexcept nogil:
        """Of the first bytes of `rest`, or NULL. A loan is registered while it is being read."""
        cdef uint64_t piece = WORTH_PINNING if self.current.is_loan else REGION_PIECE
        cdef Pin* pin = NULL
        if rest.end - rest.start >= 2 * piece:
            rest.end = rest.start + piece
        if self.pins.pd == NULL:
            if access & libs.IBV_ACCESS_REMOTE_WRITE:
                access |= libs.IBV_ACCESS_LOCAL_WRITE
            pin, fresh[0] = make_pin(self.pd, rest, access, gil), True
            if pin == NULL or pin.mr != NULL:
                return pin
            explain_pin(pin, self.slow_path)
        else:
            pin = self.pins.find(rest.start)
            if pin == NULL or self.pins.opens_too_much(pin, self.current.spans[self.span]):
                release_pin(pin, gil)
                pin, fresh[0] = self.pins.share(rest, gil), True
            if pin == NULL or is_bindable(pin, self.slow_path):
                return pin
        release_pin(pin, gil)
        return NULL

    cdef Opening* new_opening(self, Gil* gil) noexcept nogil:
        cdef Opening* opening = self.spare
        if opening != NULL:
            self.spare, self.spare_count = opening.next, self.spare_count - 1
            return opening
        if (opening := <Opening*>calloc(1, sizeof(Opening))) == NULL or self.pins.pd == NULL:
            return opening
        drop_gil(gil)
        opening.window = libs.ibv_alloc_mw(self.pd, libs.IBV_MW_TYPE_2)
        if opening.window != NULL:
            return opening
        snprintf(self.slow_path, SLOW_PATH_SIZE, "the RDMA device has run out of memory windows")
        free(opening)
        return NULL

    cdef void add_record(self, Record record) noexcept nogil:
        cdef char* grown
        if self.size + sizeof(Record) > self.capacity:
            if (grown := <char*>realloc(self.records, 2 * self.capacity + 256)) == NULL:
                self.stream.halt("out of memory")
                return
            self.records, self.capacity = grown, 2 * self.capacity + 256
        memcpy(self.records + self.size, &record, sizeof(Record))
        self.size += sizeof(Record)

    cdef void send_records(self) noexcept nogil:
        cdef iovec unsent = iovec(self.records, self.size)
        cdef size_t sent
        if self.size:
            sent = self.stream.write(&unsent, 1)
            self.size -= sent
            memmove(self.records, self.records + sent, self.size)
        self.urgent = self.urgent and self.size > 0

    cdef void revoke(self, Grant* grant) noexcept nogil:
        """Its keys are gone only after `invalidate` and `finish_closing`."""
        cdef Opening* opening
        if self.current == grant:
            self.begin(<Grant*>following(&grant.node))
        if grant.openings[self.rail] != NULL:
            self.add_record(Record(DROP, 0, grant.number, 0, 0))
        while (opening := grant.openings[self.rail]) != NULL:
            grant.openings[self.rail] = opening.next
            opening.next, self.closing = self.closing, opening

    cdef void invalidate(self, Gil* gil) noexcept nogil:
        cdef Opening* opening = self.closing
        if opening == NULL or opening.window == NULL:
            return
        while opening != NULL:
            self.queue.invalidate(opening.key, gil)
            opening = opening.next
        self.last_invalidation = self.queue.added
        self.queue.post()

    cdef void finish_closing(self, Gil* gil) noexcept nogil:
        """If the rail has ended, its queue must have been abandoned. Then all windows are freed."""
        cdef int kept = 0 if self.stream.halted else MAX_SPARE
        cdef Opening* opening
        while (opening := self.closing) != NULL or self.spare_count > kept:
            if opening == NULL:
                opening, self.spare = self.spare, self.spare.next
                self.spare_count -= 1
            else:
                self.closing = opening.next
            if opening.window != NULL and self.spare_count >= kept:
                drop_gil(gil)
                libs.ibv_dealloc_mw(opening.window)
                opening.window = NULL
            release_pin(opening.pin, gil)
            if opening.window == NULL:
                free(opening)
            else:
                opening.pin, opening.next, self.spare = NULL, self.spare, opening
                self.spare_count += 1
