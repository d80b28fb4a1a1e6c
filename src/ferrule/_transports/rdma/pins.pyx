"""The application's memory that is registered in one protection domain, for any thread to look up.

Freed memory can return at the same address with other pages, and a stale registration would move
the old ones. So a pin can be found only while somebody holds all of its memory in place.
"""

cimport cython
from libc.errno cimport errno
from libc.stdlib cimport calloc, free, malloc, qsort, realloc

from ferrule._base.buffers cimport Buffers
from ferrule._base.descriptors cimport generation
from ferrule._base.native cimport add_atomically, load_acquire, store_release
from ferrule._base.segments cimport find_segment, segment_offset, segment_size
from ferrule._base.table cimport table_add, table_clear, table_get, table_remove
from ferrule._base.threads cimport drop_gil, lock, unlock

cdef enum:
    # No remote rights: only a window opens it to a peer.
    BINDABLE = libs.IBV_ACCESS_LOCAL_WRITE | libs.IBV_ACCESS_MW_BIND


cdef int compare_starts(const void* one, const void* other) noexcept nogil:
    return ((<Span*>one).start > (<Span*>other).start) - ((<Span*>one).start < (<Span*>other).start)


cdef Span* merged_spans(Segments* memory, uint64_t offset, size_t* count) noexcept nogil:
    """The addresses of its bytes from `offset` on, in order and apart. The caller frees them."""
    cdef size_t first = find_segment(memory, offset), last = 0, index
    cdef Span* spans = <Span*>malloc((memory.count - first) * sizeof(Span))
    cdef uint64_t start
    if spans == NULL:
        return NULL
    for index in range(first, memory.count):
        start = <uint64_t>memory.items[index].start
        spans[index - first] = Span(start, start + segment_size(memory, index))
    spans[0].start += offset - segment_offset(memory, first)
    qsort(spans, memory.count - first, sizeof(Span), compare_starts)
    for index in range(1, memory.count - first):
        if spans[index].start <= spans[last].end:
            spans[last].end = max(spans[last].end, spans[index].end)
        else:
            last += 1
            spans[last] = spans[index]
    count[0] = last + 1
    return spans


cdef Pin* make_pin(libs.ibv_pd* pd, Span span, int access, Gil* gil) noexcept nogil:
    """Relaxed ordering is safe, since a put ends with a read and puts have no order."""
    cdef Pin* pin = <Pin*>calloc(1, sizeof(Pin))
    if pin == NULL:
        return NULL
    pin.start, pin.end, pin.access, pin.users = span.start, span.end, access, 1
    if pd != NULL:
        drop_gil(gil)
        pin.mr = libs.ibv_reg_mr(
            pd, <void*>span.start, span.end - span.start, access | libs.IBV_ACCESS_RELAXED_ORDERING
        )
        pin.error = 0 if pin.mr else errno
    return pin


cdef inline uint64_t key_of(uint64_t start, uint64_t end) noexcept nogil:
    return start ^ (end - start) << 40 ^ (end - start) >> 24


cdef void release_pin(Pin* pin, Gil* gil) noexcept nogil:
    cdef uint64_t users
    if pin == NULL:
        return
    if pin.shared_in == NULL:
        users = add_atomically(&pin.users, -1)
    else:
        lock(&(<Pins>pin.shared_in).mutex)
        if (users := add_atomically(&pin.users, -1)) == 0:
            table_remove(&(<Pins>pin.shared_in).shared, key_of(pin.start, pin.end))
        unlock(&(<Pins>pin.shared_in).mutex)
    if users == 0:
        if pin.mr != NULL:
            drop_gil(gil)
            libs.ibv_dereg_mr(pin.mr)
        free(pin)


@cython.final
@cython.no_gc
cdef class Pins:
    """Without a domain it registers nothing, and only knows which memory the application named."""

    def __init__(self, Domain domain, bint loose_windows=False):
        self.loose_windows = loose_windows
        self.domain, self.pd = domain, NULL if domain is None else domain.pd

    def __dealloc__(self):
        free(self.held)
        free(self.furthest)
        table_clear(&self.shared)

    def hold(self, Buffers buffers not None):
        """Registers them for as long as the result lives."""
        cdef Hold hold = Hold.__new__(Hold)
        cdef size_t count = 0
        cdef bint inserted = False
        cdef Span* spans
        cdef Pin** pins
        hold.pins, hold.buffers, hold.generation = self, buffers, generation
        if not buffers.segments.count:
            return hold
        with nogil:
            spans = merged_spans(&buffers.segments, 0, &count)
            if spans != NULL and (pins := <Pin**>calloc(count, sizeof(Pin*))) != NULL:
                inserted = pin_all(self.pd, spans, pins, count, <void*>hold)
                inserted = inserted and self.insert(pins, count)
                while count and not inserted:
                    count -= 1
                    release_pin(pins[count], NULL)
                free(pins)
            free(spans)
        if not inserted:
            raise MemoryError
        return hold

    cdef Pin* find(self, uint64_t address) noexcept nogil:
        """Among those that the application registered. The caller releases it."""
        cdef size_t low = 0, high, middle
        cdef Pin* pin = NULL
        if not load_acquire(&self.count):
            return NULL
        lock(&self.mutex)
        high = self.count
        while low < high:
            middle = (low + high) // 2
            if self.held[middle].start <= address:
                low = middle + 1
            else:
                high = middle
        if low and self.furthest[low - 1].end > address:
            pin = self.furthest[low - 1]
            add_atomically(&pin.users, 1)
        unlock(&self.mutex)
        return pin

    cdef Pin* share(self, Span span, Gil* gil) noexcept nogil:
        """Registers memory that the caller holds, unless somebody has done so for just that."""
        cdef uint64_t key = key_of(span.start, span.end)
        cdef Pin* pin
        lock(&self.mutex)
        pin = <Pin*>table_get(&self.shared, key)
        if pin != NULL and pin.start == span.start and pin.end == span.end:
            add_atomically(&pin.users, 1)
        else:
            pin = NULL
        unlock(&self.mutex)
        if pin == NULL and (pin := make_pin(self.pd, span, BINDABLE, gil)) != NULL and pin.mr:
            lock(&self.mutex)
            if table_get(&self.shared, key) == NULL and table_add(&self.shared, key, pin):
                pin.shared_in = <void*>self
            unlock(&self.mutex)
        return pin

    cdef bint insert(self, Pin** pins, size_t count) noexcept nogil:
        """They are in order. Returns false if there is no memory."""
        cdef size_t old, total
        cdef Pin** grown
        lock(&self.mutex)
        old, total = self.count, self.count + count
        if (grown := <Pin**>realloc(self.held, total * sizeof(Pin*))) != NULL:
            self.held = grown
            grown = <Pin**>realloc(self.furthest, total * sizeof(Pin*))
        if grown != NULL:
            self.furthest = grown
            while count:
                if old and self.held[old - 1].start > pins[count - 1].start:
                    old -= 1
                    self.held[old + count] = self.held[old]
                else:
                    count -= 1
                    self.held[old + count] = pins[count]
            self.index(total)
        unlock(&self.mutex)
        return grown != NULL

    cdef void remove(self, void* hold) noexcept nogil:
        cdef size_t kept = 0, index
        cdef Pin* removed = NULL
        cdef Pin* pin
        lock(&self.mutex)
        for index in range(self.count):
            if (pin := self.held[index]).hold == hold:
                pin.hold, removed = removed, pin  # a list, to be deregistered after unlocking
            else:
                self.held[kept], kept = pin, kept + 1
        self.index(kept)
        unlock(&self.mutex)
        while (pin := removed) != NULL:
            removed = <Pin*>pin.hold
            release_pin(pin, NULL)

    cdef void index(self, size_t count) noexcept nogil:
        cdef size_t place
        for place in range(count):
            self.furthest[place] = self.held[place]
            if place and self.furthest[place - 1].end > self.held[place].end:
                self.furthest[place] = self.furthest[place - 1]
        store_release(&self.count, count)


cdef bint pin_all(libs.ibv_pd* pd, Span* spans, Pin** pins, size_t count,
                  void* hold) noexcept nogil:
    """Read-only memory takes no window, but a put can still go straight from it."""
    cdef size_t index
    for index in range(count):
        pins[index] = make_pin(pd, spans[index], BINDABLE, NULL)
        if pins[index] != NULL and pins[index].error:
            release_pin(pins[index], NULL)
            pins[index] = make_pin(pd, spans[index], 0, NULL)
        if pins[index] == NULL:
            return False
        pins[index].hold = hold
    return True


@cython.final
@cython.no_gc
cdef class Hold:
    cdef Pins pins
    cdef Buffers buffers
    cdef unsigned generation

    def __dealloc__(self):
        if self.generation == generation:
            with nogil:
                self.pins.remove(<void*>self)
