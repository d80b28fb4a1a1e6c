"""Checks the arguments of a collective and holds its buffers. A bad one starts nothing."""

cimport cython
from cpython.bytearray cimport PyByteArray_AsString
from cpython.number cimport PyIndex_Check
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from ferrule._base.buffers cimport ANYWHERE, READABLE, WRITABLE, Held
from ferrule._base.segments cimport Layout, copy_in, copy_out, find_segment, segment_offset
from ferrule._protocol.schedules cimport (
    ALLGATHER, ALLREDUCE, ALLTOALL, BARRIER, BROADCAST, GATHER, REDUCE, REDUCE_SCATTER, SCATTER,
    data_row, out_row, prepare,
)

import functools

from ferrule._base import items

cdef enum:
    MAX_KNOWN = 256

cdef struct Bounds:
    Py_ssize_t start, end

cdef dict known = {}  # by a library's dtype


@cython.final
cdef class Items:
    def __init__(self, str name, size_t size):
        cdef bytes encoded = name.encode()[:sizeof(self.padded)]
        self.name, self.size = name, size or 1
        memcpy(self.padded, <char*>encoded, len(encoded))
        self.number = items.NUMBERS.index(name) if name in items.NUMBERS else 0
        self.operators = {each: items.OPERATORS.index(each) for each in items.operators_for(name)}


cdef Items items_of(value):
    cdef Items found
    key = type(value) if type(value) in (bytes, bytearray) else getattr(value, "dtype", None)
    if (found := known.get(key)) is None:
        found = Items(*items.describe(value))
        if key is not None and len(known) < MAX_KNOWN:
            known[key] = found
    return found


cdef int check_rank(rank, int members, str name) except -1:
    if type(rank) is not int and (type(rank) is bool or not PyIndex_Check(rank)):
        raise TypeError(f"{name} must be an integer, not {type(rank).__name__}")
    if not 0 <= rank < members:
        raise ValueError(f"{name} must be from 0 to {members - 1} in this group, not {rank}")
    return rank.__index__() if type(rank) is not int else rank


cdef char* address_of(Segments* segments, uint64_t offset, uint64_t size) noexcept nogil:
    """NULL unless these bytes lie together."""
    cdef size_t index
    if size == 0:
        return NULL
    index = find_segment(segments, offset)
    if segments.items[index].layout != NULL or offset + size > segments.items[index].end:
        return NULL
    return segments.items[index].start + (offset - segment_offset(segments, index))


cdef bint is_flat(Segments* segments, size_t itemsize) noexcept:
    cdef char* start = address_of(segments, 0, segments.size)
    return start != NULL and <size_t>start % itemsize == 0


cdef bint repeats_items(Layout* layout) noexcept:
    cdef int axis
    for axis in range(layout.count if layout != NULL else 0):
        if layout.dimensions[axis].stride == 0:
            return True
    return False


cdef Bounds bounds_of(Held* held) noexcept:
    cdef Bounds bounds = Bounds(<size_t>held.view.buf, <size_t>held.view.buf + held.view.len)
    cdef Py_ssize_t reach
    cdef int axis
    if held.layout != NULL and held.view.len:
        bounds.end = bounds.start + held.layout.run
        for axis in range(held.layout.count):
            reach = (held.layout.dimensions[axis].length - 1) * held.layout.dimensions[axis].stride
            bounds.start += min(reach, 0)
            bounds.end += max(reach, 0)
    return bounds


cdef bint may_overlap(Buffers these, Buffers those) noexcept:
    cdef Bounds one, other
    cdef size_t i, j
    for i in range(these.count):
        one = bounds_of(&these.held[i])
        for j in range(those.count):
            other = bounds_of(&those.held[j])
            if max(one.start, other.start) < min(one.end, other.end):
                return True
    return False


cdef uint64_t digest_of(uint64_t* starts, int members) noexcept:
    """FNV-1a over whole words, or 0 for rows of one size."""
    cdef uint64_t digest = 0xCBF29CE484222325ULL
    cdef bint equal = True
    cdef int rank
    for rank in range(1, members + 1 if starts != NULL else 0):
        digest = (digest ^ starts[rank]) * 0x100000001B3ULL
        equal &= starts[rank] == rank * starts[1]
    return 0 if equal else digest


@cython.final
@cython.no_gc
cdef class Operands:
    def __dealloc__(self):
        free(self.call.schedule.data_rows)
        free(self.call.schedule.out_rows)

    cdef int take(self, Kind kind, int rank, int members, data, out, op, root) except -1:
        cdef Schedule* schedule = &self.call.schedule
        cdef Header* header = &self.call.header
        header.kind = schedule.kind = kind
        schedule.rank, schedule.members, schedule.itemsize = rank, members, 1
        header.root = schedule.root = check_rank(root, members, "root")
        if kind != BARRIER:
            try:
                self.take_sides(data, out)
                if ALLREDUCE <= kind <= REDUCE_SCATTER:
                    if type(op) is not str or (code := self.items.operators.get(op)) is None:
                        raise items.refusal(self.items.name, op)
                    header.operation, self.call.number = code, <Number>self.items.number
            except BaseException:  # whose traceback would keep the buffers locked
                self.release()
                raise
        else:
            prepare(schedule)
        return 0

    cdef int take_sides(self, data, out) except -1:
        cdef Schedule* s = &self.call.schedule
        cdef Kind kind = s.kind
        cdef bint is_root = s.rank == s.root
        cdef bint has_out = is_root or (kind != REDUCE and kind != GATHER)
        cdef bint in_place = kind == BROADCAST or (kind <= REDUCE and out is None)
        self.data = self.out = Buffers.__new__(Buffers)
        if kind == BROADCAST and type(data) is list:  # the leaves of a tree
            for leaf in data:
                self.hold(self.data, leaf, not is_root)
                self.items = None
            self.items = items_of(b"")
        elif kind == BROADCAST:
            self.hold(self.data, data, not is_root)
        elif kind == REDUCE_SCATTER or kind == ALLTOALL or (kind == SCATTER and is_root):
            self.hold_rows(self.data, data, False, &s.data_rows)
        elif kind != SCATTER:
            self.hold(self.data, data, in_place and has_out)
        if has_out and not in_place:
            if out is None:
                raise TypeError("this call needs `out` at this rank")
            self.out = Buffers.__new__(Buffers)
            if kind == ALLGATHER or kind == GATHER or kind == ALLTOALL:
                self.hold_rows(self.out, out, True, &s.out_rows)
            else:
                self.hold(self.out, out, True)
        s.itemsize, s.data_size, s.out_size = self.items.size, self.data.size(), self.out.size()
        self.check_sizes()
        s.windowed = self.data.on_device is not None or self.out.on_device is not None
        prepare(s)
        if self.out.tensors is not None:
            self.out.note_written()
        if s.windowed:
            self.plan_windows(
                data is out, kind != BROADCAST or is_root,
                has_out and (kind != BROADCAST or not is_root),
            )
        else:
            if self.out is not self.data:
                self.separate(data is out)
            self.call.data, self.call.out = &self.data.segments, &self.out.segments
            s.flat_data = is_flat(self.call.data, s.itemsize)
            s.flat_out = is_flat(self.call.out, s.itemsize)
        memcpy(self.call.header.dtype, self.items.padded, sizeof(self.items.padded))
        if kind == ALLGATHER:
            self.call.header.count = s.out_size // s.itemsize
            self.call.header.digest = digest_of(s.out_rows, s.members)
        elif kind < ALLGATHER:
            self.call.header.count = s.data_size // s.itemsize
            self.call.header.digest = digest_of(s.data_rows, s.members)
        return 0

    cdef int hold(self, Buffers buffers, value, bint writes) except -1:
        cdef size_t index = buffers.count
        cdef Items found
        buffers.add(value, ANYWHERE | (WRITABLE if writes else READABLE))
        if writes and index < buffers.count and repeats_items(buffers.held[index].layout):
            raise ValueError("its items share memory, as those of a broadcast do; use a copy")
        found = items_of(value)
        if self.items is None:
            self.items = found
        elif found is not self.items and found.name != self.items.name:
            raise TypeError(
                f"a call has one dtype, and this one has {self.items.name} and {found.name}"
            )
        return 0

    cdef int hold_rows(self, Buffers buffers, rows, bint writes, uint64_t** starts) except -1:
        cdef int members = self.call.schedule.members, rank
        name = "out" if writes else "data"
        if not isinstance(rows, (list, tuple)):
            self.hold(buffers, rows, writes)
            if buffers.size() // self.items.size % members:
                raise ValueError(
                    f"`{name}` has {buffers.size() // self.items.size} items, which is not a row "
                    f"for each of {members} ranks; give a list if their sizes differ"
                )
            return 0
        if len(rows) != members:
            raise ValueError(f"`{name}` has {len(rows)} rows, but the group has {members} ranks")
        starts[0] = <uint64_t*>malloc((members + 1) * sizeof(uint64_t))
        if starts[0] == NULL:
            raise MemoryError
        starts[0][0] = 0
        for rank in range(members):
            self.hold(buffers, rows[rank], writes)
            starts[0][rank + 1] = buffers.size()
        return 0

    cdef int check_sizes(self) except -1:
        """What this member has for itself must fit its place in `out`."""
        cdef Schedule* s = &self.call.schedule
        cdef Share own = own_share(s)
        if self.out is self.data or own.size == own.room:
            return 0
        if s.kind == SCATTER and s.rank != s.root:
            return 0
        raise ValueError(
            f"`data` has {own.size // s.itemsize} items for this rank, but `out` has room for "
            f"{own.room // s.itemsize} of them"
        )

    cdef int separate(self, bint same) except -1:
        """Copies `data` if results could overwrite what has yet to be read."""
        cdef Schedule* s = &self.call.schedule
        cdef Share own = own_share(s)
        cdef char* start
        if (same and s.kind <= REDUCE) or not may_overlap(self.data, self.out):
            return 0
        start = address_of(&self.data.segments, own.in_data, own.size)
        if s.kind != ALLTOALL and start != NULL:
            if start == address_of(&self.out.segments, own.in_out, own.size):
                return 0
        private = bytearray(s.data_size)
        copy_out(&self.data.segments, 0, PyByteArray_AsString(private), s.data_size)
        self.data.release()
        return self.data.add(private, READABLE)

    cdef int plan_windows(self, bint same, bint reads, bint writes) except -1:
        from ferrule._base.gpu.windows import Windows

        cdef Schedule* s = &self.call.schedule
        cdef int rank
        data_rows, out_rows = [0, s.data_size], [0, s.out_size]
        if s.legs > 1 and s.kind != BROADCAST:
            if s.kind != ALLGATHER and s.kind != GATHER:
                data_rows = [data_row(s, rank) for rank in range(s.members + 1)]
            if s.kind != REDUCE_SCATTER and s.kind != SCATTER and writes:
                out_rows = [out_row(s, rank) for rank in range(s.members + 1)]
        span = s.span if s.legs > 1 else max(s.data_size, s.out_size)
        data = side_of(self.data, data_rows, span)
        out = side_of(self.out, out_rows, span)
        entangled = False
        if self.out is self.data:
            out = data
        elif s.legs > 1 and not (same and s.kind <= REDUCE):
            entangled = may_overlap(self.data, self.out) or out.runs_into(data)
        self.windows = Windows(data, out, s.legs, reads, writes, entangled)
        self.data_window, self.out_window = Buffers.__new__(Buffers), Buffers.__new__(Buffers)
        self.call.data, self.call.out = &self.data_window.segments, &self.out_window.segments
        s.flat_data = s.flat_out = True
        return 0

    cdef int turn(self, uint64_t leg) except -1:
        """No step is under way meanwhile. It may be tried again after Ctrl-C."""
        windows = self.windows
        windows.wait()
        with windows.lock:
            if windows.closed:
                return 0
            self.data_window.release()
            self.out_window.release()
            if memory := windows.turn(leg):
                self.data_window.add(memory[0], WRITABLE)
                self.out_window.add(memory[1], WRITABLE)
        return 0

    cdef int release(self) except -1:
        if self.windows is not None:
            self.windows.close()
            self.data_window.release()
            self.out_window.release()
        if self.data is not None:
            self.data.release()
        if self.out is not self.data:
            self.out.release()
        return 0


cdef object side_of(Buffers buffers, list rows, span):
    from ferrule._base.gpu.windows import Side

    return Side(buffers.on_device or [], rows, span, functools.partial(copy_host, buffers))


def copy_host(Buffers buffers, uint64_t offset, part, bint inward):
    """For rows in host memory, in a call that has others on a device."""
    cdef char* start = <char*><size_t>part.ctypes.data
    cdef uint64_t size = len(part)
    if offset + size > buffers.segments.size:  # a signal handler has cancelled the call
        return
    if inward:
        copy_in(&buffers.segments, offset, start, size)
    else:
        copy_out(&buffers.segments, offset, start, size)


cdef struct Share:
    uint64_t in_data, size
    uint64_t in_out, room


cdef Share own_share(Schedule* s) noexcept:
    cdef Share own = Share(0, s.data_size, 0, s.out_size)
    if s.kind == REDUCE_SCATTER or s.kind == SCATTER or s.kind == ALLTOALL:
        own.in_data = data_row(s, s.rank)
        own.size = data_row(s, s.rank + 1) - own.in_data
    if s.kind == ALLGATHER or s.kind == GATHER or s.kind == ALLTOALL:
        own.in_out = out_row(s, s.rank)
        own.room = out_row(s, s.rank + 1) - own.in_out
    return own
