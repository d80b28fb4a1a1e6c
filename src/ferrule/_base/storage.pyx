"""Makes and fills buffers of our own.

The allocator gives a large buffer's pages back to the kernel, and clearing fresh ones takes as long
as receiving into them. So the latest large buffers are remembered. One that nothing else refers to
is spare: it serves the next message if that is of its size, and is otherwise freed.
"""

from cpython.bytearray cimport (
    PyByteArray_AS_STRING, PyByteArray_FromStringAndSize, PyByteArray_GET_SIZE,
)
from cpython.list cimport PyList_GET_ITEM
from cpython.object cimport PyObject
from libc.string cimport memcpy
from posix.mman cimport MADV_HUGEPAGE, madvise


cdef extern from "Python.h":
    Py_ssize_t Py_REFCNT(PyObject* thing)

cdef enum:
    LONG_COPY = 1 << 20  # worth the risk of having to win the GIL back
    LARGE = 1 << 20
    HUGE = 4 << 20
    MAX_REMEMBERED = 8
    MAX_REMEMBERED_BYTES = 512 << 20

cdef list remembered = []  # oldest first


cdef bytearray new_bytearray(Py_ssize_t size):
    """Its bytes are not cleared: all of them must be written before anyone sees it."""
    cdef bytearray made
    if not LARGE <= size <= MAX_REMEMBERED_BYTES:
        return allocate(size)
    made = take_spare(size)
    if made is None:
        made = allocate(size)
    remember(made)
    return made


cdef bytearray allocate(Py_ssize_t size):
    cdef bytearray made
    cdef size_t start, skip
    if size >= LARGE:
        free_spares()  # so that they never raise the peak
    made = PyByteArray_FromStringAndSize(NULL, size)
    if size >= HUGE:  # faulting in small pages costs more than the copy
        start = <size_t>PyByteArray_AS_STRING(made)
        skip = -start % 4096
        madvise(<void*>(start + skip), size - skip, MADV_HUGEPAGE)
    return made


cdef inline bint is_spare(Py_ssize_t index) noexcept:
    """A view of it, or an array over it, is a reference too."""
    return Py_REFCNT(PyList_GET_ITEM(remembered, index)) == 1


cdef bytearray take_spare(Py_ssize_t size):
    """The newest, which is the likeliest to be in the cache."""
    cdef Py_ssize_t index
    for index in reversed(range(len(remembered))):
        if is_spare(index) and PyByteArray_GET_SIZE(remembered[index]) == size:
            return remembered.pop(index)
    return None


cdef int remember(bytearray buffer) except -1:
    cdef Py_ssize_t total = 0
    remembered.append(buffer)
    for buffer in remembered:
        total += len(buffer)
    while total > MAX_REMEMBERED_BYTES or len(remembered) > MAX_REMEMBERED:
        total -= len(remembered.pop(0))
    return 0


cdef int free_spares() except -1:
    cdef Py_ssize_t index
    for index in reversed(range(len(remembered))):
        if is_spare(index):
            del remembered[index]
    return 0


cdef int forget_buffers() except -1:
    """For when nobody will call `free_spares` again."""
    del remembered[:]
    return 0


cdef void copy(char* into, const char* data, Py_ssize_t size) noexcept:
    if size > LONG_COPY:
        with nogil:
            memcpy(into, data, size)
    elif size:
        memcpy(into, data, size)
