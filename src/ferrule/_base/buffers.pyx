"""Checks the caller's tags and buffers, and keeps buffers in place while the engine uses them."""

cimport cython
from cpython.buffer cimport (
    PyBUF_SIMPLE, PyBUF_STRIDES, PyBuffer_Release, PyObject_CheckBuffer,
    PyObject_GetBuffer,
)
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.number cimport PyIndex_Check
from cpython.object cimport PyObject, PyTypeObject
from libc.errno cimport EFAULT
from libc.stdlib cimport free, malloc, realloc
from libc.string cimport memcpy, strcmp

from ferrule._base.segments cimport (
    Dimension, add_segment, add_strided, clear_segments, is_in_file,
)

import mmap
import sys
from collections.abc import Iterable, Mapping, Set

from ferrule._base import tensors
from ferrule._base.devices import OnDevice


cdef extern from "Python.h":
    PyObject* PyMemoryView_GET_BASE(view)
    Py_buffer* PyMemoryView_GET_BUFFER(view)

cdef enum:
    WORTH_CHECKING = 256 << 10  # a buffer of which nothing says whether it maps a file

cdef object MAPPING = mmap.mmap
cdef object ndarray = None
cdef str ONLY_POINTERS = "an array of objects holds only pointers; serialize the objects first"


cdef uint64_t check_tag(tag) except? 0:
    cdef int overflow
    cdef long long number
    if type(tag) is not int and not PyIndex_Check(tag):
        raise TypeError(f"a tag is an integer, not {type(tag).__name__}")
    number = PyLong_AsLongLongAndOverflow(tag, &overflow)
    if number < 0:
        raise ValueError(f"a tag is from 0 to 2**63 - 1, not {tag}")
    return number


cdef bint is_plain(value) except -1:
    """Whether its buffer is its value, and nothing has to be told of a write to it."""
    global ndarray
    if type(value) is bytearray or type(value) is bytes or type(value) is memoryview:
        return True
    if ndarray is None:
        ndarray = getattr(sys.modules.get("numpy"), "ndarray", None)
    return type(value) is ndarray and value.dtype.names is None


cdef bint are_several(values) except -1:
    """Such as `caches.values()` or `model.parameters()`. A set has no order to count bytes in."""
    if PyObject_CheckBuffer(values) or isinstance(values, (str, Mapping, Set)):
        return False
    return isinstance(values, Iterable) and not tensors.is_array(values)


cdef inline bint holds_objects(const char* format) noexcept:
    cdef bint in_name = False
    while format != NULL and format[0]:
        if format[0] == c":":
            in_name = not in_name
        elif format[0] == c"O" and not in_name:
            return True
        format += 1
    return False


cdef int hold(value, Py_buffer* view, int needs) except -1:
    """Takes a view of its values in C order. Returns whether it needs `note_written`."""
    cdef PyObject* exporter = <PyObject*>value
    cdef bint foreign = False
    # No format is asked for, since NumPy has none for dates or bfloat16.
    if type(value) is memoryview:
        PyObject_GetBuffer(value, view, PyBUF_STRIDES)
        exporter = PyMemoryView_GET_BASE(value)
        if holds_objects(PyMemoryView_GET_BUFFER(value).format):
            return refuse(view, TypeError(ONLY_POINTERS))
    elif type(value) is bytearray or type(value) is bytes:
        return hold_builtin(value, view, needs)
    elif not is_plain(value):
        source, foreign = tensors.view_of(value, writable=needs & WRITABLE != 0), True
        PyObject_GetBuffer(source, view, PyBUF_STRIDES)
    elif value.dtype.hasobject:
        raise TypeError(ONLY_POINTERS)
    else:
        PyObject_GetBuffer(value, view, PyBUF_STRIDES)
    if needs & CONTIGUOUS and not is_contiguous(view):
        return refuse(view, ValueError("the buffer must be contiguous, in C order"))
    if needs & WRITABLE and view.readonly:
        return refuse(view, read_only_error(value))
    if view.len >= WORTH_CHECKING or (view.len and exporter != NULL and maps_a_file(exporter)):
        if not is_in_file(last_byte(view)):
            return refuse(view, OSError(EFAULT, "the buffer maps a file that has been truncated"))
    return foreign and needs & WRITABLE != 0


cdef inline int hold_builtin(value, Py_buffer* view, int needs) except -1:
    if needs & WRITABLE and type(value) is bytes:
        raise read_only_error(value)
    return PyObject_GetBuffer(value, view, PyBUF_SIMPLE)


cdef int refuse(Py_buffer* view, error) except -1:
    PyBuffer_Release(view)
    raise error


cdef object read_only_error(value):
    return TypeError(f"the buffer must be writable, and this {type(value).__name__} is not")


cdef inline bint maps_a_file(PyObject* exporter) noexcept:
    cdef const char* name = exporter.ob_type.tp_name
    if name[0] == c"m":
        return strcmp(name, "mmap.mmap") == 0 or strcmp(name, "memmap") == 0
    return exporter.ob_type.tp_base == <PyTypeObject*>MAPPING


cdef char* last_byte(Py_buffer* view) noexcept:
    cdef char* last = <char*>view.buf + view.itemsize - 1
    cdef int axis
    if is_contiguous(view):
        return <char*>view.buf + view.len - 1
    for axis in range(view.ndim):
        last += max(0, (view.shape[axis] - 1) * view.strides[axis])
    return last


cdef Layout* layout_of(Py_buffer* view) except NULL:
    """For a view that is not contiguous."""
    cdef Layout* layout = <Layout*>malloc(sizeof(Layout) + view.ndim * sizeof(Dimension))
    cdef int axis
    if layout == NULL:
        raise MemoryError
    layout[0] = Layout(view.itemsize, 0, <Dimension*>(layout + 1))
    for axis in reversed(range(view.ndim)):
        if layout.count == 0 and view.strides[axis] == layout.run:
            layout.run *= view.shape[axis]
        elif view.shape[axis] != 1:
            layout.dimensions[layout.count] = Dimension(view.shape[axis], view.strides[axis])
            layout.count += 1
    return layout


@cython.final
@cython.no_gc
cdef class Buffers:
    """Any number of buffers, in order. `segments` has only those in host memory."""

    def __dealloc__(self):
        self.release()

    cdef int add(self, value, int needs) except -1:
        cdef Py_buffer view
        cdef int foreign
        try:
            foreign = hold(value, &view, needs)
        except OnDevice:
            if not needs & ANYWHERE:
                raise
            foreign = -1
        if foreign < 0:
            foreign = self.add_from_device(value, needs)
        else:
            self.take_over(&view)
        if foreign:
            if self.tensors is None:
                self.tensors = []
            self.tensors.append(value)
        return 0

    cdef int add_from_device(self, value, int needs) except -1:
        """Returns whether it needs `note_written`."""
        array = tensors.device_array_of(value, writable=needs & WRITABLE != 0)
        if needs & CONTIGUOUS and not array.flags.c_contiguous:
            raise ValueError("the buffer must be contiguous, in C order")
        if array.nbytes >= (1ULL << 62) - self.size():
            raise OverflowError("the buffers add up to more bytes than can be counted")
        if array.nbytes:
            if self.on_device is None:
                self.on_device = []
            self.on_device.append((self.segments.size, array))
            self.device_size += array.nbytes
        return needs & WRITABLE != 0

    cdef int add_all(self, values, int needs) except -1:
        """One buffer, or several in order."""
        if not isinstance(values, (list, tuple)) and not are_several(values):
            return self.add(values, needs)
        for value in values:
            self.add(value, needs)
        return 0

    cdef int take_over(self, Py_buffer* view) except -1:
        """The view is this object's to release, even if this raises."""
        cdef Held* held
        cdef bint added
        if self.count == self.capacity:
            held = <Held*>realloc(self.held, (2 * self.count + 1) * sizeof(Held))
            if held == NULL:
                PyBuffer_Release(view)
                raise MemoryError
            self.held, self.capacity = held, 2 * self.count + 1
        held = &self.held[self.count]
        memcpy(&held.view, view, sizeof(Py_buffer))
        held.layout = NULL
        self.count += 1
        if <uint64_t>view.len >= (1ULL << 62) - self.size():
            raise OverflowError("the buffers add up to more bytes than can be counted")
        if is_contiguous(view):
            added = add_segment(&self.segments, <char*>view.buf, view.len)
        else:
            held.layout = layout_of(view)
            added = add_strided(&self.segments, <char*>view.buf, view.len, held.layout, 0)
        if not added:
            raise MemoryError
        return 0

    cdef list spans(self):
        """The address and the size of each."""
        cdef Held* held = self.held
        return [(<size_t>held[at].view.buf, held[at].view.len) for at in range(self.count)]

    cdef int note_written(self) except -1:
        for tensor in self.tensors or ():
            tensors.note_written(tensor)
        return 0

    cdef void release(self) noexcept:
        """May be repeated, also by a finalizer that it sets off."""
        cdef Held* held
        cdef size_t count, index
        if self.stager is not None:
            self.stager.close()
        with cython.critical_section(self):
            held, count = self.held, self.count
            self.held, self.count, self.capacity = NULL, 0, 0
            clear_segments(&self.segments)
            for index in range(count):
                free(held[index].layout)
                PyBuffer_Release(&held[index].view)
            free(held)
            self.tensors = self.on_device = self.stager = None
            self.device_size = 0


def hold_all(values):
    """Keeps contiguous buffers in place for as long as the result lives."""
    cdef Buffers buffers = Buffers.__new__(Buffers)
    try:
        buffers.add_all(values, CONTIGUOUS | ANYWHERE)
    except BaseException:
        buffers.release()
        raise
    return buffers
