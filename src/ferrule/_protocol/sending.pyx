"""One send: the caller's buffers, and how far they have gone."""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_CheckBuffer, PyObject_GetBuffer
from cpython.bytearray cimport PyByteArray_AS_STRING
from libc.stdlib cimport calloc, free
from libc.string cimport memset

from ferrule._base.buffers cimport hold_readable
from ferrule._protocol.frames cimport MAX_PARTS, table_size
from ferrule._base.storage cimport new_bytearray

from ferrule._base.errors import MessageTooLarge


@cython.no_gc
cdef class Send(Operation):
    def __cinit__(self):
        self.views = &self.only_view
        self.parts = -1
        self.is_message = True

    def __dealloc__(self):
        self.let_go()
        if self.views != &self.only_view:
            free(self.views)

    cdef void take_over(self, Py_buffer* view) noexcept:
        self.only_view = view[0]
        memset(view, 0, sizeof(Py_buffer))
        self.held = 1
        self.size = self.remaining = self.only_view.len

    cdef int take_parts(self, buffers) except -1:
        """The parts travel after a table of their sizes."""
        cdef uint64_t* sizes
        if PyObject_CheckBuffer(buffers):
            raise TypeError("send_parts takes a list of buffers; use send for a single one")
        parts = tuple(buffers)
        self.parts = len(parts)
        if self.parts > MAX_PARTS:
            raise MessageTooLarge(f"a message has at most {MAX_PARTS} parts, not {self.parts}")
        table = new_bytearray(table_size(self.parts))
        sizes = <uint64_t*>PyByteArray_AS_STRING(table)
        self.views = <Py_buffer*>calloc(self.parts + 1, sizeof(Py_buffer))
        if self.views == NULL:
            raise MemoryError
        PyObject_GetBuffer(table, self.views, PyBUF_SIMPLE)
        self.held = 1
        for part in parts:
            hold_readable(part, &self.views[self.held])
            sizes[self.held - 1] = self.views[self.held].len
            self.size += self.views[self.held].len
            self.held += 1
        self.remaining = table_size(self.parts) + self.size
        return 0

    cdef void borrow(self, char* data, Py_ssize_t size) noexcept:
        """For a put or a reply, whose memory someone else holds until it is withdrawn."""
        self.only_view.buf, self.only_view.len = data, size
        self.held = 1
        self.size = self.remaining = size
        self.is_message = False

    cdef void let_go(self) noexcept:
        while self.held:
            self.held -= 1
            PyBuffer_Release(&self.views[self.held])

    cdef Py_ssize_t segment(self, char** data) noexcept:
        """The next bytes that lie in one piece. Some must remain."""
        while self.offset == self.views[self.index].len:
            self.index += 1
            self.offset = 0
        data[0] = <char*>self.views[self.index].buf + self.offset
        return min(self.views[self.index].len - self.offset, self.remaining)

    cdef Py_ssize_t run_length(self, Py_ssize_t limit, Py_ssize_t stop_at) noexcept:
        """The bytes up to the next part of `stop_at` bytes or more, within `limit`."""
        cdef Py_ssize_t total = self.views[self.index].len - self.offset
        cdef Py_ssize_t index = self.index + 1
        while total < limit and index < self.held and not 0 < stop_at <= self.views[index].len:
            total += self.views[index].len
            index += 1
        return min(total, limit, self.remaining)

    cdef int gather(self, iovec* pieces, int room, Py_ssize_t* count) noexcept:
        """Points `pieces` at up to `count` bytes, and lowers `count` to what they cover."""
        cdef Py_ssize_t index = self.index, offset = self.offset, left = count[0], size
        cdef int used = 0
        while left and used < room:
            size = min(self.views[index].len - offset, left)
            if size:
                pieces[used] = iovec(<char*>self.views[index].buf + offset, size)
                used += 1
                left -= size
            index += 1
            offset = 0
        count[0] -= left
        return used

    cdef void advance(self, Py_ssize_t count) noexcept:
        cdef char* data
        cdef Py_ssize_t step
        while count:
            step = min(self.segment(&data), count)
            self.offset += step
            self.remaining -= step
            count -= step

    cdef int announce(self, Spool spool) except -1:
        """For what is not a message: adds the frame that opens its transfer."""
        return 0

    cdef int sent(self) except -1:
        return self.succeed()

    def cancel(self):
        return not self.finished and self.channel.cancel_send(self)

    def describe(self):
        return f"sending {self.size} bytes to {self.channel.peer}, which will not see them"
