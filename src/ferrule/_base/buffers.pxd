cimport cython
from cpython.buffer cimport PyBuffer_IsContiguous
from libc.stdint cimport uint64_t

from ferrule._base.segments cimport Layout, Segments

cdef enum:
    # What is asked of a buffer.
    READABLE = 0
    WRITABLE = 1
    CONTIGUOUS = 2
    ANYWHERE = 4  # it may be on a GPU

cdef struct Held:
    Py_buffer view
    Layout* layout


@cython.final
@cython.no_gc
cdef class Buffers:
    cdef Segments segments
    cdef Held* held
    cdef size_t count, capacity
    cdef list tensors  # that have to be told when they are written
    cdef list on_device  # (the size of `segments` when it was added, a DeviceArray)
    cdef uint64_t device_size
    cdef object stager  # to be closed before the memory is let go of

    cdef inline uint64_t size(self) noexcept:
        return self.segments.size + self.device_size

    cdef int add(self, value, int needs) except -1
    cdef int add_from_device(self, value, int needs) except -1
    cdef int add_all(self, values, int needs) except -1
    cdef int take_over(self, Py_buffer* view) except -1
    cdef list spans(self)
    cdef int note_written(self) except -1
    cdef void release(self) noexcept


cdef uint64_t check_tag(tag) except? 0
cdef bint is_plain(value) except -1
cdef int hold(value, Py_buffer* view, int needs) except -1


cdef inline bint is_contiguous(Py_buffer* view) noexcept:
    if view.strides == NULL or (view.ndim == 1 and view.strides[0] == view.itemsize):
        return True
    return PyBuffer_IsContiguous(view, c"C")
