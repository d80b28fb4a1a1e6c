"""The keys that the peer has given out on one rail."""

cimport cython
from libc.stdlib cimport free, realloc
from posix.uio cimport iovec

from ferrule._base.table cimport table_add, table_clear, table_get, table_remove

cdef enum:
    MAX_KEYS = 1 << 16  # what further ones would open goes through the stream
    RECORDS_PER_TURN = 4096

cdef struct Keys:  # of one grant, by address
    size_t count
    Record* items  # which follow it


@cython.final
@cython.no_gc
cdef class PeerKeys:
    def __init__(self, RdmaStream stream not None):
        self.stream = stream

    def __dealloc__(self):
        cdef size_t index
        for index in range(self.by_grant.capacity):
            free(self.by_grant.entries[index].value)
        table_clear(&self.by_grant)

    cdef void read(self) noexcept nogil:
        cdef iovec rest
        for _ in range(RECORDS_PER_TURN):
            if not self.stream.arrival_count:
                return
            rest = iovec(<char*>&self.record + self.filled, sizeof(Record) - self.filled)
            self.filled += self.stream.read(&rest, 1)
            if self.filled < sizeof(Record):
                return
            self.filled, self.heard = 0, True
            if self.record.kind == KEY:
                self.add(&self.record)
            elif self.record.kind == SETTLED:
                self.settled = self.record.grant
            elif self.record.kind == DROP:
                self.drop(self.record.grant)
            else:
                self.stream.violation("it sent a record that makes no sense")

    cdef void add(self, Record* record) noexcept nogil:
        cdef Keys* keys = <Keys*>table_get(&self.by_grant, record.grant)
        cdef size_t count = keys.count if keys != NULL else 0
        cdef Keys* grown = keys
        if record.start >= record.end or (count and record.start < keys.items[count - 1].end):
            self.stream.violation("it sent keys out of order")
            return
        if self.count == MAX_KEYS:
            return
        if count & (count - 1) == 0:  # it is full
            grown = <Keys*>realloc(keys, sizeof(Keys) + (2 * count + 1) * sizeof(Record))
            if grown == NULL:
                return
            if keys != NULL:
                table_remove(&self.by_grant, record.grant)
            if not table_add(&self.by_grant, record.grant, grown):
                self.count -= count
                free(grown)
                return
        grown.items = <Record*>(grown + 1)
        grown.items[count] = record[0]
        grown.count, self.count = count + 1, self.count + 1

    cdef void drop(self, uint64_t grant) noexcept nogil:
        cdef Keys* keys = <Keys*>table_get(&self.by_grant, grant)
        if keys != NULL:
            table_remove(&self.by_grant, grant)
            self.count -= keys.count
            free(keys)

    cdef Record* find(self, uint64_t grant, uint64_t address) noexcept nogil:
        cdef Keys* keys = <Keys*>table_get(&self.by_grant, grant)
        cdef size_t low = 0, high = keys.count if keys != NULL else 0, middle
        while low < high:
            middle = (low + high) // 2
            if address < keys.items[middle].start:
                high = middle
            elif address >= keys.items[middle].end:
                low = middle + 1
            else:
                return &keys.items[middle]
        return NULL
