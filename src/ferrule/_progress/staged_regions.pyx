"""Serves the peer's gets and puts in a region on a device.

The region has one thread, one ring for gets and one for puts, however many the peer starts. Gets
take turns. The ring for puts goes to whichever one the stream has come to.
"""

cimport cython
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from ferrule._base.lists cimport first, following
from ferrule._base.threads cimport Gil, take_gil
from ferrule._progress.channel cimport ChannelOperation
from ferrule._progress.staging cimport (
    address_of, next_to_drain, next_to_fill, note_drained, ring_for,
)
from ferrule._protocol.frames cimport Range
from ferrule._protocol.link cimport PUT_DATA
from ferrule._protocol.reader cimport BODY

import logging

cdef enum:
    MIN_RING = 64 << 10  # a batch may repeat the blocks of a small region

cdef object log = logging.getLogger("ferrule")


cdef inline Job job_for(Span span) noexcept nogil:
    return Job(span, False, NULL, 0)


@cython.final
@cython.no_gc
cdef class RegionStager(Copier):
    cdef Service* holder_of(self, bint writing) noexcept nogil:
        """The put that has its ring, or the oldest get."""
        cdef Service* service = <Service*>first(&self.channel.session.regions.services)
        while service != NULL:
            if service.region == self.region and service.memory.stage != NULL:
                if service.incoming.serial == self.serials[1] if writing else (
                    service.reply.is_reply
                ):
                    break
            service = <Service*>following(&service.node)
        return service

    cdef Job lend_ring(self, Service* service, bint writing) noexcept nogil:
        cdef size_t size = service.blocks * sizeof(Range)
        cdef char* blocks = <char*>malloc(size)
        if blocks != NULL:
            self.channel.link.expect_work(size)
            memcpy(blocks, service.staged_blocks, size)
        self.serials[writing] = service.incoming.serial
        return Job(Span(0, 0), True, blocks, size)

    cdef Job next_for_get(self) noexcept nogil:
        cdef Service* service = self.holder_of(False)
        if service == NULL:
            return job_for(Span(0, 0))
        if service.incoming.serial != self.serials[0]:
            return self.lend_ring(service, False)
        return job_for(next_to_fill(&service.stage, service.memory.size))

    cdef Job next_for_put(self) noexcept nogil:
        cdef Service* holder = self.holder_of(True)
        cdef Service* waiting = <Service*>self.channel.session.reader.incoming
        if self.channel.session.reader.phase != BODY or waiting.incoming.kind != PUT_DATA or (
            waiting.region != self.region or waiting == holder
        ):
            if holder == NULL:
                return job_for(Span(0, 0))
            return job_for(next_to_drain(&holder.stage, holder.memory.size))
        if holder != NULL:
            if holder.stage.drained < holder.stage.reached:
                return job_for(Span(holder.stage.drained, holder.stage.reached))
            holder.stage.ready, holder.stage.wanted = holder.stage.reached, 0
        note_drained(&waiting.stage, waiting.stage.drained, waiting.memory.size)
        return self.lend_ring(waiting, True)

    cdef bint serve(self, bint writing) except -1:
        cdef Gil gil = Gil(NULL, False)
        cdef Service* service
        cdef Job job
        self.channel.enter(&gil)
        job = self.next_for_put() if writing else self.next_for_get()
        self.channel.leave()
        take_gil(&gil)
        if job.is_new:
            from ferrule._base.gpu.spaces import Blocks
            if job.blocks == NULL:
                raise MemoryError
            try:
                self.blocks[writing] = Blocks(job.blocks[:job.blocks_size])
            finally:
                free(job.blocks)
            return True
        if job.span.start == job.span.end:
            return False
        self.copy(self.blocks[writing], self.ring[writing], job.span, writing)
        self.channel.enter(&gil)
        service = self.holder_of(writing)
        if service != NULL and service.incoming.serial == self.serials[writing]:
            if writing:
                note_drained(&service.stage, job.span.end, service.memory.size)
            else:
                service.stage.ready = job.span.end
                self.channel.session.writer.resume(&service.reply)
        self.channel.leave()
        take_gil(&gil)
        return True

    cdef bint step(self) except -1:
        cdef bint moved = self.serve(False)
        return self.serve(True) or moved

    cdef int give_up(self, ChannelOperation operation, error) except -1:
        try:
            log.error("%s: a region on a GPU is being closed: %s", self.channel.peer, error)
        finally:
            operation.revoke()
        return 0


cdef RegionStager stage_region(Channel channel, Buffers buffers, Region* region):
    cdef RegionStager stager = RegionStager.__new__(RegionStager)
    cdef uint64_t size = buffers.size()
    stager.open(channel, buffers)
    stager.region, stager.extent.size, stager.blocks = region, size, [None, None]
    stager.ring = []
    for index in range(2 if region.writable else 1):
        ring = ring_for(buffers, max(size, <uint64_t>MIN_RING))
        stager.ring.append(ring)
        region.rings[index], region.ring_size = address_of(ring), len(ring)
    region.memory, region.wakeup = &stager.extent, &stager.wakeup
    return stager
