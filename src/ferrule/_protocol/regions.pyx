"""The owner's side of one-sided access: exposed memory, and serving the peer's gets and puts."""

cimport cython
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy

from ferrule._base.lists cimport append, first, following, init_list, unlink
from ferrule._base.segments cimport add_range, add_ring, clear_segments
from ferrule._base.stages cimport wake_stage
from ferrule._base.table cimport table_add, table_clear, table_get, table_remove
from ferrule._base.threads cimport drop_gil
from ferrule._protocol cimport frames
from ferrule._protocol.frames cimport GRANTED, MAX_ASKED, MAX_BLOCKS, fits
from ferrule._protocol.link cimport PUT_DATA, SUCCEEDED
from ferrule._protocol.writer cimport COMMITTING, IDLE

cdef enum:
    MAX_PIECES = 4 << 20  # a block is cut wherever it crosses from one buffer to the next


@cython.final
@cython.no_gc
cdef class Regions:
    def __init__(self, Link link, Writer writer):
        self.link, self.writer = link, writer
        init_list(&self.regions)
        init_list(&self.services)
        init_list(&self.replied)

    cdef void expose(self, Region* region) noexcept nogil:
        """Where it can, the peer is let at the memory itself, and needs nothing from this side."""
        cdef uint64_t[4] arguments = [region.key.low, region.key.high, 0, region.writable]
        region.open = True
        append(&self.regions, &region.node, region)
        if not table_add(&self.by_key, region.key.low, region):
            self.link.out_of_memory()
        if not 0 < region.memory.count <= frames.MAX_RANGES:
            return
        if self.link.memory.register(region.memory, region.writable, &region.registration):
            region.announced, arguments[2] = True, region.registration.key
            self.link.frame_with_ranges(frames.EXPOSE, 0, arguments, 4, region.memory, 0)

    cdef void revoke(self, Region* region) noexcept nogil:
        if not region.open:
            return
        self.interrupt(region)
        if region.announced:
            self.link.frame(frames.REVOKE, 0, &region.key.low, 2)
        self.release(region)

    cdef void release(self, Region* region) noexcept nogil:
        if region.registration.handle != NULL:
            drop_gil(self.link.gil)
            self.link.memory.deregister(&region.registration)
        region.open = False
        unlink(&region.node)
        table_remove(&self.by_key, region.key.low)
        self.link.finish(&region.ticket, SUCCEEDED)

    cdef void stop_serving(self) noexcept nogil:
        """Gets are refused from now on, so that they cannot hold up a close."""
        cdef Region* region = <Region*>first(&self.regions)
        self.closing = True
        self.interrupt(NULL)
        while region != NULL:
            if region.registration.handle != NULL:
                drop_gil(self.link.gil)
                self.link.memory.deregister(&region.registration)
            region = <Region*>following(&region.node)

    cdef void end(self) noexcept nogil:
        cdef Service* service
        while (service := <Service*>first(&self.services)) != NULL:
            if service.reply.state != IDLE:
                self.writer.release(&service.reply)
            self.forget(service)
        while first(&self.regions) != NULL:
            self.release(<Region*>first(&self.regions))
        table_clear(&self.by_key)

    cdef void forget_replied(self) noexcept nogil:
        while first(&self.replied) != NULL:
            self.forget(<Service*>(<Transfer*>first(&self.replied)).owner)

    cdef void interrupt(self, Region* region) noexcept nogil:
        """Denies what is under way in this region, or with NULL the gets in any."""
        cdef Service* service = <Service*>first(&self.services)
        cdef Service* later
        cdef bint answered
        while service != NULL:
            later = <Service*>following(&service.node)
            if service.reply.state != IDLE and (region == NULL or service.region == region):
                answered = service.reply.state == COMMITTING
                service.outcome[0] = frames.UNKNOWN_KEY if region else frames.CLOSING
                self.writer.release(&service.reply)
                if answered:
                    self.forget(service)
                else:
                    self.dismiss(service)
            elif region != NULL and service.region == region:
                service.region, service.incoming.target, service.stage.wakeup = NULL, NULL, NULL
                service.outcome[0] = frames.UNKNOWN_KEY
            service = later

    cdef Region* find(self, Key key) noexcept nogil:
        cdef Region* region = <Region*>table_get(&self.by_key, key.low)
        return region if region != NULL and region.key.high == key.high else NULL

    cdef Service* begin(self, Key key, Range* blocks, size_t count, bint writing) noexcept nogil:
        """Returns NULL after a fault."""
        cdef Region* region = self.find(key)
        cdef Service* service
        self.forget_replied()
        # The peer counts an access as answered a moment before we do.
        if self.asked >= 2 * MAX_ASKED or self.blocks + count > 2 * MAX_BLOCKS:
            self.link.broken("it has too many gets and puts waiting")
            return NULL
        if (service := <Service*>calloc(1, sizeof(Service))) == NULL:
            self.link.out_of_memory()
            return NULL
        service.blocks = count
        self.asked, self.blocks = self.asked + 1, self.blocks + count
        append(&self.services, &service.node, service)
        if self.closing and not writing:
            service.outcome[0] = frames.CLOSING
        elif region == NULL:
            service.outcome[0] = frames.UNKNOWN_KEY
        elif writing and not region.writable:
            service.outcome[0] = frames.READ_ONLY
        else:
            service.outcome[0] = self.lay_out(service, region, blocks, writing)
        return NULL if self.link.fault.kind else service

    cdef uint64_t lay_out(self, Service* service, Region* region, Range* blocks,
                          bint writing) noexcept nogil:
        """Finds the memory of the blocks, if every one is within bounds. Returns the outcome."""
        cdef size_t index
        self.link.expect_work(64 * service.blocks)
        for index in range(service.blocks):
            if not fits(blocks[index], region.memory.size):
                service.outcome[1] = index
                return frames.OUT_OF_BOUNDS
        if region.wakeup != NULL:
            return self.stage(service, region, blocks, writing)
        for index in range(service.blocks):
            if self.pieces + service.memory.count > MAX_PIECES or not add_range(
                &service.memory, region.memory, blocks[index].start, blocks[index].size
            ):
                clear_segments(&service.memory)
                return frames.TOO_SCATTERED
        self.pieces += service.memory.count
        service.region = region
        return GRANTED

    cdef uint64_t stage(self, Service* service, Region* region, Range* blocks,
                        bint writing) noexcept nogil:
        """Keeps the blocks for Python, and moves nothing until that raises `ready`."""
        cdef uint64_t size = 0
        cdef size_t index
        for index in range(service.blocks):
            size += blocks[index].size
            if self.pieces + size // region.ring_size > MAX_PIECES:
                return frames.TOO_SCATTERED
        if size:
            service.stage.capacity = region.ring_size
            service.staged_blocks = <Range*>malloc(service.blocks * sizeof(Range))
            if service.staged_blocks == NULL or not add_ring(
                &service.memory, &service.stage, region.rings[writing], size
            ):
                clear_segments(&service.memory)
                return frames.TOO_SCATTERED
            memcpy(service.staged_blocks, blocks, service.blocks * sizeof(Range))
            service.stage.wakeup = region.wakeup
        self.pieces += service.memory.count
        service.region = region
        return GRANTED

    cdef void dismiss(self, Service* service) noexcept nogil:
        self.link.frame(frames.OUTCOME, service.incoming.serial, service.outcome, 2)
        self.forget(service)

    cdef void forget(self, Service* service) noexcept nogil:
        self.asked, self.blocks = self.asked - 1, self.blocks - service.blocks
        self.pieces -= service.memory.count
        unlink(&service.node)
        unlink(&service.reply.node)
        clear_segments(&service.memory)
        wake_stage(&service.stage)  # its ring is free
        free(service.staged_blocks)
        free(service)

    cdef void on_get(self, uint64_t serial, Key key, Range* blocks, size_t count) noexcept nogil:
        cdef Service* service = self.begin(key, blocks, count, False)
        if service == NULL:
            return
        service.incoming.serial = service.reply.serial = serial
        if service.outcome[0] != GRANTED:
            self.dismiss(service)
            return
        service.reply.source, service.reply.is_reply = &service.memory, True
        service.reply.owner, service.reply.done_list = service, &self.replied
        self.writer.send(&service.reply, service.memory.size)

    cdef Service* on_put(self, uint64_t serial, Key key, Range* blocks,
                         size_t count) noexcept nogil:
        cdef Service* service = self.begin(key, blocks, count, True)
        if service == NULL:
            return NULL
        service.incoming.kind, service.incoming.serial = PUT_DATA, serial
        service.incoming.allowed = <uint64_t>-1
        if service.outcome[0] == GRANTED:
            service.incoming.target = &service.memory
            service.incoming.allowed = service.memory.size
        return service

    cdef void on_put_ended(self, Service* service, bint committed) noexcept nogil:
        if service.outcome[0] == GRANTED and not committed:
            service.outcome[0] = frames.CALLED_OFF
        elif service.outcome[0] == GRANTED and service.incoming.landed < service.memory.size:
            self.link.broken("it committed a put that it had not sent")
        self.dismiss(service)
