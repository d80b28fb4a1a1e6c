"""Checks the caller's tags and buffers."""

from cpython.buffer cimport (
    PyBUF_FULL_RO, PyBUF_SIMPLE, PyBuffer_IsContiguous, PyBuffer_Release, PyObject_CheckBuffer,
    PyObject_GetBuffer,
)
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.number cimport PyIndex_Check

import sys

from ferrule._base.tensors import is_on_gpu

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
