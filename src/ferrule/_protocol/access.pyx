"""The caller's side of one-sided access.

A get or put goes straight to the peer's memory if the transport can do that and the peer has said
where. Every other one, mistakes included, is asked of the peer, whose refusal harms nothing.
"""

cimport cython
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

from ferrule._base.lists cimport append, first, init_list, prepend, unlink
from ferrule._base.segments cimport add_range, clear_segments
from ferrule._base.table cimport table_add, table_clear, table_get, table_remove
from ferrule._base.threads cimport drop_gil
from ferrule._protocol cimport frames
from ferrule._protocol.frames cimport GRANTED, MAX_ASKED, MAX_BLOCKS, fits
from ferrule._protocol.link cimport DENIED, GET_DATA, SUCCEEDED
from ferrule._protocol.stream cimport COPIED, NEVER_POSSIBLE
from ferrule._protocol.writer cimport COMMITTING

cdef enum:
    # Regions beyond these are reached by asking.
    MAX_KNOWN_REGIONS = 16384
    MAX_KNOWN_RANGES = 1 << 17


@cython.final
@cython.no_gc
cdef class Accessor:
    def __init__(self, Link link, Writer writer, Outbox outbox):
        self.link, self.writer, self.outbox = link, writer, outbox
        init_list(&self.waiting)
        init_list(&self.under_way)
        init_list(&self.questions)
        init_list(&self.written)
        init_list(&self.regions)

    cdef void add(self, Access* access) noexcept nogil:
        append(&self.waiting, &access.node, access)
        self.start_waiting()

    cdef void stop(self, Access* access, Status status) noexcept nogil:
        """For one that has not finished."""
        self.call_off(access, status)
        self.start_waiting()

    cdef void call_off(self, Access* access, Status status) noexcept nogil:
        if access.state == NOTIFYING:
            self.outbox.stop(access.notice, status)
            return
        if access.state == DIRECT:
            drop_gil(self.link.gil)
            self.link.memory.cancel(&access.copy)
            self.leave_direct(access)
        elif access.state == ASKED:
            access.question.access, access.question.incoming.target = NULL, NULL
            self.writer.withdraw(&access.data)
        unlink(&access.node)
        self.link.finish(&access.ticket, status)

    cdef void stop_all(self, Status status) noexcept nogil:
        """Those that are notifying are the outbox's."""
        while first(&self.waiting) != NULL:
            self.call_off(<Access*>first(&self.waiting), status)
        while first(&self.under_way) != NULL:
            self.call_off(<Access*>first(&self.under_way), status)

    cdef void end(self, Status status) noexcept nogil:
        self.stop_all(status)
        while first(&self.questions) != NULL:
            self.forget_question(<Question*>first(&self.questions))
        while first(&self.regions) != NULL:
            self.forget_region(<RemoteRegion*>first(&self.regions))
        table_clear(&self.asked)
        table_clear(&self.by_key)

    cdef bint is_idle(self) noexcept nogil:
        return first(&self.waiting) == NULL and first(&self.under_way) == NULL

    cdef void start_waiting(self) noexcept nogil:
        cdef Access* access
        cdef RemoteRegion* region
        while (access := <Access*>first(&self.waiting)) != NULL and not self.link.fault.kind:
            self.link.expect_work(64 * access.count)
            if (region := self.region_for(access)) != NULL:
                if self.direct >= self.link.memory.max_in_flight:
                    return
                if self.start_direct(access, region):
                    continue
            if not self.ask(access):
                return

    cdef RemoteRegion* region_for(self, Access* access) noexcept nogil:
        """NULL unless the access can go straight there."""
        cdef RemoteRegion* region = <RemoteRegion*>table_get(&self.by_key, access.key.low)
        cdef size_t index
        if region == NULL or region.key.high != access.key.high or region.revoked:
            return NULL
        if access.refused or self.direct_refused or (access.writing and not region.writable):
            return NULL
        if access.local.strided or not access.local.size:
            return NULL
        for index in range(access.count):
            if not fits(access.blocks[index], region.memory.size):
                return NULL
        return region

    cdef bint start_direct(self, Access* access, RemoteRegion* region) noexcept nogil:
        cdef Copy* copy = &access.copy
        cdef size_t index
        for index in range(access.count):
            if access.remote.count > 2 * MAX_BLOCKS or not add_range(
                &access.remote, &region.memory, access.blocks[index].start,
                access.blocks[index].size,
            ):
                break
        copy.local, copy.remote, copy.size = access.local, &access.remote, access.local.size
        copy.key, copy.writing, copy.owner = region.transport_key, access.writing, access
        if access.remote.size != copy.size or not self.link.memory.submit(copy):
            clear_segments(&access.remote)
            access.refused = True
            return False
        access.state, access.region = DIRECT, region
        region.users += 1
        self.direct += 1
        append(&self.under_way, &access.node, access)
        return True

    cdef void leave_direct(self, Access* access) noexcept nogil:
        clear_segments(&access.remote)
        self.direct -= 1
        access.region.users -= 1
        if access.region.revoked and not access.region.users:
            self.on_revoke(access.region.key)

    cdef bint ask(self, Access* access) noexcept nogil:
        cdef size_t size = access.count * sizeof(Range)
        cdef Question* question
        cdef char* body
        if self.asked.count == MAX_ASKED or self.blocks_asked + access.count > MAX_BLOCKS:
            return False
        self.writer.last_serial += 1
        question = <Question*>calloc(1, sizeof(Question))
        if question == NULL or not table_add(&self.asked, self.writer.last_serial, question):
            free(question)
            return self.link.out_of_memory()
        question.incoming = Incoming(
            GET_DATA, self.writer.last_serial, 0, access.local.size, access.local
        )
        question.access, question.blocks, question.writing = access, access.count, access.writing
        access.state, access.question = ASKED, question
        self.blocks_asked += access.count
        append(&self.questions, &question.node, question)
        append(&self.under_way, &access.node, access)
        body = self.link.begin_frame(
            frames.PUT if access.writing else frames.GET, self.writer.last_serial,
            sizeof(Key) + size,
        )
        if body != NULL:
            memcpy(body, &access.key, sizeof(Key))
            memcpy(body + sizeof(Key), access.blocks, size)
        if access.writing:
            access.data.source, access.data.serial = access.local, self.writer.last_serial
            access.data.done_list = &self.written
            self.writer.send(&access.data, access.local.size)
        return True

    cdef void succeed(self, Access* access) noexcept nogil:
        unlink(&access.node)
        if access.writing:
            self.bytes_put += access.local.size
        else:
            self.bytes_got += access.local.size
        if access.notice == NULL:
            self.link.finish(&access.ticket, SUCCEEDED)
        else:
            access.state = NOTIFYING
            self.outbox.add(access.notice)

    cdef void forget_question(self, Question* question) noexcept nogil:
        table_remove(&self.asked, question.incoming.serial)
        self.blocks_asked -= question.blocks
        unlink(&question.node)
        free(question)

    cdef void forget_region(self, RemoteRegion* region) noexcept nogil:
        table_remove(&self.by_key, region.key.low)
        self.known_ranges -= region.memory.count
        clear_segments(&region.memory)
        unlink(&region.node)
        free(region)

    cdef Incoming* find_reply(self, uint64_t serial) noexcept nogil:
        cdef Question* question = <Question*>table_get(&self.asked, serial)
        return &question.incoming if question != NULL and not question.writing else NULL

    cdef void on_copied(self, Copy* copy) noexcept nogil:
        cdef Access* access = <Access*>copy.owner
        self.leave_direct(access)
        if copy.state == COPIED:
            self.succeed(access)
        else:
            self.direct_refused |= copy.state == NEVER_POSSIBLE
            access.state, access.refused = WAITING, True
            prepend(&self.waiting, &access.node, access)
        self.start_waiting()

    cdef void on_outcome(self, uint64_t serial, uint64_t status, uint64_t index) noexcept nogil:
        cdef Question* question = <Question*>table_get(&self.asked, serial)
        cdef Access* access = question.access if question != NULL else NULL
        cdef bint due = question != NULL
        if access != NULL and access.writing:
            due = access.data.state == COMMITTING
        elif access != NULL and status == GRANTED:
            due = question.incoming.landed == access.local.size
        if not due or (access and status == frames.OUT_OF_BOUNDS and index >= access.count):
            self.link.broken("it answered a get or put that was not waiting for that")
            return
        self.forget_question(question)
        if access != NULL:
            self.writer.release(&access.data)
            if status == GRANTED:
                self.succeed(access)
            else:
                unlink(&access.node)
                access.ticket.detail[0], access.ticket.detail[1] = status, index
                self.link.finish(&access.ticket, DENIED)
        self.start_waiting()

    cdef void on_expose(self, Key key, uint64_t transport_key, bint writable, Range* ranges,
                        size_t count) noexcept nogil:
        cdef RemoteRegion* region
        if self.by_key.count == MAX_KNOWN_REGIONS or self.known_ranges + count > MAX_KNOWN_RANGES:
            return
        if table_get(&self.by_key, key.low) != NULL or not self.link.memory.max_in_flight:
            return
        region = <RemoteRegion*>calloc(1, sizeof(RemoteRegion))
        if region == NULL or not table_add(&self.by_key, key.low, region):
            free(region)
            return
        region.key, region.transport_key, region.writable = key, transport_key, writable
        append(&self.regions, &region.node, region)
        self.link.take_ranges(ranges, count, &region.memory)
        self.known_ranges += region.memory.count

    cdef void on_revoke(self, Key key) noexcept nogil:
        cdef RemoteRegion* region = <RemoteRegion*>table_get(&self.by_key, key.low)
        if region != NULL and region.users:
            region.revoked = True
        elif region != NULL:
            self.forget_region(region)
