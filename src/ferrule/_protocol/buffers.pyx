"""Checks the caller's tags and buffers, and makes and fills buffers of our own."""

from cpython.buffer cimport (
    PyBUF_FULL_RO, PyBUF_SIMPLE, PyBuffer_IsContiguous, PyBuffer_Release, PyObject_CheckBuffer,
    PyObject_GetBuffer,
)
from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_FromStringAndSize
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.number cimport PyIndex_Check
from libc.string cimport memcpy
from posix.mman cimport MADV_HUGEPAGE, madvise

import sys

from ferrule._arrays import is_on_gpu

cdef enum:
    LONG_COPY = 1 << 20  # worth the risk of having to win the GIL back
    HUGE = 4 << 20

cdef object last_plain_type = None


cdef uint64_t check_tag(tag) except? 0:
    cdef int overflow
    cdef long long number
    if type(tag) is not int and not PyIndex_Check(tag):
        raise TypeError(f"a tag is an integer, not {type(tag).__name__}")
    number = PyLong_AsLongLongAndOverflow(tag, &overflow)
    if number < 0:
        raise ValueError(f"a tag is from 0 to 2**63 - 1, not {tag}")
    return number


cdef int refuse_unless_plain(data) except -1:
    global last_plain_type
    name = type(data).__name__
    if not PyObject_CheckBuffer(data):
        if is_on_gpu(data):
            raise TypeError(f"this {name} is in a GPU's memory; copy it to the host first")
        raise TypeError(f"a bytes-like object is needed, not {name}")
    if isinstance(data, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise TypeError("a masked array would lose its mask; send its data and mask apart")
    last_plain_type = type(data)
    return 0


cdef bint holds_objects(const char* format) noexcept:
    cdef bint in_name = False
    while format != NULL and format[0]:
        if format[0] == c":":
            in_name = not in_name
        elif format[0] == c"O" and not in_name:
            return True
        format += 1
    return False


cdef int hold(data, Py_buffer* view) except -1:
    """Returns whether the bytes lie in order in one piece."""
    if type(data) is bytes or type(data) is bytearray:
        PyObject_GetBuffer(data, view, PyBUF_SIMPLE)
        return True
    if type(data) is not memoryview and type(data) is not last_plain_type:
        refuse_unless_plain(data)
    PyObject_GetBuffer(data, view, PyBUF_FULL_RO)
    if holds_objects(view.format):
        PyBuffer_Release(view)
        raise TypeError("an array of objects holds only pointers; serialize the objects first")
    if view.ndim == 1 and view.suboffsets == NULL:
        if view.strides == NULL or view.strides[0] == view.itemsize:
            return True
    return PyBuffer_IsContiguous(view, c"C")


cdef int hold_readable(data, Py_buffer* view) except -1:
    if not hold(data, view):
        PyBuffer_Release(view)
        PyObject_GetBuffer(memoryview(data).tobytes(), view, PyBUF_SIMPLE)
    return 0


cdef int hold_contiguous(data, Py_buffer* view, bint writable) except -1:
    if not hold(data, view):
        PyBuffer_Release(view)
        raise ValueError("the buffer must be contiguous, in C order")
    if writable and view.readonly:
        PyBuffer_Release(view)
        raise TypeError(f"the buffer must be writable, and this {type(data).__name__} is not")
    return 0


cdef bytearray new_bytearray(Py_ssize_t size):
    """Its bytes are not cleared: all of them must be written before anyone sees it."""
    cdef bytearray made = PyByteArray_FromStringAndSize(NULL, size)
    cdef size_t start = <size_t>PyByteArray_AS_STRING(made)
    cdef size_t skip = -start % 4096
    if size >= HUGE:  # faulting in small pages costs more than the copy
        madvise(<void*>(start + skip), size - skip, MADV_HUGEPAGE)
    return made


cdef void copy(char* into, const char* data, Py_ssize_t size) noexcept:
    if size > LONG_COPY:
        with nogil:
            memcpy(into, data, size)
    elif size:
        memcpy(into, data, size)
