"""Makes buffers of our own.

The allocator gives a large buffer's pages back to the kernel, and clearing fresh ones takes as long
as receiving into them. So the latest large bytearrays are remembered. One that nothing else refers
to is spare: it serves the next message if that is of its size, and is otherwise freed.
"""

cimport cython
from cpython.bytearray cimport (
    PyByteArray_AS_STRING, PyByteArray_FromStringAndSize, PyByteArray_GET_SIZE,
)
from cpython.list cimport PyList_GET_ITEM
from cpython.object cimport PyObject
from libc.stdlib cimport malloc
from posix.mman cimport MADV_HUGEPAGE, madvise

import os


cdef extern from "Python.h":
    """
    #if !defined(Py_GIL_DISABLED)
    #define has_one_reference(thing) (Py_REFCNT(thing) == 1)
    #elif PY_VERSION_HEX >= 0x030E0000
    #define has_one_reference PyUnstable_Object_IsUniquelyReferenced
    #else
    #define has_one_reference(thing) 0
    #endif
    """
    bint has_one_reference(PyObject* thing)  # for certain, though other threads run
    Py_ssize_t Py_REFCNT(PyObject* thing)

cdef enum:
    LARGE = 1 << 20
    HUGE = 4 << 20
    MAX_REMEMBERED = 8
    MAX_REMEMBERED_BYTES = 512 << 20

cdef list remembered = []  # oldest first


cdef char* allocate(size_t size) noexcept nogil:
    """`malloc`, for memory that is about to be filled."""
    cdef char* memory = <char*>malloc(max(size, <size_t>1))
    if memory != NULL:
        prefer_huge_pages(memory, size)
    return memory


cdef inline void prefer_huge_pages(char* memory, size_t size) noexcept nogil:
    """Faulting in small pages costs more than the copy."""
    cdef size_t skip = -<size_t>memory % 4096
    if size >= HUGE:
        madvise(memory + skip, size - skip, MADV_HUGEPAGE)


cdef bytearray new_bytearray(Py_ssize_t size):
    """Its bytes are not cleared: all of them must be written before anyone sees it."""
    cdef bytearray made
    if size < LARGE:
        return PyByteArray_FromStringAndSize(NULL, size)
    with cython.critical_section(remembered):
        made = take_spare(size)
    if made is None:
        free_spares()  # so that they never raise the peak
        made = PyByteArray_FromStringAndSize(NULL, size)
        prefer_huge_pages(PyByteArray_AS_STRING(made), size)
    if size <= MAX_REMEMBERED_BYTES:
        with cython.critical_section(remembered):
            remember(made)
    return made


cdef bytearray take_spare(Py_ssize_t size):
    """The newest, which is the likeliest to be in the cache. A view of one is a reference too."""
    cdef Py_ssize_t index
    for index in reversed(range(len(remembered))):
        if has_one_reference(PyList_GET_ITEM(remembered, index)):
            if PyByteArray_GET_SIZE(remembered[index]) == size:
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


def free_spares():
    cdef Py_ssize_t index
    with cython.critical_section(remembered):
        for index in reversed(range(len(remembered))):
            if Py_REFCNT(PyList_GET_ITEM(remembered, index)) == 1:
                del remembered[index]


def forget_buffers():
    """For when nobody will call `free_spares` again."""
    del remembered[:]


os.register_at_fork(after_in_child=forget_buffers)
